"""Decides which of a dataset's inputs are a Keras model's features, labels and sample weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.binding import Named, bind, match_names, named, named_leaves
from tfspark.data.schema import STRING, FieldSpec, Schema
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.column_shapes import Shape, fills, fixed_sizes, join_columns, unflatten

_WEIGHT_NAMES = ("weight", "weights", "sample_weight", "sample_weights")
_MULTI_INPUT_LAYERS = (
    *("Attention", "BaseDenseAttention", "BaseFeaturesLayer", "FeatureSpace", "HashedCrossing"),
    *("Lambda", "Merge", "Model"),
)


@dataclass(frozen=True)
class Roles:
    """The fields in each role: a ``FieldSpec``, nested lists and dicts of them, or None."""

    features: Any
    labels: Any = None
    weights: Any = None


def declared_inputs(model: Any) -> Any:
    """The model's symbolic inputs, nested as it takes them. A subclassed model has None."""
    if not getattr(model, "inputs", None):
        return None
    return (
        model.inputs[0]
        if len(model.inputs) == 1 and _is_sequential(model)
        else getattr(model, "input", None)
    )


def declared_outputs(model: Any) -> Any:
    """A ``TensorSpec`` for each of the model's outputs, nested as it returns them, or None."""
    if declared_inputs(model) is None:
        return None
    outputs = model.outputs[0] if _is_sequential(model) else model.output
    return tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape), outputs)


def declares_layout(model: Any) -> bool:
    """Whether the model says how columns make up its argument."""
    return declared_inputs(model) is not None or _is_sequential(model)


def input_name(symbolic: Any) -> str:
    return symbolic.name.partition(":")[0]


def unpack_x_y_sample_weight(
    schema: Schema, model: Any, sample_weight: str | None, takes_one_label: bool
) -> Roles:
    """``takes_one_label`` says that ``fit`` would accept one label for several outputs."""
    tree, weights = schema.tree, None
    if sample_weight is not None:
        weights = next((spec for spec in schema.specs if spec.name == sample_weight), None)
        if weights is None or len(schema.specs) == 1:
            raise ValueError(
                f"sample_weight needs the name of an input, one of {names_in(tree)}, "
                f"not {sample_weight!r:.60}"
            )
        tree = _without(tree, weights)
    if isinstance(tree, dict):
        found = _by_name(tree, model)
    elif all(isinstance(part, FieldSpec) for part in tree):
        found = _by_count(tree, model, takes_one_label)
    elif len(tree) <= 3:
        found = Roles(*tree)
    else:
        raise _unclear(tree)
    return found if weights is None else Roles(found.features, found.labels, weights)


def is_columns(specs: Any) -> bool:
    """Whether these are a table's named columns, which have no form that ``fit`` takes."""
    parts = specs if isinstance(specs, list | tuple) else [specs]
    return all(isinstance(part, FieldSpec) and part.is_named for part in parts)


def used_features(model: Any, specs: Any) -> Any:
    """A dict without the keys that Keras ignores, since it has one for each of the inputs."""
    inputs = input_names(model)
    if not (isinstance(specs, dict) and 0 < len(inputs) < len(_leaves(specs))):
        return specs
    pairs = match_names([named(str(key)) for key in specs], inputs)
    used = {key: specs[key] for number, key in enumerate(specs) if number in pairs.values()}
    return used if len(pairs) == len(inputs) == len(_leaves(used or specs)) else specs


def bind_features(model: Any, specs: Any) -> list[FieldSpec] | None:
    """The spec that feeds each of the model's flattened inputs, if it has one input for each."""
    specs = used_features(model, specs)
    wanted, given = declared_inputs(model), _leaves(specs)
    if wanted is None or len(tf.nest.flatten(wanted)) != len(given):
        return None
    if isinstance(specs, dict) and _skeleton(specs) == _skeleton(wanted):
        return tf.nest.flatten(specs)
    inputs, columns = input_names(model), named_leaves(specs)
    if isinstance(specs, dict) and len(given) > 1 and not match_names(columns, inputs):
        raise ValueError(
            f"the dataset's features {list(specs)} are not named as the model's inputs "
            f"{[each.label for each in inputs]}; rename them, or give them as a list"
        )
    pairs = bind(columns, inputs, is_ordered=is_ordered(wanted))
    return [given[number] for number in pairs.values()]


