"""The training or the validation records of a dataset, as Spark holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from pyspark import StorageLevel, TaskContext

from tfspark.data.blocks import Block, records_in, within_limit
from tfspark.data.bucket_sampler import BucketBatchSampler, Bucketing, Sampler
from tfspark.data.encoding import PartitionStats, Reader, blocks_in, encode_partition, start_of
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Schema
from tfspark.data.schema_inference import FieldStats, merge_stats
from tfspark.data.sharding import Sharder, find_buckets
from tfspark.data.transform import Transform
from tfspark.errors import DataError, DiskError, TFSparkError
from tfspark.spark import cleaner, jobs
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.core import RDD
from tfspark.spark.serialization import make_transform


@dataclass(frozen=True)
class Source:
    """Where a split's records come from, and how to read them as blocks."""

    kind: str  # for messages: "the training RDD", "the training DataFrame"
    backend: Backend
    partitions: Callable[[Schema], Partitions]  # called on the driver
    read: Reader  # called on each of those partitions
    rdd: RDD | None = None  # the records, if the user has them as an RDD
    origin: CachedSplit | None = None  # the split whose count ``partitions`` relies on
    frame: tuple[Any, Sequence[str]] | None = None  # a DataFrame, and each stored input's column
    is_converted: bool = False  # True if ``partitions`` can be cached without a pass through Python


class CachedSplit:
    """Evaluates its source once, on first use, and keeps the blocks on the executors' disks."""

    def __init__(
        self, name: str, source: Source, stored: Schema, function: Callable[[Any], Any] | None
    ) -> None:
        self.name, self.source, self.stored, self.function = name, source, stored, function
        self._cache: Partitions | None = None
        self._partition_stats: list[PartitionStats] | None = None
        self._bucketed: tuple[Partitions, np.ndarray] | None = None

    @cached_property
    def rdd(self) -> Partitions:
        """The records, before any transform."""
        if self.source.rdd is not None:
            return self.source.rdd
        return self.blocks().mapPartitions(partial(_records, self.stored))

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def blocks(self) -> Partitions:
        """Returns each partition's blocks, followed by its ``PartitionStats``."""
        if self._cache is None:
            source = self.source
            source.backend.prepare()
            attempts = source.backend.task_attempts()
            read = partial(_read_within, source.backend.record_limit(), source.read)
            encode = partial(_encode_in_task, self.stored, read, attempts)
            partitions = source.partitions(self.stored)
            if source.is_converted:
                self._cache = partitions.persist(StorageLevel.DISK_ONLY)
                self._blocks = self._cache.mapPartitions(encode)
            else:
                self._blocks = partitions.mapPartitions(encode)
                self._cache = self._blocks.persist(StorageLevel.DISK_ONLY)
            self._unpersist = cleaner.when_collected(self, self._cache.unpersist)
        return self._blocks

    def partition_stats(self) -> list[PartitionStats]:
        if self._partition_stats is None:
            partition_stats = self._collect_stats()
            seen = (zip(s.field_stats, self.stored.specs, strict=False) for s in partition_stats)
            if not all(observed.fits(spec) for pairs in seen for observed, spec in pairs):
                self.release()  # the blocks predate the inferred schema, which is now checked
                partition_stats = self._collect_stats()
            self._partition_stats = partition_stats
        return self._partition_stats

    def count(self) -> int:
        return sum(stats.records for stats in self.partition_stats())

    def fingerprint(self) -> int:
        """Tells other records apart, whatever their partitions and their order."""
        if self.source.origin is not None:
            return self.source.origin.fingerprint()
        return sum(stats.records + stats.fingerprint for stats in self.partition_stats()) % 2**64

    def require_records(self) -> int:
        if not self.count():
            raise DataError(
                f"the {self.name} {self.source.kind} has no records; check its source and any "
                "filter in front of it"
            )
        return self.count()

    def field_stats(self) -> tuple[FieldStats, ...]:
        by_partition = (stats.field_stats for stats in self.partition_stats())
        return merge_stats(by_partition, len(self.stored.specs))

    def scan(self, function: Callable[[int, Iterator[Block]], Any], doing: str) -> list[Any]:
        """Returns ``function(first position, blocks)`` for each partition."""
        task = partial(_scan_partition, function, self.partition_stats())
        return jobs.results(self.blocks().mapPartitionsWithIndex(task), doing)

    def read_as(self, stored: Schema) -> CachedSplit:
        """Returns a split that reads the same source with other types."""
        return CachedSplit(self.name, self.source, stored, self.function)

    def transform(self) -> Transform | None:
        if self.function is None:
            return None
        return make_transform(self.name, self.function, self.stored)

    def sampler(
        self, batch_size: int, workers: int, seed: int | None, by: Bucketing | None, fed: Schema
    ) -> Sampler:
        """``fed`` is the schema after any transform, which ``by`` refers to."""
        records = self.require_records()
        if by is None:
            return BatchSampler(records, batch_size, workers, seed)
        if self._bucketed is None:
            task = partial(find_buckets, by, self.transform(), fed, self.partition_stats())
            bucketed = self.blocks().mapPartitionsWithIndex(task)
            if self.function is not None:
                bucketed.persist(StorageLevel.DISK_ONLY)
                cleaner.when_collected(self, bucketed.unpersist)
            counting = bucketed.mapPartitions(partial(_count_buckets, by))
            counts = jobs.results(counting, f"measuring the {self.name} records")
            self._bucketed = bucketed, np.array(counts)
        counts = self._bucketed[1].sum(axis=0).tolist()
        return BucketBatchSampler(tuple(counts), batch_size, workers, seed)

    def sharded(self, sampler: Sampler) -> Partitions:
        """Returns ``(worker, chunk)`` pairs for the latest result of ``sampler``."""
        items, counts = self._bucketed or (self.blocks(), None)
        has_transform = self.function is not None
        sharder = Sharder(
            self.name, self.stored, sampler, self.partition_stats(), counts, has_transform
        )
        return items.mapPartitionsWithIndex(sharder.shard)

    def forget_count(self) -> None:
        if self._bucketed is not None and self.function is not None:
            self._bucketed[0].unpersist()
        self._partition_stats = self._bucketed = None
        if self.source.origin is not None:
            self.source.origin.forget_count()
            self.release()

    def release(self) -> None:
        """Free the executors' disks. The source is evaluated anew if it is needed again."""
        if self._cache is not None:
            self._unpersist.detach()
            self._cache.unpersist()
        self._cache = self._partition_stats = None

    def _collect_stats(self) -> list[PartitionStats]:
        only_stats = self.blocks().mapPartitions(_only_stats)
        try:
            partition_stats = jobs.collect(only_stats, f"reading the {self.name} records")
        except DiskError:
            self.release()
            raise
        for partition, stats in enumerate(partition_stats):
            if (error := stats.error) is None:
                continue
            self.release()
            if error.is_complete:
                raise DataError(error.problem)
            if error.index is None:
                what = (
                    f"computing the {self.name} {self.source.kind} failed in partition {partition}"
                )
            else:
                position = start_of(partition_stats, partition) + error.index
                what = f"{self.name} record {position} (counted from 0)"
            raise DataError(f"{what}: {error.problem}")
        return partition_stats


