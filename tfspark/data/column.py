"""One input's values for many records, in flat arrays that can be appended and memory-mapped."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfspark.data.spec import STRING, InputSpec


@dataclass(frozen=True)
class Column:
    """``planes`` holds one-dimensional arrays, and two columns join by joining each of them.

    - ``values``: every record's elements in turn, or for strings their bytes;
    - ``shapes``: every record's shape, where the shape varies;
    - ``lengths``: the length of every string.
    """

    spec: InputSpec
    planes: Mapping[str, np.ndarray]

    @staticmethod
    def plane_types(spec: InputSpec) -> dict[str, np.dtype]:
        types = {"values": spec.storage}
        if spec.varies:
            types["shapes"] = np.dtype(np.int64)
        if spec.dtype == STRING:
            types["lengths"] = np.dtype(np.int64)
        return types

    @classmethod
    def of(
        cls, spec: InputSpec, elements: np.ndarray, shapes: np.ndarray | Sequence[Sequence[int]]
    ) -> Column:
        """From all records' elements in one flat array, in which a string is a ``bytes``."""
        planes = {"values": elements}
        if spec.varies:
            planes["shapes"] = np.asarray(shapes, np.int64).reshape(-1)
        if spec.dtype == STRING:
            planes["values"] = np.frombuffer(b"".join(elements), np.uint8)
            planes["lengths"] = np.fromiter(map(len, elements), np.int64, len(elements))
        return cls(spec, planes)

    def take(self, rows: np.ndarray) -> Column:
        """A column of just these records."""
        return Column.of(self.spec, self._elements(rows), self._shapes_of(rows))

    def batch(self, rows: np.ndarray) -> np.ndarray:
        """These records as one new array. Lengths that vary are padded to the longest."""
        elements = self._elements(rows)
        if not self.spec.varies:
            return elements.reshape(len(rows), *self.spec.shape)
        shapes = self._shapes_of(rows)
        padded = (len(rows), *shapes.max(axis=0, initial=0))
        real = np.ones(padded, bool)
        for axis, index in enumerate(np.indices(padded, sparse=True)[1:]):
            real &= index < shapes[:, axis].reshape(-1, *[1] * len(self.spec.shape))
        batch = np.full(padded, b"" if self.spec.dtype == STRING else 0, elements.dtype)
        batch[real] = elements
        return batch

    def _shapes_of(self, rows: np.ndarray) -> np.ndarray:
        if not self.spec.varies:
            return np.empty((0, 0), np.int64)
        return self.planes["shapes"].reshape(-1, len(self.spec.shape))[rows]

    def _elements(self, rows: np.ndarray) -> np.ndarray:
        values = self.planes["values"]
        if self.spec.varies:
            starts = self._record_offsets[rows]
            sizes = self._record_offsets[rows + 1] - starts
            index = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        else:
            size = math.prod(self.spec.shape)  # type: ignore[arg-type]
            if self.spec.dtype != STRING and size:
                return values.reshape(-1, size).take(rows, axis=0).reshape(-1)
            index = (rows[:, None] * size + np.arange(size)).reshape(-1)
        if self.spec.dtype != STRING:
            return values[index]
        bounds = zip(self._string_offsets[index], self._string_offsets[index + 1], strict=True)
        return np.array([values[start:end].tobytes() for start, end in bounds], object)

    @cached_property
    def _record_offsets(self) -> np.ndarray:
        return _offsets(self.planes["shapes"].reshape(-1, len(self.spec.shape)).prod(axis=1))

    @cached_property
    def _string_offsets(self) -> np.ndarray:
        return _offsets(self.planes["lengths"])


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
