"""One input's values for many records: their Arrow layout, and the gather of rows into a batch.

An input of fixed shape is a ``fixed_size_list`` of its elements. One whose shape varies is a
``struct<data: large_list, shape: fixed_size_list>``. Strings are ``large_binary``. One that
``is_sparse`` is a struct of three plain inputs, its ``sparse_parts``.

The gather indexes NumPy views, which a shard's files can supply too. Arrow's ``take`` is far slower
over a shard of several record batches: see benchmarks/row_gather.py.
Arrays are built with ``from_buffers``, because ``pa.array`` imports pandas into every worker.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfspark.data.schema import STRING, FieldSpec


def sparse_parts(spec: FieldSpec) -> list[FieldSpec]:
    """A record's stored values, their places, and its size. A dense record has no places."""
    return [
        FieldSpec("values", (None,), spec.dtype),
        FieldSpec("places", (None,), "int32"),
        FieldSpec("size", (), "int64"),
    ]


def arrow_type(spec: FieldSpec) -> pa.DataType:
    return _arrow_type(spec, spec.is_sparse)  # equal specs may differ in that


@cache
def _arrow_type(spec: FieldSpec, is_sparse: bool) -> pa.DataType:
    if is_sparse:
        return pa.struct({part.name: arrow_type(part) for part in sparse_parts(spec)})
    if not spec.varies:
        return pa.list_(_element_type(spec), spec.size)
    shape = pa.list_(pa.int64(), len(spec.shape))
    return pa.struct({"data": pa.large_list(_element_type(spec)), "shape": shape})


def to_arrow(spec: FieldSpec, rows: int, elements: Any, shapes: Any = ()) -> pa.Array:
    """Returns the Arrow array of ``rows`` records.

    Args:
        elements: All the records' elements, as a flat NumPy array, a sequence of ``bytes``, or an
            Arrow array that is not a slice.
        shapes: Each record's shape. It is read only if the shape varies.
    """
    if spec.is_sparse:
        sizes = np.asarray(shapes, np.int64)[:, 0] if spec.varies else np.full(rows, spec.size)
        return sparse_to_arrow(spec, elements, sizes, np.empty(0, np.int32), sizes)
    kind, build = arrow_type(spec), pa.Array.from_buffers
    if isinstance(elements, pa.Array):
        flat = elements
    elif spec.dtype == STRING:
        ends = offsets(np.fromiter(map(len, elements), np.int64, len(elements)))
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(elements))]
        flat = build(pa.large_binary(), len(elements), buffers)
    else:
        flat = wrap_numbers(elements, _element_type(spec))
    if not spec.varies:
        return build(kind, rows, [None], children=[flat])
    shapes = np.asarray(shapes, np.int64)
    ends = offsets(shapes.prod(axis=1))
    data = build(kind[0].type, rows, [None, pa.py_buffer(ends)], children=[flat])
    shape = build(kind[1].type, rows, [None], children=[wrap_numbers(shapes, pa.int64())])
    return build(kind, rows, [None], children=[data, shape])


def sparse_to_arrow(
    spec: FieldSpec, values: Any, counts: np.ndarray, places: np.ndarray, sizes: np.ndarray
) -> pa.Array:
    """Record ``n`` has ``counts[n]`` of the values, and as many places unless that is its size."""
    rows, listed = len(sizes), np.where(counts == sizes, 0, counts)
    parts = sparse_parts(spec)
    children = [
        to_arrow(parts[0], rows, values, counts[:, None]),
        to_arrow(parts[1], rows, places.astype(np.int32, copy=False), listed[:, None]),
        to_arrow(parts[2], rows, sizes.astype(np.int64, copy=False)),
    ]
    return pa.Array.from_buffers(arrow_type(spec), rows, [None], children=children)


