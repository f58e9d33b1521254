"""The training or the validation records of a dataset, as Spark holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from pyspark import TaskContext

from tfspark.data.bad_records import LeftOut, report
from tfspark.data.blocks import Block, records_in, within_limit
from tfspark.data.bucket_sampler import BucketBatchSampler, Bucketing, Sampler
from tfspark.data.encoding import (
    Item,
    Key,
    Layout,
    Reader,
    SegmentStats,
    blocks_in,
    encode_segment,
    layout_of,
    placed_segments,
)
from tfspark.data.processor import Processor
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Schema
from tfspark.data.schema_inference import FieldStats, merge_stats
from tfspark.data.sharding import BucketLayout, Sharder, find_buckets
from tfspark.errors import DataError, DiskError, TFSparkError
from tfspark.spark import background, cleaner, jobs
from tfspark.spark.backend import Backend, Cache, Partitions
from tfspark.spark.core import RDD
from tfspark.spark.serialization import make_processor

# Starting a Python task costs as much as reading megabytes, so a task reads many small partitions.
_TASK_BYTES = 128 << 20
_TASKS_PER_CORE = 2


@dataclass(frozen=True)
class Source:
    """Where a split's records come from, and how to read them as blocks."""

    kind: str  # for messages: "the training RDD", "the training DataFrame"
    backend: Backend
    partitions: Callable[[Schema], Partitions]  # called on the driver
    read: Reader  # called on each of those partitions, or on each segment
    rdd: RDD | None = None  # the records, if the user has them as an RDD
    origin: CachedSplit | None = None  # the split that this one is a share of
    frame: tuple[Any, Sequence[str]] | None = None  # a DataFrame, and each stored input's column
    #: The same items as ``(segment's key, item)`` pairs. Without it, a partition is a segment.
    keyed: Callable[[], Partitions] | None = None
    is_stored: bool = False  # True if Spark holds the records already, so a cache would be a copy
    #: How many bad records may be left out, and those that the driver has left out already.
    left_out: LeftOut = field(default_factory=LeftOut)


