"""Creates the placeholders through which a dataset feeds a graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.schema import FieldSpec, Part
from tfspark.log import logger

# Not a string, so that TensorFlow leaves this collection out of saved meta graphs.
_COLLECTION = ("tfspark", "placeholders")
UNPADDING = "RaggedFromPadded"  # the compiler knows ragged ops by their scopes


class Placeholders:
    """A dataset's placeholders in one graph.

    ``inputs`` has one placeholder for each field. ``shapes`` is empty until ``add_shapes`` or
    ``ragged`` is called; it then has one for each field, which is fed every record's true shape.
    ``add_nonzeros`` and ``sparse`` add the two that one field's sparse tensor is made from.
    """

    def __init__(self, specs: Sequence[FieldSpec], rows: int | None) -> None:
        self._specs, self._rows = specs, rows
        self._ragged: dict[int, tf.RaggedTensor] = {}
        self._sparse: dict[int, tf.SparseTensor] = {}
        self._nonzeros: dict[int, tf.Tensor] = {}
        self.shapes: list[tf.Tensor] = []
        with _at_top_level():
            self.inputs = [self._placeholder(spec.name, spec.dtype, spec.shape) for spec in specs]

    @property
    def numbered(self) -> dict[int, tf.Tensor]:
        """All the placeholders, by ``Part.number``."""
        return dict(enumerate([*self.inputs, *self.shapes])) | self._nonzeros

    def add_shapes(self) -> None:
        with _at_top_level():
            self.shapes = self.shapes or [
                self._placeholder(f"{spec.name}_shape", "int64", [len(spec.shape)])
                for spec in self._specs
            ]

    def ragged(self, number: int) -> tf.RaggedTensor:
        if number not in self._ragged:
            self.add_shapes()
            padded, shapes = self.inputs[number], self.shapes[number]
            with _at_top_level(), tf.name_scope(f"{padded.op.name}_ragged"):
                self._ragged[number] = unpadded(self._specs[number], padded, shapes)
        return self._ragged[number]

    def add_nonzeros(self, number: int) -> list[tf.Tensor]:
        """Return the placeholders of a field's ``PLACES`` and ``NONZEROS``."""
        spec, found = self._specs[number], []
        for part, dtype in ((Part.PLACES, "int64"), (Part.NONZEROS, spec.dtype)):
            if (own := part.number(number, len(self._specs))) not in self._nonzeros:
                with _at_top_level():
                    name = f"{spec.name}_{part.name.lower()}"
                    self._nonzeros[own] = self._placeholder(name, dtype, [None])
            found.append(self._nonzeros[own])
        return found

    def sparse(self, number: int) -> tf.SparseTensor:
        if number not in self._sparse:
            places, values = self.add_nonzeros(number)
            with _at_top_level(), tf.name_scope(f"{self.inputs[number].op.name}_sparse"):
                self._sparse[number] = sparse_batch(places, values, self._specs[number].size)
        return self._sparse[number]

    def _placeholder(self, name: str, dtype: str, shape: Sequence[int | None]) -> tf.Tensor:
        op_name = re.sub(r"[^A-Za-z0-9_.\-]", "_", name).lstrip("_-") or "input"
        return tf.placeholder(dtype, [self._rows, *shape], op_name)


def placeholders_of(graph: tf.Graph) -> dict[Any, Placeholders]:
    """Map each dataset that has placeholders in ``graph`` to them."""
    return {key: own for key, own in graph.get_collection(_COLLECTION) if key is not None}


def all_placeholders(graph: tf.Graph) -> list[Placeholders]:
    """Those of datasets, and those of a loaded model, which are registered under None."""
    return [own for _, own in graph.get_collection(_COLLECTION)]


def default_graph() -> tf.Graph:
    if tf.executing_eagerly():
        tf.disable_eager_execution()
        logger.info("switched TensorFlow to graph mode, which dataset.tensors needs")
    return tf.get_default_graph()


def register(dataset: Any, placeholders: Placeholders) -> None:
    tf.add_to_collection(_COLLECTION, (dataset, placeholders))


@contextlib.contextmanager
def _at_top_level() -> Iterator[None]:
    with tf.name_scope(None), tf.control_dependencies(None):
        yield


def sparse_batch(places: tf.Tensor, values: tf.Tensor, size: int) -> tf.SparseTensor:
    """Convert the ``PLACES`` and ``NONZEROS`` of vectors of this size to a sparse tensor.

    They are fed padded, since the shape checker and the partitioner follow a batch axis.
    """
    found = tf.where_v2(places >= 0)
    indices = tf.stack([found[:, 0], tf.gather_nd(places, found)], 1)
    shape = tf.stack([tf.shape(places, out_type=tf.int64)[0], size])
    return tf.SparseTensor(indices, tf.gather_nd(values, found), shape)


def unpadded(spec: FieldSpec, padded: tf.Tensor, shapes: tf.Tensor) -> tf.RaggedTensor:
    """Convert a padded batch to a ragged tensor. ``shapes`` has each record's true shape."""
    with tf.name_scope(UNPADDING):
        depth = max((axis for axis, size in enumerate(spec.shape) if size is None), default=0)
        sizes = tf.shape(padded, out_type=tf.int64)
        is_valid = tf.sequence_mask(shapes[:, 0], sizes[1])
        lengths, lists = [shapes[:, 0]], shapes[:, 0]
        for axis in range(1, depth + 1):
            lengths.append(tf.repeat(shapes[:, axis], lists))
            lists *= shapes[:, axis]
            inner = tf.sequence_mask(shapes[:, axis], sizes[axis + 1])
            is_valid = is_valid[..., None] & inner[(slice(None), *[None] * axis)]
        values = tf.gather_nd(padded, tf.where_v2(is_valid))
        # From row splits alone, because ``session.run`` replaces those when fed a ragged value.
        splits = [tf.pad(tf.cumsum(each), [[1, 0]]) for each in lengths]
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
