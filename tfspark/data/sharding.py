"""Routes the records of encoded segments to the workers that will train on them."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.bucket_sampler import Bucketing, Sampler
from tfspark.data.column import to_arrow
from tfspark.data.encoding import UNCOUNTED, Item, Key, Layout, SegmentStats, segments_in
from tfspark.data.processor import Processor
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Schema
from tfspark.data.transform import POSITION


@dataclass(frozen=True)
class ShardChunk:
    """Records for one worker. ``block`` is None if the records have changed since their count."""

    split: str
    indices: np.ndarray
    block: Block | None


_STALE = ShardChunk("", np.empty(0, np.int64), None)


class SegmentBuckets(NamedTuple):
    counts: np.ndarray  # of the segment's records in each bucket
    listed: bytes | None  # each record's bucket, compressed, if only a transform can tell it


def find_buckets(
    bucketing: Bucketing,
    transform: Processor | None,
    schema: Schema,
    start: int,
    blocks: Iterable[Block],
) -> SegmentBuckets:
    """``start`` is the position of the segment's first record."""
    found = [np.empty(0, np.uint32)]
    for block in blocks:
        parts = [block] if transform is None else transform.preview_blocks(schema, block, start)
        found += [bucketing.buckets(part).astype(np.uint32) for part in parts]
        start += block.rows
    buckets = np.concatenate(found)
    listed = None if transform is None else zlib.compress(buckets.data)
    return SegmentBuckets(bucketing.count(buckets), listed)


class BucketLayout:
    """The buckets of a split's records. ``found`` is in the order of the segments."""

    def __init__(self, bucketing: Bucketing, found: Mapping[Key, SegmentBuckets]) -> None:
        self.bucketing, self.found = bucketing, found
        self.earlier: dict[Key, np.ndarray] = {}  # records in each bucket, before each segment
        self.counts = bucketing.count(np.empty(0, np.int64))
        for key, each in found.items():
            self.earlier[key], self.counts = self.counts, self.counts + each.counts


@dataclass(frozen=True)
class Sharder:
    split: str
    schema: Schema  # of the blocks
    sampler: Sampler
    layout: Layout
    buckets: BucketLayout | None = None
    sends_positions: bool = False

    def shard(self, encoded: Iterable[Item]) -> Iterator[tuple[int, ShardChunk]]:
        """Yields ``(worker, chunk)`` pairs.

        If Spark computed a segment again and it changed, every worker gets a stale chunk.
        """
        for key, items in segments_in(encoded):
            extent, sent, is_same = self.layout.get(key, UNCOUNTED), 0, False
            indexer = _Indexer(self, key) if extent.records else None
            for item in items:
                if isinstance(item, Block):
                    fits = sent + item.rows <= extent.records
                    indices = indexer.next_indices(item, sent) if indexer and fits else None
                    if indices is None:
                        break
                    block = item.narrowed(self.schema.specs)
                    yield from self._chunks(block, extent.start + sent, indices)
                    sent += item.rows
                elif isinstance(item, SegmentStats) and item.error is None:
                    is_same = (sent, item.checksum) == (extent.records, extent.checksum)
            if not is_same:
                yield from ((worker, _STALE) for worker in range(self.sampler.workers))

    def _chunks(
        self, block: Block, start: int, indices: np.ndarray
    ) -> Iterator[tuple[int, ShardChunk]]:
        if self.sends_positions:
            positions = to_arrow(POSITION, block.rows, start + np.arange(block.rows))
            block = Block.of([*block.specs, POSITION], [*block.batch.columns, positions])
        owners = self.sampler.owners(indices)
        order, ends = np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))
        for worker, rows in enumerate(np.split(order, ends[:-1])):
            if len(rows):
                yield worker, ShardChunk(self.split, indices[rows], block.take(rows))


class _Indexer:
    """Gives the sampler's indices to one segment's records, a block at a time."""

    def __init__(self, sharder: Sharder, key: Key) -> None:
        self._sampler, self._start = sharder.sampler, sharder.layout[key].start
        if (buckets := sharder.buckets) is not None:
            counts, listed = buckets.found[key]
            self._by, self._earlier = buckets.bucketing, buckets.earlier[key]
            self._ends = self._earlier + counts
            self._listed = np.frombuffer(zlib.decompress(listed), np.uint32) if listed else None

    def next_indices(self, block: Block, sent: int) -> np.ndarray | None:
        """Returns None if a bucket has more records than were counted."""
        if isinstance(self._sampler, BatchSampler):
            return self._sampler.indices(self._start + sent + np.arange(block.rows))
        listed, earlier = self._listed, self._earlier
        buckets = self._by.buckets(block) if listed is None else listed[sent : sent + block.rows]
        self._earlier = earlier + self._by.count(buckets)
        is_within = (self._earlier <= self._ends).all()
        return self._sampler.indices(buckets, earlier) if is_within else None


def require_complete(
    samplers: Mapping[str, Sampler], rank: int, chunks: Iterable[tuple[int, ShardChunk]]
) -> Iterator[tuple[int, ShardChunk]]:
    """Yields a worker's chunks, and then a stale one if a whole segment has gone."""
    held = Counter[str]()
    for _, chunk in chunks:
        held[chunk.split] += len(chunk.indices)
        yield rank, chunk
    if any(held[split] != sampler.shard_size(rank) for split, sampler in samplers.items()):
        yield rank, _STALE
