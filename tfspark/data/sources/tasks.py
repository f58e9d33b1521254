"""Readers of partitions that hold Python records, or pickled blocks of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.dealing import blocks_in
from tfspark.data.sighting import Sighting
from tfspark.data.spec import STRING, BadValue, Layout
from tfspark.data.storage import PICKLED, records_in


def unpickle_to_blocks(layout: Layout, converted: Iterable[Any]) -> Iterator[Block]:
    return to_blocks(layout, records_in(PICKLED, blocks_in(converted)))


def to_blocks_finding_strings(layout: Layout, records: Iterable[Any]) -> Iterator[Block]:
    """As ``to_blocks``, but an input for which the first record has a string is a string."""
    records = iter(records)
    for first in records:
        try:
            seen = map(Sighting.of_value, layout.values(first))
        except BadValue as fault:
            raise BadRecord(0, str(fault)) from None
        specs = [
            replace(spec, dtype=STRING) if sighting.dtype == STRING else spec
            for spec, sighting in zip(layout.specs, seen, strict=True)
        ]
        yield from to_blocks(Layout(layout.nest(specs)), chain([first], records))


def first_types(converted: Iterable[Any]) -> list[list[str]]:
    """The types in a converted partition, if it has any records."""
    block = next(iter(converted))
    if isinstance(block, Block):
        return [[column.spec.dtype for column in block.columns]]
    return [] if block.fault is None else [[]]
