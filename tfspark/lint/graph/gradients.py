"""Tells a training step's gradient from any other, and stands in for it."""

from typing import Any

import tensorflow as tf


def variables_among(sources: Any) -> list[tf.Variable]:
    """Returns the variables among a gradient's sources. Keras 3 wraps each in its own class."""
    plain = (
        s if isinstance(s, tf.Variable) else getattr(s, "value", s)
        for s in tf.nest.flatten(sources)
    )
    return [source for source in plain if isinstance(source, tf.Variable)]


def zero_gradients(sources: Any) -> Any:
    """Returns what stands in for the gradients, so that the step goes on and learns nothing."""
    return tf.nest.map_structure(lambda source: tf.zeros_like(source), sources)
