"""Reads Spark ML's vectors, from Arrow or from Python, without making them dense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfspark.data.casting import cast_numbers, concatenate, row_of, to_array
from tfspark.data.column import Column, offsets, sparse_to_arrow
from tfspark.data.schema import BadValue, FieldSpec

_FIELDS = ("type", "size", "indices", "values")  # the struct of Spark ML's vectors
_SPARSE = 0  # their ``type``


class Vector(NamedTuple):
    """One record's value for an input that ``is_sparse``."""

    values: np.ndarray
    places: np.ndarray  # of the values; empty if there is a value for every place
    size: int


class Vectors(NamedTuple):
    """Consecutive records' vectors. One that has as many values as its size has no places."""

    values: np.ndarray
    places: np.ndarray
    counts: np.ndarray  # of each one's values
    sizes: np.ndarray

    @classmethod
    def of(cls, spec: FieldSpec, structs: pa.StructArray) -> Vectors:
        kind, size, indices, values = map(structs.field, _FIELDS)
        counts = values.value_lengths().to_numpy().astype(np.int64)
        is_sparse = kind.to_numpy() == _SPARSE
        sizes = np.where(is_sparse, size.fill_null(0), counts)
        listed = indices.filter(counts != sizes)
        lengths = np.zeros_like(counts)
        lengths[counts != sizes] = listed.value_lengths().fill_null(0).to_numpy()
        if (differs := (lengths != counts) & (counts != sizes)).any():
            raise _malformed(spec, int(differs.argmax()))
        return cls(values.flatten().to_numpy(False), listed.flatten().to_numpy(), counts, sizes)

    def encoded(self, spec: FieldSpec) -> pa.Array:
        """Returns the array for an input that ``is_sparse``. The sizes are not checked here."""
        self._check_places(spec)
        values = cast_numbers(spec, self.values, self.counts)
        return sparse_to_arrow(spec, values, self.counts, self.places, self.sizes)

    def dense(self, spec: FieldSpec) -> pa.Array:
        """Returns a list of all its elements for each vector."""
        self._check_places(spec)
        values = self.values
        if (self.counts != self.sizes).any():
            sparse = FieldSpec(spec.name, (None,), values.dtype.name, is_ml_vector=True)
            stored = sparse_to_arrow(sparse, values, self.counts, self.places, self.sizes)
            values = Column.of(sparse, stored).all_elements()
        return pa.LargeListArray.from_arrays(offsets(self.sizes), values)

    def _check_places(self, spec: FieldSpec) -> None:
        listed = np.where(self.counts != self.sizes, self.counts, 0)
        rows = np.repeat(np.arange(len(listed)), listed)
        is_wrong = (self.places < 0) | (self.places >= self.sizes[rows])
        is_wrong[1:] |= (np.diff(rows) == 0) & (np.diff(self.places) <= 0)
        if is_wrong.any():
            raise _malformed(spec, row_of(int(is_wrong.argmax()), listed))


def is_vector(array: pa.Array) -> bool:
    return pa.types.is_struct(array.type) and tuple(array.type.names) == _FIELDS


def to_vector(spec: FieldSpec, value: Any) -> Vector:
    """As ``to_array``, for an input that ``is_sparse``."""
    is_listed = hasattr(value, "toArray") and hasattr(value, "indices")
    if is_listed and spec.shape[0] in (None, value.size) and len(value.values) < value.size:
        return Vector(np.array(value.values), np.array(value.indices, np.int32), value.size)
    array = to_array(spec, value)
    return Vector(array, np.empty(0, np.int32), len(array))


def encode_vectors(spec: FieldSpec, vectors: Sequence[Vector]) -> pa.Array:
    values, places, sizes = zip(*vectors, strict=True)
    counts = np.fromiter(map(len, values), np.int64, len(values))
    joined = Vectors(concatenate(spec, values), np.concatenate(places), counts, np.array(sizes))
    return joined.encoded(spec)


def _malformed(spec: FieldSpec, row: int) -> BadValue:
    remedy = "give each value one index below the vector's size, in rising order"
    return BadValue(spec, "it holds a malformed sparse vector", remedy, row)
