"""Calls a model's own ``train_step``, ``test_step`` and ``predict_step`` inside a trace."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import key_of
from tfspark.frontends.keras import preprocessing
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.additive_metrics import flat_logs
from tfspark.frontends.keras.batches import Form, KerasBatches, pack
from tfspark.frontends.keras.patching import expecting_calls, with_attributes
from tfspark.graph.tracing import with_autograph


@dataclass
class Step:
    """What passed through a step. An overridden one shows only its logs."""

    predicted: Any = None
    labels: Any = None
    loss: Any = None
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # or None, with each weight
    logs: Any = None


class _Recorder:
    """Stands in for the optimizer, and keeps the gradients that it is asked to apply."""

    def __init__(self, optimizer: Any, step: Step) -> None:
        self._optimizer, self._step = optimizer, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss

    def apply_gradients(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._step.gradients = list(pairs)

    def minimize(self, loss: tf.Tensor, var_list: list[Any], tape: tf.GradientTape) -> None:
        self.apply_gradients(zip(tape.gradient(loss, var_list), var_list, strict=True))


def run_step(
    batches: KerasBatches,
    form: Form,
    inputs: Sequence[tf.Tensor],
    *,
    applies: bool = False,
    differentiates: bool = True,
) -> Step:
    """Run the model's step. Keras's own only finds the gradients, unless it ``applies`` them.

    Its labels are bound to the model's outputs on their way into the loss and the metrics.
    """
    adapter = batches.adapter
    function = step_function(adapter, form.method)
    if preprocessing.overrides_step(adapter, form.method):
        return Step(logs=function(batches.data(form, inputs)))
    batch = batches.batch(form, inputs)
    if batch.y is None and adapter.loss:
        raise ValueError(
            "the model's loss needs labels, but the dataset has only the features "
            f"{batches.names}; give the records as (features, labels)"
        )
    trainer, step = adapter.trainer, Step()
    loss_of, metrics_of, weights = trainer.compute_loss, trainer.compute_metrics, None

    def compute_loss(x: Any, y: Any, y_pred: Any, sample_weight: Any, **mode: Any) -> tf.Tensor:
        nonlocal weights
        step.predicted, (step.labels, weights) = y_pred, batch.targets(y_pred)
        step.loss = loss_of(x, step.labels, y_pred, weights, **mode)
        return step.loss if differentiates or step.loss is None else tf.stop_gradient(step.loss)

    def compute_metrics(x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        return metrics_of(x, step.labels, y_pred, weights)

    wrappers = {"compute_loss": compute_loss, "compute_metrics": compute_metrics}
    recorder = {} if applies else {"optimizer": _Recorder(adapter.optimizer, step)}
    caller = f"Keras's own {preprocessing.STEPS[form.method]}"
    with expecting_calls(trainer, wrappers, caller), with_attributes(trainer, recorder):
        step.logs = function(pack(batch.x, batch.y))
    return step


def step_function(adapter: KerasAdapter, method: str) -> Callable[[Any], Any]:
    """The model's step. A ``tf.function`` is unwrapped, since no collective fits inside a call."""
    step = getattr(adapter.trainer, preprocessing.STEPS[method])
    if hasattr(step, "python_function"):
        return with_autograph(step.python_function)
    # In tf-keras, layers run under AutoGraph. In Keras 3 they do not.
    return with_autograph(step, only_layers=True) if adapter.package == "tf_keras" else step


def has_own_logs(adapter: KerasAdapter, method: str) -> bool:
    """Whether code of the user's decides what the step returns."""
    return bool(adapter.overrider(preprocessing.STEPS[method], "compute_metrics"))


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
        if used.isdisjoint(map(key_of, metric.variables))
    }
    if (results := adapter.metric_results()).keys() == logs.keys():
        logs = {name: logs[name] if name in unused else results[name] for name in logs}
    return flat_logs(logs)
