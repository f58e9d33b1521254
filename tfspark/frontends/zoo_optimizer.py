"""``ZooOptimizer``, and the identity ops with which it marks gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

# The key is not a string, so that TensorFlow leaves this collection out of saved meta graphs.
_COLLECTION = ("tfspark", "marked gradients")


class Marked(NamedTuple):
    gradient: tf.Tensor | tf.IndexedSlices
    variable: tf.Variable
    loss: Any


class ZooOptimizer(tf.train.Optimizer):
    """Wraps a ``tf.compat.v1.train.Optimizer``, so that ``from_train_op`` can run its train op.

    It marks the gradients that ``compute_gradients`` returns. On the workers, whatever the graph
    does with them from there on, such as clipping, acts on the gradients of the whole batch.

    Args:
        optimizer: The optimizer to wrap, such as ``AdamOptimizer()``.
        name: The wrapper's name in the graph.
    """

    def __init__(self, optimizer: tf.train.Optimizer, name: str | None = None) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(
                "ZooOptimizer wraps a tf.compat.v1.train.Optimizer, such as AdamOptimizer(), "
                f"not a {type(optimizer).__name__}"
            )
        super().__init__(use_locking=False, name=name or f"Zoo{type(optimizer).__name__}")
        self._optimizer = optimizer

    def compute_gradients(
        self, loss: Any, *arguments: Any, **keywords: Any
    ) -> list[tuple[Any, tf.Variable]]:
        pairs = self._optimizer.compute_gradients(loss, *arguments, **keywords)
        marked = [(None if own is None else mark(own), variable) for own, variable in pairs]
        for gradient, variable in marked:
            if gradient is not None:
                tf.add_to_collection(_COLLECTION, Marked(gradient, variable, loss))
        return marked

    def apply_gradients(self, *arguments: Any, **keywords: Any) -> tf.Operation:
        return self._optimizer.apply_gradients(*arguments, **keywords)

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[tf.Variable]:
        return self._optimizer.variables()


def mark(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | tf.IndexedSlices:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(mark(gradient.values), mark(gradient.indices), gradient.dense_shape)
    return tf.identity(gradient, "whole_batch_gradient")


def marks_in(graph: tf.Graph) -> list[Marked]:
    return graph.get_collection(_COLLECTION)
