"""Pickles the user's transforms and records with Spark's cloudpickle.

Plain pickle cannot send a function or a class that is defined in the user's ``__main__``.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from types import SimpleNamespace
from typing import Any

from pyspark import cloudpickle

from tfspark.data.blocks import BLOCK_BYTES, PICKLED, BadRecord, Block, group_by_size
from tfspark.data.column import to_arrow
from tfspark.data.limits import MOST_RECORD_BYTES, TOO_DEEP, too_large
from tfspark.data.processor import Processor, TracedMaps
from tfspark.data.schema import Schema
from tfspark.data.transform import Transform
from tfspark.settings import Settings
from tfspark.spark import backends
from tfspark.spark.core import Broadcast

_BYTES_OVERHEAD = 64


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Broadcast):  # a worker is no Spark task, so it could not fetch one
            return SimpleNamespace, (), {"value": obj.value}
        return super().reducer_override(obj)


def serialize_transform(argument: str, function: Any) -> bytes:
    if not callable(function):
        raise TypeError(f"{argument} must be a function of one record, not {function!r:.60}")
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(function)
    except Exception as error:
        raise ValueError(
            f"{argument} cannot be sent to the workers ({str(error).split('. ')[0][:200]}); "
            "it must not refer to a SparkContext, an RDD, a session, a lock or an open file"
        ) from None
    return buffer.getvalue()


def make_transform(split: str | None, function: Callable[[Any], Any], stored: Schema) -> Transform:
    """Returns ``function`` ready for the workers, with the stall limits of the Spark settings."""
    limits = current_settings().stall_limits
    return Transform(split, serialize_transform("transform", function), stored, limits)


def make_processor(split: str | None, function: Any, stored: Schema) -> Processor:
    """Returns a split's transform, its maps or both, ready for the workers."""
    if not isinstance(function, TracedMaps):
        return make_transform(split, function, stored)
    first = function.transform and make_transform(split, function.transform, stored)
    return function.runner(split, first, current_settings().task_cpus)


def current_settings() -> Settings:
    backend = backends.running()
    return Settings.of([]) if backend is None else backend.settings()


def to_pickled_blocks(_: Schema, records: Iterable[Any]) -> Iterator[Block]:
    """The ``Reader`` for the schema ``PICKLED``."""
    pickles = starmap(_pickled, enumerate(records))
    for group in group_by_size(pickles, lambda each: len(each) + _BYTES_OVERHEAD, BLOCK_BYTES):
        yield Block.of(PICKLED.specs, [to_arrow(PICKLED.specs[0], len(group), group)])


def _pickled(index: int, record: Any) -> bytes:
    parts: list[Any] = []  # a large value is passed by reference, so it is measured before a copy
    try:
        cloudpickle.dump(record, SimpleNamespace(write=parts.append))
    except pickle.PicklingError as error:
        if isinstance(error.__cause__, RecursionError):
            raise BadRecord(index, f"it {TOO_DEEP}; flatten it") from None
        raise
    if (size := sum(memoryview(part).nbytes for part in parts)) > MOST_RECORD_BYTES:
        raise BadRecord(index, too_large(size))
    return b"".join(part.raw() if isinstance(part, pickle.PickleBuffer) else part for part in parts)
