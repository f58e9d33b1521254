"""Several splits' records, one split after the other, each read from its own cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tfspark.data.blocks import Block
from tfspark.data.column import Column, to_arrow
from tfspark.data.encoding import Item, SegmentStats, blocks_in
from tfspark.data.schema import STRING, FieldSpec, Schema
from tfspark.spark.backend import Partitions
from tfspark.spark.cached_split import CachedSplit, Source, identity_reader

_PART = FieldSpec("<dataset>", (), "int32")


def side_by_side(schemas: Sequence[Schema]) -> Schema:
    """The schema of a record's part number, and of every part's inputs. The others' are empty."""
    specs = [
        replace(spec, name=f"{number}/{spec.name}", shape=(None,) * len(spec.shape))
        for number, schema in enumerate(schemas)
        for spec in schema.specs
    ]
    return Schema([_PART, *specs])


class JoinedSplit(CachedSplit):
    """A segment's key begins with the number of its part."""

    def __init__(self, parts: Sequence[CachedSplit], stored: Schema, function: Any) -> None:
        def partitions(_: Schema) -> Partitions:
            return self.blocks().mapPartitions(blocks_in)

        source = Source("datasets", parts[0].source.backend, partitions, identity_reader)
        super().__init__(parts[0].name, source, stored, function)
        self.parts, self._is_in_order = parts, False

    def blocks(self, is_grouped: bool = False) -> Partitions:
        as_part = partial(_as_part, [each.stored for each in self.parts], self.stored)
        parts = [
            each.blocks(is_grouped).mapPartitions(partial(as_part, number))
            for number, each in enumerate(self.parts)
        ]
        return self.source.backend.union(parts)

    def segments(self) -> list[SegmentStats]:
        for each in self.parts:
            each.require_records()
        return [
            replace(stats, key=(number, *stats.key))
            for number, each in enumerate(self.parts)
            for stats in each.segments()
        ]

    def left_out(self) -> list[str]:
        return [problem for each in self.parts for problem in each.left_out()]

    def fingerprint(self) -> int:
        return sum(n * each.fingerprint() for n, each in enumerate(self.parts, 1)) % 2**64

    def read_as(self, stored: Schema) -> CachedSplit:
        def widened(part: CachedSplit) -> CachedSplit:
            pairs = zip(part.stored.specs, stored.specs, strict=True)
            return part.read_as(
                part.stored.with_doubles([a.name for a, b in pairs if b.is_widened])
            )

        return JoinedSplit(list(map(widened, self.parts)), stored, self.function)


def _as_part(
    schemas: Sequence[Schema], common: Schema, number: int, items: Iterable[Item]
) -> Iterator[Item]:
    is_beside = common.specs[0] == _PART
    start = 1 + sum(len(each.specs) for each in schemas[:number]) if is_beside else 0
    for item in items:
        if isinstance(item, Block):
            block = item.narrowed(schemas[number].specs)
            own = map(_widened, common.specs[start:], block.columns, block.batch.columns)
            arrays = dict(enumerate(own, start))
            if is_beside:
                arrays[0] = to_arrow(_PART, block.rows, np.full(block.rows, number, np.int32))
            specs = enumerate(common.specs)
            yield Block.of(
                common.specs,
                [arrays[n] if n in arrays else _empty(s, block.rows) for n, s in specs],
            )
        else:
            yield replace(item, key=(number, *item.key))


def _empty(spec: FieldSpec, rows: int) -> pa.Array:
    count = 0 if spec.shape else rows
    elements = [b""] * count if spec.dtype == STRING else np.zeros(count, spec.storage)
    return to_arrow(spec, rows, elements, np.zeros((rows, len(spec.shape)), np.int64))


def _widened(spec: FieldSpec, column: Column, array: pa.Array) -> pa.Array:
    """The same records under ``spec``, which may have a wider type or sizes that vary."""
    own = column.spec
    if (spec.shape, spec.dtype, spec.is_sparse) == (own.shape, own.dtype, own.is_sparse):
        return array
    rows = np.arange(len(array))
    elements = column.elements(rows)
    elements = elements if spec.dtype == STRING else elements.astype(spec.dtype)
    return to_arrow(spec, len(rows), elements, column.shapes(rows))
