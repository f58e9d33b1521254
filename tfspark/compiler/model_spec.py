"""``ModelSpec``: the one form in which every front end hands a model to the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.graph.op_types import PYTHON_CALLS, TABLES, VARIABLES
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, descendants, is_written, nested_ops, unfed
from tfspark.graph.variable_store import VariableStore
from tfspark.graph.variables import all_variables
from tfspark.metrics.methods import Metrics

Gradients: TypeAlias = Mapping[str, tf.Tensor | tf.IndexedSlices]  # by variable name


@dataclass(frozen=True, eq=False)
class OptimizerCall:
    """Where the graph's own optimizer takes gradients: a TF 1 train op's, or a Keras optimizer."""

    marks: Gradients  # the identity ops through which the gradients enter
    loss_scale: tf.Tensor | None = None  # by which it divides them
    may_overflow: bool = False  # it skips gradients that are not finite

    @property
    def ops(self) -> list[tf.Operation]:
        return [part.op for mark in self.marks.values() for part in parts_of(mark)]


def parts_of(gradient: tf.Tensor | tf.IndexedSlices) -> list[tf.Tensor]:
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return [gradient.values, gradient.indices] if is_sparse else [gradient]


@dataclass(frozen=True, eq=False)
class Constraint:
    """A traced function without arguments, whose one output is a variable's constrained value."""

    graph: Any  # the function's
    captures: Mapping[str, tf.Tensor]  # the model's tensor for each of the function's placeholders


@dataclass(frozen=True, eq=False)
class MetricState:
    """The tensors of Keras metrics whose state is a vector of sums."""

    fetch: tf.Tensor  # one batch's sums
    feed: tf.Tensor  # the sums over all batches, from which ``results`` are computed
    results: Mapping[str, tf.Tensor]