def wrap_numbers(numbers: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Returns a flat Arrow array that shares the memory of ``numbers``."""
    return pa.Array.from_buffers(kind, numbers.size, [None, pa.py_buffer(numbers.ravel())])


def wrap_strings(ends: np.ndarray, content: np.ndarray) -> pa.Array:
    """Returns the Arrow array of the strings between these offsets, without a copy."""
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)


def string_parts(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the bytes of an array that is not a slice."""
    _, ends, content = strings.buffers()
    ends = _view(ends, np.int64, len(strings) + 1) if len(strings) else np.zeros(1, np.int64)
    return ends, _view(content, np.uint8, ends[-1])


def take_strings(ends: np.ndarray, content: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns the bytes of the strings at ``index``, joined."""
    taken = wrap_strings(ends, content).take(wrap_numbers(index.astype(np.int64), pa.int64()))
    return string_parts(taken)[1]


def split_strings(content: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns an array of ``bytes``. Arrow's ``to_numpy`` is no faster, and imports pandas."""
    return np.fromiter(map(io.BytesIO(content.data).read, lengths.tolist()), object, len(lengths))


def _element_type(spec: FieldSpec) -> pa.DataType:
    if spec.dtype == STRING:
        return pa.large_binary()
    if spec.storage.kind in "bc":  # Arrow packs booleans into bits, and has no complex type
        return pa.binary(spec.storage.itemsize)
    return pa.from_numpy_dtype(spec.storage)


def _view(buffer: pa.Buffer, dtype: Any, count: int) -> np.ndarray:
    return np.frombuffer(buffer, dtype, count) if count else np.empty(0, dtype)


class Nonzeros(NamedTuple):
    """The elements of some records that are not zero, in order."""

    counts: np.ndarray  # for each record
    places: np.ndarray  # within their records
    values: np.ndarray

    def padded(self, length: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places and the values with a row for each record, padded with -1 and 0."""
        length = self.counts.max(initial=0) if length is None else length
        mask = np.arange(length) < self.counts[:, None]
        places, values = np.full(mask.shape, -1, np.int64), np.zeros(mask.shape, self.values.dtype)
        places[mask], values[mask] = self.places, self.values
        return places, values


@dataclass(frozen=True)
class Column:
    """Flat NumPy views of one input's values, in a block or in a shard's files."""

    spec: FieldSpec
    values: np.ndarray  # every record's elements in turn; for strings, their bytes
    dims: np.ndarray  # every record's shape in turn; empty if the shape is fixed
    string_offsets: np.ndarray  # where each string starts, and the last ends; empty for numbers

    @classmethod
    def of(cls, spec: FieldSpec, array: pa.Array) -> Column:
        """Views an array that ``to_arrow`` made, without a copy."""
        if spec.is_sparse:
            parts = (Column.of(part, array.field(part.name)) for part in sparse_parts(spec))
            return SparseColumn.joining(spec, *parts)
        dims = ends = np.empty(0, np.int64)
        if spec.varies:
            dims = _view(array.field("shape").buffers()[-1], np.int64, len(array) * len(spec.shape))
            array = array.field("data")
        count, buffers = len(array.values), array.buffers()
        if spec.dtype == STRING:
            ends = _view(buffers[-2], np.int64, count + 1) if count else offsets(ends)
            count = ends[-1]
        return cls(spec, _view(buffers[-1], spec.storage, count), dims, ends)

    @property
    def parts(self) -> Sequence[Column]:
        """The plain columns that store this one."""
        return [self]

    def all_elements(self) -> np.ndarray:
        """Returns every record's elements in turn, for an input of numbers."""
        return self.values

    def batch(self, rows: np.ndarray, longest: Iterable[int] | None = None) -> np.ndarray:
        """Returns these records as one new array.

        Sizes that vary are padded to the shape ``longest``, by default the largest in ``rows``.
        """
        elements = self.elements(rows)
        if not self.spec.varies:
            return elements.reshape(len(rows), *self.spec.shape)
        shapes = self.shapes(rows)
        longest = shapes.max(axis=0, initial=0) if longest is None else longest
        sizes = zip(self.spec.shape, longest, strict=True)
        padded = (len(rows), *(most if size is None else size for size, most in sizes))
        mask = np.ones(padded, bool)
        for axis, index in enumerate(np.indices(padded, sparse=True)[1:]):
            mask &= index < shapes[:, axis].reshape(-1, *[1] * len(self.spec.shape))
        batch = np.full(padded, self.spec.padding, elements.dtype)
        batch[mask] = elements
        return batch

    def nonzeros(self, rows: np.ndarray) -> Nonzeros:
        """Returns the elements of these records that are not zero, for an input of numbers."""
        sizes, elements = self.shapes(rows).prod(axis=1), self.elements(rows)
        starts, found = offsets(sizes), np.flatnonzero(elements)
        counts = np.diff(np.searchsorted(found, starts))
        return Nonzeros(counts, found - np.repeat(starts[:-1], counts), elements[found])

    def records(self, rows: np.ndarray) -> Iterable[Any]:
        """Returns an unpadded copy of each of these records' values."""
        elements = self.elements(rows)
        if self.spec.is_text and self.spec.dtype == STRING:
            texts = [text.decode(errors="surrogateescape") for text in elements]
            elements = np.array(texts, object)
        if not self.spec.varies:
            return list(elements.reshape(len(rows), *self.spec.shape))
        shapes = self.shapes(rows)
        parts = np.split(elements, np.cumsum(shapes.prod(axis=1)))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """Returns the unpadded shape of each of these records."""
        rank = len(self.spec.shape)
        if not self.spec.varies:
            return np.broadcast_to(np.array(self.spec.shape, np.int64), (len(rows), rank))
        return self.dims.reshape(-1, rank)[rows]

    def to_arrow(self, rows: np.ndarray) -> pa.Array:
        """Returns a copy of these records, as a block holds them."""
        return to_arrow(self.spec, len(rows), self.elements(rows), self.shapes(rows))

    def elements(self, rows: np.ndarray) -> np.ndarray:
        """Returns the elements of these records in turn."""
        if self.spec.dtype != STRING and all(self.spec.shape):
            return self.values.reshape(-1, self.spec.size).take(rows, axis=0).reshape(-1)
        index = ranges(*self._bounds(rows))
        if self.spec.dtype != STRING:
            return self.values[index]
        ends = self.string_offsets
        return split_strings(take_strings(ends, self.values, index), ends[index + 1] - ends[index])

    def _bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the elements of each of these records start and end."""
        if self.spec.varies:
            return self._record_offsets[rows], self._record_offsets[rows + 1]
        return rows * self.spec.size, (rows + 1) * self.spec.size

    @cached_property
    def _record_offsets(self) -> np.ndarray:
        return offsets(self.dims.reshape(-1, len(self.spec.shape)).prod(axis=1))


@dataclass(frozen=True)
class SparseColumn(Column):
    """Vectors, each stored as all its values or as some with their places."""

    stored: Column
    places: Column
    sizes: Column

    @classmethod
    def joining(
        cls, spec: FieldSpec, stored: Column, places: Column, sizes: Column
    ) -> SparseColumn:
        return cls(spec, stored.values, sizes.values, stored.string_offsets, stored, places, sizes)

    @property
    def parts(self) -> Sequence[Column]:
        return [self.stored, self.places, self.sizes]

    def all_elements(self) -> np.ndarray:
        return self.values if self._dense else self.elements(np.arange(len(self.stored.dims)))

    def nonzeros(self, rows: np.ndarray) -> Nonzeros:
        if self._dense:
            return self._dense.nonzeros(rows)
        counts, places, values = self._entries(rows)
        found = np.flatnonzero(values)
        counts = np.diff(np.searchsorted(found, offsets(counts)))
        return Nonzeros(counts, places[found], values[found])

    def records(self, rows: np.ndarray) -> Iterable[Any]:
        """Makes one record dense at a time."""
        if self._dense:
            return self._dense.records(rows)
        return map(self.elements, rows[:, None])

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return self.sizes.batch(rows)[:, None] if self.spec.varies else super().shapes(rows)

    def to_arrow(self, rows: np.ndarray) -> pa.Array:
        parts = [part.to_arrow(rows) for part in self.parts]
        return pa.Array.from_buffers(arrow_type(self.spec), len(rows), [None], children=parts)

    def elements(self, rows: np.ndarray) -> np.ndarray:
        if self._dense:
            return self._dense.elements(rows)
        counts, places, values = self._entries(rows)
        starts = offsets(self.shapes(rows)[:, 0])
        elements = np.zeros(starts[-1], values.dtype)
        elements[np.repeat(starts[:-1], counts) + places] = values
        return elements

    def _entries(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each record's number of stored values, their places, and the values."""
        counts = self.stored.shapes(rows)[:, 0]
        is_listed = counts == self.places.shapes(rows)[:, 0]
        places = listed = self.places.elements(rows)
        if not is_listed.all():
            places = ranges(np.zeros_like(counts), counts)
            places[np.repeat(is_listed, counts)] = listed
        return counts, places, self.stored.elements(rows)

    @cached_property
    def _dense(self) -> Column | None:
        """The same as a plain column, which is gathered faster, if every record is dense."""
        if self.spec.varies:
            return self.stored if len(self.values) == self.dims.sum() else None
        is_full = len(self.values) == len(self.stored.dims) * self.spec.size
        return replace(self.stored, spec=self.spec) if is_full else None


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns ``arange(start, end)`` for each pair, concatenated."""
    sizes = ends - starts
    return np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


def offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
