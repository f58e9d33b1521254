"""Splits one source into training and validation records, both read from that source's cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.encoding import UNCOUNTED, Extent, Item, Layout, SegmentStart, SegmentStats
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Schema, Split
from tfspark.spark import jobs
from tfspark.spark.backend import Partitions
from tfspark.spark.cached_split import CachedSplit

#: Takes source positions, the record count and a fraction. Returns a mask of those held out.
Holdout: TypeAlias = Callable[[np.ndarray, int, float], np.ndarray]
_Mask: TypeAlias = Callable[[np.ndarray], np.ndarray]
_POSITIONS_AT_ONCE = 1 << 16


def random_holdout(positions: np.ndarray, records: int, fraction: float) -> np.ndarray:
    # A fixed seed, so that a resumed run validates on records that it has never trained on.
    shuffled = BatchSampler(records, 1, 1, seed=0).indices(positions % records)
    return shuffled < round(fraction * records)


def tail_holdout(positions: np.ndarray, records: int, fraction: float) -> np.ndarray:
    """Holds out the last records, exactly as Keras's ``validation_split`` does."""
    return positions >= math.floor(records * (1.0 - fraction))


@dataclass(eq=False)
class Division:
    """Which records of ``whole`` are held out. Only their positions decide that."""

    whole: CachedSplit
    holdout: Holdout
    fraction: float
    _counted: tuple[Sequence[SegmentStats], list[int]] | None = None

    def mask(self) -> _Mask:
        holdout, records, fraction = self.holdout, self.whole.count(), self.fraction
        return lambda positions: holdout(positions, records, fraction)

    def held_counts(self) -> list[int]:
        """Returns the number of held-out records in each segment. No record is read for that."""
        segments = self.whole.segments()
        if self._counted is None or self._counted[0] != segments:
            backend, extents = self.whole.source.backend, list(self.whole.layout().values())
            mask, count = self.mask(), max(1, min(backend.parallelism(), len(extents)))
            tasks = backend.tasks(count, lambda n: [_count(mask, own) for own in extents[n::count]])
            found = jobs.collect(tasks, "splitting records")
            self._counted = segments, [found[n % count][n // count] for n in range(len(extents))]
        return self._counted[1]


class Share(CachedSplit):
    """The held-out records, for validation, or the others."""

    def __init__(self, name: Split, division: Division, function: Any) -> None:
        whole = division.whole
        source = replace(whole.source, kind=f"share of the {whole.source.kind}", origin=whole)
        super().__init__(name, source, whole.stored, function)
        self._division, self._whole, self._is_held = division, whole, name == Split.VALIDATION
        self.parts = [whole]

    @cached_property
    def rdd(self) -> Partitions:
        return self._whole.rdd

    def blocks(self, is_grouped: bool = False) -> Partitions:
        own = partial(own_records, self._division.mask(), self._whole.layout(), self._is_held)
        return self._whole.blocks(is_grouped).mapPartitions(own)

    def segments(self) -> list[SegmentStats]:
        pairs = zip(self._whole.segments(), self._division.held_counts(), strict=True)
        return [
            replace(stats, records=held if self._is_held else stats.records - held)
            for stats, held in pairs
        ]

    def fingerprint(self) -> int:
        return self._whole.fingerprint()

    def read_as(self, stored: Schema) -> CachedSplit:
        division = replace(self._division, whole=self._whole.read_as(stored))
        return Share(Split(self.name), division, self.function)

    def release(self) -> None:
        """The whole stays, since another order of its records would mix the two shares."""
        self._buckets = None


def _count(mask: _Mask, extent: Extent) -> int:
    end = extent.start + extent.records
    firsts = range(extent.start, end, _POSITIONS_AT_ONCE)
    parts = (np.arange(first, min(first + _POSITIONS_AT_ONCE, end)) for first in firsts)
    return sum(int(mask(part).sum()) for part in parts)


def own_records(
    mask: _Mask, layout: Layout, is_held: bool, encoded: Iterable[Item]
) -> Iterator[Item]:
    """Keeps the records whose positions ``mask`` holds out, or else the others."""
    start = 0
    for item in encoded:
        if isinstance(item, SegmentStart):
            start = layout.get(item.key, UNCOUNTED).start
        if not isinstance(item, Block):
            yield item
            continue
        rows = np.flatnonzero(mask(np.arange(start, start + item.rows)) == is_held)
        start += item.rows
        if len(rows):
            yield item.take(rows)
