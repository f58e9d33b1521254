"""Makes a random op give each worker its own rows of the draw that one process would make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache

import tensorflow.compat.v1 as tf

# These ops make number i of a draw from the counter plus i // n, where n numbers fill 16 bytes.
_COUNTED = ("StatelessRandomNormalV2", "StatelessRandomUniformV2")
#: Drawing a row by itself costs about as much as drawing this many further numbers.
_ROW_COST = 8192


class Stream(Enum):
    WHOLE = auto()  # a worker draws for the whole batch, and keeps its rows
    ROWS = auto()  # it draws each of its rows, with the counter advanced to that row
    OWN = auto()  # it has a key of its own, where no row's place in the whole draw is known


def stream_for(op_type: str, numbers: int, workers: int) -> Stream:
    """The cheaper way to draw so many ``numbers`` for each record. Both give the same ones."""
    is_large = numbers * (workers - 1) > _ROW_COST
    return Stream.ROWS if op_type in _COUNTED and is_large else Stream.WHOLE


def own_rows(node: tf.NodeDef, inputs: Sequence[tf.Tensor], layout: tf.Tensor) -> tf.Tensor:
    """The worker's rows of the node's output, drawn one by one."""
    return _by_rows(node.op, tf.as_dtype(node.attr["dtype"].type))(*inputs, layout)


@cache
def _by_rows(kind: str, dtype: tf.DType) -> Callable[..., tf.Tensor]:
    draw = getattr(tf.raw_ops, kind)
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
            return tf.slice(
                draw(shape=size, key=key, counter=own, alg=alg, dtype=dtype), begin, length
            )

        return tf.reshape(tf.map_fn(row, (counters, skipped), fn_output_signature=dtype), shape)

    return draw_own_rows