class CachedSplit:
    """Evaluates its source once, on first use, and keeps the blocks on the executors' disks.

    A subclass with ``parts`` is a view of those splits' records, and stores nothing itself.
    """

    parts: Sequence[CachedSplit] = ()

    def __init__(self, name: str, source: Source, stored: Schema, function: Any) -> None:
        """``function`` is the split's transform, its ``Maps``, or None."""
        self.name, self.source, self.stored, self.function = name, source, stored, function
        self._cache: Cache | None = None
        self._segments: list[SegmentStats] | None = None
        self._is_in_order = True  # whether the partitions hold the segments in their order
        self._buckets: BucketLayout | None = None
        self._read_as: dict[tuple[str, ...], CachedSplit] = {}

    @cached_property
    def rdd(self) -> Partitions:
        """The records in their order, before any transform."""
        if self.source.rdd is not None:
            return self.source.rdd
        layout = self.layout()
        blocks = self.blocks().mapPartitions(blocks_in)
        if not self._is_in_order:  # each partition gets one segment, from one task and so in order
            numbered = self.blocks().mapPartitions(partial(_numbered_blocks, layout))
            blocks = numbered.partitionBy(len(layout), int).mapPartitions(_values)
        return blocks.mapPartitions(partial(records_in, self.stored))

    @property
    def is_cached(self) -> bool:
        return all(each._cache is not None for each in self._holders())

    def blocks(self, is_grouped: bool = False) -> Partitions:
        """Returns the encoded segments, in the source's partitions.

        With ``is_grouped``, they are in any order, and in few partitions if they are small.
        """
        if not is_grouped or self.source.is_stored:
            return self._cached().items()
        tasks = task_count(self.source.backend, sum(each.nbytes for each in self.segments()))
        return self._cached().items(tasks)

    def segments(self) -> list[SegmentStats]:
        """Returns the stats of the segments, in their order. The first call reads the source."""
        if self._segments is None:
            segments = self._collect_stats()
            seen = (zip(s.field_stats, self.stored.specs, strict=False) for s in segments)
            if not all(observed.fits(spec) for pairs in seen for observed, spec in pairs):
                self.release()  # the blocks predate the inferred schema, which is now checked
                segments = self._collect_stats()
            self._report(segments)
            self._segments = segments
        return self._segments

    def read_ahead(self) -> None:
        """Starts what ``segments`` would wait for."""
        for each in self._holders():
            if each._segments is None:
                background.start(each._cached(), each._doing)

    def stop_reading(self) -> None:
        for each in self._holders():
            background.stop(each._cache)

    def layout(self) -> Layout:
        return layout_of(self.segments())

    def count(self) -> int:
        return sum(stats.records for stats in self.segments())

    def fingerprint(self) -> int:
        """Tells other records apart, whatever their partitions and their order."""
        return sum(stats.records + stats.fingerprint for stats in self.segments()) % 2**64

    def left_out(self) -> list[str]:
        """Returns the errors of the records that ``max_bad_records`` leaves out."""
        return self._problems(self.segments())

    def require_records(self) -> int:
        if not self.count():
            raise DataError(
                f"the {self.name} {self.source.kind} has no records; check its source and any "
                "filter in front of it"
            )
        return self.count()

    def field_stats(self) -> tuple[FieldStats, ...]:
        return merge_stats((each.field_stats for each in self.segments()), len(self.stored.specs))

    def scan(self, function: Callable[[int, Iterator[Block]], Any], doing: str) -> list[Any]:
        """Returns ``function(first position, blocks)`` for each segment, in their order."""
        return list(self._scan(function, doing).values())

    def read_as(self, stored: Schema) -> CachedSplit:
        """Returns a split that reads the same source with other types."""
        split = CachedSplit(self.name, self.source, stored, self.function)
        return self._read_as.setdefault(tuple(spec.dtype for spec in stored.specs), split)

    def transform(self) -> Processor | None:
        if self.function is None:
            return None
        return make_processor(self.name, self.function, self.stored)

    def sampler(
        self, batch_size: int, workers: int, seed: int | None, by: Bucketing | None, fed: Schema
    ) -> Sampler:
        """``fed`` is the schema after any transform, which ``by`` refers to."""
        records = self.require_records()
        if by is None:
            return BatchSampler(records, batch_size, workers, seed)
        if self._buckets is None:
            task = partial(find_buckets, by, self.transform(), fed)
            self._buckets = BucketLayout(by, self._scan(task, f"measuring the {self.name} records"))
        return BucketBatchSampler(tuple(self._buckets.counts.tolist()), batch_size, workers, seed)

    def sharded(self, sampler: Sampler) -> Partitions:
        """Returns ``(worker, chunk)`` pairs for the latest result of ``sampler``."""
        has_transform = self.function is not None
        sharder = Sharder(
            self.name, self.stored, sampler, self.layout(), self._buckets, has_transform
        )
        return self.blocks(is_grouped=True).mapPartitions(sharder.shard)

    def forget_count(self) -> None:
        self._segments = self._buckets = None
        for part in self.parts:
            part.forget_count()

    def release(self) -> None:
        """Free the executors' disks. The source is evaluated anew if it is needed again."""
        if self._cache is not None:
            self._unpersist.detach()
            _free(self._cache)
        self._cache = self._segments = self._buckets = None
        for part in self.parts:
            part.release()

    def _holders(self) -> list[CachedSplit]:
        """The splits whose caches hold the records."""
        return [each for part in self.parts for each in part._holders()] or [self]

    @property
    def _doing(self) -> str:
        return f"reading the {self.name} records"

    def _cached(self) -> Cache:
        if self._cache is None:
            backend = self.source.backend
            backend.prepare()
            encoded = _encoded(self.source, self.stored)
            self._cache = backend.cache(encoded, SegmentStats, stores=not self.source.is_stored)
            self._unpersist = cleaner.when_collected(self, partial(_free, self._cache))
        return self._cache

    def _scan(self, function: Callable[[int, Iterator[Block]], Any], doing: str) -> dict[Key, Any]:
        task = partial(_scan_segments, function, self.layout())
        scanned = self.blocks(is_grouped=True).mapPartitions(task)
        found = sorted(jobs.collect(scanned, doing), key=itemgetter(0))
        for _, result in found:
            if isinstance(result, TFSparkError):
                raise result
        return dict(found)

    def _problems(self, segments: Sequence[SegmentStats]) -> list[str]:
        found, start = sorted(self.source.left_out.problems.items()), 0
        for stats in segments:
            found += [(start + (each.index or 0), each.problem) for each in stats.left_out]
            start += stats.records + len(stats.left_out)
        return [f"{self.name} record {n} (counted from 0): {problem}" for n, problem in found]

    def _report(self, segments: Sequence[SegmentStats]) -> None:
        problems, records = self._problems(segments), sum(each.records for each in segments)
        report(self.name, problems, records + len(problems), self.source.left_out.most)

    def _collect_stats(self) -> list[SegmentStats]:
        try:
            found = background.collect(self._cached(), self._doing)
        except DiskError:
            self.release()
            raise
        segments = sorted(found, key=attrgetter("key"))
        self._is_in_order, start = segments == found, 0
        for stats in segments:
            if (error := stats.error) is None:
                start += stats.records + len(stats.left_out)
                continue
            self.release()
            if error.index is not None and stats.left_out:  # there was no room for one more
                last = replace(stats, left_out=(*stats.left_out, error))
                self._report([*segments[: segments.index(stats)], last])
            if error.is_complete:
                raise DataError(error.problem)
            what = (
                f"computing the {self.name} {self.source.kind} failed in partition {stats.key[0]}"
            )
            if error.index is not None:
                what = f"{self.name} record {start + error.index} (counted from 0)"
            raise DataError(f"{what}: {error.problem}")
        return segments


