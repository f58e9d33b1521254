"""Reads arrays as records that a dataset's transform or maps take."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfspark.data.blocks import Block, records_in
from tfspark.data.schema import Schema, Split
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.scoring.partition_reader import without_labels
from tfspark.spark.scoring.records import Records
from tfspark.spark.sources.arrays import read_arrays
from tfspark.spark.sources.pandas_frames import with_columns


class _Form(NamedTuple):
    """How a record is nested. ``kind`` is tuple or list if it is a sequence of ``parts``."""

    depth: int  # of its first value, counting containers and axes alike
    kind: type | None
    parts: int


def transformed_arrays(arrays: Any, dataset: DistributedDataset) -> Records:
    """The arrays' rows, read through the dataset's transform, which gets None for absent labels."""
    config, known = copy(dataset.config), Records.from_dataset(dataset).for_others()
    config.declared, config.bucket_by, config.max_bad_records = known.given, None, 0
    config.transforms = dict.fromkeys(Split, known.transform or _unchanged)
    given = read_arrays(with_columns(arrays, _columns(dataset)), None, config)
    records = replace(Records.from_dataset(given), schema=known.schema, maps=known.maps)
    if known.transform is None:  # maps read only the inputs that the model needs
        return records
    own, wanted = _first_form(given), _first_form(dataset)
    if own is None or wanted is None:
        return records
    is_bare = wanted.kind is not None and own.depth == wanted.depth - 1
    if not is_bare and own.depth != wanted.depth:
        raise ValueError(
            "arrays go through the dataset's transform, but their rows are not nested as its "
            "records or their features are; to score them as they are, pass "
            "TFDataset.from_ndarrays(arrays)"
        )
    # The rows of one array may be lists too, and those are complete.
    parts = len(arrays) if isinstance(arrays, list | tuple) else wanted.parts
    missing = wanted.parts - (1 if is_bare else parts)
    if wanted.kind is None or not (is_bare or missing > 0):
        return records
    assert records.transform is not None
    transform = without_labels(records.transform, [None] * missing, wanted.kind, is_bare)
    return replace(records, transform=transform)


def _unchanged(record: Any) -> Any:
    return record


def _columns(dataset: DistributedDataset) -> list[list[Any]]:
    """The columns that the transform reads, for each part of a record that has named ones."""
    split = dataset.splits[Split.TRAINING]
    if split.source.frame is None:
        return dataset.config.pandas_columns
    by_input = dict(zip(Schema(split.stored.tree).names, split.source.frame[1], strict=True))
    return [[by_input[name] for name in Schema([part]).names] for part in split.stored.tree]


def _first_form(dataset: DistributedDataset) -> _Form | None:
    split = dataset.splits[Split.TRAINING]
    forms = split.scan(partial(_form_in, split.stored), "looking at the first record")
    return next(filter(None, forms), None)


def _form_in(stored: Schema, _: int, blocks: Iterator[Block]) -> _Form | None:
    for record in records_in(stored, blocks):
        kind = next((each for each in (tuple, list) if isinstance(record, each)), None)
        return _Form(_depth(record), kind, len(record) if kind else 0)
    return None


def _depth(value: Any) -> int:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return 1 if hasattr(value, "toArray") else np.ndim(value)