@dataclass(frozen=True, eq=False)
class EvalSpec:
    """What validation and evaluation compute."""

    metrics: Metrics = field(default_factory=dict)
    means: Mapping[str, tf.Tensor] = field(default_factory=dict)  # the metrics to average
    outputs: Sequence[tf.Tensor] = ()
    labels: Sequence[tf.Tensor] = ()
    metric_state: MetricState | None = None
    written: Set[str] = frozenset()  # the variables that it changes from batch to batch


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpec:
    """Tensors and ops of the user's graph, for prediction, evaluation or training."""

    # Placeholders by ``Part.number``. Number k is the schema's field k, as a dense tensor.
    inputs: Mapping[int, tf.Tensor]
    open_store: Callable[[], VariableStore]  # may start a session, so it follows the shape check
    train_feeds: Mapping[tf.Tensor, np.ndarray] = field(default_factory=dict)
    eval_feeds: Mapping[tf.Tensor, np.ndarray] = field(default_factory=dict)

    # Prediction and export
    outputs: Any = None  # nested tensors
    input_names: Sequence[str] = ()
    keeps_state: bool = False  # one process will see every batch, so variables may change

    evaluation: EvalSpec = field(default_factory=EvalSpec)

    # Training. Either ``updates`` apply gradients, or an optim method does.
    loss: tf.Tensor | None = None  # None if the user's own step only logs it
    checked_loss: tf.Tensor | None = None  # what the shape checker then gets
    updates: Sequence[tf.Operation] = ()
    optimizer_calls: Sequence[OptimizerCall] = ()  # among ``updates``, in order
    rate: tf.Tensor | None = None  # the learning rate of the graph's own optimizer
    weights: Sequence[str] = ()  # what the user's own step trains
    var_list: Sequence[tf.Variable] | None = None  # for an optim method; None means all trainable
    gradients: Gradients | None = None  # for an optim method, if the graph has them already
    constraints: Mapping[str, Constraint] = field(default_factory=dict)  # for an optim method
    # What the gradients come from, if not from the loss: other losses, or themselves.
    objectives: Sequence[tf.Tensor] = ()
    means: Mapping[str, tf.Tensor] = field(default_factory=dict)  # scalars to average over an epoch
    logs: Mapping[str, tf.Tensor] = field(default_factory=dict)  # scalars for the epoch so far
    metric_variables: Sequence[str] = ()  # the state behind ``logs``
    reset: Sequence[tf.Operation] = ()  # of that state, before each epoch
    seeds: Set[str] = frozenset()  # the variables that hold random generators' states

    @property
    def graph(self) -> tf.Graph:
        roots = tf.nest.flatten([self.loss, self.outputs, self.validation_roots, self.updates])
        return next(root for root in roots if root is not None).graph

    @property
    def placeholders(self) -> list[tf.Tensor]:
        return list(self.inputs.values())

    @property
    def fed(self) -> list[tf.Tensor]:
        return [*self.placeholders, *self.eval_feeds]

    @property
    def training_roots(self) -> list[Any]:
        gradients = tf.nest.flatten(self.gradients or [], expand_composites=True)
        figures = [self.loss, self.rate, *self.means.values(), *self.logs.values()]
        scales = (call.loss_scale for call in self.optimizer_calls)
        return [root for root in (*figures, *self.updates, *gradients, *scales) if root is not None]

    @cached_property
    def update_ops(self) -> set[tf.Operation]:
        """The marks of the gradients, and all that follows them."""
        marks = (op for call in self.optimizer_calls for op in call.ops)
        return descendants(marks, self.training_ops, controlled=True)

    @cached_property
    def side_effects(self) -> list[tf.Operation]:
        """What the step runs on the batch besides its gradients, such as batch norm's updates."""
        sources = [tensor.op for tensor in self.placeholders]
        on_batch = descendants(sources, self.training_ops, controlled=True) - self.update_ops
        awaited = (each for op in self.update_ops for each in op.control_inputs)
        return sorted(on_batch & {*self.updates, *awaited}, key=lambda op: op.name)

    @cached_property
    def metric_ops(self) -> list[tf.Operation]:
        """The step's reads and writes of the metrics' variables."""
        variables = map(self.graph.get_operation_by_name, self.metric_variables)
        users = (op for variable in variables for op in variable.outputs[0].consumers())
        return [op for op in users if op in self.training_ops]

    @property
    def batch_roots(self) -> list[Any]:
        """All of the step that works on the batch."""
        gradients = tf.nest.flatten(self.gradients or [], expand_composites=True)
        marks = (op for call in self.optimizer_calls for op in call.ops)
        roots = [self.loss, *self.means.values(), *self.side_effects, *gradients, *marks]
        return [root for root in roots if root is not None]

    @property
    def validation_roots(self) -> list[tf.Tensor]:
        spec = self.evaluation
        sums = spec.metric_state and spec.metric_state.fetch
        roots = [*spec.means.values(), *spec.outputs, *spec.labels, sums]
        return [root for root in roots if root is not None]

    @cached_property
    def training_ops(self) -> set[tf.Operation]:
        return ancestors(self.training_roots, self.fed)

    @cached_property
    def ops(self) -> set[tf.Operation]:
        captured = [t for each in self.constraints.values() for t in each.captures.values()]
        others = ancestors([*self.validation_roots, *captured, *self.reset], self.fed)
        return self.training_ops | others

    @cached_property
    def global_step(self) -> tf.Variable | None:
        return tf.train.get_global_step(self.graph)

    @cached_property
    def variables(self) -> dict[str, tf.Variable]:
        """The variables that training and validation use, by name, in order of creation."""
        known = {variable.op: variable for variable in all_variables(self.graph)}
        used = {op for op in self.ops if op.type in VARIABLES}
        if self.global_step is not None:
            used.add(self.global_step.op)
        for op in used:
            if op not in known:
                raise TrainingError(
                    f"the variable {op.name!r} is in no collection, so it cannot be initialised "
                    f"or sent to the workers; make it without collections=[]{where(op)}"
                )
            if not known[op].shape.is_fully_defined():
                raise TrainingError(
                    f"the variable {op.name!r} has no fixed shape; give it one{where(op)}"
                )
        return {op.name: known[op] for op in self.graph.get_operations() if op in used}

    @cached_property
    def trainable(self) -> list[str]:
        listed = self.var_list
        if listed is None:
            listed = self.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
        ops = {variable.op for variable in listed if variable.dtype.is_floating}
        return [name for name, variable in self.variables.items() if variable.op in ops]

    @cached_property
    def written(self) -> list[str]:
        """The variables that the graph itself changes in training."""
        return [name for name, v in self.variables.items() if is_written(v.op, self.training_ops)]

    @cached_property
    def tables(self) -> list[tf.Operation]:
        return sorted((op for op in self.ops if op.type in TABLES), key=lambda op: op.name)

    def check_serializable(self) -> None:
        """The shape checker covers only the loss. This covers the metrics and updates too."""
        remedy = "tensor_with_value={placeholder: (training value, validation value)}"
        check_serializable(self.ops, self.fed, remedy)
        for constraint in self.constraints.values():
            ops = set(nested_ops(constraint.graph))
            arguments = [tensor for op in ops for tensor in op.graph.inputs]
            check_serializable(ops, arguments, remedy)


def check_serializable(ops: Set[tf.Operation], fed: Sequence[tf.Tensor], remedy: str) -> None:
    """``remedy`` is the argument by which the user can feed a further placeholder."""
    for op in unfed(ops, fed):
        raise TrainingError(
            f"nothing feeds the placeholder {op.name!r}; take it from dataset.tensors, or pass "
            f"{remedy}{where(op)}"
        )
    for op in ops:
        if op.type in PYTHON_CALLS:
            raise TrainingError(
                "tf.py_func cannot be serialized for the workers; write it with TensorFlow ops, "
                f"or do its work in the dataset's transform={where(op)}"
            )


def as_ops(graph: tf.Graph, elements: Iterable[Any]) -> list[tf.Operation]:
    found = (graph.as_graph_element(getattr(element, "op", element)) for element in elements)
    return list(dict.fromkeys(found))
