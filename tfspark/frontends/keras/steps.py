"""Calls a model's own ``train_step``, ``test_step`` and ``predict_step`` inside a trace."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.frontends.keras import preprocessing
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.additive_metrics import flat_logs
from tfspark.frontends.keras.batches import Batch, Form, KerasBatches, pack
from tfspark.frontends.keras.patching import keras_has_changed, with_attributes
from tfspark.graph.tracing import with_autograph


@dataclass
class StockStep:
    """What passed through a step that the model has not overridden."""

    predicted: Any = None
    labels: Any = None
    loss: Any = None
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # or None, with each weight
    logs: Any = None


class _Recorder:
    """Stands in for the optimizer, and keeps the gradients that it is asked to apply."""

    def __init__(self, optimizer: Any, step: StockStep) -> None:
        self._optimizer, self._step = optimizer, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss

    def apply_gradients(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._step.gradients = list(pairs)

    def minimize(self, loss: tf.Tensor, var_list: list[Any], tape: tf.GradientTape) -> None:
        self.apply_gradients(zip(tape.gradient(loss, var_list), var_list, strict=True))


def labelled(
    adapter: KerasAdapter,
    batches: KerasBatches,
    form: Form,
    inputs: Sequence[tf.Tensor],
    class_weight: Mapping[int, float] | None = None,
) -> Batch:
    """The batch for a step that the model has not overridden."""
    batch = batches.batch(form, inputs, class_weight)
    if batch.y is None and adapter.loss:
        raise ValueError(
            "the model's loss needs labels, but the dataset has only the features "
            f"{batches.names}; give the records as (features, labels)"
        )
    return batch


def run_stock_step(
    adapter: KerasAdapter,
    method: str,
    batch: Batch,
    *,
    applies: bool = False,
    differentiates: bool = True,
) -> StockStep:
    """Run the step of 'fit' or 'evaluate'. Unless it ``applies`` them, it only finds gradients.

    The labels are bound to the model's outputs on their way into the loss and the metrics.
    """
    trainer, step = adapter.trainer, StockStep()
    loss_of, metrics_of, weights = trainer.compute_loss, trainer.compute_metrics, None

    def compute_loss(x: Any, y: Any, y_pred: Any, sample_weight: Any, **mode: Any) -> tf.Tensor:
        nonlocal weights
        step.predicted, (step.labels, weights) = y_pred, batch.targets(y_pred)
        step.loss = loss_of(x, step.labels, y_pred, weights, **mode)
        return step.loss if differentiates or step.loss is None else tf.stop_gradient(step.loss)

    def compute_metrics(x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        return metrics_of(x, step.labels, y_pred, weights)

    replaced: dict[str, Any] = {"compute_loss": compute_loss, "compute_metrics": compute_metrics}
    if not applies:
        replaced["optimizer"] = _Recorder(adapter.optimizer, step)
    with with_attributes(trainer, replaced):
        step.logs = step_function(adapter, method)(pack(batch.x, batch.y))
    if step.predicted is None:
        raise keras_has_changed(f"Keras's own {preprocessing.STEPS[method]} calls no compute_loss")
    return step


def step_function(adapter: KerasAdapter, method: str) -> Callable[[Any], Any]:
    """The model's step. A ``tf.function`` is unwrapped, since no collective fits inside a call."""
    step = getattr(adapter.trainer, preprocessing.STEPS[method])
    if hasattr(step, "python_function"):
        return with_autograph(step.python_function)
    # In tf-keras, layers run under AutoGraph. In Keras 3 they do not.
    return with_autograph(step, only_layers=True) if adapter.package == "tf_keras" else step


def overrides_logs(adapter: KerasAdapter) -> str | None:
    """The name of a class whose ``compute_metrics`` decides what Keras's own steps return."""
    return adapter.overrider("compute_metrics")


def reported(adapter: KerasAdapter, method: str, logs: Any) -> dict[str, tf.Tensor]:
    """What Keras reports after a step: the metrics' results if ``logs`` has just their names.

    A metric that the step has not used would be reported as 0, so the step's value stays.
    """
    if not isinstance(logs, Mapping):
        raise TypeError(
            f"{preprocessing.STEPS[method]} returned a {type(logs).__name__}; return a dict of "
            'figures by name, such as {"loss": loss}'
        )
    used = {id(outer) for outer, _ in tf.get_default_graph().captures}
    unused = {
        metric.name
        for metric in adapter.leaf_metrics()
        if used.isdisjoint(id(adapter.plain(each).handle) for each in metric.variables)
    }
    if (results := adapter.metric_results()).keys() == logs.keys():
        logs = {name: logs[name] if name in unused else results[name] for name in logs}
    return flat_logs(logs)
