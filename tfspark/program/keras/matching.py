"""Decides which of a dataset's inputs are a Keras model's features, labels and sample weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.spec import InputSpec, Layout


@dataclass(frozen=True)
class Roles:
    """Each is a spec, or lists and dicts of them, or None."""

    features: Any
    labels: Any = None
    weights: Any = None


def declared_inputs(model: Any) -> Any:
    """The model's symbolic inputs, nested as it takes them. A subclassed model has None."""
    if not getattr(model, "inputs", None):
        return None
    return model.inputs[0] if len(model.inputs) == 1 and _is_sequential(model) else model.input


def input_name(symbolic: Any) -> str:
    return symbolic.name.partition(":")[0]


def roles_in(layout: Layout, model: Any, sample_weight: str | None = None) -> Roles:
    tree, weights = layout.tree, None
    if sample_weight is not None:
        weights = next((spec for spec in layout.specs if spec.name == sample_weight), None)
        if weights is None or len(layout.specs) == 1:
            raise ValueError(
                f"sample_weight needs the name of an input, one of {names_in(tree)}, "
                f"not {sample_weight!r:.60}"
            )
        tree = _without(tree, weights)
    if isinstance(tree, dict):
        found = _by_name(tree, model)
    elif all(isinstance(part, InputSpec) for part in tree):
        found = _by_count(tree, model)
    elif len(tree) <= 3:
        found = Roles(*tree)
    else:
        raise _unclear(tree)
    return found if weights is None else Roles(found.features, found.labels, weights)


def features_for(model: Any, specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    """What to call the model on. ``tensors`` has one for each spec, by name."""
    wanted, given = declared_inputs(model), _leaves(specs)
    if wanted is None:
        if _is_sequential(model) and len(given) > 1:
            return _side_by_side(given, tensors)
        return nested(specs, tensors)
    symbolic = tf.nest.flatten(wanted)
    if len(symbolic) == 1 and len(given) > 1:
        flat = [_side_by_side(given, tensors)]
    elif len(symbolic) != len(given):
        raise ValueError(
            f"the model takes {len(symbolic)} inputs, {list(map(input_name, symbolic))}, but the "
            f"dataset's features are {names_in(specs)}"
        )
    else:
        keys = sorted(wanted) if isinstance(wanted, Mapping) else []
        ordered = _ordered(specs, keys) or _ordered(specs, list(map(input_name, symbolic)))
        if ordered is None and isinstance(specs, dict) and len(given) > 1:
            raise ValueError(
                f"the dataset's features {list(specs)} are not named as the model's inputs "
                f"{keys or list(map(input_name, symbolic))}; rename them, or give them as a list"
            )
        flat = [tensors[spec.name] for spec in ordered or given]
    return tf.nest.pack_sequence_as(wanted, list(map(_fitted, flat, symbolic)))


def labels_for(model: Any, specs: Any, predicted: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    """Labels or sample weights, nested as the prediction is wherever that is clear."""
    if specs is None:
        return None
    given, outputs = _leaves(specs), tf.nest.flatten(predicted)
    if len(outputs) == 1 and len(given) > 1 and isinstance(specs, list | tuple):
        return _side_by_side(given, tensors)
    if len(given) != len(outputs):
        return nested(specs, tensors)
    keys = sorted(predicted) if isinstance(predicted, Mapping) else []
    ordered = _ordered(specs, keys) or _ordered(specs, getattr(model, "output_names", None) or [])
    if ordered is None and isinstance(specs, dict) and len(given) > 1:
        return nested(specs, tensors)
    return tf.nest.pack_sequence_as(predicted, [tensors[spec.name] for spec in ordered or given])


def nested(specs: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    if isinstance(specs, list | tuple) and len(specs) == 1:
        specs = specs[0]
    return tf.nest.map_structure(lambda spec: tensors[spec.name], specs)


def _is_sequential(model: Any) -> bool:
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def _by_count(specs: Sequence[InputSpec], model: Any) -> Roles:
    """A flat record has the features, then the labels, and in a tuple then the weights."""
    inputs = len(getattr(model, "inputs", None) or [None])
    outputs = len(getattr(model, "outputs", None) or [None])
    features, labels, weights = specs[:inputs], specs[inputs:][:outputs], specs[inputs + outputs :]
    are_weights = isinstance(specs, tuple) or all("weight" in spec.name for spec in weights)
    if weights and not (are_weights and len(weights) in (1, outputs)):
        raise _unclear(specs)
    return Roles(list(features), list(labels) or None, list(weights) or None)


def _by_name(tree: dict[Any, Any], model: Any) -> Roles:
    wanted = declared_inputs(model)
    names = wanted if isinstance(wanted, Mapping) else getattr(model, "inputs", None) or ()
    names = [name if isinstance(name, str) else input_name(name) for name in names]
    if len(tree) == 1 or (names and not tree.keys() - set(names)):
        return Roles(tree if len(tree) > 1 else next(iter(tree.values())))
    if not names or not tree.keys() >= set(names):
        raise _unclear(tree)
    rest = {key: part for key, part in tree.items() if key not in names}
    return Roles({name: tree[name] for name in names}, rest if len(rest) > 1 else [*rest.values()])


def _ordered(specs: Any, names: Sequence[str]) -> list[InputSpec] | None:
    """The specs in the order of ``names``, if those are their keys or their own names."""
    keyed = specs if isinstance(specs, dict) else {spec.name: spec for spec in _leaves(specs)}
    if keyed.keys() != set(names) or not all(isinstance(s, InputSpec) for s in keyed.values()):
        return None
    return [keyed[name] for name in names]


def _side_by_side(specs: Sequence[InputSpec], tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Columns of numbers as one matrix."""
    for spec in specs:
        if len(spec.shape) > 1 or spec.dtype == "string":
            raise ValueError(
                f"the model takes one tensor where the dataset has {names_in(specs)}; only numbers "
                f"and vectors are put side by side, and {spec.name!r} is {spec}"
            )
    columns = [tensors[s.name] if s.shape else tensors[s.name][:, None] for s in specs]
    return tf.concat([tf.cast(column, tf.float32) for column in columns], 1)


def _fitted(tensor: tf.Tensor, symbolic: Any) -> tf.Tensor:
    """A flat vector, as a DataFrame holds one, takes the input's shape."""
    wanted, found = tf.TensorShape(symbolic.shape).as_list()[1:], tensor.shape.as_list()[1:]
    if wanted == found or None in wanted or len(found) > 1:
        return tensor
    if None in found or math.prod(found) == math.prod(wanted):
        return tf.reshape(tensor, [tf.shape(tensor)[0], *wanted])
    return tensor


def _leaves(specs: Any) -> list[InputSpec]:
    return Layout([specs]).specs


def names_in(specs: Any) -> list[str]:
    return [spec.name for spec in _leaves(specs)]


def _without(tree: Any, spec: InputSpec) -> Any:
    if isinstance(tree, InputSpec):
        return None if tree is spec else tree
    if isinstance(tree, dict):
        return {key: kept for key, part in tree.items() if (kept := _without(part, spec))}
    return type(tree)(kept for part in tree if (kept := _without(part, spec)))


def _unclear(tree: Any) -> ValueError:
    return ValueError(
        f"cannot tell the model's features from its labels among {names_in(tree)}; declare them "
        "with features= and labels=, and name an input that holds weights in sample_weight="
    )
