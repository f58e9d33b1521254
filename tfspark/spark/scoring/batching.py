"""Regroups the records of blocks: by their shapes, or into the batches of one process."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter

import numpy as np
import pyarrow as pa

from tfspark.data.blocks import Block, group_by_size
from tfspark.data.column import Column
from tfspark.spark import backends, jobs
from tfspark.spark.backend import Partitions

# The limit on rows bounds a DataFrame's other columns, which wait for the predictions.
_POOL_BYTES, _POOL_ROWS = 32 << 20, 8192
#: A batch's part of a block: its position, whether the batch is all here, the block and its rows.
_Piece = tuple[int, bool, Block, np.ndarray]


def by_shape(columns: Sequence[Column], rows: np.ndarray) -> list[np.ndarray]:
    """Split ``rows`` into groups, in each of which every column has one shape."""
    if not columns:
        return [rows]
    shapes = np.hstack([column.shapes(rows) for column in columns])
    order = np.lexsort(shapes.T)
    return np.split(rows[order], 1 + np.flatnonzero(np.diff(shapes[order], axis=0).any(axis=1)))


def pooled(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join consecutive blocks, so that more records of one shape meet."""

    def size(block: Block) -> int:
        return max(block.batch.nbytes, block.rows * _POOL_BYTES // _POOL_ROWS)

    return map(_joined, group_by_size(filter(lambda b: b.rows, blocks), size, _POOL_BYTES))


def count_records(blocks: Partitions) -> dict[int, int]:
    """The number of records in each partition that has any, in the partitions' order."""
    return dict(sorted(jobs.collect(blocks.mapPartitionsWithIndex(_count), "counting records")))


def in_whole_batches(blocks: Partitions, counts: Mapping[int, int], rows: int) -> Partitions:
    """Return blocks that split into the batches that one process makes of all the records.

    Only the last batch, which stays the last, and those that span partitions are shuffled.
    ``blocks`` is read twice.
    """
    if not counts:
        return blocks
    total, starts = sum(counts.values()), accumulate(counts.values(), initial=0)
    spans = {n: (start, start + counts[n]) for n, start in zip(counts, starts, strict=False)}
    shared = sorted({(end - 1) // rows for _, end in spans.values() if end % rows or end == total})
    spans = {n: (start, min(end, total - 1)) for n, (start, end) in spans.items()}
    pieces = blocks.mapPartitionsWithIndex(partial(_pieces, spans, rows))
    inner, edges = pieces.mapPartitions(partial(_inner_batches, rows)), pieces.mapPartitions(_edges)
    targets = {batch: target for target, batch in enumerate(shared)}
    met = edges.partitionBy(len(shared), lambda position: targets[position // rows])
    return backends.of(blocks).union([inner, met.mapPartitions(_shared_batch)])


def _count(partition: int, blocks: Iterable[Block]) -> list[tuple[int, int]]:
    count = sum(block.rows for block in blocks)
    return [(partition, count)] if count else []


def _pieces(
    spans: Mapping[int, tuple[int, int]], rows: int, partition: int, blocks: Iterable[Block]
) -> Iterator[_Piece]:
    first, end = spans.get(partition, (0, 0))
    start = first
    for block in filter(lambda each: each.rows, blocks):
        for own in np.split(np.arange(block.rows), range(-start % rows or rows, block.rows, rows)):
            batch_start = start - start % rows
            yield start, first <= batch_start <= end - rows, block, own
            start += len(own)


def _inner_batches(rows: int, pieces: Iterable[_Piece]) -> Iterator[Block]:
    parts = (block.take(own) for _, is_inner, block, own in pieces if is_inner)
    return map(_joined, group_by_size(parts, lambda part: part.rows, rows))


def _edges(pieces: Iterable[_Piece]) -> Iterator[tuple[int, Block]]:
    return ((start, block.take(own)) for start, is_inner, block, own in pieces if not is_inner)


def _shared_batch(pieces: Iterable[tuple[int, Block]]) -> list[Block]:
    parts = [block for _, block in sorted(pieces, key=itemgetter(0))]
    return [_joined(parts)] if parts else []


def _joined(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    columns = zip(*(block.batch.columns for block in blocks), strict=True)
    return Block.of(blocks[0].specs, list(map(pa.concat_arrays, columns)))
