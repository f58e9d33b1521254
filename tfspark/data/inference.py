"""Infers the layout of a dataset's records, or of what its transform makes of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.outline import Survey
from tfspark.data.spec import Layout
from tfspark.data.split import Split
from tfspark.data.storage import records_in
from tfspark.data.transform import Transform

_SAMPLE = 64  # records of each partition to try a transform on


def infer(splits: Iterable[Split], layout: Layout | None, is_given: bool = False) -> Layout:
    """The shapes and types that the records have: all of them, or with a transform a sample.

    ``layout`` says how they are nested. Unless the user has given it, it holds only if they agree.
    """
    surveys: list[Survey] = []
    for split in splits:
        split.require_records()
        if surveys:
            layout = surveys[0].layout
        look = partial(_survey, split.stored, split.transform(), layout, is_given)
        surveys += filter(None, split.scan(look, f"inferring the {split.name} records' shapes"))
    return reduce(Survey.__or__, surveys).inferred()


def _survey(
    stored: Layout,
    transform: Transform | None,
    layout: Layout | None,
    is_given: bool,
    start: int,
    blocks: Iterator[Block],
) -> Survey | None:
    records = records_in(stored, blocks) if transform is None else _sample(transform, start, blocks)
    return Survey.of(records, layout, is_given)


def _sample(transform: Transform, start: int, blocks: Iterator[Block]) -> Iterator[Any]:
    wanted = _SAMPLE
    for block in islice(blocks, _SAMPLE):
        yield from transform.preview(block, np.arange(min(wanted, block.rows)), start)
        start, wanted = start + block.rows, wanted - block.rows
        if wanted <= 0:
            return
