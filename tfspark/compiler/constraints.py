"""Traces variables' constraints, and applies them after each update by an optim method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import Constraint, ModelSpec
from tfspark.errors import TrainingError
from tfspark.graph.clone import GraphCopy
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, nested_ops
from tfspark.graph.variables import VariableHandle


def with_constraints(model: ModelSpec) -> ModelSpec:
    """Return ``model`` with the constraints that its ``tf.Variable`` objects were made with."""
    with model.graph.as_default():
        constraints = {
            name: trace_constraint(model.variables[name])
            for name in model.gradients or model.trainable
            if name in model.variables and model.variables[name].constraint is not None
        }
    return replace(model, constraints=constraints) if constraints else model


def trace_constraint(variable: Any) -> Constraint:
    """Trace the constraint of a TensorFlow or Keras variable. This adds no op to any graph."""

    def constrain() -> tf.Tensor:
        return tf.convert_to_tensor(variable.constraint(variable))

    graph = tf.function(constrain, autograph=False).get_concrete_function().graph
    (result,) = graph.outputs
    if not result.shape.is_compatible_with(variable.shape):
        raise TrainingError(
            f"the constraint of {variable.name!r} returns shape {result.shape}; make it return "
            f"the variable's shape, {variable.shape}{where(result.op)}"
        )
    return Constraint(graph, {t.name: outer for outer, t in graph.captures if t.consumers()})


def apply_constraints(
    model: ModelSpec,
    copy: GraphCopy,
    handles: Mapping[str, VariableHandle],
    trained: Sequence[str],
    updates: Sequence[tf.Operation],
) -> list[tf.Operation]:
    """Add the ops that constrain the ``trained`` variables, one after another as in Keras."""
    constraints = {name: model.constraints[name] for name in trained if name in model.constraints}

    def current(tensor: tf.Tensor) -> tf.Tensor:
        """A reference variable's one read may have run before the update."""
        is_read = tensor.op.type == "Identity" and tensor.op.inputs[0].op.name in handles
        return tf.identity(copy.lookup(tensor.op.inputs[0] if is_read else tensor))

    # Captured tensors are computed first, so that none of them races with an assignment.
    before = [copy.lookup(t.op) for each in constraints.values() for t in each.captures.values()]
    before, assignments = [tf.group(*before, *updates)], []
    for name, constraint in constraints.items():
        _require_same_on_all_workers(model, name, constraint)
        with tf.control_dependencies(before):
            inputs = {key: current(t) for key, t in constraint.captures.items()}
            (value,) = tf.import_graph_def(
                constraint.graph.as_graph_def(add_shapes=True),
                inputs,
                [constraint.graph.outputs[0].name],
                name="constraint",
            )
            before = [handles[name].assign(value)]
        assignments += before
    return assignments


def _require_same_on_all_workers(model: ModelSpec, name: str, constraint: Constraint) -> None:
    """Each worker constrains its own copy of the variable, and the copies must stay equal."""
    used = [*nested_ops(constraint.graph), *ancestors(constraint.captures.values(), model.fed)]
    inputs = {tensor.op for tensor in model.placeholders}
    for op in used:
        if op in inputs or "seed2" in op.node_def.attr or op.name in model.seeds:
            raise TrainingError(
                f"the constraint of {name!r} uses {'records' if op in inputs else 'random numbers'}"
                ", which differ between workers; make it depend only on variables and constants"
                + where(op)
            )
