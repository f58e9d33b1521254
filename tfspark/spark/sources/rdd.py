"""Reads RDDs of Python records."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from pyspark.errors import PySparkException
from pyspark.sql.utils import is_remote

from tfspark.data.blocks import PICKLED, to_blocks
from tfspark.data.encoding import Reader
from tfspark.data.schema import STRING, FieldSpec, Schema, Split
from tfspark.errors import ClusterError
from tfspark.spark import backends
from tfspark.spark.cached_split import CachedSplit, Source
from tfspark.spark.core import RDD, Py4JJavaError
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.serialization import to_pickled_blocks
from tfspark.spark.sources import rdd_readers
from tfspark.spark.sources.base import by_split, make_dataset, splits_of
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.schema_parsing import flat_schema
from tfspark.spark.sources.schema_scan import infer_schema

ONE_STRING = Schema((FieldSpec("input_0", (), STRING, is_named=False),))


def read_rdd(
    rdd: Any, val_rdd: Any, names: Any, shapes: Any, types: Any, config: DatasetConfig
) -> DistributedDataset:
    rdds = _require_rdds(("rdd", "val_rdd"), rdd, val_rdd)
    schema = config.declared
    if schema is None and not (names is None and shapes is None and types is None):
        schema = flat_schema(names, shapes, types)
    has_shapes = config.declared is not None or shapes is not None
    has_types = config.declared is not None or types is not None
    if schema is not None and has_shapes and not config.transforms:
        splits = splits_of(_sources(rdds, to_blocks), schema, config)
        return DistributedDataset(schema if has_types else _find_strings(splits), splits, config)

    splits = splits_of(_sources(rdds, to_pickled_blocks), PICKLED, config)
    if schema is None:
        schema = infer_schema(splits.values(), None)
    elif not (has_shapes and has_types):
        found = infer_schema(splits.values(), schema, is_given=True)
        specs = []
        for spec, seen in zip(schema.specs, found.specs, strict=True):
            is_typed = has_types or (has_shapes and seen.dtype != STRING)
            shape = (spec if has_shapes else seen).shape
            specs.append(replace(spec if is_typed else seen, shape=shape))
        schema = Schema(specs)
    if not config.transforms:
        splits = {name: _converted(split, schema) for name, split in splits.items()}
    return DistributedDataset(schema, splits, config)


def read_strings(
    arguments: tuple[str, str], rdd: Any, val_rdd: Any, config: DatasetConfig
) -> DistributedDataset:
    config.refuse_needless_declaration("without one, each record is one string")
    rdds = _require_rdds(arguments, rdd, val_rdd)
    read = to_pickled_blocks if config.transforms else to_blocks
    return make_dataset(ONE_STRING, _sources(rdds, read), config)


def rdd_source(rdd: RDD, read: Reader) -> Source:
    return Source("RDD", backends.of(rdd), lambda _: rdd, read, rdd)


def _sources(rdds: Mapping[Split, RDD], read: Reader) -> dict[Split, Source]:
    return {split: rdd_source(rdd, read) for split, rdd in rdds.items()}


def _converted(pickled: CachedSplit, schema: Schema) -> CachedSplit:
    """Converts the records cached for schema inference, so the user's RDD is evaluated once."""
    kept = pickled.blocks()
    source = replace(pickled.source, partitions=lambda _: kept, read=rdd_readers.unpickle_to_blocks)
    split = CachedSplit(pickled.name, source, schema, None)
    try:
        split.count()
    finally:
        pickled.release()
    return split


def _find_strings(splits: Mapping[Split, CachedSplit]) -> Schema:
    """Returns the splits' schema, with a string type wherever the first record has strings.

    The partition that this reads stays cached. An error in it is raised later, when the records
    are counted, as it is for a dataset whose types are declared.
    """
    training = splits[Split.TRAINING]
    schema, source, types = training.stored, training.source, []
    training.source = replace(source, read=rdd_readers.to_blocks_finding_strings)
    with contextlib.suppress(ClusterError, Py4JJavaError, PySparkException):
        types = cast(RDD, training.blocks()).mapPartitions(rdd_readers.first_types).take(1)
    training.source = source
    if types and types[0]:
        schema = Schema([replace(s, dtype=t) for s, t in zip(schema.specs, types[0], strict=True)])
    for split in splits.values():
        split.stored = schema
    return schema


def _require_rdds(arguments: tuple[str, str], rdd: Any, val_rdd: Any) -> dict[Split, RDD]:
    rdds = by_split(rdd, val_rdd)
    for argument, value in zip(arguments, rdds.values(), strict=False):
        if not isinstance(value, RDD):
            is_frame = hasattr(type(value), "sparkSession")
            remedy = "use TFDataset.from_dataframe" if is_frame else "make one with sc.parallelize"
            if is_remote():
                remedy = "Spark Connect has no RDDs, so use TFDataset.from_dataframe"
            raise TypeError(f"{argument} must be an RDD, not a {type(value).__name__}; {remedy}")
    return rdds
