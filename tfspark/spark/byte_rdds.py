"""Keeps Python objects in a classic session's JVM as plain bytes, which it moves without a look.

PySpark's own route from a DataFrame to an RDD pickles each row in the JVM, and none of its actions
picks items without sending them all to Python. So this module uses PySpark's private JVM handles.

The bytes are a tag and a piece of a pickle, in turn. The JVM copies a row many times, so a large
pickle comes in several pieces.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import NoneType
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel, cloudpickle
from pyspark.serializers import NoOpSerializer

from tfspark.data.blocks import BLOCK_BYTES, group_by_size
from tfspark.spark.backend import Cache
from tfspark.spark.connect.partitions import FramePartitions
from tfspark.spark.core import RDD

_PIECE_BYTES = 2 * BLOCK_BYTES
_LAST_PIECE, _SUMMARY, _MORE_FOLLOWS = (number.to_bytes(8) for number in range(3))


class ByteCache(Cache):
    def __init__(self, context: Any, partitions: Any, summary: type, stores: bool) -> None:
        self.owner, self._partitions, self._stores = context, partitions, stores
        self._encode = partial(_tagged_pieces, summary)

    @cached_property
    def _bytes(self) -> RDD:
        """For a DataFrame, this runs the query's shuffles, so the first job is what asks for it."""
        source = self._partitions
        if isinstance(source, RDD):
            made = source.mapPartitions(self._encode)._reserialize(NoOpSerializer())
        else:
            rows = source.to_frame(partial(_as_rows, self._encode), "piece binary")._jdf
            binary = self.owner._jvm.org.apache.spark.sql.Encoders.BINARY()
            made = RDD(getattr(rows, "as")(binary).javaRDD(), self.owner, NoOpSerializer())
        return made.persist(StorageLevel.DISK_ONLY) if self._stores else made

    def items(self, most_partitions: int | None = None) -> RDD:
        held = self._bytes
        if most_partitions is not None and most_partitions < held.getNumPartitions():
            held = held.coalesce(most_partitions)
        return held.mapPartitions(_joined_items)

    def collect(self) -> list[Any]:
        pairs = self.owner._jvm.PairwiseRDD(self._bytes._jrdd.rdd()).asJavaPairRDD()
        return list(map(pickle.loads, pairs.lookup(int.from_bytes(_SUMMARY)).toArray()))

    def unpersist(self) -> None:
        if "_bytes" in vars(self):
            self._bytes.unpersist()


class ClassicFramePartitions(FramePartitions):
    """A classic session's DataFrame as Arrow batches, with the functions that are mapped on it."""

    def collect(self) -> list[Any]:
        """Many small items travel as one, since each row costs the JVM a round of copies."""
        pickled = self.mapPartitions(_pickled_groups)
        groups = ByteCache(self.session.sparkContext, pickled, NoneType, stores=False).items()
        return [pickle.loads(each) for group in groups.collect() for each in group]


def _pickled_groups(items: Iterable[Any]) -> Iterator[list[bytes]]:
    return group_by_size(map(cloudpickle.dumps, items), len, BLOCK_BYTES)


def _tagged_pieces(summary: type, items: Iterable[Any]) -> Iterator[bytes | memoryview]:
    for item in items:
        whole = memoryview(cloudpickle.dumps(item))
        if isinstance(item, summary):
            yield from (_SUMMARY, whole)
            continue
        for start in range(0, len(whole), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            yield from (_MORE_FOLLOWS if end < len(whole) else _LAST_PIECE, whole[start:end])


def _as_rows(encode: Callable[[Any], Iterable[Any]], items: Any) -> Iterator[pa.RecordBatch]:
    pieces = iter(encode(items))
    for pair in zip(pieces, pieces, strict=True):
        yield pa.record_batch([pa.array(pair, pa.binary())], ["piece"])


def _joined_items(tagged: Iterable[bytes]) -> Iterator[Any]:
    stream, pieces = iter(tagged), []
    for tag, piece in zip(stream, stream, strict=True):
        pieces.append(piece)
        if tag != _MORE_FOLLOWS:
            whole, pieces = b"".join(pieces), []
            yield pickle.loads(whole)
