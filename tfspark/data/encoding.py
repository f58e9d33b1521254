"""Encodes a source as segments: consecutive records, whose key orders them among the others.

A segment is a partition, or a part of one file. It is encoded as its ``SegmentStart``, its blocks
and its ``SegmentStats``, so a task may get any segments in any order. A record's position follows
from the segments' keys and counts, and nothing is sorted.

This runs in Spark's Python workers. An error is returned as a value, because Spark would retry an
exception and then bury it in a Java stack trace.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from tfspark.data.bad_records import LeftOut
from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.schema import Schema
from tfspark.data.schema_inference import FieldStats, merge_stats
from tfspark.errors import DataError
from tfspark.tracebacks import user_line

#: Makes the blocks of one segment. It raises ``BadRecord`` or ``DataError``.
Reader: TypeAlias = Callable[[Schema, Iterable[Any]], Iterable[Block]]
#: A partition's number, or a file's path and an offset in it.
Key: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class RecordError:
    """Why a segment could not be encoded. ``index`` is that of the bad record, if any."""

    problem: str
    index: int | None = None
    is_complete: bool = False  # True if ``problem`` needs no context added


@dataclass(frozen=True)
class SegmentStart:
    key: Key


@dataclass(frozen=True)
class SegmentStats:
    """The last item of an encoded segment, which describes its blocks."""

    key: Key
    records: int
    checksum: int
    error: RecordError | None = None
    field_stats: tuple[FieldStats, ...] = ()
    fingerprint: int = 0
    nbytes: int = 0
    left_out: tuple[RecordError, ...] = ()  # whose indices count them too


class Extent(NamedTuple):
    """Where a segment lies in its split, and what it held when it was counted."""

    start: int
    records: int
    checksum: int


Item: TypeAlias = SegmentStart | Block | SegmentStats
Layout: TypeAlias = Mapping[Key, Extent]
#: Of a segment that was not there when the records were counted.
UNCOUNTED = Extent(0, 0, 0)


def encode_segment(
    schema: Schema, key: Key, records: Iterable[Any], will_retry: bool, read: Reader = to_blocks
) -> Iterator[Item]:
    count = checksum = fingerprint = size = 0
    error = None
    field_stats: tuple[FieldStats, ...] = ()
    schema = replace(schema, left_out=LeftOut(schema.left_out.most))
    yield SegmentStart(key)
    try:
        for block in read(schema, records):
            if not count or any(spec.varies for spec in block.specs):
                seen = tuple(FieldStats.of_column(column, block.rows) for column in block.columns)
                field_stats = merge_stats([field_stats, seen], len(seen))
            count, checksum = count + block.rows, block.checksum(checksum)
            fingerprint += block.fingerprint()
            size += block.batch.get_total_buffer_size()
            yield block
    except BadRecord as bad:
        error = RecordError(str(bad), bad.index)
    except DataError as cause:
        error = RecordError(str(cause), is_complete=True)
    except Exception as cause:
        if will_retry:  # the user's own code failed, perhaps on a transient network error
            raise
        where = user_line(traceback.extract_tb(cause.__traceback__))
        error = RecordError(
            f"{type(cause).__name__}: {cause}" + (f"\n  --> {where}" if where else "")
        )
    left_out = tuple(RecordError(why, n) for n, why in sorted(schema.left_out.problems.items()))
    yield SegmentStats(
        key, count, checksum, error, field_stats, fingerprint % 2**64, size, left_out
    )


def layout_of(segments: Sequence[SegmentStats]) -> Layout:
    """``segments`` are in the order of their keys."""
    layout, start = {}, 0
    for each in segments:
        layout[each.key] = Extent(start, each.records, each.checksum)
        start += each.records
    return layout


def segments_in(encoded: Iterable[Item]) -> Iterator[tuple[Key, Iterator[Item]]]:
    """Yields each segment's key, and its blocks followed by its stats."""
    items = iter(encoded)

    def until_stats() -> Iterator[Item]:
        for item in items:
            yield item
            if isinstance(item, SegmentStats):
                return

    for start in items:
        assert isinstance(start, SegmentStart)
        yield start.key, (rest := until_stats())
        deque(rest, maxlen=0)


def blocks_in(encoded: Iterable[Item]) -> Iterator[Block]:
    """Yields the blocks of encoded segments, and raises their error if they have one."""
    for item in encoded:
        if isinstance(item, Block):
            yield item
        elif isinstance(item, SegmentStats) and item.error is not None:
            raise DataError(item.error.problem)


def placed_segments(
    layout: Layout, encoded: Iterable[Item]
) -> Iterator[tuple[Key, int, Iterator[Block]]]:
    """Yields each segment's key, the position of its first record, and its blocks."""
    for key, items in segments_in(encoded):
        yield key, layout.get(key, UNCOUNTED).start, blocks_in(items)
