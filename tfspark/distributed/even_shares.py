"""Evens out the hosts' work in a collective, where some hosts have more workers than others.

A host exchanges its share with every other, so a large share would load its link many times over.
It lends the excess to hosts with small shares, which takes only one more transfer of that excess.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_GAIN_BYTES = 64 << 10  # on the busiest link, for which one more round pays


class Piece(NamedTuple):
    owner: int  # the host whose share it is part of
    array: np.ndarray


def even_shares(parts: Sequence[Sequence[np.ndarray]]) -> list[list[Piece]] | None:
    """For each host, the flat views of ``parts`` that it handles; None if its own will do."""
    sizes = [sum(part.size for part in own) for own in parts]
    fair = -(-sum(sizes) // len(sizes))
    if (max(sizes) - fair) * (len(sizes) - 2) * parts[0][0].itemsize < _LEAST_GAIN_BYTES:
        return None
    shares = [[Piece(host, part.reshape(-1)) for part in own] for host, own in enumerate(parts)]
    excess = []
    for share, size in zip(shares, sizes, strict=True):
        excess += _take(share, size - fair)
    for share, size in zip(shares, sizes, strict=True):
        share += _take(excess, fair - size)
    return shares


def _take(pieces: list[Piece], count: int) -> list[Piece]:
    """Remove up to so many elements from the end."""
    taken = []
    while count > 0 and pieces:
        owner, array = pieces.pop()
        if len(array) > count:
            pieces.append(Piece(owner, array[:-count]))
        taken.append(Piece(owner, array[-count:]))
        count -= len(array)
    return taken
