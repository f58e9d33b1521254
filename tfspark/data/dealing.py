"""The per-partition functions that convert an RDD's records, count them, and deal them out.

They run in Spark's Python workers. A fault travels as a value, not as an exception, which Spark
would retry and then bury in a Java trace.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.plan import BatchPlan
from tfspark.data.spec import Layout
from tfspark.source import user_line


@dataclass(frozen=True)
class Fault:
    """Why a partition could not be converted; ``index`` is the record's, if one is to blame."""

    problem: str
    index: int | None = None


@dataclass(frozen=True)
class Tally:
    """What one partition held. It is the last item of a converted partition."""

    records: int
    checksum: int
    fault: Fault | None = None


@dataclass(frozen=True)
class Piece:
    """Records on their way to a worker. ``block`` is None if their count is stale."""

    split: str
    slots: np.ndarray
    block: Block | None


def convert(layout: Layout, records: Iterable[Any], will_retry: bool) -> Iterator[Block | Tally]:
    """A partition's blocks, then its tally."""
    count = checksum = 0
    fault = None
    try:
        for block in to_blocks(layout, records):
            count, checksum = count + block.rows, block.checksum(checksum)
            yield block
    except BadRecord as bad:
        fault = Fault(str(bad), bad.index)
    except Exception as error:
        if will_retry:  # the user's own code failed, perhaps on a passing network fault
            raise
        where = user_line(traceback.extract_tb(error.__traceback__))
        fault = Fault(f"{type(error).__name__}: {error}" + (f"\n  --> {where}" if where else ""))
    yield Tally(count, checksum, fault)


def deal(
    split: str,
    plan: BatchPlan,
    tallies: Sequence[Tally],
    partition: int,
    converted: Iterable[Block | Tally],
) -> Iterator[tuple[int, Piece]]:
    """A converted partition as ``(worker, piece)`` pairs.

    If Spark had to compute the partition again and it came out different, every worker is told.
    """
    position = sum(tally.records for tally in tallies[:partition])
    end = position + tallies[partition].records
    for item in converted:
        if isinstance(item, Tally):
            if item != tallies[partition]:
                stale = Piece(split, np.empty(0, np.int64), None)
                yield from ((worker, stale) for worker in range(plan.workers))
            continue
        start, position = position, position + item.rows
        if position <= end:
            slots = plan.slots(np.arange(start, position))
            owners = plan.owners(slots)
            for worker in np.unique(owners).tolist():
                rows = np.flatnonzero(owners == worker)
                yield worker, Piece(split, slots[rows], item.take(rows))
