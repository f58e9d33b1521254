"""Makes a dataset from another, with a further map or other pad values. No record is read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.data.blocks import records_in, to_blocks
from tfspark.data.casting import concatenate, to_array
from tfspark.data.processor import Processor
from tfspark.data.schema import STRING, BadValue, FieldSpec, Schema, Split, leaves, unused_name
from tfspark.graph.maps.program import Maps
from tfspark.graph.maps.stages import Map
from tfspark.spark.core import RDD
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.mapped_split import MappedSplit
from tfspark.spark.serialization import make_processor
from tfspark.spark.sources.config import input_number
from tfspark.spark.sources.tf_data import element_schema


def as_configured(read: DistributedDataset) -> DistributedDataset:
    """Applies a constructor's ``pad_values`` and ``max_bad_records`` to what it has read."""
    if read.config.pad_values is None and not read.config.max_bad_records:
        return read
    return with_pad_values(read, {} if read.config.pad_values is None else read.config.pad_values)


def with_pad_values(records: DistributedDataset, given: Any) -> DistributedDataset:
    if not isinstance(given, Mapping):
        raise TypeError(f"pad_values must be a dict by input name, not {given!r:.60}")
    specs = list(records.schema.specs)
    for name, value in given.items():
        number = input_number(records.schema, "pad_values", name)
        specs[number] = specs[number].padded_with(_pad_value(specs[number], value))
    schema = records.schema.with_specs(specs)
    return _derived(records, schema, lambda _, own: with_schema(own, schema))


def with_schema(function: Any, schema: Schema) -> Any:
    """Maps know their output's schema, and a transform does not."""
    return function.with_stages([], schema) if isinstance(function, Maps) else function


def mapped(records: DistributedDataset, fn: Any, training_only: bool) -> DistributedDataset:
    if not callable(fn):
        raise TypeError(f"map needs a function of a record's parts, not {fn!r:.60}")
    records, stage = _traced(records, fn)
    doubles = {n for n, spec in enumerate(records.schema.specs) if spec.is_widened}
    given = Schema(records.schema.map(lambda s: replace(s, is_narrowed=False, is_widened=False)))
    if stage.obstacle:
        raise ValueError(
            f"the map {stage.obstacle}, so the workers cannot run it; write it with TensorFlow's "
            f"ops, or give the dataset a Python transform={stage.where}"
        )
    if stage.is_random and not training_only:
        raise ValueError(
            "the map is random, so validation, scoring and the export would be random too; put "
            f"the random part in a map of its own, with training_only=True{stage.where}"
        )
    schema = element_schema(stage.output_spec, owner="the map")
    if training_only:
        schema, lineage = _with_or_without(given, schema), [{n} for n in range(len(given.specs))]
    else:
        lineage = Maps((stage,), given, schema).lineage
        schema = _named_as(given, schema, lineage)
    pairs = zip(schema.specs, lineage, strict=True)
    schema = schema.with_specs(spec.as_float32() if own & doubles else spec for spec, own in pairs)

    def function(split: Split, own: Any) -> Any:
        stages = [] if training_only and split == Split.VALIDATION else [stage]
        if not (stages or isinstance(own, Maps)) and schema == given:
            return own
        maps = own if isinstance(own, Maps) else Maps((), given, given, own)
        return maps.with_stages(stages, schema)

    return _derived(records, schema, function)


def _traced(records: DistributedDataset, fn: Any) -> tuple[DistributedDataset, Map]:
    """The function gets the source's doubles, as from tf.data, unless it takes only float32."""
    with tf.__internal__.eager_context.eager_mode():  # the caller may be building a graph
        if (exact := records.with_doubles()) is not records:
            with contextlib.suppress(TypeError, ValueError):
                return exact, Map.trace(fn, _element_spec(exact.schema))
        return records, Map.trace(fn, _element_spec(records.schema))


