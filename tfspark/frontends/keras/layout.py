"""What a Keras model declares of its inputs and outputs: their nesting, names and losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.binding import Named, named

_MULTI_INPUT_LAYERS = (
    *("Attention", "BaseDenseAttention", "BaseFeaturesLayer", "FeatureSpace", "HashedCrossing"),
    *("Lambda", "Merge", "Model"),
)


def declared_inputs(model: Any) -> Any:
    """The model's symbolic inputs, nested as it takes them. A subclassed model has None."""
    if not getattr(model, "inputs", None):
        return None
    return (
        model.inputs[0]
        if len(model.inputs) == 1 and is_sequential(model)
        else getattr(model, "input", None)
    )


def declared_outputs(model: Any) -> Any:
    """A ``TensorSpec`` for each of the model's outputs, nested as it returns them, or None."""
    if declared_inputs(model) is None:
        return None
    outputs = model.outputs[0] if is_sequential(model) else model.output
    return tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape), outputs)


def declares_layout(model: Any) -> bool:
    """Whether the model says how columns make up its argument."""
    return declared_inputs(model) is not None or is_sequential(model)


def takes_several(model: Any) -> bool:
    """Whether a model without declared inputs may take a list or a dict of tensors."""
    if not (is_sequential(model) and model.layers):
        return True
    package = type(first := model.layers[0]).__module__.partition(".")[0]
    kinds = {kind.__name__.strip("_") for kind in type(first).__mro__}
    return package not in ("keras", "tf_keras") or not kinds.isdisjoint(_MULTI_INPUT_LAYERS)


def is_sequential(model: Any) -> bool:
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def input_name(symbolic: Any) -> str:
    return symbolic.name.partition(":")[0]


def input_names(model: Any) -> list[Named]:
    """The names of the model's flattened inputs: a dict's keys, and those given to ``Input``."""
    wanted = declared_inputs(model)
    symbolic = [] if wanted is None else tf.nest.flatten(wanted)
    return _with_keys(wanted, list(map(input_name, symbolic)))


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


def has_loss(model: Any, outputs: int) -> list[bool]:
    """For each loss that ``compile`` lists, whether it is not None."""
    loss = getattr(model, "loss", None)
    is_listed = loss and tf.nest.is_nested(loss)
    return [each is not None for each in tf.nest.flatten(loss)] if is_listed else [True] * outputs
