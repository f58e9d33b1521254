"""Encodes one partition of a source as blocks, followed by their statistics.

This runs in Spark's Python workers. An error is returned as a value, because Spark would retry an
exception and then bury it in a Java stack trace.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.schema import Schema
from tfspark.data.schema_inference import FieldStats, merge_stats
from tfspark.errors import DataError
from tfspark.tracebacks import user_line

#: Makes the blocks of one partition. It raises ``BadRecord`` or ``DataError``.
Reader: TypeAlias = Callable[[Schema, Iterable[Any]], Iterable[Block]]


@dataclass(frozen=True)
class RecordError:
    """Why a partition could not be encoded. ``index`` is that of the bad record, if any."""

    problem: str
    index: int | None = None
    is_complete: bool = False  # True if ``problem`` needs no context added


@dataclass(frozen=True)
class PartitionStats:
    """The last item of an encoded partition, which describes its blocks."""

    records: int
    checksum: int
    error: RecordError | None = None
    field_stats: tuple[FieldStats, ...] = ()
    fingerprint: int = 0


def encode_partition(
    schema: Schema, records: Iterable[Any], will_retry: bool, read: Reader = to_blocks
) -> Iterator[Block | PartitionStats]:
    """Yields a partition's blocks, then its ``PartitionStats``."""
    count = checksum = fingerprint = 0
    error = None
    field_stats: tuple[FieldStats, ...] = ()
    try:
        for block in read(schema, records):
            count, checksum = count + block.rows, block.checksum(checksum)
            fingerprint += block.fingerprint()
            seen = tuple(FieldStats.of_column(column, block.rows) for column in block.columns)
            field_stats = merge_stats([field_stats, seen], len(seen))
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
    yield PartitionStats(count, checksum, error, field_stats, fingerprint % 2**64)


def blocks_in(encoded: Iterable[Block | PartitionStats]) -> Iterator[Block]:
    """Yields the blocks of an encoded partition, and raises its error if it has one."""
    for item in encoded:
        if isinstance(item, Block):
            yield item
        elif item.error is not None:
            raise DataError(item.error.problem)


def start_of(partition_stats: Sequence[PartitionStats], partition: int) -> int:
    """Returns the position in the source of a partition's first record."""
    return sum(stats.records for stats in partition_stats[:partition])
