"""Carries blocks through a DataFrame, as rows of Arrow IPC bytes.

These functions run in Spark's Python workers.
"""

from base64 import b64encode
from binascii import a2b_base64
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from tfspark.data.arrow import arrow_to_blocks
from tfspark.data.blocks import BLOCK_BYTES, BadRecord, Block, within_limit
from tfspark.data.schema import Schema

# A bad record ends the partition with a row that has its index and the problem, and no block.
# A block is Base64 text, since the JVM pickles binary for Python byte by byte, and no smaller.
# The JVM copies a row many times, so a large block comes in pieces, whose index counts down to 0.
_PIECE_BYTES = 2 * BLOCK_BYTES
ROW_SCHEMA = "block string, index long, problem string"
_ARROW_SCHEMA = pa.schema({"block": pa.string(), "index": pa.int64(), "problem": pa.string()})


def to_ipc_rows(
    schema: Schema, limit: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Converts a partition in ``mapInArrow``."""
    batches = iter(batches)
    try:
        for block in within_limit(arrow_to_blocks(schema, batches), limit):
            message = memoryview(block.batch.serialize())
            starts = range(0, len(message), _PIECE_BYTES)
            for left, start in zip(reversed(range(len(starts))), starts, strict=True):
                yield _row(block=b64encode(message[start : start + _PIECE_BYTES]), index=left)
    except BadRecord as bad:
        yield _row(index=bad.index, problem=str(bad))
        for _ in batches:  # Spark expects its input to be read to the end
            pass


def read_ipc_rows(schema: Schema, rows: Iterable[Any]) -> Iterator[Block]:
    """The ``Reader`` of the rows that ``to_ipc_rows`` made with the same schema."""
    pieces = []
    for piece, index, problem in rows:
        if piece is None:
            raise BadRecord(index, problem)
        pieces.append(a2b_base64(piece))
        if not index:
            yield Block.from_ipc(schema.specs, b"".join(pieces))
            pieces.clear()


def _row(**cells: Any) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([cells], _ARROW_SCHEMA)
