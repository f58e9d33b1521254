"""One interface to models of Keras 3 and of tf-keras."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import EagerValues, is_seed
from tfspark.frontends.keras import optimizers
from tfspark.frontends.keras.patching import keras_has_changed, private, with_attributes


def adapter_for(model: Any) -> KerasAdapter:
    """Choose the adapter. This imports neither Keras: the model's own is already imported."""
    keras, legacy = sys.modules.get("keras"), sys.modules.get("tf_keras")
    if legacy is not None and isinstance(model, legacy.Model):
        is_v1 = any(kind.__module__.endswith(".training_v1") for kind in type(model).__mro__)
        return _graph_mode_adapter()(model) if is_v1 else TfKerasAdapter(model)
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


@cache
def _graph_mode_adapter() -> type[KerasAdapter]:
    """Load one file of ``compat`` without importing that package.

    The import would turn eager mode off for the whole process, although a model may be in graph
    mode only within its ``tf.Graph``.
    """
    package: Any = importlib.util.find_spec("tfspark.compat")
    name = f"{package.name}.graph_mode_keras"
    spec: Any = PathFinder.find_spec(name, package.submodule_search_locations)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.GraphModeAdapter


class KerasAdapter(EagerValues):
    """Finds a Keras model's parts, and reads and writes its ``tf.Variable``s."""

    package: str
    is_eager = True
    #: Whether ``fit`` compares every output with the one label that it is given.
    shares_label = False

    def __init__(self, model: Any) -> None:
        self.model = model
        #: The object with the steps, ``compute_loss``, ``compute_metrics`` and the optimizer.
        self.trainer = model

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

    def metrics(self) -> list[Any]:
        return self.model.metrics

    def leaf_metrics(self) -> list[Any]:
        """``metrics``, with each container replaced by its members."""
        return [each for top in self.metrics() for each in getattr(top, "metrics", None) or [top]]

    def metric_results(self) -> dict[str, tf.Tensor]:
        return self.model.get_metrics_result()

    def renamed_metrics(self) -> dict[str, Any]:
        """The metrics under the names that tfspark reports, if Keras may give them others."""
        return {}

    def loss_tracker(self) -> Any:
        """Keras's own metric for the step's loss, if it has one that weights batches by size."""
        raise NotImplementedError

    def mean_of(self, loss: tf.Tensor | None) -> Any:
        """The metric that is just the mean of the stock step's loss over the records, if any."""
        return None if loss is None or loss.shape.rank else self.loss_tracker()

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
        epoch = private(self.model, "_initial_epoch")
        self.model._initial_epoch = None
        return epoch or 0

    def layers(self) -> list[Any]:
        """All layers. Uses a private Keras API, because ``model.layers`` omits nested ones."""
        return list(private(self.model, "_flatten_layers")())


class Keras3Adapter(KerasAdapter):
    """Uses private Keras APIs: no public one tells the loss trackers from the user's metrics."""

    package = "keras"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        held: list[Any] = [getattr(layer, "seed_generator", None) for layer in self.layers()]
        kind = sys.modules["keras"].random.SeedGenerator
        if not all(is_seed(each.state) for each in held if type(each) is kind):
            raise keras_has_changed("the state of a SeedGenerator has another name")

    @property
    def is_compiled(self) -> bool:
        return self.model.compiled

    def loss_tracker(self) -> Any:
        return private(self.model, "_loss_tracker") if self.is_compiled else None

    @contextlib.contextmanager
    def weighting_output_losses(self, rows: Callable[[], tf.Tensor]) -> Iterator[None]:
        """Keras 3 counts 1 for a batch of unknown size. It makes the trackers in the first call."""
        losses: Any = private(self.model, "_compile_loss") if self.is_compiled else None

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
            if losses is not None and any("update_state" not in vars(m) for m in losses.metrics):
                raise keras_has_changed("the compiled loss makes its trackers outside build")


class TfKerasAdapter(KerasAdapter):
    """Uses private tf-keras APIs for the loss tracker, the compiled flags and a backup's epoch."""

    package = "tf_keras"
    shares_label = True

    def loss_tracker(self) -> Any:
        """Without labels, tf-keras does not know a batch's size."""
        is_stock = self.loss and not self.overrider("compute_loss")
        return private(self.model.compiled_loss, "_total_loss_mean") if is_stock else None

    def changed_flag(self) -> str | None:
        compiled = private(self.model, "_compiled_trainable_state").items()
        return next((layer.name for layer, flag in compiled if layer.trainable != flag), None)

    def restored_epoch(self, steps: int) -> int:
        state = private(self.model, "_training_state")
        if state is None:
            return 0
        return int(state.maybe_load_initial_counters_from_ckpt(steps, 0, mode="train")[0])


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