def task_count(backend: Backend, size: int) -> int:
    """Returns how many tasks should read so many bytes."""
    return max(_TASKS_PER_CORE * backend.parallelism(), size // _TASK_BYTES)


def identity_reader(_: Schema, blocks: Iterable[Block]) -> Iterable[Block]:
    """The ``Reader`` for partitions that hold blocks already."""
    return blocks


def _free(cache: Cache) -> None:
    background.stop(cache)
    cache.unpersist()


def _encoded(source: Source, stored: Schema) -> Partitions:
    limit, attempts = source.backend.record_limit(), source.backend.task_attempts()
    schema, read = replace(stored, left_out=source.left_out), source.read

    def encode(key: Key, records: Iterable[Any]) -> Iterator[Item]:
        task = TaskContext.get()
        will_retry = task is not None and task.attemptNumber() + 1 < attempts
        return encode_segment(
            schema, key, records, will_retry, lambda *given: within_limit(read(*given), limit)
        )

    def encode_keyed(pairs: Iterable[tuple[Key, Any]]) -> Iterator[Item]:
        for key, own in groupby(pairs, itemgetter(0)):
            yield from encode(key, _values(own))

    if source.keyed is not None:
        return source.keyed().mapPartitions(encode_keyed)
    return source.partitions(stored).mapPartitionsWithIndex(lambda n, own: encode((n,), own))


def _values(pairs: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    return map(itemgetter(1), pairs)


def _numbered_blocks(layout: Layout, encoded: Iterable[Item]) -> Iterator[tuple[int, Block]]:
    numbers = {key: number for number, key in enumerate(layout)}
    for key, _, blocks in placed_segments(layout, encoded):
        yield from ((numbers[key], block) for block in blocks)


def _scan_segments(
    function: Callable[..., Any], layout: Layout, encoded: Iterable[Item]
) -> Iterator[tuple[Key, Any]]:
    for key, start, blocks in placed_segments(layout, encoded):
        try:
            yield key, function(start, blocks)
        except TFSparkError as error:
            yield key, error
