"""Builds a Keras model's training step, its validation and its prediction on a dataset's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.arguments import number, whole
from tfspark.data.placeholders import Placeholders
from tfspark.data.spec import Layout
from tfspark.errors import ShapeError, TrainingError
from tfspark.lint.refusals import refusal
from tfspark.optim.validation import OutputMethod, ValidationMethod
from tfspark.optim.zoo_optimizer import mark
from tfspark.program import describe, train_op
from tfspark.program.averaging import analyse_scaled
from tfspark.program.keras import matching, tallies
from tfspark.program.keras.flavours import Flavour
from tfspark.program.keras.tracing import Trace, Workbench
from tfspark.program.model import Checks, Gradients, Model, OwnStep, Tallied


@dataclass(frozen=True, eq=False)
class Pass:
    """One run of the model over a batch, in the workbench's graph."""

    predicted: Any
    labels: Any
    loss: tf.Tensor
    tallied: Tallied | None
    gradients: list[Any]  # one for each of ``trainable_weights``, in training
    effects: list[tf.Operation]


class Translation:
    def __init__(
        self,
        flavour: Flavour,
        layout: Layout,
        rows: int | None = None,
        sample_weight: str | None = None,
    ) -> None:
        """``rows`` fixes the leading size."""
        self.flavour, self.bench, self._layout = flavour, Workbench(flavour), layout
        self._roles = matching.roles_in(layout, flavour.model, sample_weight)
        self._results: tuple[tf.Tensor, Mapping[str, tf.Tensor]] | None = None
        with self.bench.graph.as_default():
            self.inputs = Placeholders(layout.specs, rows).inputs

    @property
    def features(self) -> dict[str, tf.Tensor]:
        """The placeholders that a prediction takes, by the dataset's names for them."""
        names = matching.names_in(self._roles.features)
        pairs = zip(self._layout.specs, self.inputs, strict=True)
        return {spec.name: tensor for spec, tensor in pairs if spec.name in names}

    def prediction(self) -> Any:
        def predict(*inputs: tf.Tensor) -> Any:
            return self.flavour.forward(self._features(self._by_name(inputs)), training=False)

        self._refuse_override("predict_step")
        with _shape_errors():
            trace = Trace.of(predict, self.inputs)
        graph_def = tallies.without_metric_state(self.flavour, trace)
        return self.bench.inline(trace, self.inputs, "prediction", graph_def).results

    def checks(self, methods: Any, prefix: str = "") -> Checks:
        """The compiled metrics, the validation ``methods`` and the loss."""
        self._refuse_override("test_step")
        run = self._pass("validation", training=False)
        methods = describe.listed(methods)
        if not all(isinstance(method, ValidationMethod) for method in methods):
            raise TypeError(
                "metrics takes tfspark's validation methods, such as Top5Accuracy(); give Keras's "
                "own to model.compile"
            )
        compares = any(isinstance(method, OutputMethod) for method in methods)
        outputs, labels = (run.predicted, run.labels) if compares else (None, None)
        ours = describe.validation(self.bench.graph, run.loss, outputs, labels, methods, None)
        tallied = run.tallied
        if tallied is not None:
            named = {prefix + name: result for name, result in tallied.results.items()}
            tallied = replace(tallied, results=named)
        loss = f"{prefix}loss"
        metrics = dict.fromkeys(tallied.results if tallied else ()) | ours.metrics | {loss: None}
        return Checks(metrics, {**ours.means, loss: run.loss}, ours.outputs, ours.labels, tallied)

    def training(
        self, checks: Checks, class_weight: Mapping[int, float] | None, own_optimizer: bool
    ) -> Model:
        """Without ``own_optimizer``, an optim method is to apply the gradients."""
        flavour = self.flavour
        self._refuse_override("train_step")
        if own_optimizer and "LossScale" in type(flavour.optimizer).__name__:
            raise TrainingError(
                "a LossScaleOptimizer skips steps that overflow, where tfspark stops; use "
                "mixed_bfloat16, or compile with auto_scale_loss=False"
            )
        run = self._pass("training", True, _class_weights(class_weight), own_optimizer)
        pairs = zip(flavour.model.trainable_weights, run.gradients, strict=True)
        trained = [(variable, gradient) for variable, gradient in pairs if gradient is not None]
        if not trained:
            raise TrainingError(
                "no trainable weight gets a gradient from the loss, so there is nothing to train; "
                "look for trainable=False or stop_gradient"
            )
        gradients = {self.bench.name_of(flavour.plain(v)): gradient for v, gradient in trained}
        step = self._step([v for v, _ in trained], gradients) if own_optimizer else None
        names = (variable.op.name for variable in self.bench.graph.get_collection("variables"))
        return Model(
            loss=run.loss,
            inputs=self.inputs,
            updates=run.effects,
            gradients=gradients,
            checks=checks,
            own_step=step,
            tallied=run.tallied,
            seeds={name for name in names if "seed_generator_state" in name},
            analysis=analyse_scaled,
        )

    def _pass(
        self,
        name: str,
        training: bool,
        class_weight: Mapping[int, float] | None = None,
        scales: bool = False,
    ) -> Pass:
        flavour, roles = self.flavour, self._roles
        if not flavour.is_compiled:
            raise ValueError("the model is not compiled; call model.compile(optimizer, loss) first")
        if roles.labels is None and getattr(flavour.model, "loss", None):
            raise ValueError(
                "the model's loss needs labels, but the dataset has only the features "
                f"{[spec.name for spec in self._layout.specs]}"
            )

        def run(*inputs: tf.Tensor) -> list[Any]:
            tensors = self._by_name(inputs)
            x = self._features(tensors)
            with tf.GradientTape(watch_accessed_variables=training) as tape:
                predicted = flavour.forward(x, training)
                y = matching.labels_for(flavour.model, roles.labels, predicted, tensors)
                weights = matching.labels_for(flavour.model, roles.weights, predicted, tensors)
                if class_weight:
                    weights = _by_class(class_weight, y, weights)
                loss = flavour.loss(x, y, predicted, weights, training)
                target = flavour.scaled(loss) if scales else loss
            variables = list(map(flavour.plain, flavour.model.trainable_weights))
            gradients = tape.gradient(target, variables) if training else []
            flavour.update_metrics(x, y, predicted, weights)
            return [predicted, y, loss, gradients]

        with _shape_errors():
            traced = Trace.of(run, self.inputs)
        trace = Trace(traced.graph, [*traced.results, tallies.addends(flavour, traced)])
        graph_def = tallies.without_metric_state(flavour, trace)
        inlined = self.bench.inline(trace, self.inputs, name, graph_def)
        predicted, labels, loss, gradients, added = inlined.results
        self._results = feed, results = self._results or tallies.results(self.bench)
        tallied = None
        if results:
            with self.bench.graph.as_default():
                sums = tallies.batch_sums(flavour, added, tf.shape(self.inputs[0])[0])
            tallied = Tallied(sums, feed, results)
        return Pass(predicted, labels, loss, tallied, gradients, inlined.effects)

    def _step(self, variables: Sequence[Any], gradients: Gradients) -> OwnStep:
        with self.bench.graph.as_default():
            marks = {name: mark(gradient) for name, gradient in gradients.items()}
        parts = [
            part
            for own in marks.values()
            for part in ([own] if isinstance(own, tf.Tensor) else [own.values, own.indices])
        ]

        def apply(*inputs: tf.Tensor) -> tf.Tensor | None:
            given = iter(inputs)
            totals = [
                next(given)
                if isinstance(own, tf.Tensor)
                else tf.IndexedSlices(next(given), next(given), tf.constant(list(variable.shape)))
                for own, variable in zip(marks.values(), variables, strict=True)
            ]
            rate = self.flavour.rate()
            self.flavour.apply(totals, variables)
            return rate

        inlined = self.bench.inline(Trace.of(apply, parts), parts, "optimizer_step")
        return train_op.split(inlined.effects, marks, self.inputs, inlined.results)[0]

    def _by_name(self, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        """As ``fit`` does, this narrows doubles, unless the model computes in them."""
        narrows = "64" not in str(self.flavour.model.compute_dtype)
        return {
            spec.name: tf.cast(own, tf.float32) if narrows and own.dtype == tf.float64 else own
            for spec, own in zip(self._layout.specs, inputs, strict=True)
        }

    def _features(self, tensors: Mapping[str, tf.Tensor]) -> Any:
        return matching.features_for(self.flavour.model, self._roles.features, tensors)

    def _refuse_override(self, method: str) -> None:
        if owner := self.flavour.overrides(method):
            raise TrainingError(
                f"{owner} overrides {method}, which tfspark does not call; move that logic into "
                "call, compute_loss or compute_metrics"
            )


@contextlib.contextmanager
def _shape_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (finding := refusal(error, "make the dataset's shapes and the model's agree")) is None:
            raise
        raise ShapeError([finding]) from None


def _class_weights(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"class_weight must be a dict of weights by class, not {given!r:.60}")
    return {
        whole("each class in class_weight", label): number("each class_weight", weight, least=0)
        for label, weight in (given or {}).items()
    }


def _by_class(class_weight: Mapping[int, float], labels: Any, weights: Any) -> tf.Tensor:
    """As in Keras, labels are ids or one-hot, and a class that is not listed weighs 1."""
    if len(tf.nest.flatten(labels)) != 1:
        raise ValueError("class_weight needs a model with one output; use sample weights instead")
    (labels,) = tf.nest.flatten(labels)
    if labels.shape.rank > 1:
        is_id = labels.shape.as_list()[-1] == 1
        labels = labels[..., 0] if is_id else tf.argmax(labels, -1)
    ids = tf.round(tf.cast(labels, tf.float32))[..., None]
    is_class = tf.cast(tf.equal(ids, list(map(float, class_weight))), tf.float32)
    own = tf.reduce_sum(is_class * list(class_weight.values()), -1) + (
        1 - tf.reduce_sum(is_class, -1)
    )
    if weights is None:
        return own
    return own * tf.reshape(tf.cast(tf.nest.flatten(weights)[0], tf.float32), tf.shape(own))
