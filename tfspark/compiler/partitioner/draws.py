"""Makes a random op give each worker its own rows of the draw that one process would make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.conversions import Conversions

# The stateless op that takes the place of a stateful one. Its key is a draw that all workers share.
_STATELESS = {
    "RandomShuffle": "StatelessShuffle",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
# These ops make number i of a draw from the counter plus i // n, where n numbers fill 16 bytes.
_COUNTED = ("StatelessRandomNormalV2", "StatelessRandomUniformV2")
_PHILOX = 1
#: Drawing a row by itself costs about as much as drawing this many further numbers.
_ROW_COST = 8192


class Stream(Enum):
    WHOLE = auto()  # a worker draws for the whole batch, and keeps its rows
    ROWS = auto()  # it draws each of its rows, with the counter advanced to that row
    OWN = auto()  # it has a key of its own, where no row's place in the whole draw is known


def has_own_stream(op_type: str) -> bool:
    """Whether the op may get other numbers than in one process, which no seed repeats anyway."""
    return op_type in _STATELESS


def stream_for(op_type: str, numbers: int, workers: int) -> Stream:
    """The cheaper way to draw so many ``numbers`` for each record. Both give the same ones."""
    is_counted = _STATELESS.get(op_type, op_type) in _COUNTED
    return Stream.ROWS if is_counted and numbers * (workers - 1) > _ROW_COST else Stream.WHOLE


def redrawn(
    node: tf.NodeDef, inputs: Sequence[tf.Tensor], stream: Stream, conversions: Conversions
) -> tf.Tensor | None:
    """The tensor that replaces the node's output, or None if the node may stay."""
    kind, (first, *others) = node.op, inputs
    if kind in _STATELESS:
        kind, others = _STATELESS[kind], [*_shared_key(node), tf.constant(_PHILOX), *others]
        if stream is Stream.OWN:
            others[0] += tf.cast(conversions.rank, tf.uint64)
    elif stream is Stream.WHOLE:
        return None
    dtype = tf.as_dtype(node.attr["dtype"].type) if "dtype" in node.attr else None
    if stream is Stream.ROWS:
        return _by_rows(kind, dtype)(first, *others, conversions.layout)
    return _draw(kind, dtype, first, *others)


def _shared_key(node: tf.NodeDef) -> list[tf.Tensor]:
    """A key and a counter. The new op is named after the node, since its name may seed it."""
    seeds = {name: node.attr[name].i for name in ("seed", "seed2")}
    low, high = tf.constant(0, tf.int64), tf.constant(tf.int64.max, tf.int64)
    words = tf.raw_ops.RandomUniformInt(
        shape=[3], minval=low, maxval=high, name=f"{node.name}/key", **seeds
    )
    return tf.split(tf.cast(words, tf.uint64), [1, 2])


def _draw(kind: str, dtype: tf.DType | None, *inputs: Any) -> tf.Tensor:
    names = [each.name for each in tf.get_default_graph().op_def_for_type(kind).input_arg]
    options = {} if dtype is None else {"dtype": dtype}
    return getattr(tf.raw_ops, kind)(**dict(zip(names, inputs, strict=True)), **options)


@cache
def _by_rows(kind: str, dtype: tf.DType) -> Callable[..., tf.Tensor]:
    group = 2 if dtype == tf.float64 else 4  # a half takes as many bits as a float32

    @tf.function(autograph=False)
    def draw_own_rows(
        shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, alg: tf.Tensor, layout: tf.Tensor
    ) -> tf.Tensor:
        rank, workers, rows, batch_rows = tf.unstack(tf.cast(layout, tf.int64), 4)
        numbers = tf.reduce_prod(tf.cast(shape, tf.int64)) // rows
        starts = tf.range(rank, batch_rows, workers) * numbers
        low = counter[0] + tf.cast(starts // group, tf.uint64)
        counters = tf.stack([low, counter[1] + tf.cast(low < counter[0], tf.uint64)], 1)
        size = tf.reshape(numbers + group - 1, [1])
        skipped, length = (starts % group)[:, None], tf.reshape(numbers, [1])

        def row(arguments: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            own, begin = arguments
            return tf.slice(_draw(kind, dtype, size, key, own, alg), begin, length)

        return tf.reshape(tf.map_fn(row, (counters, skipped), fn_output_signature=dtype), shape)

    return draw_own_rows
