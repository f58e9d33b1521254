"""Checks that datasets can be sampled from together, and makes the dataset that does so."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.arguments import check_float, check_int
from tfspark.data.random_transforms import MustNotBeRandom
from tfspark.data.schema import STRING, FieldSpec, Schema, Split, leaves
from tfspark.dataset.derived import with_schema
from tfspark.graph.maps.program import Maps
from tfspark.graph.maps.stages import Branch, Switch
from tfspark.spark.cached_split import CachedSplit
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.joined_split import JoinedSplit, side_by_side


def sampled(
    datasets: Sequence[DistributedDataset], weights: Any, records: int | None
) -> DistributedDataset:
    listed = list(weights) if isinstance(weights, Iterable) else []
    shares = tuple(check_float("each weight", each, least=0, below=np.inf) for each in listed)
    if len(shares) != len(datasets) or not any(shares):
        raise ValueError(
            f"weights needs a number for each of the {len(datasets)} datasets, and not only "
            f"zeros, but is {weights!r:.80}"
        )
    for each in datasets:
        if each.config.epochs[Split.TRAINING].weights:
            raise ValueError("a dataset is itself a mixture; list its datasets among the others")
        if each.config.bucket_by is not None:
            raise ValueError("sampled records cannot be bucketed; leave out bucket_by")
    schema, config = _common([each.schema for each in datasets]), copy(datasets[0].config)
    training = [each.splits[Split.TRAINING] for each in datasets]
    functions = ([each.config.transforms.get(name) for each in datasets] for name in Split)
    stored, found = _mixed(training, list(functions), schema)
    config.transforms = {name: own for name, own in zip(Split, found, strict=True) if own}
    splits = {Split.TRAINING: JoinedSplit(training, stored, found[0])}
    if held := [each.splits[Split.VALIDATION] for each in datasets if len(each.splits) > 1]:
        stored, found = _mixed(held, [[each.function for each in held]], schema)
        splits[Split.VALIDATION] = JoinedSplit(held, stored, found[0])
    config.shuffle = any(each.config.shuffle for each in datasets)
    count = None if records is None else check_int("records", records, least=1)
    config.amend_epochs(Split.TRAINING, weights=shares, records=count, drops_remainder=False)
    return DistributedDataset(schema, splits, config)


def _mixed(
    parts: Sequence[CachedSplit], functions: Sequence[Sequence[Any]], schema: Schema
) -> tuple[Schema, list[Any]]:
    """Returns how the parts are stored together, and a function for each list of their own."""
    first = functions[0][0]
    if all(_are_same(own[0], each) for own in functions for each in own):
        stored = schema if first is None else parts[0].stored
        if isinstance(first, Maps) and first.transform is None:
            stored = _common([each.stored for each in parts])
        elif first is not None and any(each.stored != stored for each in parts):
            raise ValueError("the transform reads other columns in each dataset; select the same")
        return stored, [with_schema(own[0], schema) for own in functions]
    if any(each.transform if isinstance(each, Maps) else each for own in functions for each in own):
        raise ValueError(
            "the datasets differ in their transforms, or in the maps after those; give them all "
            "one transform, or use only maps"
        )
    stored = side_by_side([each.stored for each in parts])
    return stored, [_switched(parts, own, stored, schema) for own in functions]


def _switched(
    parts: Sequence[CachedSplit], functions: Sequence[Maps | None], stored: Schema, schema: Schema
) -> Maps:
    """Maps that give each record those of its own dataset.

    Other records, in scoring and the export, get the maps that the datasets have in common.
    """
    chains = [own or Maps((), p.stored, p.stored) for p, own in zip(parts, functions, strict=True)]
    first, *others = (each.after_pipeline() for each in chains)
    shared = first if all(_are_same(first, each) for each in others) else None
    result = schema.with_doubles() if shared is None else shared.given
    branches, start = [], 1
    for part, chain in zip(parts, chains, strict=True):
        specs = part.stored.specs
        order = tf.nest.flatten(part.stored.nest(range(len(specs))))
        stages = chain.stages[: len(chain.stages) - len(shared.stages if shared else ())]
        branches.append(Branch([(start + n, specs[n].shape) for n in order], stages))
        start += len(specs)
    dtypes = [spec.dtype for spec in tf.nest.flatten(result.tree)]
    switch = Maps((Switch(branches, dtypes),), stored, result)
    return replace(switch, pipeline=switch).with_stages(shared.stages if shared else (), schema)


def _are_same(one: Any, other: Any) -> bool:
    if isinstance(one, Maps) and isinstance(other, Maps):
        return _are_same(one.transform, other.transform) and one.signature() == other.signature()
    if isinstance(one, MustNotBeRandom) and isinstance(other, MustNotBeRandom):
        return one.function is other.function
    return one is other


def _common(schemas: Sequence[Schema]) -> Schema:
    """The schema that holds the records of each, with the names of the first."""
    first = schemas[0]
    for other in schemas:
        pairs = list(zip(first.specs, other.specs, strict=False))
        is_moved = any(a.name != b.name and b.is_named and b.name in first.names for a, b in pairs)
        if is_moved or list(dict(leaves(first.tree))) != list(dict(leaves(other.tree))):
            raise ValueError(
                f"one dataset has the inputs {first.nested_names!r:.200}, and another has "
                f"{other.nested_names!r:.200}; nest and order them alike"
            )
    columns = zip(*(each.specs for each in schemas), strict=True)
    return first.with_specs(reduce(_either, specs) for specs in columns)


def _either(one: FieldSpec, other: FieldSpec) -> FieldSpec:
    kinds = {"s" if s.dtype == STRING else s.storage.kind.replace("u", "i") for s in (one, other)}
    stated = {each.pad_value for each in (one, other)} - {None}
    if len(kinds) > 1 or len(one.shape) != len(other.shape):
        raise ValueError(
            f"{one.name!r} is {one} in one dataset, and {other} in another; give it one type and "
            "one rank in all"
        )
    if len(stated) > 1:
        raise ValueError(f"the datasets pad {one.name!r} differently; give them one pad value")
    return replace(
        one.covering(other).padded_with(other.pad_value),
        dtype=one.dtype if kinds == {"s"} else np.promote_types(one.dtype, other.dtype).name,
        is_narrowed=one.is_narrowed and other.is_narrowed,
    )
