"""The user's ``transform``: how it travels, where its random numbers come from, and its errors."""

from __future__ import annotations

import io
import math
import pickle
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from pyspark import Broadcast, cloudpickle

from tfspark.data.blocks import BadRecord, Block, to_blocks
from tfspark.data.column import Column
from tfspark.data.plan import derived_seed, random_keys
from tfspark.data.spec import InputSpec, Layout
from tfspark.data.storage import records_of
from tfspark.errors import ClusterError, DataError

#: The column that is dealt with records that will be transformed: their places in the source.
POSITION = InputSpec("<position>", (), "int64")
_PURPOSE = 2  # beside those of ``buckets``
_MOST_FRAMES = 12


@dataclass(frozen=True)
class Transform:
    split: str
    pickled: bytes  # see ``ship``
    stored: Layout  # of the records that it is given

    def outputs(
        self,
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
        seed: int,
        epoch: int,
    ) -> Iterator[Any]:
        """What the function makes of these rows, which have ``positions`` in the source."""
        function = self._function
        keys = random_keys(positions, derived_seed(seed, _PURPOSE), epoch).tolist()
        records = records_of(self.stored, columns, rows)
        for record, key, position in zip(records, keys, positions, strict=True):
            random.seed(key)
            np.random.seed(key >> 32)
            try:
                output = function(record)
            except Exception as error:
                raise DataError(
                    f"the transform failed on {self._name(position)}:\n{_users_traceback(error)}"
                ) from None
            if output is None:
                raise DataError(
                    f"the transform returned None for {self._name(position)}; return the new "
                    "record, and leave records out with a filter in front of the dataset"
                )
            yield output

    def block(self, layout: Layout, outputs: Iterable[Any], positions: np.ndarray) -> Block:
        """The ``outputs`` for one or more records, checked against ``layout``."""
        try:
            (block,) = to_blocks(layout, outputs, math.inf)
        except BadRecord as bad:
            where = self._name(positions[bad.index])
            raise DataError(f"the transform's output for {where}: {bad}") from None
        return block

    def preview(self, block: Block, rows: np.ndarray, start: int) -> Iterator[Any]:
        """Outputs to measure before training, for a block that begins at position ``start``.

        Their seed is fixed, so a resumed run measures the same. The process is one of Spark's,
        so its generators are put back as they were.
        """
        states = random.getstate(), np.random.get_state()
        try:
            yield from self.outputs(block.columns, rows, start + rows, 0, 0)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        try:
            return pickle.loads(self.pickled)
        except ImportError as error:
            raise ClusterError(
                f"the transform needs the module {error.name!r}, which the executors lack; "
                "install it there, or send it with sc.addPyFile"
            ) from None

    def _name(self, position: int) -> str:
        return f"{self.split} record {position} (counted from 0)"


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Broadcast):  # a worker is no Spark task, so it could not fetch one
            return SimpleNamespace, (), {"value": obj.value}
        return super().reducer_override(obj)


def ship(argument: str, function: Any) -> bytes:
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


def _users_traceback(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if len(frames) > _MOST_FRAMES:
        frames = frames[: _MOST_FRAMES // 2] + frames[-_MOST_FRAMES // 2 :]
    lines = traceback.format_list(frames) + traceback.format_exception_only(error)
    return "".join(lines).rstrip()[:4000]
