"""Looks into a ``tf.data`` pipeline's stages.

No public call describes a dataset, so this module and ``tf_data_plan`` read private attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfspark.graph.maps.stages import Map, Record

#: These pass their input's elements on, unchanged and in order.
PASS_THROUGH = ("AssertCardinality", "Cache", "Options", "Prefetch")
_MAKES_BATCHES = ("Batch", "PaddedBatch", "Rebatch", "GroupByWindow")
_OPENS_ELEMENTS = ("Unbatch", "FlatMap", "Interleave", "Window")


def unwrapped(dataset: Any) -> Any:
    """A TF 1 dataset wraps its last stage."""
    while isinstance(dataset, tf.compat.v1.data.Dataset) and hasattr(dataset, "_dataset"):
        dataset = dataset._dataset
    return dataset


def kind_of(stage: Any) -> str:
    """The stage's class without its affixes, such as 'Map' for ``_ParallelMapDataset``."""
    return type(stage).__name__.strip("_").removeprefix("Parallel").removesuffix("Dataset")


def inputs_of(stage: Any) -> list[Any]:
    return list(map(unwrapped, stage._inputs()))


def all_stages(stage: Any) -> Iterator[Any]:
    yield stage
    for each in inputs_of(stage):
        yield from all_stages(each)


def number(tensor: Any) -> Any:
    """The value of a stage's argument, or None if only a session could compute it."""
    value = tf.get_static_value(tensor)
    return None if value is None else value.tolist() if hasattr(value, "tolist") else value


def is_batched(stage: Any) -> bool:
    """Whether a stage makes batches, which no later one takes apart."""
    kind, inputs = kind_of(stage), inputs_of(stage)
    if kind in _MAKES_BATCHES or kind in _OPENS_ELEMENTS or not inputs:
        return kind in _MAKES_BATCHES
    return any(map(is_batched, inputs))


def is_endless(stage: Any) -> bool:
    kind, inputs = kind_of(stage), inputs_of(stage)
    if kind in ("Take", "TakeWhile") and number(getattr(stage, "_count", 0)) != -1:
        return False
    if (kind == "Repeat" and number(stage._count) == -1) or kind == "Random":
        return True
    if kind == "DirectedInterleave":
        inputs = inputs[1:]  # the first only selects among the others
    stops_early = kind == "Zip" or getattr(stage, "_stop_on_empty_dataset", False)
    return (all if stops_early else any)(map(is_endless, inputs))


def reshuffles(stage: Any) -> bool:
    return kind_of(stage) == "Shuffle" and number(stage._reshuffle_each_iteration) is not False


def functions_of(stage: Any) -> list[Map]:
    return list(map(Map.of, stage._functions()))


def refuse_random(argument: str, stage: Any, reason: str) -> None:
    """Refuse random numbers in or before a stage that the driver runs, for this ``reason``."""
    kind = kind_of(stage)
    if kind == "Cache" and not any(map(reshuffles, all_stages(stage))):
        return  # tf.data too draws these once
    if kind == "DirectedInterleave" and any(kind_of(s) == "Random" for s in all_stages(stage)):
        raise ValueError(
            f"{argument} samples from several datasets, but the driver would sample only once; "
            "make a TFDataset of each, and mix them with TFDataset.sample_from_datasets"
        )
    if kind == "Random" and (stage._rerandomize or not number(stage._seed2)):
        raise ValueError(
            f"{argument} reads Dataset.random(), which the driver would draw only once; use "
            "tf.random's ops in the map, which the workers seed for each record"
        )
    for function in functions_of(stage):
        if function.is_random:
            raise ValueError(
                f"{argument} has a random {_method(stage)} that the driver would run only once, "
                f"since {reason}{function.where}"
            )
    for each in inputs_of(stage):
        refuse_random(argument, each, reason)


def why_on_driver(stage: Any) -> str:
    """The reason for ``refuse_random``, for a stage that the workers have no counterpart of."""
    return (
        f"the workers cannot run {_method(stage)} here; draw the random numbers in a map of one "
        "record that comes after it"
    )


def without_shuffles(argument: str, stage: Any, reason: str) -> Any:
    """Build the pipeline again, without the shuffles that change from epoch to epoch.

    The records then have one order in every process, which a resumed run relies on.
    """
    if not any(map(reshuffles, all_stages(stage))):
        return stage
    if (kind := kind_of(stage)) not in (*_WITHOUT_ORDER, "Shuffle", *PASS_THROUGH):
        method = _method(stage)
        remedy = {
            "Zip": "zip first and shuffle then, and mix records in the model or its train_step",
            "GroupByWindow": "to batch similar lengths, leave that out and pass bucket_by=",
            "Batch": reason,
            "PaddedBatch": reason,
        }.get(kind, f"shuffle after {method}, or give shuffle() reshuffle_each_iteration=False")
        raise ValueError(
            f"{argument} shuffles before {method}, which then gives other elements in each epoch, "
            f"but the driver would run it only once; {remedy}"
        )
    inputs = [without_shuffles(argument, each, reason) for each in inputs_of(stage)]
    return _WITHOUT_ORDER[kind](stage, *inputs) if kind in _WITHOUT_ORDER else inputs[0]


#: The stages that give the same elements in any order, each as a function of it and its new inputs.
_WITHOUT_ORDER: dict[str, Callable[..., Any]] = {
    "Map": lambda stage, source: source.map(_as_function(stage)),
    "Filter": lambda stage, source: source.filter(_as_function(stage)),
    "FlatMap": lambda stage, source: source.flat_map(_as_function(stage)),
    "Interleave": lambda stage, source: source.flat_map(_as_function(stage)),
    "Unbatch": lambda _, source: source.unbatch(),
    "IgnoreErrors": lambda _, source: source.ignore_errors(),
    "Repeat": lambda stage, source: source.repeat(stage._count),
    "Concatenate": lambda _, first, second: first.concatenate(second),
    "Restructured": lambda stage, source: type(stage)(source, stage.element_spec),
}


def _as_function(stage: Any) -> Callable[..., Any]:
    (traced,) = functions_of(stage)

    def call(*element: Any) -> Any:
        outputs = traced.call(tf.nest.flatten(element), Record())
        return tf.nest.pack_sequence_as(traced.output_spec, outputs)

    return tf.autograph.experimental.do_not_convert(call)


def _method(stage: Any) -> str:
    """How the user wrote the stage, such as 'flat_map()'."""
    words = (f"_{each.lower()}" if each.isupper() else each for each in kind_of(stage))
    return f"{''.join(words).lstrip('_')}()"
