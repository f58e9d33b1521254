"""One way to drive a model of Keras 3, of tf-keras, and of tf-keras in graph mode."""

from __future__ import annotations

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.program.home import SessionHome


def flavour_of(model: Any) -> Flavour:
    """Neither package is imported here: a model's own has been already."""
    keras, legacy = sys.modules.get("keras"), sys.modules.get("tf_keras")
    if legacy is not None and isinstance(model, legacy.Model):
        return GraphModeKeras(model) if _is_v1(model) else TfKeras(model)
    if keras is None or not isinstance(model, keras.Model):
        raise TypeError(f"expected a Keras model, not a {type(model).__name__}")
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Keras is running on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )
    if not tf.executing_eagerly():
        raise ValueError(
            "Keras 3 cannot read its weights in graph mode, which dataset.tensors, "
            "disable_eager_execution() and tfspark.compat switch to; use none of them in this "
            "process, or build the model with tf_keras"
        )
    return Keras3(model)


def _is_v1(model: Any) -> bool:
    return any(kind.__module__.endswith(".training_v1") for kind in type(model).__mro__)


class Flavour(ABC):
    """Variables are TensorFlow's, not Keras 3's wrappers."""

    package: str

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def optimizer(self) -> Any:
        return getattr(self.model, "optimizer", None)

    @property
    def is_compiled(self) -> bool:
        return self.optimizer is not None

    def overrides(self, method: str) -> str | None:
        """The user's class that defines ``method``, if one does."""
        owner = next((kind for kind in type(self.model).__mro__ if method in vars(kind)), None)
        if owner is None or owner.__module__.partition(".")[0] == self.package:
            return None
        return owner.__name__

    def forward(self, x: Any, training: bool) -> Any:
        return self.model(x, **_accepted(self.model.call, training=training))

    def loss(self, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        compute = self.model.compute_loss
        return compute(x, y, predicted, weights, **_accepted(compute, training=training))

    def update_metrics(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        self.model.compute_metrics(x, y, predicted, weights)

    def metrics(self) -> list[Any]:
        return self.model.metrics

    def metric_results(self) -> dict[str, tf.Tensor]:
        return self.model.get_metrics_result()

    def loss_trackers(self) -> list[Any]:
        """The metrics that average each output's loss over batches, whatever their sizes."""
        return []

    def scaled(self, loss: tf.Tensor) -> tf.Tensor:
        return loss

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """``variables`` are among ``model.trainable_weights``."""
        self.optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    @abstractmethod
    def rate(self) -> tf.Tensor | None:
        """The learning rate of the next step."""

    def optimizer_variables(self) -> list[Any]:
        variables = getattr(self.optimizer, "variables", [])
        return list(variables() if callable(variables) else variables)

    def plain(self, variable: Any) -> tf.Variable:
        return variable

    def path(self, variable: Any) -> str:
        return variable.name.partition(":")[0]

    def layers(self) -> list[Any]:
        """Private: ``layers`` leaves out those inside other layers."""
        return list(self.model._flatten_layers())

    def evaluate(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(tensor.numpy()) for tensor in tensors]

    def assign(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)

    def table(self, handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[np.ndarray]:
        export = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
        return self.evaluate(export)


class Keras3(Flavour):
    package = "keras"

    @property
    def is_compiled(self) -> bool:
        return self.model.compiled

    def loss_trackers(self) -> list[Any]:
        """Private: nothing public tells them from the user's own ``Mean`` metrics."""
        losses = self.model._compile_loss
        return [] if losses is None else losses.metrics

    def scaled(self, loss: tf.Tensor) -> tf.Tensor:
        return self.optimizer.scale_loss(loss)

    def rate(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.optimizer.learning_rate)

    def plain(self, variable: Any) -> tf.Variable:
        return variable if isinstance(variable, tf.Variable) else variable.value

    def path(self, variable: Any) -> str:
        return getattr(variable, "path", None) or super().path(variable)


class TfKeras(Flavour):
    package = "tf_keras"

    def rate(self) -> tf.Tensor | None:
        """Private: for a schedule, ``learning_rate`` is that of the last step, or the schedule."""
        rate = getattr(self.optimizer, "_learning_rate", None)
        if rate is None:
            rate = getattr(self.optimizer, "learning_rate", None)
        if callable(rate):
            rate = rate(self.optimizer.iterations) if hasattr(rate, "get_config") else rate()
        return None if rate is None else tf.convert_to_tensor(rate)

    def forward(self, x: Any, training: bool) -> Any:
        return self.model(x, training=training)  # it passes that on only where it is wanted


class GraphModeKeras(TfKeras):
    """The kind of model that a TF 1 script makes. Its weights are in Keras's session.

    Private: it has no ``compute_loss``, so the containers of the eager kind stand in.
    """

    def __init__(self, model: Any) -> None:
        from tf_keras.src import backend
        from tf_keras.src.engine import compile_utils

        super().__init__(model)
        self._backend, self._graph = backend, tf.get_default_graph()
        if self.is_compiled:
            names = model.output_names
            self._losses = compile_utils.LossesContainer(model.loss, model.loss_weights, names)
            self._metrics = compile_utils.MetricsContainer(
                model._compile_metrics, model._compile_weighted_metrics, names
            )

    def optimizer_variables(self) -> list[Any]:
        wrapped = getattr(self.optimizer, "optimizer", None)  # one of ``tf.train``
        if wrapped is None:
            return super().optimizer_variables()
        with self._graph.as_default():
            return [self.optimizer.iterations, *wrapped.variables()]

    def loss(self, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        own = [loss for loss in self.model.losses if loss.graph is tf.get_default_graph()]
        return self._losses(y, predicted, weights, regularization_losses=own)

    def update_metrics(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        self._metrics.update_state(y, predicted, weights)

    def metrics(self) -> list[Any]:
        return [*self._losses.metrics, *self._metrics.metrics] if self.is_compiled else []

    def metric_results(self) -> dict[str, tf.Tensor]:
        return {metric.name: metric.result() for metric in self.metrics()}

    def evaluate(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        return list(map(np.asarray, self._session().run(list(tensors))))

    def assign(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        names = (variable.op.name for variable in variables)
        SessionHome(self._session()).write(dict(zip(names, values, strict=True)))

    def table(self, handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[np.ndarray]:
        return list(SessionHome(self._session()).table(handle.op.name))

    def _session(self) -> tf.Session:
        """Keras initialises the variables that are new to it."""
        with self._graph.as_default():
            return self._backend.get_session()


def _accepted(function: Any, **keywords: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}