@dataclass
class Encodings:
    """The features that need more than a padded, dense tensor of their usual type, by name."""

    ragged: set[str] = field(default_factory=set)  # for an ``Input(ragged=True)``
    sparse: set[str] = field(default_factory=set)  # for an ``Input(sparse=True)``
    fixed: dict[str, Shape] = field(default_factory=dict)  # may vary, but their input's may not
    exact: set[str] = field(default_factory=set)  # for an input of doubles or integers


def encodings(model: Any, specs: Any) -> Encodings:
    found, symbolic = Encodings(), tf.nest.flatten(declared_inputs(model))
    bound = bind_features(model, specs) or []
    for number, each in enumerate(symbolic):
        if (dtype := tf.as_dtype(each.dtype)).is_integer or dtype == tf.float64:
            found.exact.update([bound[number].name] if bound else names_in(specs))
    for spec, each in zip(bound, symbolic, strict=False):
        fits = tf.TensorShape(shape := _shape(each)).is_compatible_with(spec.shape)
        if spec.shape and _is_ragged(each):
            found.ragged.add(spec.name)
        elif _is_sparse(each) and spec.is_numeric_vector and not spec.varies and fits:
            found.sparse.add(spec.name)
        elif fixed_sizes(spec, shape):
            found.fixed[spec.name] = shape
    return found


def _is_sparse(symbolic: Any) -> bool:
    """Keras 3 marks a sparse input with a flag, and tf-keras with a type spec."""
    is_flagged = getattr(symbolic, "sparse", False)
    return is_flagged or isinstance(getattr(symbolic, "type_spec", None), tf.SparseTensorSpec)


def _is_ragged(symbolic: Any) -> bool:
    """Keras 3 marks a ragged input with a flag, and tf-keras with a type spec."""
    is_flagged = getattr(symbolic, "ragged", False)
    return is_flagged or isinstance(getattr(symbolic, "type_spec", None), tf.RaggedTensorSpec)


def bind_labels(model: Any, specs: Any, predicted: Any) -> list[FieldSpec] | None:
    """The spec for each of the flattened outputs, or None if Keras is to match them up."""
    given, columns, outputs = _leaves(specs), named_leaves(specs), output_names(model, predicted)
    is_foreign = isinstance(specs, dict) and len(given) > 1 and not match_names(columns, outputs)
    if is_foreign or len(given) != len(outputs):
        return None
    return [given[n] for n in bind(columns, outputs, is_ordered=is_ordered(predicted)).values()]


def input_names(model: Any) -> list[Named]:
    """The names of the model's flattened inputs: a dict's keys, and those given to ``Input``."""
    wanted = declared_inputs(model)
    symbolic = [] if wanted is None else tf.nest.flatten(wanted)
    return _with_keys(wanted, list(map(input_name, symbolic)))


