"""Keras's metrics in evaluation: a batch gives sums, and the results follow from the totals."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.frontends.captures import plain, uses_of
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.graph.source_map import where
from tfspark.graph.tracing import Trace
from tfspark.graph.traversal import descendants, increment_of

_READ = "ReadVariableOp"


def _variables(adapter: KerasAdapter) -> list[tuple[Any, tf.Variable]]:
    """Each metric variable once, with the first metric that has it."""
    found: dict[int, tuple[Any, tf.Variable]] = {}
    tracker = adapter.loss_tracker()  # a model's own ``metrics`` may not list it
    for metric in [*adapter.leaf_metrics(), *([] if tracker is None else [tracker])]:
        for variable in map(plain, metric.variables):
            found.setdefault(id(variable), (metric, variable))
    return list(found.values())


def _shape(variable: tf.Variable) -> list[int]:
    return variable.shape.as_list()


def without_metric_state(adapter: KerasAdapter, trace: Trace) -> tf.GraphDef:
    """The trace's graph, in which each metric variable reads as zero and is never written."""
    graph_def = trace.graph.as_graph_def(add_shapes=True)
    nodes = {node.name: node for node in graph_def.node}
    for metric, variable in _variables(adapter):
        for op in uses_of(variable, trace):
            _require_additive(metric, op)
            node = nodes[op.name]
            node.ClearField("input")
            node.ClearField("attr")
            node.op = "NoOp"
            if op.type == _READ:
                zeros = np.zeros(_shape(variable), variable.dtype.as_numpy_dtype)
                node.op = "Const"
                node.attr["dtype"].type = variable.dtype.as_datatype_enum
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(zeros))
    return graph_def


def addends(adapter: KerasAdapter, trace: Trace, skipped: Any) -> list[list[tf.Tensor]]:
    """For each metric variable, the trace's tensors that add up to its change from zero."""
    return [
        [op.inputs[1] for op in uses_of(variable, trace) if op.type != _READ and own is not skipped]
        for own, variable in _variables(adapter)
    ]


def batch_sums(
    adapter: KerasAdapter, added: list[list[tf.Tensor]], rows: tf.Tensor, tracker: Any, loss: Any
) -> tf.Tensor:
    """Concatenate what a batch adds to each metric variable, given the inlined ``addends``.

    The ``loss`` goes to its ``tracker``, if any, in ops that are provably sums over records.
    """
    sums = {
        id(variable): sum(
            (tf.cast(part, tf.float64) for part in parts), tf.zeros(_shape(variable), tf.float64)
        )
        for (_, variable), parts in zip(_variables(adapter), added, strict=True)
    }
    rows = tf.cast(rows, tf.float64)
    if tracker is not None:
        sums[id(plain(tracker.total))] = tf.reduce_mean(tf.cast(loss, tf.float64)) * rows
        sums[id(plain(tracker.count))] = rows
    flat = [tf.reshape(each, [-1]) for each in sums.values()]
    return tf.concat([tf.zeros([0], tf.float64), *flat], 0)


def state_variables(adapter: KerasAdapter) -> list[tf.Variable]:
    """The variables whose changes ``batch_sums`` concatenates."""
    return [variable for _, variable in _variables(adapter)]


def assign_sums(variables: Sequence[tf.Variable], sums: np.ndarray) -> None:
    """Give the ``state_variables`` the values that a total of ``batch_sums`` stands for."""
    parts = np.split(sums, np.cumsum([math.prod(_shape(each)) for each in variables], dtype=int))
    for variable, part in zip(variables, parts, strict=False):
        variable.assign(part.reshape(_shape(variable)).astype(variable.dtype.as_numpy_dtype))


def results(graph_builder: KerasGraphBuilder) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
    """Return a placeholder for the total of ``batch_sums``, and every metric's result."""
    adapter = graph_builder.adapter
    trace = Trace.of(lambda: flat_logs(adapter.metric_results()), [])
    return from_totals(graph_builder, trace, [])


def from_totals(
    graph_builder: KerasGraphBuilder, trace: Trace, inputs: Sequence[tf.Tensor]
) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
    """Inline a trace with a placeholder for the metrics' state. Return it, and the results."""
    adapter = graph_builder.adapter
    variables = state_variables(adapter)
    sizes = [math.prod(_shape(variable)) for variable in variables]
    reads: dict[str, tf.Tensor] = {}
    with graph_builder.graph.as_default():
        feed = tf.placeholder(tf.float64, [sum(sizes)], "metric_sums")
        for variable, part in zip(variables, tf.split(feed, sizes or 1), strict=False):
            value = tf.cast(tf.reshape(part, _shape(variable)), variable.dtype)
            reads |= {op.outputs[0].name: value for op in uses_of(variable, trace) if op.outputs}
    graph_def = without_metric_state(adapter, trace)
    found = graph_builder.inline(trace, inputs, "metrics", graph_def, reads).results
    with graph_builder.graph.as_default():
        return feed, scalars(found)


def totals(
    adapter: KerasAdapter, trace: Trace, logs: Mapping[str, tf.Tensor]
) -> dict[str, tf.Tensor]:
    """Those of a trace's logs that come from the metrics' state, and not from one batch."""
    ops, captured = trace.graph.get_operations(), {inner.op for _, inner in trace.graph.captures}
    of_state = descendants((op for v in state_variables(adapter) for op in uses_of(v, trace)), ops)
    of_batch = descendants({tensor.op for tensor in trace.graph.inputs} - captured, ops)
    found = {name: value for name, value in logs.items() if value.op in of_state}
    if mixed := [name for name, value in found.items() if value.op in of_batch]:
        raise TrainingError(
            f"test_step computes {mixed[0]!r} from both a metric and one batch, so the workers' "
            "values cannot be combined; give it a metric of its own"
        )
    return found


def flat_logs(logs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    flat: dict[str, tf.Tensor] = {}
    for name, value in logs.items():
        flat |= flat_logs(value) if isinstance(value, Mapping) else {name: tf.identity(value)}
    return flat


def scalars(results: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Give each element of a result, such as an F1 score for each class, a name of its own."""
    found = {}
    for name, value in results.items():
        if not value.shape.is_fully_defined():  # such as a loss for each record
            found[name] = tf.reduce_mean(tf.cast(value, tf.float64))  # as in Keras's progress bar
        elif value.shape.num_elements() == 1:
            found[name] = tf.reshape(value, [])
        else:
            each = tf.unstack(tf.reshape(value, [-1]))
            # ``name_1`` is also what Keras calls a second metric of the same class.
            is_taken = any(f"{name}_{number}" in results for number in range(len(each)))
            form = "{}[{}]" if is_taken else "{}_{}"
            found |= {form.format(name, number): one for number, one in enumerate(each)}
    return found


def _require_additive(metric: object, op: tf.Operation) -> None:
    if op.type == _READ or increment_of(op) is not None:
        return
    raise TrainingError(
        f"the metric {getattr(metric, 'name', metric)!r} has a non-additive state update, so "
        "the workers' states cannot be combined; update it with assign_add alone, or compile "
        f"without it{where(op)}"
    )
