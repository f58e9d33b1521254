"""Finds where a train op takes the gradients that a ``ZooOptimizer`` has marked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec, OptimizerCall, as_ops, parts_of
from tfspark.errors import TrainingError
from tfspark.frontends.zoo_optimizer import Marked, marks_in
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, descendants


def with_train_op(model: ModelSpec, train_op: Any) -> ModelSpec:
    """Return ``model`` with the user's ``train_op`` as its update."""
    parts = tf.nest.flatten(train_op)
    if not parts or not all(getattr(part, "graph", None) is model.graph for part in parts):
        raise TypeError(f"train_op must be an op of the loss's graph, not {train_op!r:.60}")
    roots = as_ops(model.graph, parts)
    needed = ancestors(roots)
    marks = [each for each in marks_in(model.graph) if _op_of(each) in needed]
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
