"""Traces a model's own ``train_step`` or ``test_step``, and notes what the graph does not show.

That is the loss that it differentiates, the calls of Keras's losses, and the layer behind each op.
Nothing is executed, no gradient is built, and the optimizer is left as it is.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf

from tfspark.lint.graph.gradients import variables_among, zero_gradients
from tfspark.lint.keras.losses import LossCall
from tfspark.lint.patching import Wrapper, wrapped


class Objective(NamedTuple):
    loss: Any
    trained: list[tf.Variable] | None  # None in an evaluation


class Span(NamedTuple):
    """The call of a layer or a loss, which made the graph's ops from ``start`` up to ``end``."""

    owner: Any
    start: int
    end: int


@dataclass
class TracedStep:
    graph: Any = None
    inputs: Sequence[Any] = ()  # the placeholders for the batch's dense tensors
    objectives: list[Objective] = field(default_factory=list)
    computed: list[Objective] = field(default_factory=list)  # what compute_loss returned
    loss_calls: list[LossCall] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # a call comes before the calls around it
    logs: Any = None
    error: Exception | None = None
    failed_in: list[Any] = field(default_factory=list)  # the layers and losses, innermost first


def trace_step(
    model: Any, keras: ModuleType, method: str, batch: Any, specs: dict[int, tf.TensorSpec]
) -> TracedStep:
    """Traces one step. ``specs`` describes the dense tensors, by their index in the flat batch."""
    traced = TracedStep()
    step = getattr(model, method)
    strategy = model.distribute_strategy

    @tf.autograph.experimental.do_not_convert
    def begin(inputs: Sequence[Any]) -> Any:
        traced.graph, traced.inputs = tf.compat.v1.get_default_graph(), inputs
        traced.objectives, traced.computed, traced.loss_calls, traced.spans = [], [], [], []
        fed = dict(zip(specs, inputs, strict=True))
        leaves = [fed.get(at, leaf) for at, leaf in enumerate(tf.nest.flatten(batch))]
        return tf.nest.pack_sequence_as(batch, leaves)

    def run(*inputs: Any) -> None:
        with tf.variable_creator_scope(_create_at_once):
            traced.logs = strategy.run(step, args=(begin(inputs),))

    with _observing(traced, model, keras), _unbuilt_stay_unshaped(model, keras):
        try:
            # As in fit: tf-keras converts the user's code with AutoGraph, and Keras 3 does not.
            is_legacy = keras.__name__ == "tf_keras"
            function = tf.function(
                run if is_legacy else tf.autograph.experimental.do_not_convert(run)
            )
            function.get_concrete_function(*specs.values())
        except Exception as error:
            traced.error = error
    return traced


@contextlib.contextmanager
def _unbuilt_stay_unshaped(model: Any, keras: ModuleType) -> Iterator[None]:
    """Lets a ``Sequential`` that fails to build be tried again, on another shape.

    Private API: ``_layers``, where Keras 3 keeps the input layer of a build that failed. It then
    refuses every other batch size, and has no public way to remove that layer.
    """
    parts = model._flatten_layers() if keras.__name__ == "keras" else ()
    before = [(part, list(part._layers)) for part in parts if isinstance(part, keras.Sequential)]
    yield
    for part, layers in before:
        if not part.built:
            part._layers = layers


@tf.autograph.experimental.do_not_convert
def _create_at_once(create: Any, **arguments: Any) -> Any:
    """Initialises a new weight now. A trace that fails would leave it without a value for good."""
    is_traced = tf.is_symbolic_tensor(arguments.get("initial_value"))
    with contextlib.nullcontext() if is_traced else tf.init_scope():
        return create(**arguments)


def update_methods(keras: ModuleType) -> list[tuple[type, str]]:
    """Returns the methods by which a package's optimizers change the weights."""
    # Under Keras 3, ``legacy`` holds only classes that refuse to be made.
    legacy = [keras.optimizers.legacy.Optimizer] if keras.__name__ == "tf_keras" else []
    return [
        (optimizer, name)
        for optimizer in (keras.optimizers.Optimizer, *legacy)
        for name in ("apply", "apply_gradients")
        if hasattr(optimizer, name)
    ]


@contextlib.contextmanager
def _observing(traced: TracedStep, model: Any, keras: ModuleType) -> Iterator[None]:
    def gradient(
        original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (variables := variables_among(sources)):
            return original(tape, target, sources, *args, **kwargs)
        traced.objectives += [Objective(loss, variables) for loss in tf.nest.flatten(target)]
        return zero_gradients(sources)

    def compute_loss(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        traced.computed.append(Objective(loss, None))
        return loss

    def call_loss(
        original: Any, loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
    ) -> Any:
        traced.loss_calls.append(LossCall(loss, y_true, y_pred))
        return span(original, loss, y_true, y_pred, *args, **kwargs)

    def span(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = traced.graph.version  # the number of ops so far
        try:
            return original(owner, *args, **kwargs)
        except Exception:
            traced.failed_in.append(owner)
            raise
        finally:
            traced.spans.append(Span(owner, start, traced.graph.version))

    def only_in_trace(hook: Wrapper, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves other threads, which may be training, as they are."""
        graph = tf.compat.v1.get_default_graph()
        while graph is not None and graph is not traced.graph:
            graph = getattr(graph, "outer_graph", None)
        return original(*args, **kwargs) if graph is None else hook(original, *args, **kwargs)

    hooks: list[tuple[Any, str, Wrapper]] = [
        (tf.GradientTape, "gradient", gradient),
        (keras.layers.Layer, "__call__", span),
        (keras.losses.Loss, "__call__", call_loss),
        (type(model), "compute_loss", compute_loss),
    ]
    hooks += [(*method, lambda *args, **kwargs: None) for method in update_methods(keras)]
    with contextlib.ExitStack() as patches:
        for owner, name, hook in hooks:
            replacement = wrapped(getattr(owner, name), partial(only_in_trace, hook))
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield
