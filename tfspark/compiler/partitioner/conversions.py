"""Builds the ops that convert a tensor from one placement to another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.spec import AllGather, AllReduce, Collective


class Mark(NamedTuple):
    collective: Collective
    source: str  # the node that made the tensor
    dims: Sequence[int | None]  # in the symbolic run


class Conversions:
    """Adds its ops to the default graph. ``layout`` is as in ``Partition``."""

    def __init__(self, layout: tf.Tensor) -> None:
        self.layout = layout
        self.rank, self.workers, self.rows, self.batch_rows = tf.unstack(layout, 4)
        self.marks: dict[str, Mark] = {}  # by the Identity node that marks each collective
        self.source = ""  # the node whose output is being converted
        self._counts = cache(
            lambda dtype: [tf.cast(n, dtype) for n in (self.rows, self.batch_rows)]
        )
        self._share = cache(lambda dtype: tf.cast(self.rows / self.batch_rows, dtype))

    def collective(
        self, tensor: tf.Tensor, collective: Collective, dims: Sequence[int | None] = ()
    ) -> tf.Tensor:
        mark = tf.identity(tensor, type(collective).__name__)
        self.marks[mark.op.name] = Mark(collective, self.source, dims)
        return mark

    def share(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor * self._share(tensor.dtype)

    def own_rows(self, tensor: tf.Tensor, along: AllGather, is_rows: bool) -> tf.Tensor:
        """The inverse of that all-gather. With ``is_rows``, the axis has one index for a record."""
        own = slice(self.rank, None, self.workers)
        if is_rows:
            return tensor[(*[slice(None)] * along.axis, own)]
        outer, inner = (1, -1) if along.stride is None else (-1, along.stride)
        places = tf.reshape(tf.range(tf.shape(tensor)[along.axis]), [outer, self.batch_rows, inner])
        return tf.gather(tensor, tf.reshape(places[:, own], [-1]), axis=along.axis)

    def in_own_places(self, tensor: tf.Tensor) -> tf.Tensor:
        """A whole batch in which the worker's rows are in place, and copies fill the others'."""
        size = tf.shape(tensor)[0]
        by_record = tf.reshape(tf.range(size), [self.rows, -1])
        records = tf.minimum(tf.range(self.batch_rows) // self.workers, self.rows - 1)
        return tf.gather(tensor, tf.reshape(tf.gather(by_record, records), [-1]))

    def own_key(self, key: tf.Tensor) -> tf.Tensor:
        return key + tf.cast(self.rank, key.dtype)

    def with_all_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        """Add rows of zeros for the worker's last records, if they had no element to sum."""
        shape = tf.shape(tensor)
        missing = tf.concat([self.rows - shape[:1], shape[1:]], 0)
        return tf.concat([tensor, tf.zeros(missing, tensor.dtype)], 0)

    def rescale(
        self, sizes: tf.Tensor, degrees: Sequence[int], shape: Sequence[int], to_whole: bool
    ) -> tf.Tensor:
        """Turn sizes for the worker's rows into sizes for the whole batch, or the reverse."""
        old, new = self._counts(sizes.dtype)
        if set(degrees) != {1}:
            powers = tf.constant(degrees, sizes.dtype, shape)
            old, new = old**powers, new**powers
        old, new = (old, new) if to_whole else (new, old)
        return (sizes // old if sizes.dtype.is_integer else sizes / old) * new

    def total_sizes(
        self, sizes: tf.Tensor, degrees: Sequence[int], shape: Sequence[int]
    ) -> tf.Tensor:
        """Turn the sizes of a worker's selection into those of the whole batch's."""
        total = self.collective(sizes, AllReduce("Sum"), shape)
        return tf.where_v2(tf.constant(list(map(bool, degrees)), shape=shape), total, sizes)

    def over_count(self, sums: tf.Tensor, summed: tf.Tensor) -> tf.Tensor:
        """The worker's term of a mean over a selection, of which it may have no element."""
        count = tf.size(summed, out_type=tf.int64) // tf.size(sums, out_type=tf.int64)
        return sums / tf.cast(self.collective(count, AllReduce("Sum")), sums.dtype)
