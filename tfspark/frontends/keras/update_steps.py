"""Faster ``update_step`` methods for some of Keras 3's optimizers, with the same arithmetic.

Adagrad changes only the rows of a sparse gradient, but takes the root of its whole accumulator
first. Adam makes a dozen passes over a variable, where TensorFlow's kernel makes one. RMSprop
and its kin search a whole table for zeros before they divide a sparse gradient by it.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import plain
from tfspark.frontends.keras.patching import with_attributes
from tfspark.log import warn

_LEAST_FUSED = 1 << 14  # elements; the passes over a smaller variable cost little
# The kernel computes 1 - beta in float32. That is off by 1.3e-5 of itself for Keras's 0.999.
_BETA_TOLERANCE = 2e-5


def members(optimizer: Any) -> list[Any]:
    """The optimizer, and those that a ``LossScaleOptimizer`` or a ``MultiOptimizer`` wraps."""
    inner = getattr(optimizer, "inner_optimizer", None)
    wrapped = getattr(optimizer, "optimizers", []) if inner is None else [inner]
    return [optimizer, *(each for own in wrapped for each in members(own))]


def fast_updates(optimizers: Iterable[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Each optimizer that has a faster update, with the attributes to replace.

    Call this outside a trace, which TensorFlow would repeat because the trial creates variables.
    """
    found = ((each, _faster_step(each)) for outer in optimizers for each in members(outer))
    steps = ((each, step) for each, step in found if step and _agrees(*_stock_of(each), step))
    return [(each, _replacing(each, step)) for each, step in steps]


def _replacing(optimizer: Any, faster: Callable[..., None]) -> dict[str, Any]:
    return {"update_step": partial(faster, optimizer, optimizer.update_step)}


def _stock_of(optimizer: Any) -> tuple[type, tuple[tuple[str, Any], ...]]:
    """The class of Keras that has the ``update_step``, and the optimizer's settings for that."""
    kind = next(each for each in type(optimizer).__mro__ if "update_step" in vars(each))
    shared = inspect.signature(sys.modules["keras"].optimizers.SGD).parameters
    own = inspect.signature(kind).parameters.keys() - shared.keys()
    return kind, tuple((name, getattr(optimizer, name)) for name in sorted(own))


@cache
def _agrees(kind: type, settings: tuple[tuple[str, Any], ...], faster: Callable[..., None]) -> bool:
    """Tries both steps, since a later Keras may change a formula or a private name."""

    def trained(is_fast: bool) -> np.ndarray:
        optimizer = kind(0.1, name="trial", **dict(settings))
        start = np.linspace(-1, 1, _LEAST_FUSED, dtype=np.float32).reshape(-1, 4)
        variable = sys.modules["keras"].Variable(start, name="trial")
        rows = tf.IndexedSlices(tf.constant(start[:3]), tf.constant([5, 0, 5]), tf.shape(start))
        with with_attributes(optimizer, _replacing(optimizer, faster) if is_fast else {}):
            for gradient in (tf.constant(start) ** 3, rows, tf.constant(start)):
                optimizer.apply([gradient], [variable])
        return np.concatenate(
            [each.numpy() for each in (variable, *optimizer.variables)], axis=None
        )

    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if np.allclose(trained(True), trained(False), rtol=1e-4, atol=1e-5):
            return True
    warn(
        f"this version of Keras updates by {kind.__name__} in a way that tfspark does not know, so "
        "Keras's own, slower update runs; upgrade tfspark"
    )
    return False


def _faster_step(optimizer: Any) -> Callable[..., None] | None:
    keras = sys.modules.get("keras")
    step = getattr(getattr(optimizer, "update_step", None), "__func__", None)
    if keras is None or step is None:
        return None
    # Without an epsilon, Keras divides zero by zero in the other rows, so they do change.
    if step is keras.optimizers.Adagrad.update_step and optimizer.epsilon > 0:
        return _adagrad_step
    dividing = (getattr(keras.optimizers, name) for name in ("Adadelta", "Adafactor", "RMSprop"))
    if step in (kind.update_step for kind in dividing):
        has_epsilon = getattr(optimizer, "epsilon_1", getattr(optimizer, "epsilon", 0)) > 0
        return _step_that_divides_rows if has_epsilon else None
    if step is keras.optimizers.Adam.update_step and not optimizer.amsgrad:  # AdamW's too
        kind, stock = type(optimizer), keras.optimizers.Adam
        is_stock = (kind.assign_add, kind.assign_sub) == (stock.assign_add, stock.assign_sub)
        if is_stock and _suits_kernel(optimizer.beta_1) and _suits_kernel(optimizer.beta_2):
            return _adam_step
    return None


