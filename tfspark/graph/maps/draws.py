"""Turns TensorFlow's random ops into stateless ones, which a record's key seeds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

_RANDOM = tf.random
_DEFAULT_GLOBAL_SEED = 87654321  # TensorFlow's, for an op that has only a seed of its own


def _box(op: tf.Operation, seed: tf.Tensor, size: Any, boxes: Any, covered: Any) -> Any:
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    return tf.image.stateless_sample_distorted_bounding_box(
        size, boxes, seed, covered, **{name: op.get_attr(name) for name in names}
    )


def _with_shape_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def _dtype(op: tf.Operation) -> tf.DType:
    return op.outputs[0].dtype


#: For each random op, a function of that op, a seed and the op's inputs.
STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda op, seed, shape: tf.raw_ops.StatelessRandomUniform(
        shape=shape, seed=seed, dtype=_dtype(op)
    ),
    "RandomUniformInt": lambda _, seed, shape, low, high: tf.raw_ops.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=low, maxval=high
    ),
    "RandomStandardNormal": lambda op, seed, shape: tf.raw_ops.StatelessRandomNormal(
        shape=shape, seed=seed, dtype=_dtype(op)
    ),
    "TruncatedNormal": lambda op, seed, shape: tf.raw_ops.StatelessTruncatedNormal(
        shape=shape, seed=seed, dtype=_dtype(op)
    ),
    "Multinomial": lambda op, seed, logits, count: _RANDOM.stateless_categorical(
        logits, count, seed, _dtype(op)
    ),
    "RandomGamma": lambda op, seed, shape, alpha: _RANDOM.stateless_gamma(
        _with_shape_of(shape, alpha), seed, alpha, dtype=_dtype(op)
    ),
    "RandomPoissonV2": lambda op, seed, shape, rate: _RANDOM.stateless_poisson(
        _with_shape_of(shape, rate), seed, rate, _dtype(op)
    ),
    "RandomShuffle": lambda _, seed, value: _RANDOM.experimental.stateless_shuffle(value, seed),
    "SampleDistortedBoundingBoxV2": _box,
}


def has_seeds(node: Any) -> bool:
    """Whether the node draws from a generator that its kernel keeps."""
    is_fixed = "deterministic" in node.attr and node.attr["deterministic"].b
    return "seed" in node.attr and "seed2" in node.attr and not is_fixed


class Streams:
    """Numbers the streams of random numbers in one record's maps, in the order of their first use.

    A resumed run therefore gets the same numbers, although its ops have other names and seeds.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def seed(self, key: tf.Tensor, stream: Hashable) -> tf.Tensor:
        return tf.stack([key, self._numbers.setdefault(stream, len(self._numbers))])

    def generator(self, key: tf.Tensor, state: Any) -> tf.Tensor:
        """Create a variable for one record, in place of a generator's, which holds ``state``.

        Generators with equal states keep equal states, as two layers with one seed need.
        """
        dtype, shape = tf.as_dtype(state.dtype), state.shape
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=_ANONYMOUS)
        start = _RANDOM.stateless_uniform(shape, self.seed(key, state.tobytes()), 0, 2**30, dtype)
        tf.raw_ops.AssignVariableOp(resource=handle, value=start)
        return handle


# Under this name, TensorFlow makes a new resource on each run of the op, and frees it after use.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def streams_of(ops: Sequence[tf.Operation]) -> dict[tf.Operation, Hashable]:
    """The stream of each random op among one function's ``ops``.

    Ops that the user gave equal seeds share one, so that a picture and its mask flip together.
    After ``tf.random.set_seed``, each function numbers its unseeded ops from 0. Those equal seeds
    are an accident, so they count only within the function.
    """
    found: dict[tf.Operation, Hashable] = {}
    function, numbered = object(), 0
    for op in (op for op in ops if op.type in STATELESS):
        seed, own = op.get_attr("seed"), op.get_attr("seed2")
        number = own % (2**31 - 1)  # TensorFlow replaces the seeds (0, 0)
        if not (seed or own):
            found[op] = object()
        elif seed != _DEFAULT_GLOBAL_SEED and number <= numbered:
            found[op], numbered = (function, number), max(numbered, number + 1)
        else:
            found[op] = seed, own
    return found