def features_for(model: Any, specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    """The features in the form of the model's inputs. ``tensors`` has one for each spec's name."""
    wanted, given = declared_inputs(model), _leaves(specs)
    columns = [tensors[spec.name] for spec in given]
    if wanted is None:
        is_joined = _is_sequential(model) and len(given) > 1
        return join_columns(given, columns, None) if is_joined else nested(specs, tensors)
    symbolic = tf.nest.flatten(wanted)
    if (bound := bind_features(model, specs)) is not None:
        for spec, each in zip(bound, symbolic, strict=True):
            _check_feature(spec, each)
        flat = [tensors[spec.name] for spec in bound]
    elif len(symbolic) == 1:
        for spec in given:
            _check_feature(spec, symbolic[0])
        flat = [join_columns(given, columns, _shape(symbolic[0]), tf.as_dtype(symbolic[0].dtype))]
    elif len(given) == 1 and _has_row_for_each(given[0], symbolic):
        rows = [Named(f"{given[0].name}[{number}]") for number in range(len(symbolic))]
        rows = list(map(named, given[0].columns)) or rows
        pairs = bind(rows, input_names(model), is_ordered=is_ordered(wanted))
        parts = tf.unstack(columns[0], axis=1)
        flat = [parts[number] for number in pairs.values()]
    else:
        raise ValueError(
            f"the model takes {len(symbolic)} inputs, {list(map(input_name, symbolic))}, but the "
            f"dataset's features are {names_in(specs)}"
        )
    return tf.nest.pack_sequence_as(wanted, list(map(unflatten, flat, map(_shape, symbolic))))


def takes_several(model: Any) -> bool:
    """Whether a model without declared inputs may take a list or a dict of tensors."""
    if not (_is_sequential(model) and model.layers):
        return True
    package = type(first := model.layers[0]).__module__.partition(".")[0]
    kinds = {kind.__name__.strip("_") for kind in type(first).__mro__}
    return package not in ("keras", "tf_keras") or not kinds.isdisjoint(_MULTI_INPUT_LAYERS)


def labels_for(
    model: Any, specs: Any, predicted: Any, tensors: Mapping[str, tf.Tensor], unflattens: bool
) -> Any:
    """The labels or sample weights, nested as the prediction is if they pair up with it."""
    if specs is None:
        return None
    given, outputs = _leaves(specs), tf.nest.flatten(predicted)
    if any(isinstance(output, tf.RaggedTensor) for output in outputs):
        raise ValueError(
            "the model's output is ragged, but labels are padded; pool it to one value a record, "
            "or convert it with to_tensor() and give the padding a sample weight of 0"
        )
    labels = [tensors[spec.name] for spec in given]
    if len(outputs) == 1 and len(given) > 1 and isinstance(specs, list | tuple):
        shape = _shape(outputs[0]) if outputs[0].shape.rank else None
        return _like_output(join_columns(given, labels, shape), outputs[0])
    if (bound := bind_labels(model, specs, predicted)) is None:
        return nested(specs, tensors)
    flat = [tensors[spec.name] for spec in bound]
    flat = list(map(_like_output, flat, outputs)) if unflattens else flat
    return tf.nest.pack_sequence_as(predicted, flat)


def check_label_count(adapter: KerasAdapter, specs: Any, predicted: Any) -> None:
    """Refuse labels that the compiled loss would fail on, ignore or broadcast."""
    model, given, outputs = adapter.model, _leaves(specs), tf.nest.flatten(predicted)
    names, scored = output_names(model, predicted), _has_loss(model, len(outputs))
    if len(given) == len(outputs) or not (_is_flat(specs) and _is_flat(predicted)):
        return
    if isinstance(specs, dict):
        fits = len(match_names(named_leaves(specs), names)) == len(given)
    elif len(outputs) == 1:  # the labels are joined
        width = outputs[0].shape.as_list()[1] if outputs[0].shape.rank == 2 else None
        is_open = width is None or any(spec.varies for spec in given) or adapter.has_custom_loss()
        fits = is_open or width == sum(spec.size for spec in given)
    elif len(given) == 1:
        fits = adapter.shares_label or sum(scored) == 1
    else:  # tf-keras gives the labels to the first outputs, whichever have a loss
        fits = len(given) == sum(scored) and (
            adapter.package == "keras" or all(scored[: len(given)])
        )
    if not fits:
        raise ValueError(
            f"the records have {_counted('label', names_in(specs))}, but the model has "
            f"{_counted('output', [each.label for each in names])}; give one label for each "
            "output, and name an input that holds weights in sample_weight="
        )


def nested(specs: Any, tensors: Mapping[str, tf.Tensor], unwraps: bool = True) -> Any:
    """The specs' tensors, with tuples for lists as in ``fit``. It ``unwraps`` a list of one."""
    if isinstance(specs, FieldSpec):
        return tensors[specs.name]
    if isinstance(specs, dict):
        return {key: nested(part, tensors, False) for key, part in specs.items()}
    parts = tuple(nested(part, tensors, False) for part in specs)
    return parts[0] if len(parts) == 1 and (unwraps or is_columns(specs)) else parts


def _skeleton(structure: Any) -> Any:
    if isinstance(structure, Mapping):
        return {key: _skeleton(part) for key, part in structure.items()}
    return list(map(_skeleton, structure)) if isinstance(structure, list | tuple) else None


def _is_flat(structure: Any) -> bool:
    parts = structure.values() if isinstance(structure, Mapping) else structure
    return not tf.nest.is_nested(structure) or not any(map(tf.nest.is_nested, parts))


def _has_loss(model: Any, outputs: int) -> list[bool]:
    """For each loss that ``compile`` lists, whether it is not None."""
    loss = getattr(model, "loss", None)
    is_listed = loss and tf.nest.is_nested(loss)
    return [each is not None for each in tf.nest.flatten(loss)] if is_listed else [True] * outputs


def _counted(noun: str, names: Sequence[str]) -> str:
    return f"{len(names)} {noun}{'s' * (len(names) > 1)}, {names!r:.100}"


def _is_sequential(model: Any) -> bool:
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def _by_count(specs: Sequence[FieldSpec], model: Any, takes_one_label: bool) -> Roles:
    """Split a flat record into features, then labels, then (in a tuple) sample weights."""
    symbolic = getattr(model, "inputs", None) or [None]
    inputs, outputs = len(symbolic), len(getattr(model, "outputs", None) or [None])
    if inputs > 1 and _has_row_for_each(specs[0], symbolic):
        inputs = 1
    elif len(specs) > inputs and symbolic[0] is not None:
        specs = _features_first(specs, model)
    outputs = min(outputs, sum(_has_loss(model, outputs)))
    features, labels, weights = specs[:inputs], specs[inputs:][:outputs], specs[inputs + outputs :]
    is_unnamed_tuple = isinstance(specs, tuple) and not any(spec.is_named for spec in specs)
    if takes_one_label and is_unnamed_tuple and (inputs, len(specs), len(labels)) == (1, 3, 2):
        raise ValueError(
            "cannot tell whether a record's third part is a label or a sample weight; nest the "
            "labels, as in (x, (y1, y2)) or (x, (y, y), weight)"
        )
    are_weights = all(
        spec.name in _WEIGHT_NAMES if spec.is_named else isinstance(specs, tuple)
        for spec in weights
    )
    if weights and not (are_weights and len(weights) in (1, outputs)):
        raise _unclear(specs)
    return Roles(
        *(own[0] if len(own) == 1 else list(own) or None for own in (features, labels, weights))
    )


def _features_first(specs: Sequence[FieldSpec], model: Any) -> Sequence[FieldSpec]:
    """A flat record's fields, reordered if their names show that a label stands too early."""
    columns, inputs = named_leaves(specs), input_names(model)
    wanted = [*inputs, *output_names(model, model.outputs)][: len(specs)]
    pairs = match_names(columns, wanted)
    if all((number < len(inputs)) == (column < len(inputs)) for number, column in pairs.items()):
        return specs
    if isinstance(specs, tuple) and len(specs) == 2:
        raise ValueError(
            f"the records are (features, labels), so {specs[0].name!r} would feed the model and "
            f"{specs[1].name!r} be the label, but the model's names say the reverse; swap them, or "
            "rename them"
        )
    if pairs.keys() >= set(range(len(inputs))):  # the labels then bind among themselves
        wanted = inputs
    ordered = [specs[column] for column in bind(columns, wanted).values()]
    ordered += [spec for spec in specs if spec not in ordered]
    return tuple(ordered) if isinstance(specs, tuple) else ordered


def _has_row_for_each(spec: FieldSpec, symbolic: Sequence[Any]) -> bool:
    """Whether the spec is a list with one value for each input, such as ``[user, item]``."""
    return spec.shape[:1] == (len(symbolic),) and all(
        fills(spec.shape[1:], _shape(each)) for each in symbolic
    )


def _by_name(tree: dict[Any, Any], model: Any) -> Roles:
    wanted = declared_inputs(model)
    names = wanted if isinstance(wanted, Mapping) else getattr(model, "inputs", None) or ()
    names = [name if isinstance(name, str) else input_name(name) for name in names]
    if len(tree) == 1 or not names or not tree.keys() - set(names):
        return Roles(tree)
    if not tree.keys() >= set(names):
        raise _unclear(tree)
    rest = {key: part for key, part in tree.items() if key not in names}
    return Roles({name: tree[name] for name in names}, rest if len(rest) > 1 else [*rest.values()])


def output_names(model: Any, predicted: Any) -> list[Named]:
    """The names of the flattened outputs: a dict's keys, and those of the last layers."""
    count, own = len(tf.nest.flatten(predicted)), getattr(model, "output_names", None) or []
    return _with_keys(predicted, own if len(own) == count else [None] * count)


def _with_keys(structure: Any, names: Sequence[str | None]) -> list[Named]:
    """The names of a flattened structure's tensors, after their keys if it is a flat dict."""
    is_keyed = isinstance(structure, Mapping) and len(structure) == len(names)
    keys = list(map(str, sorted(structure))) if is_keyed else [None] * len(names)
    return [
        named(key, name) if key or name else Named(f"output {number}")
        for number, (key, name) in enumerate(zip(keys, names, strict=True))
    ]


def is_ordered(structure: Any) -> bool:
    """Keras flattens a dict by its sorted keys, which need not be the order it was written in."""
    return not isinstance(structure, Mapping) or list(structure) == sorted(structure)


def _check_feature(spec: FieldSpec, symbolic: Any) -> None:
    wanted = tf.as_dtype(symbolic.dtype)
    if (spec.dtype == STRING) != (wanted == tf.string):
        raise ValueError(
            f"{spec.name!r} is {spec.dtype}, but the model's input {input_name(symbolic)!r} is "
            f"{wanted.name}; cast the column, or give keras.Input that dtype"
        )


def _like_output(label: tf.Tensor, output: Any) -> tf.Tensor:
    """Reshape a flat label, with a value for each element or pixel, to an image-shaped output."""
    if not isinstance(label, tf.Tensor) or label.shape.rank != 2 or (output.shape.rank or 0) < 3:
        return label
    shape, found = _shape(output), _shape(label)
    fitting = (each for each in (shape[:-1], shape) if None not in found and fills(found, each))
    return unflatten(label, next(fitting, found))


def _shape(tensor: Any) -> list[int | None]:
    return tf.TensorShape(tensor.shape).as_list()[1:]


def _leaves(specs: Any) -> list[FieldSpec]:
    return Schema([specs]).specs


def specs_in(role: Any) -> list[FieldSpec]:
    return [] if role is None else _leaves(role)


def names_in(specs: Any) -> list[str]:
    return [spec.name for spec in _leaves(specs)]


def _without(tree: Any, spec: FieldSpec) -> Any:
    if isinstance(tree, FieldSpec):
        return None if tree is spec else tree
    if isinstance(tree, dict):
        return {key: kept for key, part in tree.items() if (kept := _without(part, spec))}
    return type(tree)(kept for part in tree if (kept := _without(part, spec)))


def _unclear(tree: Any) -> ValueError:
    return ValueError(
        f"cannot tell the model's features from its labels among {names_in(tree)}; declare them "
        "with features= and labels=, and name an input that holds weights in sample_weight="
    )
