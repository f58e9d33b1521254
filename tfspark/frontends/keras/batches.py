"""Turns a dataset's inputs into the batch that a Keras model's step takes.

Code of the user's gets the records as ``fit`` would hand them over. They are changed only if that
fails, or if they are a table's columns, which ``fit`` has no counterpart of.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.arguments import check_float, check_int
from tfspark.data.schema import FieldSpec, Part, Schema
from tfspark.frontends.keras import layout, model_tensors, preprocessing
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.column_shapes import padded_to, with_checked_shape, without_padding
from tfspark.frontends.keras.roles import (
    Roles,
    bind_labels,
    check_label_count,
    is_columns,
    names_in,
    specs_in,
    unpack_x_y_sample_weight,
    used_features,
)
from tfspark.graph.placeholders import Placeholders, sparse_batch, unpadded


class Batch(NamedTuple):
    """``targets`` gives the labels and sample weights for a prediction."""

    x: Any
    y: Any
    targets: Callable[[Any], tuple[Any, Any]]


class Form(NamedTuple):
    """One way to hand records to the step of 'fit', 'evaluate' or 'predict'."""

    method: str
    fits_features: bool  # to the model's inputs
    fits_labels: bool  # to its outputs
    narrows: bool  # doubles to float32
    class_weight: Mapping[int, float] | None

    @property
    def is_as_given(self) -> bool:
        return not (self.fits_features or self.fits_labels)


class KerasBatches:
    """``method`` says whether the records will be trained on ('fit') or scored ('predict')."""

    def __init__(
        self, adapter: KerasAdapter, schema: Schema, sample_weight: str | None, method: str
    ) -> None:
        self.adapter, self._model = adapter, adapter.model
        self._schema, self._sample_weight = schema, sample_weight
        self._interface = preprocessing.interface(adapter.model, method)
        self._is_declared = layout.declared_inputs(self._interface) is not None
        self._is_double = "64" in str(self._model.compute_dtype)
        self.names = list(schema.names)
        self._has_own_loss = bool(adapter.overrider("compute_loss", "compute_metrics"))
        self.encodings = model_tensors.Encodings()
        if self._is_declared:
            # An overridden step may take records that fit no input. Any other refuses them later.
            with contextlib.suppress(ValueError):
                features = self.roles("predict").features
                self.encodings = model_tensors.encodings(self._interface, features)
        self._has_ragged_labels = False
        if adapter.loss and any(spec.varies for spec in schema.specs):
            with contextlib.suppress(ValueError):
                labels = specs_in(self.roles("evaluate").labels)
                self._has_ragged_labels = any(spec.varies for spec in labels)

    @property
    def exact(self) -> set[str]:
        """The inputs whose doubles the model needs whole, since it does not take float32 there."""
        return set(self._schema.names) if self._is_double else self.encodings.exact

    def add_placeholders(self, rows: int | None) -> dict[int, tf.Tensor]:
        """Add the placeholders to the default graph, and return them by ``Part.number``."""
        placeholders = Placeholders(self._schema.specs, rows)
        if self.encodings.ragged or self.encodings.fixed or self._has_ragged_labels:
            placeholders.add_shapes()
        for number, name in enumerate(self._schema.names):
            if name in self.encodings.sparse:
                placeholders.add_nonzeros(number)
        self._numbers = list(placeholders.numbered)
        return placeholders.numbered

    def rows(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """The number of records, read so that no sparse input is fed as a dense one."""
        part = Part.PLACES if self._schema.names[0] in self.encodings.sparse else Part.DENSE
        return tf.shape(self._part(inputs, part, 0))[0]

    def roles(self, method: str) -> Roles:
        # An overridden step gets here only if it has failed on the records as they are.
        is_stock = method != "predict" and not preprocessing.overrides_step(self.adapter, method)
        takes_one = is_stock and (self.adapter.shares_label or self._sees_labels(method))
        return unpack_x_y_sample_weight(
            self._schema, self._interface, self._sample_weight, takes_one
        )

    def predicted_from(self) -> list[str]:
        """The names of the inputs that a prediction reads."""
        features = self.roles("predict").features
        if not self._sees_features("predict"):
            features = used_features(self._interface, features)
        return names_in(features)

    def forms(self, method: str, class_weight: Mapping[int, float] | None) -> list[Form]:
        """The forms to try in turn, with the least change first."""
        sees_labels = self._sees_labels(method) or self.adapter.has_custom_loss()
        features = [False, True] if self._sees_features(method) else [True]
        labels = [False, True] if sees_labels and method != "predict" else [True]
        has_doubles = any(spec.dtype == "float64" for spec in self._schema.specs)
        narrows = [False, True] if has_doubles else [False]
        if not (self.adapter.is_eager or self._is_declared or self._is_double):
            narrows = [True]  # or its layers would be built in doubles
        choices = itertools.product(features, labels, narrows)
        return [Form(method, *each, class_weight) for each in choices]

    def batch(self, form: Form, inputs: Sequence[tf.Tensor]) -> Batch:
        model, roles, tensors = self._model, self.roles(form.method), self._by_name(form, inputs)
        needs_labels = self.adapter.loss or self._sample_weight
        if isinstance(self._schema.tree, dict) and form.is_as_given and not needs_labels:
            roles = Roles(self._schema.tree)  # to ``fit``, a dict is all features
        y = weights = None
        if form.method != "predict":
            y = roles.labels and model_tensors.nested(roles.labels, tensors, form.fits_labels)
            weights = roles.weights and model_tensors.nested(roles.weights, tensors)
        is_raw = preprocessing.has_preprocessor(model, form.method)
        if is_raw:
            x = self._nested(form, roles.features, tensors)
            x, y, weights = preprocessing.preprocess(model, x, y, weights)
        else:
            x = self._features(form, roles.features, tensors)
        is_seen = self._sees_labels(form.method)
        fits = form.fits_labels or (roles.labels is not None and is_columns(roles.labels))

        def paired(predicted: Any) -> tuple[Any, Any]:
            own = tensors
            if self._has_ragged_labels and not is_seen:
                own = tensors | self._padded_targets(roles, predicted, tensors, inputs)
            if self.adapter.loss and not is_seen:
                check_label_count(self.adapter, roles.labels, predicted)
            labels = model_tensors.labels_for(model, roles.labels, predicted, own, fits)
            if is_seen and not tf.nest.is_nested(weights):
                return labels, weights
            return labels, model_tensors.labels_for(model, roles.weights, predicted, own, fits)

        def targets(predicted: Any) -> tuple[Any, Any]:
            is_as_given = is_raw or predicted is None or y is None or (is_seen and not fits)
            labels, own = (y, weights) if is_as_given else paired(predicted)
            return labels, _by_class(form.class_weight, labels, own) if form.class_weight else own

        return Batch(x, y, targets)

    def data(self, form: Form, inputs: Sequence[tf.Tensor]) -> Any:
        """The argument of an overridden step: by default, the batch nested as the records are."""
        model, tree = self._model, self._schema.tree
        parts = [tree] if isinstance(tree, dict) else tree
        is_changed = not form.is_as_given or any(map(is_columns, parts))
        is_raw = preprocessing.has_preprocessor(model, form.method)
        needs_roles = is_raw or self._sample_weight or form.class_weight
        if needs_roles or (is_changed and layout.declares_layout(model)):
            batch = self.batch(form, inputs)
            return pack(batch.x, *batch.targets(layout.declared_outputs(model)))
        tensors = self._by_name(form, inputs)
        given = tuple(model_tensors.nested(part, tensors, form.fits_features) for part in parts)
        return given[0] if len(given) == 1 else given

    def _padded_targets(
        self,
        roles: Roles,
        predicted: Any,
        tensors: Mapping[str, tf.Tensor],
        inputs: Sequence[tf.Tensor],
    ) -> dict[str, tf.Tensor]:
        """The labels and weights whose lengths vary, as the compiled loss may have them.

        Their padding must be masked, weigh nothing, or be a value that the user has stated.
        """
        weights = [spec for spec in specs_in(roles.weights) if spec.varies]
        labels, outputs = specs_in(roles.labels), tf.nest.flatten(predicted)
        bound = bind_labels(self._model, roles.labels, predicted)
        losses = tf.nest.flatten(self._model.loss)
        ignores_zero = all(getattr(each, "ignore_class", None) == 0 for each in losses)
        found = {}
        for spec in (each for each in [*labels, *weights] if each.varies):
            own = [outputs[bound.index(spec)]] if bound and spec in bound else outputs
            shapes = self._part(inputs, Part.SHAPES, self._schema.specs.index(spec))
            is_masked = any(getattr(each, "_keras_mask", None) is not None for each in own)
            if spec.pad_value is None and not (is_masked or weights or ignores_zero):
                found[spec.name] = without_padding(spec, tensors[spec.name], shapes)
            elif len(own) == 1 and (sizes := _fixed_in(spec, own[0])):
                found[spec.name] = padded_to(spec, tensors[spec.name], shapes, sizes)
        return found

    def _sees_features(self, method: str) -> bool:
        """Whether code of the user's gets the features before any ``Input`` does."""
        is_overridden = self.adapter.overrider(preprocessing.STEPS[method], "call")
        is_seen = is_overridden or (self._has_own_loss and method != "predict")
        return self.adapter.is_eager and bool(is_seen or not self._is_declared)

    def _sees_labels(self, method: str) -> bool:
        """Whether code of the user's gets the labels before they are paired with the outputs."""
        return bool(self._has_own_loss or preprocessing.overrides_step(self.adapter, method))

    def _features(self, form: Form, specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
        model = self._model
        if not layout.declares_layout(model):
            return self._nested(form, specs, tensors)
        may_take = self._is_declared or layout.takes_several(model)
        if form.fits_features or is_columns(specs) or not may_take:
            return model_tensors.features_for(model, specs, tensors)
        return model_tensors.nested(specs, tensors, unwraps=False)

    def _nested(self, form: Form, specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
        is_bare = form.fits_features and specs is self._schema.tree and len(specs) == 1
        specs = [*specs.values()] if is_bare and isinstance(specs, dict) else specs
        return model_tensors.nested(specs, tensors, form.fits_features)

    def _by_name(self, form: Form, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        encodings, tensors = self.encodings, {}
        # An overridden step or ``call`` may crop or pad a feature itself.
        may_crop = self.adapter.overrider(preprocessing.STEPS[form.method], "call")
        for number, spec in enumerate(self._schema.specs):
            is_sparse = spec.name in encodings.sparse
            own = self._part(inputs, Part.NONZEROS if is_sparse else Part.DENSE, number)
            # Keras narrows an array's doubles, which scoring reads whole for any model.
            narrows = form.narrows or (spec.is_widened and spec.name not in self.exact)
            own = tf.cast(own, tf.float32) if narrows and own.dtype == tf.float64 else own
            if is_sparse:
                own = sparse_batch(self._part(inputs, Part.PLACES, number), own, spec.size)
            elif spec.name in encodings.ragged:
                own = unpadded(spec, own, self._part(inputs, Part.SHAPES, number))
            elif spec.name in encodings.fixed:
                shapes = self._part(inputs, Part.SHAPES, number)
                own = with_checked_shape(
                    spec, own, shapes, encodings.fixed[spec.name], bool(may_crop)
                )
            tensors[spec.name] = own
        return tensors

    def _part(self, inputs: Sequence[tf.Tensor], part: Part, number: int) -> tf.Tensor:
        return inputs[self._numbers.index(part.number(number, len(self._schema.specs)))]


def _fixed_in(spec: FieldSpec, output: tf.Tensor) -> dict[int, int]:
    """The output's size along each axis on which the labels vary."""
    sizes = output.shape.as_list()[1:] if output.shape.rank else []
    pairs = enumerate(zip(spec.shape, sizes, strict=False))
    return {axis: size for axis, (own, size) in pairs if own is None and (size or 0) > 1}


def pack(x: Any, y: Any = None, weights: Any = None) -> Any:
    """``x``, ``(x, y)`` or ``(x, y, weights)``, as Keras hands them to a step."""
    if weights is not None:
        return x, y, weights
    if y is not None:
        return x, y
    return (x,) if isinstance(x, list | tuple) else x


def check_class_weight(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"class_weight must be a dict of weights by class, not {given!r:.60}")
    return {
        check_int("each class in class_weight", label): check_float(
            "each class_weight", weight, least=0
        )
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
