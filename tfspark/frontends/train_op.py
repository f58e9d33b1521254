"""The front end for a train op, which takes the gradients that a ``ZooOptimizer`` has marked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec, OptimizerCall, as_ops, parts_of
from tfspark.errors import TrainingError
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, descendants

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


def with_train_op(model: ModelSpec, train_op: Any) -> ModelSpec:
    """Return ``model`` with the user's ``train_op`` as its update."""
    parts = tf.nest.flatten(train_op)
    if not parts or not all(getattr(part, "graph", None) is model.graph for part in parts):
        raise TypeError(f"train_op must be an op of the loss's graph, not {train_op!r:.60}")
    roots = as_ops(model.graph, parts)
    needed = ancestors(roots)
    marks = [each for each in model.graph.get_collection(_COLLECTION) if _op_of(each) in needed]
    if not marks:
        raise ValueError(
            "train_op does not come from a ZooOptimizer; make it as in "
            "ZooOptimizer(tf.train.AdamOptimizer()).minimize(loss)"
        )
    losses = {id(each.loss): each.loss for each in marks if tf.is_tensor(each.loss)}
    return replace(
        model,
        updates=list(dict.fromkeys([*model.updates, *roots])),
        optimizer_calls=list(_calls(marks, needed)),
        objectives=list(losses.values()),
    )


def _calls(marks: list[Marked], needed: set[tf.Operation]) -> Iterator[OptimizerCall]:
    """Gradients are applied together, unless one waits for the update by another."""
    while marks:
        users = (user for each in marks for user in parts_of(each.gradient)[0].consumers())
        later, together = descendants(users, needed, controlled=True), {}
        for each in (each for each in marks if _op_of(each) not in later):
            if (name := each.variable.op.name) in together:
                raise TrainingError(
                    f"the train op takes two gradients of {name!r}; add the losses up, and "
                    f"minimise their sum{where(_op_of(each))}"
                )
            together[name] = each.gradient
        yield OptimizerCall(together)
        marks = [each for each in marks if _op_of(each) in later]


def _op_of(marked: Marked) -> tf.Operation:
    return parts_of(marked.gradient)[0].op
