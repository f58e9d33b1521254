"""What tfspark reads of an optimizer of Keras 3 or of tf-keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import key_of
from tfspark.frontends.keras.patching import private

_PACKAGES = ("keras", "tensorflow", "tf_keras")


def state_of(optimizer: Any, idle: Sequence[Any] = ()) -> list[Any]:
    """The optimizer's variables, in the order by which checkpoints number them.

    The state of ``idle`` weights, which get no gradient, comes last: a checkpoint may lack it.
    """
    variables = getattr(optimizer, "variables", [])
    starts = tuple(f"{each.path.replace('/', '_')}_" for each in idle if hasattr(each, "path"))
    ends = tuple(f"/{each.name}" for each in idle if not hasattr(each, "path"))  # in tf-keras
    return sorted(
        variables() if callable(variables) else variables,
        key=lambda each: each.name.startswith(starts) or each.name.endswith(ends),
    )


def state_names(optimizer: Any, state: Sequence[Any], holder: str = "optimizer") -> dict[int, str]:
    """The names in checkpoints of the optimizer's variables, by ``key_of``."""
    kind = type(optimizer).__name__
    return {key_of(each): f"{holder}/{kind}/{number}" for number, each in enumerate(state)}


def scales_loss(optimizer: Any) -> bool:
    return any("LossScale" in kind.__name__ for kind in type(optimizer).__mro__)


def needs_the_loss(optimizer: Any) -> bool:
    """Whether the optimizer has a part in computing gradients, as in dynamic loss scaling."""
    classes = type(optimizer).__mro__
    own = (kind for kind in classes if kind.__module__.partition(".")[0] not in _PACKAGES)
    overrides = any(vars(kind).keys() & {"compute_gradients", "minimize"} for kind in own)
    return overrides or scales_loss(optimizer)


def finalize(optimizer: Any, variables: Sequence[Any]) -> None:
    """As at the end of ``fit``, an optimizer with ``use_ema`` puts its averages in place."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if getattr(inner, "built", getattr(inner, "use_ema", False)):  # tf-keras has no ``built``
        optimizer.finalize_variable_values(variables)


def learning_rate(optimizer: Any) -> tf.Tensor | None:
    """The learning rate of the next step. A ``MultiOptimizer`` has none.

    Reads a private attribute of tf-keras: under a schedule, its ``learning_rate`` may be a step
    behind.
    """
    if hasattr(optimizer, "scale_loss"):  # only Keras 3 has it
        rate = getattr(optimizer, "learning_rate", None)
        return None if rate is None else tf.convert_to_tensor(rate)
    # Only the legacy optimizers, the wrappers and the user's own may lack the attribute.
    if type(optimizer).__module__.startswith("tf_keras.") and "use_ema" in vars(optimizer):
        rate = private(optimizer, "_learning_rate")
    elif (rate := getattr(optimizer, "_learning_rate", None)) is None:
        rate = getattr(optimizer, "learning_rate", None)
    if callable(rate):
        rate = rate(optimizer.iterations) if hasattr(rate, "get_config") else rate()
    return None if rate is None else tf.convert_to_tensor(rate)
