"""Builds a training step that applies its gradients itself, from one trace of all of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import FusedStep
from tfspark.errors import TrainingError
from tfspark.frontends.captures import is_variable
from tfspark.frontends.keras import additive_metrics, optimizers, preprocessing, steps
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.batches import Form, KerasBatches
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.graph.op_types import is_write
from tfspark.graph.tracing import Trace
from tfspark.graph.traversal import ancestors, descendants, is_written


def cause(adapter: KerasAdapter, own_optimizer: bool) -> str | None:
    """Why the optimizer's update cannot be split from the rest of the step, if it cannot."""
    if owner := preprocessing.overrides_step(adapter, "fit"):
        return f"{owner} overrides train_step"
    if owner := steps.overrides_logs(adapter):
        return f"{owner} overrides compute_metrics"
    if own_optimizer and optimizers.needs_the_loss(adapter.optimizer):
        return f"the optimizer is a {type(adapter.optimizer).__name__}"
    return None


def step_function(
    adapter: KerasAdapter, batches: KerasBatches, class_weight: Mapping[int, float] | None
) -> Callable[..., Any]:
    """The function to trace. It returns the logs, the batch's loss and the learning rate."""

    def run(form: Form, *inputs: tf.Tensor) -> list[Any]:
        rate = None if adapter.optimizer is None else adapter.rate()
        if preprocessing.overrides_step(adapter, "fit"):
            logs = steps.step_function(adapter, "fit")(batches.data(form, inputs, class_weight))
            logs = steps.reported(adapter, "fit", logs)
            return [logs, logs.get("loss"), rate]
        batch = batches.batch(form, inputs, class_weight)
        step = steps.run_stock_step(adapter, "fit", batch, applies=True)
        return [steps.reported(adapter, "fit", step.logs), step.loss, rate]

    return run


def inline(
    builder: KerasGraphBuilder, trace: Trace, inputs: Sequence[tf.Tensor], cause: str
) -> dict[str, Any]:
    """Add a trace of ``step_function`` to the graph. Return these parts of a ``ModelSpec``."""
    adapter = builder.adapter
    inlined = builder.inline(trace, inputs, "training")
    (logs, loss, rate), ops = inlined.results, ancestors(inlined.effects)
    reset = builder.inline(Trace.of(adapter.model.reset_metrics, []), [], "reset_metrics").effects

    def written(variables: Sequence[Any]) -> list[str]:
        plain = map(adapter.plain, filter(is_variable, variables))
        names = filter(None, map(builder.name_of, plain))
        return [name for name in names if is_written(builder.graph.as_graph_element(name), ops)]

    if not written(adapter.model.weights) and not written(adapter.optimizer_variables()):
        raise TrainingError(
            "train_step changes no weight, so there is nothing to train; it must apply its "
            "gradients with an optimizer"
        )
    with builder.graph.as_default():
        logs = additive_metrics.scalars(logs)
        no_loss = tf.constant(math.nan)
    metric_variables = (adapter.plain(v) for m in adapter.leaf_metrics() for v in m.variables)
    step = FusedStep(
        cause=cause,
        logs=logs,
        has_loss=loss is not None,
        rate=rate if written(optimizers.state_of(adapter.optimizer)) else None,
        reset=reset,
        weights=written(adapter.model.weights),
        metric_variables=set(map(builder.name_of, metric_variables)),
        forward_loss=_forward_loss(builder, trace, inputs),
    )
    return {"loss": no_loss if loss is None else loss, "updates": inlined.effects, "fused": step}


def _forward_loss(
    builder: KerasGraphBuilder, trace: Trace, inputs: Sequence[tf.Tensor]
) -> tf.Tensor | None:
    """For the shape checker: the sum of the losses that the step logs, without its updates.

    A loss that needs a gradient, as with a gradient penalty, is left out.
    """
    adapter, ops = builder.adapter, trace.graph.get_operations()
    logs, loss, _ = trace.results
    found = [loss, *(value for name, value in logs.items() if "loss" in name)]
    for metric in filter(lambda metric: "loss" in metric.name, adapter.leaf_metrics()):
        handles = (trace.handle_of(adapter.plain(each)) for each in metric.variables[:1])
        writes = (op for h in handles if h is not None for op in h.consumers() if is_write(op.type))
        found += [op.inputs[1] for op in writes]
    backward = descendants((op for op in ops if op.name.startswith("gradient_tape/")), ops)
    losses = [each for each in found if each is not None and each.op not in backward]
    needed = {op.name for op in ancestors(losses, follow=lambda op: op.inputs)}
    if not needed:
        return None
    graph_def = trace.graph.as_graph_def(add_shapes=True)
    for node in graph_def.node:
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in needed]
    losses = builder.inline(Trace(trace.graph, losses), inputs, "forward", graph_def).results
    with builder.graph.as_default():
        return tf.add_n([tf.reduce_sum(tf.cast(each, tf.float32)) for each in losses])
