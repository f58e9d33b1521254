"""The training or the validation records of a dataset, as Spark holds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from pyspark import RDD, StorageLevel, TaskContext

from tfspark.data.blocks import Block
from tfspark.data.dealing import Tally, convert, deal
from tfspark.data.plan import BatchPlan
from tfspark.data.spec import Layout
from tfspark.errors import DataError
from tfspark.spark import jobs


class Split:
    """Evaluates its RDD once, on first use, and keeps the blocks on the executors' disks."""

    def __init__(self, name: str, rdd: RDD, layout: Layout) -> None:
        self.name, self.rdd, self._layout = name, rdd, layout
        self._blocks: RDD | None = None
        self._tallies: list[Tally] | None = None

    def count(self) -> int:
        if self._tallies is None:
            self._tallies = self._convert()
        return sum(tally.records for tally in self._tallies)

    def forget_count(self) -> None:
        self._tallies = None

    def dealt(self, plan: BatchPlan) -> RDD:
        """``(worker, piece)`` pairs. ``plan`` must be for ``count()`` records."""
        assert self._blocks is not None and self._tallies is not None
        return self._blocks.mapPartitionsWithIndex(partial(deal, self.name, plan, self._tallies))

    def _convert(self) -> list[Tally]:
        context = self.rdd.context
        if self._blocks is None:
            jobs.prepare(context)
            task = partial(_convert_partition, self._layout, jobs.task_attempts(context))
            self._blocks = self.rdd.mapPartitions(task).persist(StorageLevel.DISK_ONLY)
        only_tallies = self._blocks.filter(lambda item: isinstance(item, Tally))
        tallies = jobs.collect(only_tallies, f"reading the {self.name} records")
        position = 0
        for partition, tally in enumerate(tallies):
            if tally.fault is not None:
                self._blocks.unpersist()
                self._blocks = None
                if tally.fault.index is None:
                    what = f"computing the {self.name} RDD failed in partition {partition}"
                else:
                    what = f"{self.name} record {position + tally.fault.index} (counted from 0)"
                raise DataError(f"{what}: {tally.fault.problem}")
            position += tally.records
        return tallies


def _convert_partition(
    layout: Layout, attempts: int, records: Iterable[Any]
) -> Iterator[Block | Tally]:
    task = TaskContext.get()
    return convert(layout, records, task is not None and task.attemptNumber() + 1 < attempts)
