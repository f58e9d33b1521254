"""One interface to models of Keras 3, of tf-keras, and of tf-keras in graph mode."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import EagerValues, plain
from tfspark.frontends.keras import optimizers
from tfspark.frontends.keras.metric_names import by_reported_name
from tfspark.frontends.keras.patching import with_attributes
from tfspark.graph.variable_store import SessionStore


def adapter_for(model: Any) -> KerasAdapter:
    """Choose the adapter. This imports neither Keras: the model's own is already imported."""
    keras, legacy = sys.modules.get("keras"), sys.modules.get("tf_keras")
    if legacy is not None and isinstance(model, legacy.Model):
        return GraphModeAdapter(model) if _is_v1(model) else TfKerasAdapter(model)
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
    return Keras3Adapter(model)


def _is_v1(model: Any) -> bool:
    return any(kind.__module__.endswith(".training_v1") for kind in type(model).__mro__)


class KerasAdapter(EagerValues):
    """Finds a Keras model's parts, and reads and writes its ``tf.Variable``s."""

    package: str
    is_eager = True
    #: Whether ``fit`` compares every output with the one label that it is given.
    shares_label = False

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def optimizer(self) -> Any:
        return getattr(self.model, "optimizer", None)

    @property
    def is_compiled(self) -> bool:
        return self.optimizer is not None

    @property
    def loss(self) -> Any:
        """What ``compile`` was given, if it was called."""
        return getattr(self.model, "loss", None)

    @property
    def trainer(self) -> Any:
        """The object with the steps, ``compute_loss``, ``compute_metrics`` and the optimizer."""
        return self.model

    def metrics(self) -> list[Any]:
        return self.model.metrics

    def leaf_metrics(self) -> list[Any]:
        """``metrics``, with each container replaced by its members."""
        return [each for top in self.metrics() for each in getattr(top, "metrics", None) or [top]]

    def metric_results(self) -> dict[str, tf.Tensor]:
        return self.model.get_metrics_result()

    def loss_tracker(self) -> Any:
        """Keras's own metric for the step's loss, if it has one that weights batches by size."""
        raise NotImplementedError

    def reset_metrics(self) -> None:
        self.model.reset_metrics()

    @contextlib.contextmanager
    def weighting_output_losses(self, rows: Callable[[], tf.Tensor]) -> Iterator[None]:
        """Have the logged loss of each output count a batch by its ``rows``."""
        yield

    def changed_flag(self) -> str | None:
        """A layer whose ``trainable`` flag ``fit`` would ignore, as it changed after compile."""
        return None

    def overrider(self, *names: str, skipped: type | None = None) -> str | None:
        """The name of a class of the user's that overrides one of the model's methods."""
        for name in names:
            classes = (kind for kind in type(self.model).__mro__ if name in vars(kind))
            owner = next((kind for kind in classes if kind is not skipped), None)
            if owner is not None and self.is_custom(owner):
                return owner.__name__
        return type(self.model).__name__ if vars(self.model).keys() & names else None

    def is_custom(self, code: Any) -> bool:
        """Whether a class, a function or an object is not Keras's own."""
        return getattr(code, "__module__", self.package).partition(".")[0] != self.package

    def has_custom_loss(self) -> bool:
        return any(map(self.is_custom, tf.nest.flatten(self.loss)))

    def rate(self) -> tf.Tensor | None:
        return optimizers.learning_rate(self.optimizer)

    def optimizer_variables(self, idle: Sequence[Any] = ()) -> list[Any]:
        return optimizers.state_of(self.optimizer, idle)

    def other_optimizers(self) -> list[tuple[str, Any]]:
        """The optimizers that layers keep for an overridden step, with their attributes' names."""
        found = {
            id(each): (name, each)
            for layer in self.layers()
            for name, value in vars(layer).items()
            for each in _members(value)
            if hasattr(type(each), "apply_gradients") and each is not self.optimizer
        }
        return list(found.values())

    def restored_epoch(self, steps: int) -> int:
        """The epoch from which ``BackupAndRestore`` resumes, which Keras keeps privately."""
        epoch = getattr(self.model, "_initial_epoch", None)
        self.model._initial_epoch = None
        return epoch or 0

    def plain(self, variable: Any) -> tf.Variable:
        """Unwrap a Keras variable."""
        return plain(variable)

    def path(self, variable: Any) -> str:
        return variable.name.partition(":")[0]

    def layers(self) -> list[Any]:
        """All layers. Uses a private Keras API, because ``model.layers`` omits nested ones."""
        return list(self.model._flatten_layers())


class Keras3Adapter(KerasAdapter):
    """Uses private Keras APIs: no public one tells the loss trackers from the user's metrics."""

    package = "keras"

    @property
    def is_compiled(self) -> bool:
        return self.model.compiled

    def loss_tracker(self) -> Any:
        return self.model._loss_tracker if self.is_compiled else None

    @contextlib.contextmanager
    def weighting_output_losses(self, rows: Callable[[], tf.Tensor]) -> Iterator[None]:
        """Keras 3 counts 1 for a batch of unknown size. It makes the trackers in the first call."""

        losses: Any = self.model._compile_loss if self.is_compiled else None

        def update(own: Any, loss: tf.Tensor, sample_weight: Any = None) -> None:
            own(loss, sample_weight=rows())

        def replace_updates() -> None:
            for tracker in losses.metrics:
                own = partial(update, tracker.update_state)
                stack.enter_context(with_attributes(tracker, {"update_state": own}))

        def build(*arguments: Any) -> None:
            type(losses).build(losses, *arguments)
            replace_updates()

        with contextlib.ExitStack() as stack:
            if losses is not None:
                stack.enter_context(with_attributes(losses, {"build": build}))
                replace_updates()
            yield

    def path(self, variable: Any) -> str:
        return getattr(variable, "path", None) or super().path(variable)


class TfKerasAdapter(KerasAdapter):
    """Uses private tf-keras APIs for the loss tracker, the compiled flags and a backup's epoch."""

    package = "tf_keras"
    shares_label = True

    def loss_tracker(self) -> Any:
        """Without labels, tf-keras does not know a batch's size."""
        is_stock = self.loss and not self.overrider("compute_loss")
        return self.model.compiled_loss._total_loss_mean if is_stock else None

    def changed_flag(self) -> str | None:
        compiled = self.model._compiled_trainable_state.items()
        return next((layer.name for layer, flag in compiled if layer.trainable != flag), None)

    def restored_epoch(self, steps: int) -> int:
        state = getattr(self.model, "_training_state", None)
        if state is None:
            return 0
        return int(state.maybe_load_initial_counters_from_ckpt(steps, 0, mode="train")[0])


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
        names = (variable.op.name for variable in variables)
        SessionStore(self._session()).write(dict(zip(names, values, strict=True)))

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


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
