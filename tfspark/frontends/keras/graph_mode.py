"""The adapter for a tf-keras model that was built in graph mode, as a TF 1 script's is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.frontends.keras.adapters import TfKerasAdapter
from tfspark.frontends.keras.metric_names import by_reported_name
from tfspark.graph.variable_store import SessionStore


class GraphModeAdapter(TfKerasAdapter):
    """Adapts the model that a TF 1 script makes, whose weights are in Keras's session.

    This whole class uses private tf-keras APIs. Such a model has no steps, so this class has them,
    and the eager model's loss and metric containers stand in. They get the metrics that ``compile``
    made, which have the same meanings as in ``model.evaluate``.
    """

    is_eager = shares_label = False

    def __init__(self, model: Any) -> None:
        from tf_keras.src import backend
        from tf_keras.src.engine import compile_utils

        super().__init__(model)
        self._backend, self._containers = backend, compile_utils
        self._graph = tf.get_default_graph()
        self._losses: Any = None
        self._trainer = _GraphModeTrainer(self)
        self._added_losses: list[tf.Tensor] = []  # by the layers, in the last forward pass

    @property
    def trainer(self) -> Any:
        return self._trainer

    def loss_tracker(self) -> Any:
        return self._losses and self._losses._total_loss_mean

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
            make = self._containers.LossesContainer
            self._losses = make(model.loss, model.loss_weights, model.output_names)
        return self._losses(y, predicted, weights, regularization_losses=self._added_losses)

    def update_metrics(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        model = self.model
        plain, weighted = (
            tf.nest.pack_sequence_as(predicted, [list(named.values()) for named in by_output])
            for by_output in (model._per_output_metrics, model._per_output_weighted_metrics)
        )
        make = self._containers.MetricsContainer
        container = make(plain, weighted, model.output_names, from_serialized=True)  # keeps names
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
            named = losses | by_reported_name(self.model)
            return {name: metric.result() for name, metric in named.items()}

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
            return self._backend.get_session()

    def _build(self, x: Any) -> None:
        """Give a model that declares no inputs placeholders of its own graph, as ``fit`` does."""
        model = self.model
        with tf.init_scope():
            model._set_inputs(
                tf.nest.map_structure(
                    lambda each: self._backend.placeholder(
                        [None, *each.shape[1:]], dtype=each.dtype
                    ),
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

    def train_step(self, data: Any) -> None:
        with tf.GradientTape() as tape:
            loss = self.test_step(data, training=True)
        weights = self._adapter.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    def test_step(self, data: Any, training: bool = False) -> tf.Tensor:
        x, y = (*data, None)[:2] if isinstance(data, tuple) else (data, None)
        predicted = self._adapter.forward(x, training)
        loss = self.compute_loss(x, y, predicted, None)
        self.compute_metrics(x, y, predicted, None)
        return loss

    def predict_step(self, data: Any) -> Any:
        return self._adapter.forward(data[0] if isinstance(data, tuple) else data, training=False)
