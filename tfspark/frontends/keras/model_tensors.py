"""Builds the tensors that a Keras model and its loss take, from those of a record's fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.binding import Named, bind, named
from tfspark.data.schema import STRING, FieldSpec
from tfspark.frontends.keras import layout, roles
from tfspark.frontends.keras.column_shapes import (
    Shape,
    fills,
    fixed_sizes,
    join_columns,
    shape_of,
    unflatten,
)


@dataclass
class Encodings:
    """The features that need more than a padded, dense tensor of their usual type, by name."""

    ragged: set[str] = field(default_factory=set)  # for an ``Input(ragged=True)``
    sparse: set[str] = field(default_factory=set)  # for an ``Input(sparse=True)``
    fixed: dict[str, Shape] = field(default_factory=dict)  # may vary, but their input's may not
    exact: set[str] = field(default_factory=set)  # for an input of doubles or integers


def encodings(model: Any, specs: Any) -> Encodings:
    found, symbolic = Encodings(), tf.nest.flatten(layout.declared_inputs(model))
    bound = roles.bind_features(model, specs) or []
    for number, each in enumerate(symbolic):
        if (dtype := tf.as_dtype(each.dtype)).is_integer or dtype == tf.float64:
            found.exact.update([bound[number].name] if bound else roles.names_in(specs))
    for spec, each in zip(bound, symbolic, strict=False):
        fits = tf.TensorShape(shape := shape_of(each)).is_compatible_with(spec.shape)
        is_vector = fits and spec.is_numeric_vector and not spec.varies
        if spec.shape and _is_marked(each, "ragged", tf.RaggedTensorSpec):
            found.ragged.add(spec.name)
        elif is_vector and _is_marked(each, "sparse", tf.SparseTensorSpec):
            found.sparse.add(spec.name)
        elif fixed_sizes(spec, shape):
            found.fixed[spec.name] = shape
    return found


def _is_marked(symbolic: Any, flag: str, spec: type) -> bool:
    """Keras 3 marks a sparse or ragged input with a flag, and tf-keras with a type spec."""
    return getattr(symbolic, flag, False) or isinstance(getattr(symbolic, "type_spec", None), spec)


def features_for(model: Any, specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    """The features in the form of the model's inputs. ``tensors`` has one for each spec's name."""
    wanted, given = layout.declared_inputs(model), roles.specs_in(specs)
    columns = [tensors[spec.name] for spec in given]
    if wanted is None:
        is_joined = layout.is_sequential(model) and len(given) > 1
        return join_columns(given, columns, None) if is_joined else nested(specs, tensors)
    symbolic = tf.nest.flatten(wanted)
    if (bound := roles.bind_features(model, specs)) is not None:
        for spec, each in zip(bound, symbolic, strict=True):
            _check_feature(spec, each)
        flat = [tensors[spec.name] for spec in bound]
    elif len(symbolic) == 1:
        for spec in given:
            _check_feature(spec, symbolic[0])
        flat = [join_columns(given, columns, shape_of(symbolic[0]), tf.as_dtype(symbolic[0].dtype))]
    elif len(given) == 1 and roles.has_row_for_each(given[0], symbolic):
        rows = [Named(f"{given[0].name}[{number}]") for number in range(len(symbolic))]
        rows = list(map(named, given[0].columns)) or rows
        pairs = bind(rows, layout.input_names(model), is_ordered=layout.is_ordered(wanted))
        parts = tf.unstack(columns[0], axis=1)
        flat = [parts[number] for number in pairs.values()]
    else:
        raise ValueError(
            f"the model takes {len(symbolic)} inputs, {list(map(layout.input_name, symbolic))}, "
            f"but the dataset's features are {roles.names_in(specs)}"
        )
    return tf.nest.pack_sequence_as(wanted, list(map(unflatten, flat, map(shape_of, symbolic))))


def labels_for(
    model: Any, specs: Any, predicted: Any, tensors: Mapping[str, tf.Tensor], unflattens: bool
) -> Any:
    """The labels or sample weights, nested as the prediction is if they pair up with it."""
    if specs is None:
        return None
    given, outputs = roles.specs_in(specs), tf.nest.flatten(predicted)
    if any(isinstance(output, tf.RaggedTensor) for output in outputs):
        raise ValueError(
            "the model's output is ragged, but labels are padded; pool it to one value a record, "
            "or convert it with to_tensor() and give the padding a sample weight of 0"
        )
    labels = [tensors[spec.name] for spec in given]
    if len(outputs) == 1 and len(given) > 1 and isinstance(specs, list | tuple):
        shape = shape_of(outputs[0]) if outputs[0].shape.rank else None
        return _like_output(join_columns(given, labels, shape), outputs[0])
    if (bound := roles.bind_labels(model, specs, predicted)) is None:
        return nested(specs, tensors)
    flat = [tensors[spec.name] for spec in bound]
    flat = list(map(_like_output, flat, outputs)) if unflattens else flat
    return tf.nest.pack_sequence_as(predicted, flat)


def nested(specs: Any, tensors: Mapping[str, tf.Tensor], unwraps: bool = True) -> Any:
    """The specs' tensors, with tuples for lists as in ``fit``. It ``unwraps`` a list of one."""
    if isinstance(specs, FieldSpec):
        return tensors[specs.name]
    if isinstance(specs, dict):
        return {key: nested(part, tensors, False) for key, part in specs.items()}
    parts = tuple(nested(part, tensors, False) for part in specs)
    return parts[0] if len(parts) == 1 and (unwraps or roles.is_columns(specs)) else parts


def _check_feature(spec: FieldSpec, symbolic: Any) -> None:
    wanted = tf.as_dtype(symbolic.dtype)
    if (spec.dtype == STRING) != (wanted == tf.string):
        raise ValueError(
            f"{spec.name!r} is {spec.dtype}, but the model's input {layout.input_name(symbolic)!r} "
            f"is {wanted.name}; cast the column, or give keras.Input that dtype"
        )


def _like_output(label: tf.Tensor, output: Any) -> tf.Tensor:
    """Reshape a flat label, with a value for each element or pixel, to an image-shaped output."""
    if not isinstance(label, tf.Tensor) or label.shape.rank != 2 or (output.shape.rank or 0) < 3:
        return label
    shape, found = shape_of(output), shape_of(label)
    fitting = (each for each in (shape[:-1], shape) if None not in found and fills(found, each))
    return unflatten(label, next(fitting, found))
