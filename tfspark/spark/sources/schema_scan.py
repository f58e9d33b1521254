"""Scans a dataset's cached records, to infer their schema or that of the transform's output."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from tfspark.data.blocks import Block, records_in
from tfspark.data.processor import BadRecordError
from tfspark.data.schema import Schema
from tfspark.data.schema_inference import RecordStats
from tfspark.data.transform import Transform
from tfspark.spark.cached_split import CachedSplit
from tfspark.spark.serialization import make_transform

_SAMPLE = 64  # records of each segment to try a transform on
_STRINGS, _STRINGS_IN_ALL = 200, 4000  # of one input, in each segment and in all


def infer_schema(
    splits: Iterable[CachedSplit], schema: Schema | None, is_given: bool = False
) -> Schema:
    """Infers shapes and types from all the records, or from a sample of a transform's outputs.

    ``schema`` gives their nesting. Unless ``is_given``, it is used only if the records match it.
    Under ``max_bad_records``, the sample leaves out the records on which the transform fails.
    """
    stats: list[RecordStats] = []
    for split in splits:
        split.require_records()
        schema = stats[0].schema if stats else schema
        stats += _scan(split, schema, is_given, skips_bad=split.source.left_out.most > 0)
        if not stats:
            stats += _scan(split, schema, is_given, skips_bad=False)  # which raises the first error
    return reduce(RecordStats.__or__, stats).inferred()


def _scan(
    split: CachedSplit, schema: Schema | None, is_given: bool, skips_bad: bool
) -> Iterable[RecordStats]:
    stored, transform = split.stored, None
    if split.function is not None:
        transform = make_transform(split.name, split.function, stored)

    def task(start: int, blocks: Iterator[Block]) -> RecordStats | None:
        if transform is None:
            return RecordStats.of(records_in(stored, blocks), schema, is_given)
        return RecordStats.of(_sample(transform, skips_bad, start, blocks), schema, is_given)

    return filter(None, split.scan(task, f"inferring the {split.name} records' shapes"))


def _sample(
    transform: Transform, skips_bad: bool, start: int, blocks: Iterator[Block]
) -> Iterator[Any]:
    """Their seed is fixed, so a resumed run infers the same."""
    wanted = _SAMPLE
    for block in islice(blocks, _SAMPLE):
        rows = np.arange(min(wanted, block.rows))
        for own in rows[:, None] if skips_bad else [rows]:
            with contextlib.suppress(*[BadRecordError] * skips_bad):
                yield from transform.outputs(block.columns, own, start + own, 0, 0)
        start, wanted = start + block.rows, wanted - block.rows
        if wanted <= 0:
            return


def sample_strings(split: CachedSplit, numbers: list[int]) -> list[list[bytes]]:
    """Returns the first strings of every segment, for each of the inputs with these numbers."""
    count = max(1, min(_STRINGS, _STRINGS_IN_ALL // max(1, len(split.segments()))))
    found = split.scan(partial(_first_strings, numbers, count), "looking at the string columns")
    return [[text for each in found for text in each[place]] for place in range(len(numbers))]


def _first_strings(
    numbers: list[int], count: int, _: int, blocks: Iterator[Block]
) -> list[list[bytes]]:
    for block in blocks:
        rows = np.arange(min(block.rows, count))
        return [block.columns[n].batch(rows).reshape(-1)[:count].tolist() for n in numbers]
    return [[] for _ in numbers]
