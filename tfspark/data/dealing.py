"""The per-partition functions that convert a source's records, count them, and deal them out.

They run in Spark's Python workers. A fault travels as a value, not as an exception, which Spark
would retry and then bury in a Java trace.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.buckets import Bucketing, BucketPlan, Plan
from tfspark.data.column import Column
from tfspark.data.sighting import Sighting, merged
from tfspark.data.spec import Layout
from tfspark.data.transform import POSITION, Transform
from tfspark.errors import DataError, TFSparkError
from tfspark.source import user_line

#: Makes the blocks of one partition. It raises ``BadRecord`` or ``DataError``.
Reader: TypeAlias = Callable[[Layout, Iterable[Any]], Iterable[Block]]
_PREVIEW_ROWS = 64  # a transform's outputs, such as decoded images, may be far larger than a block


@dataclass(frozen=True)
class Fault:
    """Why a partition could not be converted; ``index`` is the record's, if one is to blame."""

    problem: str
    index: int | None = None
    is_worded: bool = False  # whether ``problem`` is a whole message


@dataclass(frozen=True)
class Tally:
    """What one partition held. It is the last item of a converted partition."""

    records: int
    checksum: int
    fault: Fault | None = None
    sightings: tuple[Sighting, ...] = ()


@dataclass(frozen=True)
class Piece:
    """Records on their way to a worker. ``block`` is None if their count is stale."""

    split: str
    slots: np.ndarray
    block: Block | None


def convert(
    layout: Layout, records: Iterable[Any], will_retry: bool, read: Reader = to_blocks
) -> Iterator[Block | Tally]:
    """A partition's blocks, then its tally."""
    count = checksum = 0
    fault = None
    sightings: tuple[Sighting, ...] = ()
    try:
        for block in read(layout, records):
            count, checksum = count + block.rows, block.checksum(checksum)
            seen = tuple(Sighting.of_column(column, block.rows) for column in block.columns)
            sightings = merged([sightings, seen], len(seen))
            yield block
    except BadRecord as bad:
        fault = Fault(str(bad), bad.index)
    except DataError as error:
        fault = Fault(str(error), is_worded=True)
    except Exception as error:
        if will_retry:  # the user's own code failed, perhaps on a passing network fault
            raise
        where = user_line(traceback.extract_tb(error.__traceback__))
        fault = Fault(f"{type(error).__name__}: {error}" + (f"\n  --> {where}" if where else ""))
    yield Tally(count, checksum, fault, sightings)


def blocks_in(converted: Iterable[Block | Tally]) -> Iterator[Block]:
    """The blocks of a converted partition. It is an error if they are not all there."""
    for item in converted:
        if isinstance(item, Block):
            yield item
        elif item.fault is not None:
            raise DataError(item.fault.problem)


def start_of(tallies: Sequence[Tally], partition: int) -> int:
    """The position in the source of a partition's first record."""
    return sum(tally.records for tally in tallies[:partition])


def find_buckets(
    bucketing: Bucketing,
    transform: Transform | None,
    layout: Layout,
    tallies: Sequence[Tally],
    partition: int,
    converted: Iterable[Block | Tally],
) -> Iterator[np.ndarray | Block | Tally | TFSparkError]:
    """A converted partition, with the buckets of each block's records in front of that block."""
    start = start_of(tallies, partition)
    for item in converted:
        if isinstance(item, Block):
            parts: Iterable[Block] = [item]
            if transform is not None:
                chunks = np.array_split(np.arange(item.rows), -(-item.rows // _PREVIEW_ROWS))
                parts = (
                    transform.block(layout, transform.preview(item, rows, start), start + rows)
                    for rows in chunks
                )
            try:
                yield np.concatenate([bucketing.of(part) for part in parts])
            except TFSparkError as error:
                yield error
                return
            start += item.rows
        yield item


@dataclass(frozen=True)
class Dealer:
    split: str
    layout: Layout  # of the blocks
    plan: Plan
    tallies: Sequence[Tally]
    bucket_counts: np.ndarray | None = None  # by partition and bucket
    sends_positions: bool = False

    def deal(self, partition: int, items: Iterable[Any]) -> Iterator[tuple[int, Piece]]:
        """A partition from ``convert`` or ``find_buckets`` as ``(worker, piece)`` pairs.

        If Spark had to compute it again and it came out different, every worker is told.
        """
        tally, counts = self.tallies[partition], self.bucket_counts
        if counts is None:
            counts = np.array([[each.records] for each in self.tallies])
        dealt, due = counts[:partition].sum(axis=0), counts[: partition + 1].sum(axis=0)
        buckets, is_same = None, False
        for item in items:
            if isinstance(item, np.ndarray):
                buckets = item
            elif not isinstance(item, Block):
                is_same = item == tally and bool((dealt == due).all())
            else:
                added = item.rows if buckets is None else np.bincount(buckets, minlength=len(due))
                if (dealt + added <= due).all():
                    yield from self._pieces(item.narrowed(self.layout), buckets, dealt)
                dealt = dealt + added
        if not is_same:
            stale = Piece(self.split, np.empty(0, np.int64), None)
            yield from ((worker, stale) for worker in range(self.plan.workers))

    def _pieces(
        self, block: Block, buckets: np.ndarray | None, earlier: np.ndarray
    ) -> Iterator[tuple[int, Piece]]:
        positions = earlier.sum() + np.arange(block.rows)
        if isinstance(self.plan, BucketPlan):
            assert buckets is not None
            slots = self.plan.slots(buckets, earlier)
        else:
            slots = self.plan.slots(positions)
        if self.sends_positions:
            block = Block(block.rows, (*block.columns, Column.of(POSITION, positions, [])))
        owners = self.plan.owners(slots)
        for worker in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == worker)
            yield worker, Piece(self.split, slots[rows], block.take(rows))