def _step_that_divides_rows(optimizer: Any, own_step: Any, *arguments: Any) -> None:
    """Runs Keras's own step with another ``divide`` in its private back end.

    The optimizer's epsilon keeps zeros out of the divisor, so the search for them is left out.
    """
    backend = sys.modules["keras.src.backend"]
    numpy = getattr(backend, "ops", backend).numpy
    stock = numpy.divide

    def divide(rows: Any, divisor: Any) -> Any:
        if not (isinstance(rows, tf.IndexedSlices) and isinstance(divisor, tf.Tensor)):
            return stock(rows, divisor)
        own = tf.gather(divisor, rows.indices) if divisor.shape.rank else divisor
        return tf.IndexedSlices(stock(rows.values, own), rows.indices, rows.dense_shape)

    with with_attributes(numpy, {"divide": divide}):
        own_step(*arguments)


def _suits_kernel(beta: Any) -> bool:
    return isinstance(beta, float) and math.isclose(
        1 - float(np.float32(beta)), 1 - beta, rel_tol=_BETA_TOLERANCE
    )


def _adam_step(
    optimizer: Any, own_step: Any, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    """Uses private Keras APIs to find the two averages."""
    betas, is_rows = (optimizer.beta_1, optimizer.beta_2), isinstance(gradient, tf.IndexedSlices)
    suits = tf.as_dtype(variable.dtype) == tf.float32 and (not is_rows or min(betas) > 0.5)
    if not suits or math.prod(variable.shape) < _LEAST_FUSED:
        own_step(gradient, variable, learning_rate)
        return
    index = optimizer._get_variable_index(variable)
    m, v = (plain(each[index]).handle for each in (optimizer._momentums, optimizer._velocities))
    if is_rows:
        # Each listed row goes into the averages here, and the kernel then only decays them.
        values = tf.cast(gradient.values, tf.float32)
        for average, beta, added in zip((m, v), betas, (values, tf.square(values)), strict=True):
            tf.raw_ops.ResourceScatterAdd(
                resource=average, indices=gradient.indices, updates=added * ((1 - beta) / beta)
            )
            tf.raw_ops.DisableCopyOnRead(resource=average)  # or the kernel would copy it
        gradient = tf.zeros(variable.shape)
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    tf.raw_ops.ResourceApplyAdam(
        var=plain(variable).handle,
        m=m,
        v=v,
        beta1_power=tf.pow(optimizer.beta_1, step),
        beta2_power=tf.pow(optimizer.beta_2, step),
        lr=tf.cast(learning_rate, tf.float32),
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        epsilon=tf.cast(optimizer.epsilon, tf.float32),
        grad=tf.cast(gradient, tf.float32),
    )


def _adagrad_step(
    optimizer: Any, own_step: Any, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    """Uses private Keras APIs to find the accumulator. As in Keras, each listed row is squared."""
    if not isinstance(gradient, tf.IndexedSlices):
        own_step(gradient, variable, learning_rate)
        return
    accumulator = optimizer._accumulators[optimizer._get_variable_index(variable)]
    rate, values = (tf.cast(each, variable.dtype) for each in (learning_rate, gradient.values))
    rows, shape = gradient.indices, gradient.dense_shape
    optimizer.assign_add(accumulator, tf.IndexedSlices(tf.square(values), rows, shape))
    roots = tf.sqrt(plain(accumulator).sparse_read(rows) + optimizer.epsilon)
    optimizer.assign_sub(variable, tf.IndexedSlices(rate * values / roots, rows, shape))