#: Takes source positions, the record count and a fraction. Returns a mask of those held out.
Holdout: TypeAlias = Callable[[np.ndarray, int, float], np.ndarray]


def random_holdout(positions: np.ndarray, records: int, fraction: float) -> np.ndarray:
    # A fixed seed, so that a resumed run validates on records that it has never trained on.
    shuffled = BatchSampler(records, 1, 1, seed=0).indices(positions % records)
    return shuffled < round(fraction * records)


def tail_holdout(positions: np.ndarray, records: int, fraction: float) -> np.ndarray:
    """Holds out the last records, exactly as Keras's ``validation_split`` does."""
    return positions >= math.floor(records * (1.0 - fraction))


def holdout_split(
    whole: CachedSplit, name: str, holdout: Holdout, fraction: float, is_held: bool, function: Any
) -> CachedSplit:
    """Returns the held-out records, or the others. Only their positions decide which."""

    def partitions(_: Schema) -> Partitions:
        task = partial(_holdout_blocks, whole.partition_stats(), holdout, fraction, is_held)
        return whole.blocks().mapPartitionsWithIndex(task)

    kind = f"share of the {whole.source.kind}"
    rdd = whole.rdd if isinstance(whole.rdd, RDD) else None
    source = Source(kind, whole.source.backend, partitions, identity_reader, rdd, whole)
    return CachedSplit(name, source, whole.stored, function)


def identity_reader(_: Schema, blocks: Iterable[Block]) -> Iterable[Block]:
    """The ``Reader`` for partitions that hold blocks already."""
    return blocks


def _read_within(limit: int, read: Reader, schema: Schema, items: Iterable[Any]) -> Iterable[Block]:
    return within_limit(read(schema, items), limit)


def _encode_in_task(
    schema: Schema, read: Reader, attempts: int, records: Iterable[Any]
) -> Iterator[Block | PartitionStats]:
    task = TaskContext.get()
    will_retry = task is not None and task.attemptNumber() + 1 < attempts
    return encode_partition(schema, records, will_retry, read)


def _only_stats(encoded: Iterable[Block | PartitionStats]) -> list[PartitionStats]:
    return [item for item in encoded if isinstance(item, PartitionStats)]


def _records(schema: Schema, encoded: Iterable[Block | PartitionStats]) -> Iterator[Any]:
    return records_in(schema, blocks_in(encoded))


def _holdout_blocks(
    partition_stats: list[PartitionStats],
    holdout: Holdout,
    fraction: float,
    is_held: bool,
    partition: int,
    encoded: Iterable[Any],
) -> Iterator[Block]:
    records = sum(stats.records for stats in partition_stats)
    start = start_of(partition_stats, partition)
    for block in blocks_in(encoded):
        positions = np.arange(start, start + block.rows)
        rows = np.flatnonzero(holdout(positions, records, fraction) == is_held)
        start += block.rows
        if len(rows):
            yield block.take(rows)


def _scan_partition(
    function: Callable[..., Any],
    partition_stats: list[PartitionStats],
    partition: int,
    encoded: Iterable[Any],
) -> list[Any]:
    try:
        return [function(start_of(partition_stats, partition), blocks_in(encoded))]
    except TFSparkError as error:
        return [error]


def _count_buckets(by: Bucketing, items: Iterable[Any]) -> list[Any]:
    counts = by.count(np.empty(0, np.int64))
    for item in items:
        if isinstance(item, TFSparkError):
            return [item]
        if isinstance(item, np.ndarray):
            counts += by.count(item)
    return [counts]
