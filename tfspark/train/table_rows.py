"""The driver's end of the split tables: it hands out their rows, and takes back those that change.

The driver holds each table once, and a snapshot changes it in place. A worker may be lost while
the rows are on their way, so they wait in a temporary file until all have come.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

import numpy as np

from tfspark.distributed import wire
from tfspark.distributed.aligned import aligned_zeros
from tfspark.distributed.messages import (
    ChangedRows,
    Message,
    RowMessage,
    Rows,
    RowsKept,
    RowsWanted,
)
from tfspark.errors import DiskError
from tfspark.graph.variable_specs import VariableSpec

_SHARE_IN_MEMORY = 16  # of the tables' bytes, so much of a snapshot stays out of the file


class TableRows:
    """For one launch. ``value_of`` gives a variable's array, or None for state that is still new.

    With ``may_use_disk`` false, a snapshot waits in memory.
    """

    def __init__(
        self,
        variables: Sequence[VariableSpec],
        value_of: Callable[[str], np.ndarray | None],
        may_use_disk: bool = True,
    ) -> None:
        self._variables, self._value_of = variables, value_of
        size = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in variables)
        in_memory = max(1, size // _SHARE_IN_MEMORY) if may_use_disk else 0
        # By the snapshot's number.
        self._waiting = defaultdict[int, IO[bytes]](partial(SpooledTemporaryFile, in_memory))
        self._snapshots, self._lock = 0, threading.Lock()
        self._unapplied: tuple[IO[bytes], Mapping[str, np.ndarray]] | None = None
        #: Arrays to hand out in place of those of ``value_of``.
        self.replaced: Mapping[str, np.ndarray] = {}

    def answer(self, message: RowMessage) -> Message | None:
        """Each worker's connection calls this from its own thread."""
        if isinstance(message, RowsWanted):
            array = self.replaced.get(message.name, self._value_of(message.name))
            return Rows(
                None if array is None else array[message.start : message.stop : message.step]
            )
        if not isinstance(message, ChangedRows):
            return RowsKept()
        with self._lock:
            file = self._waiting[message.snapshot]
            try:
                wire.write(message, lambda chunk: file.write(chunk.data))
                file.flush()
            except OSError as error:
                raise DiskError(
                    f"the driver cannot keep the tables' new rows in {gettempdir()} "
                    f"({error.strerror}); point TMPDIR at a disk with room for the tables and "
                    "their optimizer state"
                ) from None
        return None

    def next_snapshot(self, in_place: bool) -> dict[str, np.ndarray]:
        """The arrays that ``apply`` will bring up to the next snapshot."""
        arrays = {}
        for spec in (each for each in self._variables if each.changes):
            array = self._value_of(spec.name)
            if array is None or not (in_place and array.flags.writeable):
                given, array = array, aligned_zeros(spec.shape, spec.dtype)
                if given is not None or spec.initial:  # untouched zeros take no memory
                    array[...] = spec.initial if given is None else given
            arrays[spec.name] = array
        with self._lock:
            file = self._waiting.pop(self._snapshots, None)
        self._snapshots += 1
        self._unapplied = None if file is None else (file, arrays)
        return arrays

    def apply(self) -> None:
        """If an interrupt ends this early, a second call completes it."""
        if self._unapplied is None:
            return
        file, arrays = self._unapplied
        end = file.seek(0, 2)
        file.seek(0)
        while file.tell() < end:
            rows = wire.read(file.readinto)  # type: ignore[attr-defined]
            assert isinstance(rows, ChangedRows)
            arrays[rows.name][rows.ids] = rows.values
        self._unapplied = None
        file.close()

    def close(self) -> None:
        self.apply()
        with self._lock:
            while self._waiting:
                self._waiting.popitem()[1].close()
