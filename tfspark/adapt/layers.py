"""Adapts a preprocessing layer or a ``FeatureSpace`` to a dataset's training records."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfspark.adapt.discretization import adapt_discretization
from tfspark.adapt.inputs import Input, choose_inputs, find_input, input_names
from tfspark.adapt.normalization import adapt_normalization
from tfspark.adapt.steps import Steps
from tfspark.adapt.vocabulary import adapt_vocabulary, lookup_of
from tfspark.data.schema import Split
from tfspark.spark.aggregation import aggregate
from tfspark.spark.distributed_dataset import DistributedDataset

# What messages call each kind's state. The last two keep theirs in layers of the other kinds.
_KINDS = {
    "Normalization": "mean and variance",
    "Discretization": "bin boundaries",
    "StringLookup": "vocabulary",
    "IntegerLookup": "vocabulary",
    "TextVectorization": None,
    "FeatureSpace": None,
}
_KERAS = ("keras", "tf_keras")


def adapt(dataset: DistributedDataset, layer: Any, given: Any) -> None:
    """``given`` is the argument ``input`` of ``TFDataset.adapt``."""
    if isinstance(layer, Mapping):
        if given is not None:
            raise ValueError("the dict's keys name the layers' inputs; leave out input=")
        pairs = _pairs(layer)
    else:
        pairs = [(given, layer)]
    kinds = [_kind(each) for _, each in pairs]
    if not tf.executing_eagerly():
        raise ValueError(
            "Keras adapts layers only in eager mode; call adapt outside any graph, and before "
            "dataset.tensors or disable_eager_execution() switches to graph mode"
        )
    if "FeatureSpace" in kinds:
        if pairs[0][0] is not None:
            raise ValueError(
                "a FeatureSpace finds its inputs by their names; pass it by itself, and leave out "
                "input="
            )
        return _adapt_feature_space(dataset, layer)
    steps = []
    for (names, each), kind in zip(pairs, kinds, strict=True):
        if was_given_state(each):
            raise ValueError(
                f"the layer {each.name!r} was given its {state_name(lookup_of(each))}, so it "
                "cannot be adapted; make the layer without that"
            )
        may_join = kind == "Normalization" and bool(each.axis)
        steps.append(_steps(dataset, kind, each, choose_inputs(dataset.schema, names, may_join)))
    _run(dataset, steps)


def _pairs(layers: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Returns each layer of a dict with its key. A value may be a list of layers."""
    pairs: dict[int, tuple[Any, Any]] = {}
    for key, value in layers.items():
        if not isinstance(key, str | tuple):
            raise TypeError(
                f"a key must be an input's name or a tuple of names, not {key!r:.60}; pass "
                "{input: layer}"
            )
        for layer in value if isinstance(value, list | tuple) else [value]:
            _kind(layer)
            if id(layer) in pairs:
                raise ValueError(
                    f"the layer {layer.name!r} is listed for {pairs[id(layer)][0]!r} and for "
                    f"{key!r}, but can be adapted only once; give it one key, a tuple of names"
                )
            pairs[id(layer)] = key, layer
    return list(pairs.values())


def _adapt_feature_space(dataset: DistributedDataset, space: Any) -> None:
    steps = []
    for name, layer in space.preprocessors.items():
        if not hasattr(layer, "adapt"):
            continue
        kind = _kind(layer)
        if was_given_state(layer):
            continue
        if (found := find_input(dataset.schema, name)) is None:
            raise ValueError(
                f"the FeatureSpace has the feature {name!r}, but the dataset's inputs are "
                f"{input_names(dataset.schema)}; add that column, or name the two alike"
            )
        steps.append(_steps(dataset, kind, layer, [found]))
    _run(dataset, steps)
    space._is_adapted = True  # private, and only its own ``adapt`` sets it
    space.get_inputs()  # builds the encoders
    space.built = True


def keras_kind(layer: Any) -> str | None:
    """Returns the name of Keras's class with an ``adapt`` that the layer belongs to, if any."""
    bases = (base for base in type(layer).__mro__ if base.__module__.partition(".")[0] in _KERAS)
    return next((base.__name__ for base in bases if base.__name__ in _KINDS), None)


def _kind(layer: Any) -> str:
    """Returns the name of the Keras class whose ``adapt`` the layer has."""
    for base in type(layer).__mro__:
        if base.__module__.partition(".")[0] in _KERAS and base.__name__ == keras_kind(layer):
            return base.__name__
        for method in ("adapt", "update_state"):
            if method in vars(base):
                raise TypeError(
                    f"{base.__name__} has its own {method}, which tfspark cannot run on the "
                    "executors; call the layer's adapt() with records on the driver"
                )
    raise TypeError(
        f"adapt takes one of Keras's {', '.join(_KINDS)}, not a {type(layer).__name__}; to "
        "adapt several layers, pass a dict of them by their inputs' names"
    )


def state_name(layer: Any) -> str | None:
    """What messages call the layer's state, or None if it has no state of its own."""
    return _KINDS.get(keras_kind(layer) or "")


def was_given_state(layer: Any) -> bool:
    """Whether the layer's constructor was given what adapting would set."""
    kind = keras_kind(layer)
    if kind == "Normalization":
        return layer.input_mean is not None
    if kind == "Discretization":
        return layer.num_bins is None or bool(getattr(layer, "input_bin_boundaries", None))
    return not hasattr(lookup_of(layer), "token_counts")


def _steps(dataset: DistributedDataset, kind: str, layer: Any, inputs: Sequence[Input]) -> Steps:
    if kind == "Normalization":
        return adapt_normalization(layer, inputs)
    if kind == "Discretization":
        return adapt_discretization(layer, inputs)
    return adapt_vocabulary(layer, inputs, dataset)


def _run(dataset: DistributedDataset, layers: Sequence[Steps]) -> None:
    """Runs one Spark job for each pass that any layer needs."""
    wanted = {steps: next(steps) for steps in layers}
    while wanted:
        split, statistics = dataset.splits[Split.TRAINING], list(wanted.values())
        states = aggregate(split, dataset.schema, statistics, "adapting to the training records")
        for steps, state in zip(list(wanted), states, strict=True):
            try:
                wanted[steps] = steps.send(state)
            except StopIteration:
                del wanted[steps]
