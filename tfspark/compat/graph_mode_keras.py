"""The adapter for a tf-keras model that was built in graph mode, as a TF 1 script's is.

``adapter_for`` loads this file without its package, so it must import nothing else of ``compat``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tf_keras.src import backend
from tf_keras.src.engine.compile_utils import LossesContainer, MetricsContainer
from tf_keras.src.utils.generic_utils import to_snake_case

from tfspark.frontends.keras.adapters import TfKerasAdapter
from tfspark.frontends.keras.patching import private
from tfspark.graph.variable_store import SessionStore


class GraphModeAdapter(TfKerasAdapter):
    """Adapts the model that a TF 1 script makes, whose weights are in Keras's session.

    This whole class uses private tf-keras APIs. Such a model has no steps, so this class has them,
    and the eager model's loss and metric containers stand in. They get the metrics that ``compile``
    made, which have the same meanings as in ``model.evaluate``.
    """

    is_eager = shares_label = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._graph = tf.get_default_graph()
        self._losses: Any = None
        self.trainer = _GraphModeTrainer(self)
        self._added_losses: list[tf.Tensor] = []  # by the layers, in the last forward pass

    def overrider(self, *names: str, skipped: type | None = None) -> str | None:
        """Graph-mode Keras never calls ``compute_loss`` or ``compute_metrics``."""
        called = (name for name in names if name not in ("compute_loss", "compute_metrics"))
        return super().overrider(*called, skipped=skipped)

    def loss_tracker(self) -> Any:
        return self._losses and private(self._losses, "_total_loss_mean")

    def optimizer_variables(self, idle: Sequence[Any] = ()) -> list[Any]:
        wrapped = getattr(self.optimizer, "optimizer", None)  # one of ``tf.train``
        if wrapped is None:
            return super().optimizer_variables()
        with self._graph.as_default():
            return [self.optimizer.iterations, *wrapped.variables()]

    def forward(self, x: Any, training: bool) -> Any:
        if not self.model.inputs:
            self._build(x)
        with self._restoring_model():
            predicted = self.model(x, training=training)
            graph = tf.get_default_graph()
            self._added_losses = [loss for loss in self.model.losses if loss.graph is graph]
        return predicted

    def compute_loss(self, x: Any, y: Any, predicted: Any, weights: Any) -> tf.Tensor:
        model = self.model
        if self._losses is None:
            self._losses = LossesContainer(model.loss, model.loss_weights, model.output_names)
        return self._losses(y, predicted, weights, regularization_losses=self._added_losses)

    def update_metrics(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        model = self.model
        plain, weighted = (
            tf.nest.pack_sequence_as(predicted, [list(named.values()) for named in by_output])
            for by_output in (model._per_output_metrics, model._per_output_weighted_metrics)
        )
        # As ``from_serialized``, the container keeps the metrics' names.
        container = MetricsContainer(plain, weighted, model.output_names, from_serialized=True)
        with self._restoring_model():
            container.update_state(y, predicted, weights)

    def metrics(self) -> list[Any]:
        return [*(self._losses.metrics if self._losses else ()), *self.model.metrics]

    def reset_metrics(self) -> None:
        for variable in (each for metric in self.metrics() for each in metric.variables):
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def metric_results(self) -> dict[str, tf.Tensor]:
        with self._restoring_model():
            losses = {each.name: each for each in (self._losses.metrics if self._losses else ())}
            named = losses | self.renamed_metrics()
            return {name: metric.result() for name, metric in named.items()}

    def renamed_metrics(self) -> dict[str, Any]:
        """Graph-mode Keras renames what ``compile`` was given: ``"accuracy"`` becomes ``acc``."""
        model, named = self.model, dict[str, Any]()
        outputs = model.output_names if hasattr(model, "_per_output_metrics") else ()
        for number, output in enumerate(outputs):
            prefix = f"{output}_" if len(outputs) > 1 else ""
            for given, made in (
                (model._compile_metrics, model._per_output_metrics[number]),
                (model._compile_weighted_metrics, model._per_output_weighted_metrics[number]),
            ):
                given = _of_output(given or [], number, output)
                if len(given) != len(made):  # Keras merged two spellings, so its own names stand
                    continue
                for each, metric in zip(given, made.values(), strict=True):
                    name = _eager_name(each, metric)
                    name = prefix + (f"weighted_{name}" if prefix + name in named else name)
                    named[metric.name if metric is each else name] = metric
        compiled = set(map(id, named.values()))
        return named | {
            metric.name: metric for metric in model.metrics if id(metric) not in compiled
        }

    def evaluate(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        return list(map(np.asarray, self._session().run(list(tensors))))

    def assign(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        SessionStore(self._session()).assign(variables, values)

    def view(self, variable: tf.Variable, is_exclusive: bool) -> None:
        return None

    def table(self, handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[np.ndarray]:
        return list(SessionStore(self._session()).table(handle.op.name))

    def _session(self) -> tf.Session:
        """Return Keras's session. The call also initializes any new variables."""
        with self._graph.as_default():
            return backend.get_session()

    def _build(self, x: Any) -> None:
        """Give a model that declares no inputs placeholders of its own graph, as ``fit`` does."""
        model = self.model
        with tf.init_scope():
            model._set_inputs(
                tf.nest.map_structure(
                    lambda each: backend.placeholder([None, *each.shape[1:]], dtype=each.dtype),
                    x,
                )
            )
            if self.is_compiled:
                model._compile_from_inputs([], None, None, None)

    @contextlib.contextmanager
    def _restoring_model(self) -> Iterator[None]:
        """Undo what a trace leaves on layers and metrics, which a later ``fit`` would run."""
        metrics = self.model.metrics
        lists = [
            (kept, len(kept))
            for layer in (*self.layers(), *metrics)
            for kept in (layer._losses, layer._updates)
        ]
        results = [(each, each._call_result) for each in metrics if hasattr(each, "_call_result")]
        try:
            yield
        finally:
            for kept, length in lists:
                del kept[length:]
            for metric, result in results:
                metric._call_result = result


class _GraphModeTrainer:
    def __init__(self, adapter: GraphModeAdapter) -> None:
        self._adapter, self.optimizer = adapter, adapter.optimizer
        self.compute_loss, self.compute_metrics = adapter.compute_loss, adapter.update_metrics

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = self.test_step(data, training=True)
        weights = self._adapter.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return self._adapter.metric_results()

    def test_step(self, data: Any, training: bool = False) -> tf.Tensor:
        x, y = (*data, None)[:2] if isinstance(data, tuple) else (data, None)
        predicted = self._adapter.forward(x, training)
        loss = self.compute_loss(x, y, predicted, None)
        self.compute_metrics(x, y, predicted, None)
        return loss

    def predict_step(self, data: Any) -> Any:
        return self._adapter.forward(data[0] if isinstance(data, tuple) else data, training=False)


def _eager_name(given: Any, metric: Any) -> str:
    if not isinstance(given, str):
        return getattr(given, "name", None) or given.__name__
    kind = type(metric).__name__  # the string names either a function or a class
    return given if kind == "MeanMetricWrapper" else to_snake_case(kind)


def _of_output(given: Any, number: int, output: str) -> list[Any]:
    """``compile`` takes a dict by output, a list for each output, or one list for all."""
    if isinstance(given, Mapping):
        given = given.get(output, [])
    elif any(isinstance(each, list) for each in given):
        given = given[number]
    return list(given) if isinstance(given, list) else [given]
