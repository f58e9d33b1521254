"""Blocks: checked Arrow record batches of a few megabytes, and their conversion from records."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tfspark.data.casting import cast_numbers, concatenate, to_array
from tfspark.data.column import Column, arrow_type, to_arrow, wrap_numbers
from tfspark.data.limits import FRAMING_BYTES, too_large
from tfspark.data.raw_schema import PYTHON_CELLS, RawSchema
from tfspark.data.schema import STRING, BadValue, FieldSpec, Schema
from tfspark.data.sparse_vectors import Vector, encode_vectors, to_vector

# Spark's default 1 GB heap copes with any number of blocks of this size, but not with huge ones.
BLOCK_BYTES = 4 << 20
_ARRAY_OVERHEAD = 128  # bytes that a small NumPy array takes while it waits for its block
_Item = TypeVar("_Item")

#: The schema of records that may be any Python object, such as the input of a transform.
PICKLED = Schema([FieldSpec("<pickled record>", (), STRING)])


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive records, with an Arrow column for each spec. It pickles as Arrow IPC."""

    specs: Sequence[FieldSpec]
    batch: pa.RecordBatch

    @classmethod
    def of(cls, specs: Sequence[FieldSpec], arrays: Sequence[pa.Array]) -> Block:
        return cls(specs, pa.record_batch(arrays, [spec.name for spec in specs]))

    @classmethod
    def from_ipc(cls, specs: Sequence[FieldSpec], message: Any) -> Block:
        """Reads the bytes of ``batch.serialize()``, without a copy."""
        schema = pa.schema((spec.name, arrow_type(spec)) for spec in specs)
        return cls(specs, pa.ipc.read_record_batch(pa.py_buffer(message), schema))

    def __reduce__(self) -> tuple[Any, ...]:
        return Block.from_ipc, (self.specs, self.batch.serialize())

    @property
    def rows(self) -> int:
        return self.batch.num_rows

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(map(Column.of, self.specs, self.batch.columns))

    def take(self, rows: np.ndarray) -> Block:
        """Returns the records at ``rows``, which must be increasing."""
        if len(rows) == self.rows:
            return self
        return Block(self.specs, self.batch.take(wrap_numbers(rows.astype(np.int64), pa.int64())))

    def select(self, numbers: Sequence[int]) -> Block:
        return Block([self.specs[number] for number in numbers], self.batch.select(numbers))

    def narrowed(self, specs: Sequence[FieldSpec]) -> Block:
        """Returns the same values under ``specs``, which fix sizes that turned out not to vary."""
        arrays = list(self.batch.columns)
        for number, (old, new) in enumerate(zip(self.specs, specs, strict=True)):
            if old.varies and not new.varies and not old.is_sparse:
                arrays[number] = to_arrow(new, self.rows, arrays[number].field("data").values)
            elif old.is_sparse and not new.is_sparse:
                arrays[number] = to_arrow(new, self.rows, self.columns[number].all_elements())
        return Block.of(specs, arrays)

    def small_when_dense(self) -> Iterator[Block]:
        """Yields the records in blocks that stay small if their sparse vectors are made dense."""
        rows = np.arange(self.rows)
        sparse = (column for column in self.columns if column.spec.is_sparse)
        size = sum(int(each.shapes(rows).sum()) * each.values.itemsize for each in sparse)
        parts = max(1, min(self.rows, size // BLOCK_BYTES))
        return map(self.take, np.array_split(rows, parts))

    def checksum(self, running: int) -> int:
        for column in (part for each in self.columns for part in each.parts):
            for view in (column.values, column.dims, column.string_offsets):
                running = zlib.crc32(view.data, running)
        return running

    def fingerprint(self) -> int:
        """A sum over the values, which is the same however records are ordered and grouped.

        Pickles do not count, since equal objects may be pickled differently.
        """
        return sum(
            number * int(each.values.view(f"u{min(each.values.itemsize, 8)}").sum(dtype=np.uint64))
            for number, each in enumerate(self.columns, 1)
            if each.spec not in (*PICKLED.specs, PYTHON_CELLS)
        )


class BadRecord(Exception):
    """The record at ``index`` of those being converted does not match the schema."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def to_blocks(
    schema: Schema, records: Iterable[Any], block_bytes: float = BLOCK_BYTES
) -> Iterator[Block]:
    """Converts records to blocks, in order. Raises ``BadRecord`` for the first bad record.

    Here and in ``encode_rows``, a bad record is dropped while ``schema.left_out`` has room for it.
    """
    pending: dict[int, list[np.ndarray | Vector]] = {}  # by index
    size = 0

    def encode(indices: np.ndarray) -> Block:
        arrays = map(pending.__getitem__, indices.tolist())
        return encode_block(_encode_arrays, schema.specs, zip(*arrays, strict=True), 0)

    def flush() -> list[Block]:
        return encode_rows(schema, encode, np.fromiter(pending, np.int64, len(pending)))

    for index, record in enumerate(records):
        try:
            pending[index] = list(map(_converted, schema.specs, schema.values(record)))
        except BadValue as error:
            if schema.left_out.add(index, str(error)):
                continue
            flush()  # an earlier record may be bad too
            raise BadRecord(index, str(error)) from None
        size += sum(map(_memory_size, pending[index]))
        if size >= block_bytes:
            yield from flush()
            pending, size = {}, 0
    yield from flush()


def encode_rows(
    schema: Schema, encode: Callable[[np.ndarray], Block], indices: np.ndarray
) -> list[Block]:
    """Returns the block of the records at ``indices``, if any of them is left.

    ``encode`` takes some of the indices, and counts a bad record among those.
    """
    while len(indices):
        try:
            return [encode(indices)]
        except BadRecord as bad:
            if not schema.left_out.add(index := int(indices[bad.index]), str(bad)):
                raise BadRecord(index, str(bad)) from None
            indices = np.delete(indices, bad.index)
    return []


def encode_block(
    encode: Callable[[FieldSpec, Any], pa.Array],
    specs: Sequence[FieldSpec],
    inputs: Iterable[Any],
    start: int,
) -> Block:
    """Encodes each input. ``BadRecord`` names the earliest bad row, counted from ``start``."""
    arrays, errors = [], []
    for spec, values in zip(specs, inputs, strict=True):
        try:
            arrays.append(encode(spec, values))
        except BadValue as error:
            errors.append(error)
    if errors:
        first = min(errors, key=lambda error: error.row)
        raise BadRecord(start + first.row, str(first))
    return Block.of(specs, arrays)


def within_limit(blocks: Iterable[Block], limit: int) -> Iterator[Block]:
    """Yields the blocks, and raises ``BadRecord`` for a record of more than ``limit`` bytes."""
    start, allowed = 0, limit + FRAMING_BYTES
    for block in blocks:
        for row in range(block.rows if block.batch.get_total_buffer_size() > allowed else 0):
            if (size := block.batch.slice(row, 1).nbytes) > allowed:
                raise BadRecord(start + row, too_large(size, limit))
        yield block
        start += block.rows


def cast_blocks(schema: Schema, blocks: Iterable[Block]) -> Iterator[Block]:
    """The ``Reader`` of blocks that have the schema's shapes, but may hold wider numbers."""
    start = 0
    for block in blocks:
        inputs = zip(block.columns, block.batch.columns, strict=True)
        yield encode_block(_cast_column, schema.specs, inputs, start)
        start += block.rows


def _cast_column(spec: FieldSpec, stored: tuple[Column, pa.Array]) -> pa.Array:
    column, array = stored
    if column.spec.dtype == spec.dtype:
        return array
    shapes = column.shapes(np.arange(len(array)))
    elements = cast_numbers(spec, column.all_elements(), shapes.prod(axis=1))
    return to_arrow(spec, len(array), elements, shapes)


def records_of(schema: Schema, columns: Sequence[Column], rows: np.ndarray) -> Iterator[Any]:
    """Returns copies of these records. Features without labels have no tuple around them."""
    values = [column.records(rows) for column in columns]
    if schema == PICKLED:
        return map(pickle.loads, values[0])
    flat = schema.rows(values) if isinstance(schema, RawSchema) else zip(*values, strict=True)
    records = map(schema.nest, flat)
    is_bare = isinstance(schema.tree, tuple) and len(schema.tree) == 1
    return (record[0] for record in records) if is_bare else records


def records_in(schema: Schema, blocks: Iterable[Block]) -> Iterator[Any]:
    for block in blocks:
        yield from records_of(schema, block.columns, np.arange(block.rows))


def group_by_size(
    items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int
) -> Iterator[list[_Item]]:
    """Yields consecutive items in groups, each ending as soon as its size reaches ``limit``."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= limit:
            yield group
            group, size = [], 0
    if group:
        yield group


def _converted(spec: FieldSpec, value: Any) -> np.ndarray | Vector:
    return to_vector(spec, value) if spec.is_sparse else to_array(spec, value)


def _encode_arrays(spec: FieldSpec, arrays: Sequence[Any]) -> pa.Array:
    if spec.is_sparse:
        return encode_vectors(spec, arrays)
    shapes = [array.shape for array in arrays] if spec.varies else ()
    return to_arrow(spec, len(arrays), concatenate(spec, arrays), shapes)


def _memory_size(array: np.ndarray | Vector) -> int:
    if isinstance(array, Vector):
        return _memory_size(array.values) + _memory_size(array.places)
    size = array.nbytes + _ARRAY_OVERHEAD
    if array.dtype == object:
        size += sum(len(item) for item in array.flat if isinstance(item, bytes))
    return size
