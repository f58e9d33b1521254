"""Another split's records, under other maps and without those that cannot be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, cast

import numpy as np

from tfspark.data.bad_records import report
from tfspark.data.blocks import Block
from tfspark.data.encoding import SegmentStats
from tfspark.data.processor import BadRecordError, Processor
from tfspark.data.schema import Schema
from tfspark.spark.backend import Partitions
from tfspark.spark.cached_split import CachedSplit
from tfspark.spark.holdout import own_records
from tfspark.spark.sources.config import DatasetConfig


class MappedSplit(CachedSplit):
    """``function`` makes records of ``schema``, if there is one."""

    def __init__(
        self, split: CachedSplit, function: Any, schema: Schema, config: DatasetConfig
    ) -> None:
        self.whole: CachedSplit = split.whole if isinstance(split, MappedSplit) else split
        stored = schema if function is None else split.stored
        super().__init__(split.name, split.source, stored, function)
        self.parts, self._schema, self._config = [self.whole], schema, config
        self._bad: tuple[Sequence[SegmentStats], list[BadRecordError]] | None = None

    def bad_records(self) -> list[BadRecordError]:
        """Returns the errors of the records that are left out. The first call maps all records.

        Only then can the others have the batches that they would have without those.
        """
        most = self._config.max_bad_records
        if not most or self.function is None:
            return []
        segments = self.whole.segments()
        if self._bad is None or self._bad[0] != segments:
            task = partial(_bad_records, cast(Processor, self.transform()), self._schema, most)
            found = self.whole.scan(task, f"looking for bad {self.name} records")
            errors = [error for own in found for error in own]
            if errors:
                problems = [*(unread := self.whole.left_out()), *map(_one_line, errors)]
                report(self.name, problems, self.whole.count() + len(unread), most)
            self._bad = segments, errors
        return self._bad[1]

    def left_out(self) -> list[str]:
        return [*self.whole.left_out(), *map(_one_line, self.bad_records())]

    @cached_property
    def rdd(self) -> Partitions:
        return self.whole.rdd

    def blocks(self, is_grouped: bool = False) -> Partitions:
        encoded = self.whole.blocks(is_grouped)
        if not self.bad_records():
            return encoded
        is_bad = partial(np.isin, test_elements=self._positions())
        return encoded.mapPartitions(partial(own_records, is_bad, self.whole.layout(), False))

    def segments(self) -> list[SegmentStats]:
        segments = self.whole.segments()
        if not self.bad_records():
            return segments
        ends = np.cumsum([stats.records for stats in segments])
        counts = np.diff(np.searchsorted(self._positions(), ends), prepend=0).tolist()
        return [replace(s, records=s.records - n) for s, n in zip(segments, counts, strict=True)]

    def fingerprint(self) -> int:
        return (self.whole.fingerprint() - len(self.bad_records())) % 2**64

    def read_as(self, stored: Schema) -> CachedSplit:
        return MappedSplit(self.whole.read_as(stored), self.function, stored, self._config)

    def _positions(self) -> np.ndarray:
        return np.array([error.position for error in self.bad_records()])


def _one_line(error: BadRecordError) -> str:
    """Drops the stack, whose lines are indented."""
    return f"{' '.join(line for line in str(error).splitlines() if line[:1].strip()):.600}"


def _bad_records(
    processor: Processor, schema: Schema, most: int, start: int, blocks: Iterator[Block]
) -> list[BadRecordError]:
    found: list[BadRecordError] = []
    for block in blocks:
        found += islice(processor.bad_records(schema, block, start), most + 1 - len(found))
        start += block.rows
    return sorted(found, key=lambda error: error.position)
