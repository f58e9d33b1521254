"""Partitions of Python objects in a DataFrame, in place of the RDDs that Spark Connect lacks."""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial, reduce
from itertools import chain
from typing import Any
from uuid import uuid4

import pyarrow as pa
from pyspark import StorageLevel, TaskContext, cloudpickle
from pyspark.sql import DataFrame, SparkSession

from tfspark.data.blocks import BLOCK_BYTES, group_by_size
from tfspark.spark import cleaner
from tfspark.spark.backend import Cache

Batches = Iterator[pa.RecordBatch]
_Step = Callable[[int, Any], Iterable[Any]]  # takes the partition's number and its items
_ROWS = "target int, item binary"  # where a shuffle sends the item, and its pickle
_ARROW_ROWS = pa.schema({"target": pa.int32(), "item": pa.binary()})
_ROW_OVERHEAD = 64
_WIDE_SHUFFLE = 1000  # from this many partitions on, Spark's reduce tasks prefer no host


class _View:
    """A temporary view of a frame, which is dropped once no plan on this client refers to it.

    The client sends a frame's whole plan with each query, and the server resolves it anew. With
    ``rand()`` or JDBC that gives another plan, which misses the cache. A view is resolved once, and
    unlike a checkpoint it can compute a lost partition again.
    """

    def __init__(self, frame: DataFrame) -> None:
        self.name = f"tfspark_{uuid4().hex}"
        frame.createTempView(self.name)
        cleaner.when_collected(self, partial(frame.sparkSession.catalog.dropTempView, self.name))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)


class FramePartitions:
    """A DataFrame, and the functions that one ``mapInArrow`` applies to each of its partitions.

    With ``is_pickled``, the frame's rows are pickled items. Otherwise the items are its Arrow
    record batches.
    """

    def __init__(self, frame: DataFrame, is_pickled: bool, view: _View | None = None) -> None:
        self._frame, self._is_pickled = frame, is_pickled
        self._steps: tuple[_Step, ...] = ()
        self._view = view  # if the frame reads one
        self._shuffle: tuple[DataFrame, int] | None = None  # its input, and its partitions

    @property
    def session(self) -> SparkSession:
        return self._frame.sparkSession

    def mapPartitions(self, function: Callable[[Any], Iterable[Any]]) -> FramePartitions:
        return self.mapPartitionsWithIndex(lambda _, items: function(items))

    def mapPartitionsWithIndex(self, function: _Step) -> FramePartitions:
        mapped = copy(self)
        mapped._steps = (*self._steps, function)
        return mapped

    def partitionBy(self, count: int, choose: Callable[[Any], int]) -> FramePartitions:
        rows = self._rows(lambda pair: choose(pair[0]))
        shuffled = FramePartitions(rows.repartitionById(count, "target"), is_pickled=True)
        shuffled._shuffle = rows, count
        return shuffled

    def spread(self) -> FramePartitions:
        """The same result of ``partitionBy``, through a wide shuffle that is mostly empty."""
        assert self._shuffle is not None
        (rows, count), spread = self._shuffle, copy(self)
        stride = math.ceil(_WIDE_SHUFFLE / count)
        spread._frame = rows.repartitionById(count * stride, rows.target * stride).coalesce(count)
        return spread

    @staticmethod
    def union(parts: Sequence[FramePartitions]) -> FramePartitions:
        rows = reduce(lambda some, more: some.union(more), (part._rows() for part in parts))
        return FramePartitions(rows, is_pickled=True)

    def collect(self) -> list[Any]:
        return [pickle.loads(row.item) for row in self._rows().select("item").collect()]

    def to_frame(self, encode: Callable[[Any], Batches], schema: Any) -> DataFrame:
        """The DataFrame of the record batches that ``encode`` makes of each partition's items."""
        frame = self._frame
        if self._is_pickled:  # under a union, the task's own partition number would be shifted
            frame = frame.selectExpr("spark_partition_id() AS number", "item")
        # Spark shares one cache among equal plans, so the token makes each plan unlike any other.
        # The plan holds the task, and so keeps the view alive.
        task = partial(_run, (uuid4().hex, self._view), self._is_pickled, self._steps, encode)
        return frame.mapInArrow(task, schema)

    def _rows(self, target: Callable[[Any], int] = lambda _: 0) -> DataFrame:
        return self.to_frame(partial(_pickled, target), _ROWS)


class FrameCache(Cache):
    """A summary's row has the target 1, by which a query picks it."""

    def __init__(self, partitions: FramePartitions, summary: type, stores: bool) -> None:
        self._view = _View(partitions._rows(lambda item: int(isinstance(item, summary))))
        self.owner, self._rows = partitions.session, partitions.session.table(self._view.name)
        if stores:
            self._rows.persist(StorageLevel.DISK_ONLY)

    def items(self, most_partitions: int | None = None) -> FramePartitions:
        rows = self._rows if most_partitions is None else self._rows.coalesce(most_partitions)
        return FramePartitions(rows, is_pickled=True, view=self._view)

    def collect(self) -> list[Any]:
        return [pickle.loads(row.item) for row in self._rows.where("target = 1").collect()]

    def unpersist(self) -> None:
        self._rows.unpersist()


def _run(
    _token: object,
    is_pickled: bool,
    steps: Sequence[_Step],
    encode: Callable[[Any], Batches],
    batches: Iterable[pa.RecordBatch],
) -> Batches:
    task = TaskContext.get()
    assert task is not None
    number, batches = task.partitionId(), filter(len, batches)
    items: Iterable[Any] = batches
    if is_pickled and (first := next(batches, None)) is not None:
        number = first["number"][0].as_py()
        cells = (cell for batch in chain([first], batches) for cell in batch["item"])
        items = (pickle.loads(cell.as_buffer()) for cell in cells)
    for step in steps:
        items = step(number, iter(items))
    yield from encode(items)
    deque(batches, maxlen=0)  # Spark expects its input to be read to the end


def _pickled(target: Callable[[Any], int], items: Iterable[Any]) -> Batches:
    rows = ((target(item), cloudpickle.dumps(item)) for item in items)
    for group in group_by_size(rows, lambda row: len(row[1]) + _ROW_OVERHEAD, BLOCK_BYTES):
        yield pa.record_batch(list(map(list, zip(*group, strict=True))), schema=_ARROW_ROWS)
