"""Reads row groups of Parquet files with Arrow, in Spark's Python workers.

Spark turns a file's columns into rows and those into Arrow's columns, which takes several times as
long. So tasks open the files themselves where that needs none of Spark's credentials or settings.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from tfspark.data.arrow import arrow_to_blocks
from tfspark.data.blocks import BLOCK_BYTES, Block
from tfspark.data.schema import Schema

_TRIAL_ROWS = 16
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, Arrow reads a whole column chunk


@dataclass(frozen=True)
class RowGroup:
    path: str
    number: int
    columns: Sequence[str]  # as this file spells them, one for each input


def row_groups_to_blocks(
    types: Sequence[pa.DataType], schema: Schema, groups: Iterable[RowGroup]
) -> Iterator[Block]:
    """The ``Reader`` of row groups. ``types`` are those that Spark would give the columns."""
    return arrow_to_blocks(schema, (batch for group in groups for batch in _batches(types, group)))


def open_file(path: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        pa.OSFile(path),
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _batches(types: Sequence[pa.DataType], group: RowGroup) -> Iterator[pa.RecordBatch]:
    try:
        with open_file(group.path) as file:
            read = list(dict.fromkeys(group.columns))
            rows = _batch_rows(file, group.number, read)
            for batch in file.iter_batches(rows, [group.number], read, use_threads=False):
                pairs = zip(map(batch.column, group.columns), types, strict=True)
                arrays = [
                    array if array.type == kind else array.cast(kind) for array, kind in pairs
                ]
                yield pa.record_batch(arrays, group.columns)
    except (OSError, pa.ArrowException) as error:
        raise OSError(f"the file {group.path!r} cannot be read ({error!s:.200})") from None


def _batch_rows(file: pq.ParquetFile, number: int, names: Sequence[str]) -> int:
    """Returns how many rows fill a block. Repeated values take next to no room in the file."""
    group = file.metadata.row_group(number)
    chunks = map(group.column, range(group.num_columns))
    own = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in names]
    size = sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in own) / group.num_rows
    if texts := {c.path_in_schema.partition(".")[0] for c in own if "BYTE" in c.physical_type}:
        trial = next(file.iter_batches(_TRIAL_ROWS, [number], list(texts), use_threads=False))
        size = max(size, trial.nbytes / trial.num_rows)
    return max(1, int(BLOCK_BYTES / max(size, 1)))
