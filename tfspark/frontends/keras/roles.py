"""Decides which fields of a record are a Keras model's features, labels and sample weights.

It also pairs the features with the model's inputs, and the labels with its outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.binding import bind, match_names, named, named_leaves
from tfspark.data.schema import FieldSpec, Schema
from tfspark.frontends.keras import layout
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.column_shapes import fills, shape_of

_WEIGHT_NAMES = ("weight", "weights", "sample_weight", "sample_weights")


@dataclass(frozen=True)
class Roles:
    """The fields in each role: a ``FieldSpec``, nested lists and dicts of them, or None."""

    features: Any
    labels: Any = None
    weights: Any = None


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


def _by_count(specs: Sequence[FieldSpec], model: Any, takes_one_label: bool) -> Roles:
    """Split a flat record into features, then labels, then (in a tuple) sample weights."""
    symbolic = getattr(model, "inputs", None) or [None]
    inputs, outputs = len(symbolic), len(getattr(model, "outputs", None) or [None])
    if inputs > 1 and has_row_for_each(specs[0], symbolic):
        inputs = 1
    elif len(specs) > inputs and symbolic[0] is not None:
        specs = _features_first(specs, model)
    outputs = min(outputs, sum(layout.has_loss(model, outputs)))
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
    columns, inputs = named_leaves(specs), layout.input_names(model)
    wanted = [*inputs, *layout.output_names(model, model.outputs)][: len(specs)]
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


def _by_name(tree: dict[Any, Any], model: Any) -> Roles:
    wanted = layout.declared_inputs(model)
    names = wanted if isinstance(wanted, Mapping) else getattr(model, "inputs", None) or ()
    names = [name if isinstance(name, str) else layout.input_name(name) for name in names]
    if len(tree) == 1 or not names or not tree.keys() - set(names):
        return Roles(tree)
    if not tree.keys() >= set(names):
        raise _unclear(tree)
    rest = {key: part for key, part in tree.items() if key not in names}
    return Roles({name: tree[name] for name in names}, rest if len(rest) > 1 else [*rest.values()])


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


def used_features(model: Any, specs: Any) -> Any:
    """A dict without the keys that Keras ignores, since it has one for each of the inputs."""
    inputs = layout.input_names(model)
    if not (isinstance(specs, dict) and 0 < len(inputs) < len(specs_in(specs))):
        return specs
    pairs = match_names([named(str(key)) for key in specs], inputs)
    used = {key: specs[key] for number, key in enumerate(specs) if number in pairs.values()}
    return used if len(pairs) == len(inputs) == len(specs_in(used or specs)) else specs


def bind_features(model: Any, specs: Any) -> list[FieldSpec] | None:
    """The spec that feeds each of the model's flattened inputs, if it has one input for each."""
    specs = used_features(model, specs)
    wanted, given = layout.declared_inputs(model), specs_in(specs)
    if wanted is None or len(tf.nest.flatten(wanted)) != len(given):
        return None
    if isinstance(specs, dict) and _skeleton(specs) == _skeleton(wanted):
        return tf.nest.flatten(specs)
    inputs, columns = layout.input_names(model), named_leaves(specs)
    if isinstance(specs, dict) and len(given) > 1 and not match_names(columns, inputs):
        raise ValueError(
            f"the dataset's features {list(specs)} are not named as the model's inputs "
            f"{[each.label for each in inputs]}; rename them, or give them as a list"
        )
    pairs = bind(columns, inputs, is_ordered=layout.is_ordered(wanted))
    return [given[number] for number in pairs.values()]


def bind_labels(model: Any, specs: Any, predicted: Any) -> list[FieldSpec] | None:
    """The spec for each of the flattened outputs, or None if Keras is to match them up."""
    given, columns, outputs = (
        specs_in(specs),
        named_leaves(specs),
        layout.output_names(model, predicted),
    )
    is_foreign = isinstance(specs, dict) and len(given) > 1 and not match_names(columns, outputs)
    if is_foreign or len(given) != len(outputs):
        return None
    return [
        given[n] for n in bind(columns, outputs, is_ordered=layout.is_ordered(predicted)).values()
    ]


def check_label_count(adapter: KerasAdapter, specs: Any, predicted: Any) -> None:
    """Refuse labels that the compiled loss would fail on, ignore or broadcast."""
    model, given, outputs = adapter.model, specs_in(specs), tf.nest.flatten(predicted)
    names, scored = (layout.output_names(model, predicted), layout.has_loss(model, len(outputs)))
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


def has_row_for_each(spec: FieldSpec, symbolic: Sequence[Any]) -> bool:
    """Whether the spec is a list with one value for each input, such as ``[user, item]``."""
    return spec.shape[:1] == (len(symbolic),) and all(
        fills(spec.shape[1:], shape_of(each)) for each in symbolic
    )


def is_columns(specs: Any) -> bool:
    """Whether these are a table's named columns, which have no form that ``fit`` takes."""
    parts = specs if isinstance(specs, list | tuple) else [specs]
    return all(isinstance(part, FieldSpec) and part.is_named for part in parts)


def specs_in(role: Any) -> list[FieldSpec]:
    return [] if role is None else Schema([role]).specs


def names_in(specs: Any) -> list[str]:
    return [spec.name for spec in specs_in(specs)]


def _skeleton(structure: Any) -> Any:
    if isinstance(structure, Mapping):
        return {key: _skeleton(part) for key, part in structure.items()}
    return list(map(_skeleton, structure)) if isinstance(structure, list | tuple) else None


def _is_flat(structure: Any) -> bool:
    parts = structure.values() if isinstance(structure, Mapping) else structure
    return not tf.nest.is_nested(structure) or not any(map(tf.nest.is_nested, parts))


def _counted(noun: str, names: Sequence[str]) -> str:
    return f"{len(names)} {noun}{'s' * (len(names) > 1)}, {names!r:.100}"
