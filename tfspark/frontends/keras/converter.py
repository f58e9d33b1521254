"""Builds a Keras model's training step, its validation and its prediction on a dataset's inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import EvalSpec, MetricState, ModelSpec
from tfspark.data.schema import Part, Schema
from tfspark.errors import TrainingError
from tfspark.frontends import tensor_args, validation
from tfspark.frontends.keras import additive_metrics, preprocessing, stateful, steps
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.batches import Form, KerasBatches, check_class_weight, pack
from tfspark.frontends.keras.last_batch import LastBatch
from tfspark.frontends.keras.model_signature import Signature
from tfspark.frontends.keras.tracing import KerasGraphBuilder, patched_layers
from tfspark.frontends.keras.train_step import TrainStepTrace
from tfspark.frontends.keras.unadapted_layers import warn_if_unadapted
from tfspark.graph.tracing import Inlined, Trace
from tfspark.lint.build_errors import shape_errors
from tfspark.log import warn
from tfspark.metrics.methods import Metrics, OutputMethod, ValidationMethod


@dataclass(frozen=True)
class Workers:
    """What a trace for training needs to know about the workers that will run it."""

    have_gpus: bool


class KerasConverter:
    def __init__(
        self,
        adapter: KerasAdapter,
        schema: Schema,
        rows: int | None = None,
        sample_weight: str | None = None,
        workers: Workers | None = None,
        is_dense: bool = False,
    ) -> None:
        """``rows`` fixes the leading size. ``workers`` is None for scoring and export.

        ``is_dense`` says that the graph is fed only one dense tensor for each field.
        """
        self.adapter, self.graph_builder, self._schema = adapter, KerasGraphBuilder(adapter), schema
        self._workers, self._forward_traces = workers, dict[str, Trace]()
        method = "predict" if workers is None else "fit"
        self._batches = KerasBatches(adapter, schema, sample_weight, method)
        #: The variables behind validation's sums. A later trace may build more.
        self.metric_variables: list[tf.Variable] = []
        self.ragged = self._batches.encodings.ragged
        if is_dense:
            self._batches.encodings = replace(self._batches.encodings, sparse=set(), fixed={})
        with self.graph_builder.graph.as_default():
            self._numbered = self._batches.add_placeholders(rows)
        self.inputs = list(self._numbered.values())
        if self._batches.encodings.sparse:
            self._feed_dense_if_needed()

    def spec(self, **parts: Any) -> ModelSpec:
        """A ``ModelSpec`` with these parts of the traced graph."""
        return ModelSpec(inputs=self._numbered, open_store=lambda: self.graph_builder, **parts)

    def features_spec(self, outputs: Any) -> ModelSpec:
        """A ``ModelSpec`` whose inputs are numbered as if the records had only the features."""
        features, specs = self._batches.predicted_from(), self._schema.specs
        numbers = [number for number, spec in enumerate(specs) if spec.name in features]
        fed = {
            part.number(place, len(numbers)): self._numbered[own]
            for part in Part
            for place, number in enumerate(numbers)
            if (own := part.number(number, len(specs))) in self._numbered
        }
        names = [specs[number].name for number in numbers]
        return replace(self.spec(outputs=outputs), inputs=fed, input_names=names)

    def prediction(self, keeps_state: bool = False) -> Any:
        """``keeps_state`` says that one process will see every batch, in order."""
        adapter = self.adapter

        def predict(form: Form, *inputs: tf.Tensor) -> Any:
            batch = self._batches.batch(form, inputs)
            return steps.step_function(adapter, "predict")(pack(batch.x))

        preprocessing.refuse_overrides(adapter, "predict")
        trace = self._trace(predict, "predict")
        inlined, _ = self._inline_inference(trace, "prediction", keeps_state)
        warn_if_unadapted(adapter)
        return _after(inlined.effects, inlined.results)

    def evaluation(self, methods: Any, prefix: str = "") -> EvalSpec:
        """The compiled metrics, the validation ``methods`` and the loss."""
        methods = tensor_args.listed(methods)
        if not all(isinstance(method, ValidationMethod) for method in methods):
            raise TypeError(
                "metrics takes tfspark's validation methods, such as Top5Accuracy(); give Keras's "
                "own to model.compile"
            )
        self._check_model("evaluate")
        if methods and preprocessing.overrides_step(self.adapter, "evaluate"):
            raise ValueError(
                f"the model overrides test_step, so {methods[0].name} has no predictions to score; "
                "update a Keras metric in test_step, and return its result"
            )
        spec = self._evaluation(methods, prefix)
        if self._workers is None:
            warn_if_unadapted(self.adapter)
        return spec

    def training(
        self, evaluation: EvalSpec, class_weight: Mapping[int, float] | None, own_optimizer: bool
    ) -> ModelSpec:
        """The training step. Without ``own_optimizer``, an optim method applies the gradients."""
        builder, class_weight = self.graph_builder, check_class_weight(class_weight)
        self._check_model("fit")
        if own_optimizer:
            self._create_variables()
        step = TrainStepTrace(builder, self._batches, own_optimizer)
        parts = step.inline(self._trace(step.run, "fit", class_weight), self.inputs)
        return self.spec(evaluation=evaluation, seeds=builder.seeds, **parts)

    def signature(self, validates: bool) -> Signature:
        """The signature of the model as it is now. This adds no op to the graph."""
        methods = ("fit", "evaluate")[: 1 + validates]
        return Signature(self.adapter, list(map(self._forward_trace, methods)))

    def _forward_trace(self, method: str) -> Trace:
        if method not in self._forward_traces:
            self._forward_traces[method] = self._trace(self._forward, method)
        return self._forward_traces[method]

    def _forward(self, form: Form, *inputs: tf.Tensor) -> None:
        """The model's step, without the gradients and the update if it is Keras's own."""
        steps.run_step(self._batches, form, inputs, differentiates=False)
        self.adapter.rate()

    def _create_variables(self) -> None:
        """As ``fit`` does first. TensorFlow repeats a trace that creates a variable."""
        adapter = self.adapter
        is_built = getattr(adapter.optimizer, "built", True)  # only Keras 3 says
        if not is_built and not preprocessing.overrides_step(adapter, "fit"):
            self._forward_trace("fit")
            if weights := adapter.model.trainable_weights:
                adapter.optimizer.build(weights)

    def _feed_dense_if_needed(self) -> None:
        """Many layers refuse a sparse tensor, although Keras gives such a model dense arrays."""
        batches, training = self._batches, self._workers is not None

        def forward(form: Form, *inputs: tf.Tensor) -> None:
            self.adapter.model(batches.batch(form, inputs).x, training=training)

        try:
            self._trace(forward, "predict")
        except Exception as error:
            names, batches.encodings.sparse = sorted(batches.encodings.sparse), set()
            self._trace(forward, "predict")  # which raises any error that has another cause
            reason = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())
            warn(
                f"the model fails on a sparse tensor, so each batch of {names} is made dense "
                f"({reason:.200}); to keep it sparse, give it straight to a Dense layer"
            )

    def _check_model(self, method: str) -> None:
        preprocessing.refuse_overrides(self.adapter, method)
        if not self.adapter.is_compiled:
            raise ValueError("the model is not compiled; call model.compile(optimizer, loss) first")

    def _evaluation(self, methods: Sequence[ValidationMethod], prefix: str) -> EvalSpec:
        """The logs of ``test_step``, and the ``methods``."""
        adapter, builder = self.adapter, self.graph_builder
        has_own_logs = steps.has_own_logs(adapter, "evaluate")

        def run(form: Form, *inputs: tf.Tensor) -> list[Any]:
            step = steps.run_step(self._batches, form, inputs)
            logs = steps.reported(adapter, "evaluate", step.logs) if has_own_logs else {}
            is_scored = any(isinstance(method, OutputMethod) for method in methods)
            return [logs, step.loss, [step.predicted, step.labels] if is_scored else [None, None]]

        trace = self._trace(run, "evaluate")
        logs, totals = trace.results[0], additive_metrics.totals(adapter, trace, trace.results[0])
        tracker = adapter.mean_of(trace.results[1])
        addends = additive_metrics.addends(adapter, trace, tracker)
        trace = Trace(trace.graph, [*trace.results, addends])
        keeps_state = self._workers is not None
        inlined, written = self._inline_inference(trace, "validation", keeps_state)
        found, loss, (predicted, labels), added = inlined.results
        # Stock logs are the metrics' results, which a small trace gives without the model's ops.
        if has_own_logs:
            of_state = Trace(trace.graph, totals)
            feed, results = additive_metrics.from_totals(builder, of_state, self.inputs)
        else:
            feed, results = additive_metrics.results(builder)
        ours = validation.eval_spec(builder.graph, loss, predicted, labels, methods, None)
        with builder.graph.as_default():
            rows = self._batches.rows(self.inputs)
            sums = additive_metrics.batch_sums(adapter, added, rows, tracker, loss)
            sums = _after(inlined.effects, sums)
            figures = additive_metrics.scalars({n: found[n] for n in logs if n not in totals})
            repeated = _after(inlined.effects, [tf.fill([rows], v) for v in figures.values()])
        metrics: Metrics = {prefix + name: None for name in results}
        for number, name in enumerate(figures, len(ours.outputs)):
            metrics[prefix + name] = LastBatch(), number
        metrics = {prefix + n: None for n in logs if prefix + n in metrics} | metrics | ours.metrics
        means, name = dict(ours.means), f"{prefix}loss"
        if loss is not None and name not in metrics:
            means[name] = _after(inlined.effects, loss)
        if loss is not None:  # last, since triggers watch the first metric by default
            metrics[name] = metrics.pop(name, None)
        results = {prefix + name: result for name, result in results.items()}
        state = MetricState(sums, feed, results) if results else None
        self.metric_variables = additive_metrics.state_variables(adapter)
        outputs, labels = [*ours.outputs, *repeated], [*ours.labels, *repeated]
        return EvalSpec(metrics, means, outputs, labels, state, written)

    def _trace(self, function: Callable[..., Any], method: str, class_weight: Any = None) -> Trace:
        """Trace ``function(form, *inputs)`` in the first form that the model takes.

        If it takes none, the error is that of the attempt which got furthest.
        """
        graph, failures = self.graph_builder.graph, list[tuple[int, Exception]]()

        def attempt(form: Form, *inputs: tf.Tensor) -> Any:
            nonlocal graph
            graph = tf.get_default_graph()
            with self.adapter.weighting_output_losses(lambda: self._batches.rows(inputs)):
                return function(form, *inputs)

        # A prediction must run without a GPU, even if the workers have one.
        has_gpus = self._workers is not None and self._workers.have_gpus and method != "predict"
        with patched_layers(self.adapter, has_gpus), shape_errors():
            for form in self._batches.forms(method, class_weight):
                try:
                    return Trace.of(partial(attempt, form), self.inputs)
                except Exception as error:
                    failures.append((len(graph.get_operations()), error))
            raise max(reversed(failures), key=itemgetter(0))[1]

    def _inline_inference(
        self, trace: Trace, name: str, keeps_state: bool
    ) -> tuple[Inlined, set[str]]:
        """Inline a trace with only the effects that must run. Also name what those change."""
        adapter, builder = self.adapter, self.graph_builder
        graph_def = additive_metrics.without_metric_state(adapter, trace)
        updates = stateful.updates(adapter, trace, graph_def)
        if updates and (self._workers is None or name == "prediction"):
            pure = stateful.without_settled_writes(adapter, trace, graph_def, updates)
            graph_def, updates = (graph_def, updates) if pure is None else (pure, [])
        if updates and not keeps_state:
            if carried := [update.name for update in updates if update.needed]:
                raise TrainingError(
                    f"the model is stateful: each batch changes {carried[0]!r} for the next, but "
                    "Spark's tasks each see a part of the records; call the Keras model on the "
                    "driver, or copy its weights into a model with stateful=False"
                )
            warn(
                f"the model changes {updates[0].name!r} even outside training. No score depends on "
                "it, and on Spark that change is not kept; update it only when training=True"
            )
            updates = []
        inlined = builder.inline_inference(trace, self.inputs, name, graph_def)
        kept = {op for update in updates for op in update.ops}
        pairs = zip(trace.graph.control_outputs, inlined.effects, strict=True)
        inlined = replace(inlined, effects=[effect for op, effect in pairs if op in kept])
        return inlined, {builder.name_of(update.variable) for update in updates}


def _after(effects: Sequence[tf.Operation], outputs: Any) -> Any:
    """Make each of ``outputs`` depend on the effects."""
    if not effects:
        return outputs
    with effects[0].graph.as_default(), tf.control_dependencies(effects):
        return tf.nest.map_structure(tf.identity, outputs)
