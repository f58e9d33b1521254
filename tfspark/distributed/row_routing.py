"""Carries ids and rows between the workers that use them and the workers that own them.

Row ``r`` of stack ``s`` belongs to worker ``(r + s) % workers``, as its row ``r // workers``. The
frequent ids of a vocabulary are neighbours, so they have different owners.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tfspark.distributed.communicator import Communicator

# Many arrays share a collective if each has fewer bytes for a worker. It is not worth more copying.
_PACKED_BYTES = 256 << 10


def owned_rows(stack: int, rows: int, rank: int, workers: int) -> range:
    return range((rank - stack) % workers, rows, workers)


class Channel(NamedTuple):
    """Rows of one stack of tables, or of its gradient."""

    stack: int
    shape: tuple[int, ...]  # the number of the stack's rows, and then the shape of what one carries
    dtype: np.dtype


class RowRouter:
    """All channels share each collective."""

    def __init__(self, communicator: Communicator, channels: Sequence[Channel]) -> None:
        self._communicator, self._channels = communicator, channels

    def request(self, ids: Sequence[np.ndarray] | None) -> RowRequest | None:
        """Ask for each channel's rows. Each distinct id is sent once.

        A worker that only serves the others passes None. If all do, all get None.
        """
        workers, asked, places, counts = self._communicator.size, [], [], []
        given = [np.empty(0, np.int64)] * len(self._channels) if ids is None else ids
        for channel, own in zip(self._channels, given, strict=True):
            owners, rows = self._locate(channel, own)
            ordered, place = np.unique(owners * channel.shape[0] + rows, return_inverse=True)
            ends = ordered.searchsorted(channel.shape[0] * np.arange(workers + 1))
            counts.append(np.diff(ends))
            asked.append(ordered - (channel.shape[0] * np.arange(workers)).repeat(counts[-1]))
            places.append(place)
        matrix = self._count([*counts, np.full(workers, ids is not None)])
        if not matrix[..., -1].any():
            return None
        return RowRequest(self._exchange(asked, matrix[..., :-1]), matrix[..., :-1], places)

    def deliver(self, request: RowRequest, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give the ``request.wanted`` rows, and return the row for each id that was asked for."""
        received = self._exchange(rows, request.counts.swapaxes(0, 1))
        return [own.take(at, axis=0) for own, at in zip(received, request.places, strict=True)]

    def send(
        self, ids: Sequence[np.ndarray], rows: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Send rows to their owners. Return this worker's, in the order of their senders."""
        arrays, counts = [], []
        for channel, own, values in zip(self._channels, ids, rows, strict=True):
            owners, places = self._locate(channel, own)
            order = np.argsort(owners.astype(np.uint16), kind="stable")  # by radix
            arrays += [places[order], values.take(order, axis=0)]
            counts.append(np.bincount(owners, minlength=self._communicator.size))
        received = self._exchange(arrays, self._count(counts).repeat(2, axis=2))
        return received[::2], received[1::2]

    def _locate(self, channel: Channel, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's owner, and its row there. NumPy's ``//`` is much faster than its ``%``."""
        workers, shifted = self._communicator.size, ids + channel.stack
        return shifted - shifted // workers * workers, ids // workers

    def _count(self, counts: Sequence[np.ndarray]) -> np.ndarray:
        """All workers' counts for each receiver, as ``[sender, receiver, array]``."""
        matrix = np.empty((self._communicator.size, len(counts[0]) * len(counts)), np.int64)
        matrix[self._communicator.rank] = np.stack(counts, axis=1).reshape(-1)
        self._communicator.all_gather_rows(matrix)
        return matrix.reshape(len(matrix), len(matrix), -1)

    def _exchange(self, arrays: Sequence[np.ndarray], counts: np.ndarray) -> list[np.ndarray]:
        """An all-to-all of each array, whose rows lie in the order of their receivers."""
        sizes = counts * [math.prod(each.shape[1:]) * each.itemsize for each in arrays]
        octets = [each.reshape(-1).view(np.uint8) for each in arrays]
        most, totals = _PACKED_BYTES * self._communicator.size, sizes.sum(axis=(0, 1)).tolist()
        small = [n for n, total in enumerate(totals) if total <= most and len(arrays) > 2]
        for number in (n for n in range(len(arrays)) if n not in small):
            octets[number] = self._communicator.all_to_all(octets[number], sizes[..., number])
        if small:
            packed = self._exchange_packed([octets[number] for number in small], sizes[..., small])
            for number, own in zip(small, packed, strict=True):
                octets[number] = own
        pairs = zip(octets, arrays, strict=True)
        return [own.view(like.dtype).reshape(-1, *like.shape[1:]) for own, like in pairs]

    def _exchange_packed(self, arrays: Sequence[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
        rank = self._communicator.rank
        parts = list(map(_cut, arrays, sizes[rank].T))
        sent = np.concatenate([part for own in zip(*parts, strict=True) for part in own])
        taken = _cut(self._communicator.all_to_all(sent, sizes.sum(axis=2)), sizes[:, rank].ravel())
        return [np.concatenate(taken[number :: len(arrays)]) for number in range(len(arrays))]


class RowRequest(NamedTuple):
    wanted: list[np.ndarray]  # for each channel, which of its own rows this worker must give
    counts: np.ndarray
    places: list[np.ndarray]  # of each id among the distinct ones


def _cut(array: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [array[start:end] for start, end in pairwise(accumulate(lengths.tolist(), initial=0))]
