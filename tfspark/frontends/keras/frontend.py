"""The front end for a Keras model's prediction, evaluation and export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.binding import ModelInputs
from tfspark.data.schema import FieldSpec, Schema, unused_name
from tfspark.errors import ShapeError
from tfspark.frontends import tensor_args
from tfspark.frontends.base import input_spec
from tfspark.frontends.keras import layout, preprocessing
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.batches import KerasBatches
from tfspark.frontends.keras.converter import KerasConverter, Workers
from tfspark.frontends.keras.roles import bind_features, bind_labels
from tfspark.graph.garbage_collection import rare_collections

KERAS_BATCH_SIZE = 32  # the default of ``evaluate`` and ``predict``

T = TypeVar("T")


class KerasFrontend:
    """``sample_weight`` names the field with the weights. ``rows`` fixes the batch size."""

    def __init__(self, model: Any, sample_weight: str | None, rows: int | None = None) -> None:
        self.adapter, self._sample_weight, self._rows = adapter_for(model), sample_weight, rows

    def converter(
        self, schema: Schema, workers: Workers | None = None, **changed: Any
    ) -> KerasConverter:
        options = {"rows": self._rows, "sample_weight": self._sample_weight, **changed}
        return KerasConverter(self.adapter, schema, workers=workers, **options)

    @rare_collections()
    def build(
        self,
        make: Callable[[KerasConverter], T],
        schema: Schema,
        rows: int,
        workers: Workers | None = None,
    ) -> T:
        """Call ``make`` with a converter, whose batches have ``rows`` records if need be.

        Keras traces a batch of a known size, so a model may read that size from ``x.shape``.
        """
        try:
            return make(self.converter(schema, workers))
        except (ShapeError, TypeError, ValueError) as error:
            with contextlib.suppress(ShapeError, TypeError, ValueError):
                return make(self.converter(schema, workers, rows=self._rows or rows))
            raise error

    def input_schema(self) -> Schema | None:
        model = preprocessing.interface(self.adapter.model, "predict")
        declared, taken = layout.declared_inputs(model), set[str]()
        if declared is None:
            return None

        def spec(symbolic: Any) -> FieldSpec:
            return input_spec(unused_name(layout.input_name(symbolic), taken), symbolic)

        if isinstance(declared, Mapping):  # Keras takes a dict's inputs in sorted order
            declared = dict(sorted(declared.items()))
        return Schema((tf.nest.map_structure(spec, declared),))

    def model_inputs(self, schema: Schema) -> ModelInputs:
        model = preprocessing.interface(self.adapter.model, "predict")
        numbers = {spec.name: n for n, spec in enumerate(schema.specs)}
        batches = KerasBatches(self.adapter, schema, self._sample_weight, "predict")
        roles = batches.roles("predict")
        declared = layout.declared_inputs(model)
        bound = bind_features(model, roles.features) or ()
        pairs = list(zip(bound, layout.input_names(model), strict=False))
        if declared is not None and roles.labels is not None:
            outputs = model.output if len(model.outputs) > 1 else model.outputs
            bound = bind_labels(model, roles.labels, outputs) or ()
            pairs += zip(bound, layout.output_names(model, outputs), strict=False)
        return ModelInputs(
            [numbers[name] for name in batches.predicted_from()],
            {numbers[spec.name]: own.names for spec, own in pairs},
            layout.is_ordered(declared),
        )

    def doubles(self, schema: Schema) -> set[str]:
        """The inputs whose doubles the model needs whole."""
        return KerasBatches(self.adapter, schema, self._sample_weight, "predict").exact

    def prediction(self, schema: Schema) -> ModelSpec:
        def make(converter: KerasConverter) -> ModelSpec:
            outputs = tensor_args.tensors("the model's outputs", converter.prediction())
            return converter.spec(outputs=outputs)

        return self.build(make, schema, KERAS_BATCH_SIZE)

    def evaluation(self, schema: Schema, methods: Any, labels: Any, metrics: Any) -> ModelSpec:
        if labels is not None or metrics is not None:
            raise ValueError("a Keras model is evaluated by its compiled metrics and by val_method")
        return self.build(
            lambda each: each.spec(evaluation=each.evaluation(methods)), schema, KERAS_BATCH_SIZE
        )

    def export(self, schema: Schema) -> ModelSpec:
        """The prediction for a SavedModel: inputs named as in ``schema``, and a dict of outputs."""
        converter = self.converter(schema, is_dense=True)
        if converter.ragged:
            raise ValueError(
                f"the input {min(converter.ragged)!r} is ragged, and export_saved_model writes "
                "only dense inputs; the Keras model has the trained weights, so use "
                "tf.saved_model.save"
            )
        outputs = converter.prediction(keeps_state=True)
        names = getattr(self.adapter.model, "output_names", None) or []
        return replace(converter.features_spec(tensor_args.keyed(outputs, names)), keeps_state=True)
