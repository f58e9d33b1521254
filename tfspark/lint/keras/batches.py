"""Turns the batches that Keras would train on into one sample of NumPy arrays."""

import itertools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_MOST_BATCHES = 1000
_MOST_BYTES = 2**28
_MOST_SECONDS = 1.0


class Sample(NamedTuple):
    batch: Any  # the batches that were read, joined
    sizes: list[int]  # the numbers of rows that they had

    def first_rows(self, count: int) -> Any:
        def cut(leaf: Any) -> Any:
            return tf.constant(leaf[:count]) if is_rows(leaf) else leaf

        return tf.nest.map_structure(cut, self.batch)


def sample_of(batches: Iterable[Any]) -> Sample | None:
    """Reads a bounded number of batches, to see a short last one and more of the labels."""
    deadline, size = None, 0
    read: list[Any] = []
    for batch in itertools.islice(map(as_arrays, batches), _MOST_BATCHES):
        deadline = deadline or time.monotonic() + _MOST_SECONDS
        if not read or record_shapes(batch) == record_shapes(read[0]):
            read.append(batch)
        size += sum(getattr(leaf, "nbytes", 0) for leaf in tf.nest.flatten(batch))
        if not is_uniform(batch) or size > _MOST_BYTES or time.monotonic() > deadline:
            break
    sizes = sorted({rows_of(batch) for batch in read} - {0})
    if len(read) > 1:
        read = [tf.nest.map_structure(_joined, *read)]
    return Sample(read[0], sizes) if sizes else None


def as_arrays(batch: Any) -> Any:
    """Converts a batch as ``fit`` does. Ragged and sparse tensors stay as they are."""
    return tf.nest.map_structure(_as_array, batch)


def is_rows(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


def is_uniform(batch: Any) -> bool:
    """Returns whether a batch has only dense arrays of one length, so that any length will do."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    return all(map(is_rows, leaves)) and len(set(map(len, leaves))) == 1


def rows_of(batch: Any) -> int:
    """Returns the length of the last dense array, which is usually the labels."""
    return next((len(leaf) for leaf in tf.nest.flatten(batch)[::-1] if is_rows(leaf)), 1)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, tf.experimental.Optional):
        leaf = leaf.get_value() if leaf.has_value() else None
    if leaf is None or isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return leaf
    array = np.asarray(leaf)
    return array.astype("float32") if array.dtype == "float64" else array


def record_shapes(batch: Any) -> tuple[Any, ...]:
    leaves = tf.nest.flatten(batch)
    return tuple((leaf.dtype, leaf.shape[1:]) if is_rows(leaf) else None for leaf in leaves)


def _joined(*leaves: Any) -> Any:
    return np.concatenate(leaves) if is_rows(leaves[0]) else leaves[0]
