"""Traces a Keras model's whole ``train_step``, with its update and its metrics."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.frontends.captures import is_variable, uses_of
from tfspark.frontends.keras import additive_metrics, optimizers, steps
from tfspark.frontends.keras.batches import Form, KerasBatches
from tfspark.frontends.keras.optimizer_calls import OptimizerCalls, require_gradients
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.graph.op_types import is_write
from tfspark.graph.tracing import Trace
from tfspark.graph.traversal import ancestors, descendants, is_written


class TrainStepTrace:
    """Without ``own_optimizer``, the step only finds gradients, for an optim method to apply."""

    def __init__(
        self, builder: KerasGraphBuilder, batches: KerasBatches, own_optimizer: bool
    ) -> None:
        self._builder, self._adapter = builder, (adapter := builder.adapter)
        self._batches, self._applies = batches, own_optimizer
        self._calls = OptimizerCalls(
            [adapter.optimizer, *(each for _, each in adapter.other_optimizers())],
            "compile the model again, with a new optimizer",
        )
        self._variables: list[Any] = []  # of the gradients for an optim method

    def run(self, form: Form, *inputs: tf.Tensor) -> list[Any]:
        """The function to trace."""
        rate = self._adapter.rate() if self._applies else None
        with self._calls.marking() as marks:
            step = steps.run_step(self._batches, form, inputs, applies=self._applies)
        self._variables = [variable for _, variable in step.gradients]
        gradients = [gradient for gradient, _ in step.gradients]
        if step.loss is not None and not marks:
            require_gradients(gradients)
        return [self._logs(step), step.loss, rate, gradients, marks]

    def inline(self, trace: Trace, inputs: Sequence[tf.Tensor]) -> dict[str, Any]:
        """Add a trace of ``run`` to the graph. Return these parts of a ``ModelSpec``."""
        builder, adapter = self._builder, self._adapter
        is_own = trace.results[1] is None
        # Checkpoints number the optimizer's state in this order, so the condition must stay.
        if not (steps.has_own_logs(adapter, "fit") or optimizers.needs_the_loss(adapter.optimizer)):
            builder.idle = self._calls.idle
        inlined = builder.inline(trace, inputs, "training", self._calls.gated(trace))
        (logs, loss, rate, gradients, marks), ops = inlined.results, ancestors(inlined.effects)
        reset = builder.inline(Trace.of(adapter.reset_metrics, []), [], "reset_metrics").effects

        def written(variables: Sequence[Any]) -> list[str]:
            names = filter(None, map(builder.name_of, filter(is_variable, variables)))
            return [name for name in names if is_written(builder.graph.as_graph_element(name), ops)]

        if is_own and not written([*adapter.model.weights, *adapter.optimizer_variables()]):
            raise TrainingError(
                "train_step changes no weight, so there is nothing to train; it must apply its "
                "gradients with an optimizer"
            )
        metric_variables = map(builder.name_of, additive_metrics.state_variables(adapter))
        with builder.graph.as_default():
            has_rows = not is_own and bool(loss.shape.rank)
            return {
                "loss": tf.reduce_mean(loss) if has_rows else loss,
                "objectives": [loss] * has_rows,  # the gradients are those of its sum
                "checked_loss": _forward_loss(builder, trace, inputs) if is_own else None,
                "updates": inlined.effects,
                "optimizer_calls": self._calls.inlined(builder, marks),
                "rate": rate if written(optimizers.state_of(adapter.optimizer)) else None,
                "weights": written(adapter.model.weights) if is_own else (),
                "gradients": builder.by_name(self._variables, gradients) or None,
                "logs": additive_metrics.scalars(logs),
                "metric_variables": list(filter(None, metric_variables)),
                "reset": reset,
            }

    def _logs(self, step: steps.Step) -> dict[str, tf.Tensor]:
        adapter = self._adapter
        logs = steps.reported(adapter, "fit", step.logs)
        if step.loss is None or steps.has_own_logs(adapter, "fit"):
            return logs
        # The workers average the loss over the records themselves, as this tracker does.
        tracker = adapter.mean_of(step.loss)
        if not any(each.name == "loss" and each is not tracker for each in adapter.leaf_metrics()):
            logs.pop("loss", None)
        return logs


def _forward_loss(
    builder: KerasGraphBuilder, trace: Trace, inputs: Sequence[tf.Tensor]
) -> tf.Tensor | None:
    """For the shape checker: the sum of the losses that the step logs, without its updates.

    A loss that needs a gradient, as with a gradient penalty, is left out.
    """
    adapter, ops = builder.adapter, trace.graph.get_operations()
    found = [value for name, value in trace.results[0].items() if "loss" in name]
    for metric in filter(lambda metric: "loss" in metric.name, adapter.leaf_metrics()):
        uses = (op for each in metric.variables[:1] for op in uses_of(each, trace))
        found += [op.inputs[1] for op in uses if is_write(op.type)]
    backward = descendants((op for op in ops if op.name.startswith("gradient_tape/")), ops)
    losses = [each for each in found if each.op not in backward]
    needed = {op.name for op in ancestors(losses, follow=lambda op: op.inputs)}
    if not needed:
        return None
    graph_def = trace.graph.as_graph_def(add_shapes=True)
    for node in graph_def.node:
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in needed]
    losses = builder.inline(Trace(trace.graph, losses), inputs, "forward", graph_def).results
    with builder.graph.as_default():
        return tf.add_n([tf.reduce_sum(tf.cast(each, tf.float32)) for each in losses])