def records(dataset: DistributedDataset, name: Split) -> RDD:
    """A split's records as an RDD. Those of a tf.data pipeline are its elements."""
    stored, split = dataset.records(name), dataset.splits[name]
    if not isinstance(split.function, Maps) or (pipeline := split.function.pipeline) is None:
        return stored
    runner = make_processor(None, pipeline, split.stored)
    return stored.mapPartitions(partial(_elements, runner, pipeline.schema))


def _elements(runner: Processor, schema: Schema, stored: Iterable[Any]) -> Iterator[Any]:
    start = 0
    for block in to_blocks(runner.stored, stored):
        yield from records_in(schema, runner.preview_blocks(schema, block, start))
        start += block.rows


def _derived(
    records: DistributedDataset, schema: Schema, function: Callable[[Split, Any], Any]
) -> DistributedDataset:
    """``function`` gives a split's new transform or maps, from those that it has, or None."""
    config, splits = copy(records.config), {}
    found = {name: function(name, config.transforms.get(name)) for name in Split}
    config.transforms = {name: own for name, own in found.items() if own is not None}
    for name, split in records.splits.items():
        splits[name] = MappedSplit(split, function(name, split.function), schema, config)
    return DistributedDataset(schema, splits, config)


def _pad_value(spec: FieldSpec, value: Any) -> Any:
    scalar = replace(spec, shape=())
    try:
        (converted,) = concatenate(scalar, [to_array(scalar, value)])
    except BadValue:
        raise ValueError(
            f"pad_values has {value!r:.40} for {spec.name!r}, which is no {spec.dtype} value; "
            "give one that the input can hold, or give the input another type"
        ) from None
    return converted if spec.dtype == STRING else np.asarray(converted).item()


def _element_spec(schema: Schema) -> Any:
    """As tf.data nests a record: it has no lists, and no tuple around a single part."""
    element = schema.map(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), tuple)
    return element[0] if isinstance(element, tuple) and len(element) == 1 else element


def _paths(schema: Schema) -> dict[tuple[Any, ...], FieldSpec]:
    """Each spec by its place. A dict is in the same place with or without a tuple around it."""
    return dict(leaves((schema.tree,) if isinstance(schema.tree, dict) else schema.tree))


def _with_or_without(given: Schema, result: Schema) -> Schema:
    """The schema of records that a training-only map may or may not have been applied to."""

    def kind(spec: FieldSpec) -> tuple[str, int]:
        return spec.as_float32().dtype, len(spec.shape)

    before, after = _paths(given), _paths(result)
    if before.keys() != after.keys() or any(
        kind(spec) != kind(after[path]) for path, spec in before.items()
    ):
        raise ValueError(
            "validation skips a training_only map, so that map must keep the nesting, the types "
            f"and the ranks, but it takes {list(map(str, given.specs))} to "
            f"{list(map(str, result.specs))}; make that change in a map without training_only"
        )
    return given.with_specs(spec.covering(after[path]) for path, spec in before.items())


def _named_as(given: Schema, result: Schema, lineage: list[set[int]]) -> Schema:
    """An output keeps the name and the padding of the input in its place, if it comes from that."""
    before = {path: (number, spec) for number, (path, spec) in enumerate(_paths(given).items())}
    kept = {}
    for (path, spec), sources in zip(_paths(result).items(), lineage, strict=True):
        number, old = before.get(path, (-1, spec))
        if number in sources:
            is_alike = (old.dtype == STRING) == (spec.dtype == STRING)
            new = replace(spec, name=old.name, is_named=old.is_named)
            is_padded = is_alike and old.pad_value is not None
            kept[spec.name] = new.padded_with(_pad_value(new, old.pad_value) if is_padded else None)
    taken = {spec.name for spec in result.specs if spec.is_named and spec.name not in kept}

    def named(spec: FieldSpec) -> FieldSpec:
        if spec.name in kept or not spec.is_named:
            spec = kept.get(spec.name, spec)
            return replace(spec, name=unused_name(spec.name, taken))
        return spec

    # Only the lists tell a Keras model that these are a table's columns, or a flat record.
    nesting = given if list(before) == list(_paths(result)) else result
    return nesting.with_specs(map(named, result.specs))
