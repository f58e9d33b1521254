"""The steps that all sources share."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tfspark.data.blocks import PICKLED
from tfspark.data.schema import Schema, Split
from tfspark.spark.cached_split import CachedSplit, Source
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.schema_scan import infer_schema


def by_split(training: Any, validation: Any) -> dict[Split, Any]:
    given = {Split.TRAINING: training}
    return given if validation is None else given | {Split.VALIDATION: validation}


def splits_of(
    sources: Mapping[Split, Source], stored: Schema, config: DatasetConfig
) -> dict[Split, CachedSplit]:
    splits = {}
    for name, own in sources.items():
        own = replace(own, left_out=replace(own.left_out, most=config.max_bad_records))
        splits[name] = CachedSplit(name, own, stored, config.transforms.get(name))
    return splits


def make_dataset(
    own: Schema, sources: Mapping[Split, Source], config: DatasetConfig
) -> DistributedDataset:
    """Returns a dataset of the schema ``own``. With a transform, the sources must be PICKLED."""
    if not config.transforms:
        return DistributedDataset(own, splits_of(sources, own, config), config)
    splits = splits_of(sources, PICKLED, config)
    return DistributedDataset(config.declared or infer_schema(splits.values(), own), splits, config)


def path_list(given: Any) -> list[str]:
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths or not all(
        isinstance(path, str | os.PathLike) and str(path).strip() for path in paths
    ):
        raise TypeError(f"expected a path or a list of paths, not {given!r:.80}")
    return [os.fspath(path) for path in paths]
