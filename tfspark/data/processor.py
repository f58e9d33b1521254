"""What a Python transform and a dataset's maps have in common: they make new records of old."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.column import Column
from tfspark.data.schema import Schema
from tfspark.errors import DataError

#: The pass over the records that some rows are from, or each row's.
Epochs: TypeAlias = int | np.ndarray

_PREVIEW_ROWS = 64  # outputs, such as decoded images, may be far larger than a block
_FILE = re.compile(r"[^\x00-\x1f]{0,400}(/[^\x00-\x1f/ ]{1,200}|\w\.[A-Za-z]\w{1,7})")
_MOST_FILES = 3


class BadRecordError(DataError):
    """A transform or a map cannot read the record at ``position``."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = int(position)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.position)


class Processor(ABC):
    """Makes the records that a model gets. It is sent to the workers and to Spark's tasks."""

    stored: Schema  # of the records that it is given

    @abstractmethod
    def apply(
        self,
        schema: Schema,
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
        seed: int,
        epoch: Epochs,
    ) -> Block:
        """Returns the new records for one or more ``rows``, which have ``positions`` in the source.

        Raises ``BadRecordError`` for a record that it cannot read.
        """

    def preview_blocks(self, schema: Schema, block: Block, start: int) -> Iterator[Block]:
        """Yields outputs to measure before training. The block begins at position ``start``.

        Their seed is fixed, so a resumed run measures the same.
        """
        for rows in _few_rows(block):
            yield self.apply(schema, block.columns, rows, start + rows, 0, 0)

    def bad_records(self, schema: Schema, block: Block, start: int) -> Iterator[BadRecordError]:
        """Yields the error of each record whose preview fails."""
        for rows in _few_rows(block):
            while len(rows):
                try:
                    self.apply(schema, block.columns, rows, start + rows, 0, 0)
                    break
                except BadRecordError as error:
                    yield error
                    rows = rows[rows != error.position - start]


class TracedMaps(ABC):
    """A dataset's maps on the driver, for the modules that must not import TensorFlow."""

    transform: Callable[[Any], Any] | None  # which comes before them

    @property
    @abstractmethod
    def is_random(self) -> bool: ...

    @abstractmethod
    def runner(self, split: str | None, transform: Any, threads: int) -> Processor:
        """``transform`` is the ``Transform`` of their own."""


def record_name(split: str | None, partition: int, position: int, record: Any = None) -> str:
    """Names a record by its position, and by the files whose paths it holds."""
    name = f"{split} record {position} (counted from 0)"
    if split is None:  # when scoring, positions count within a partition
        name = f"record {position} of partition {partition} (both counted from 0)"
    return ", ".join([name, *map(repr, islice(_paths(record, 3), _MOST_FILES))])


def _paths(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, np.ndarray) and value.dtype == object and value.size == 1:
        value = value.item()
    if isinstance(value, bytes | str) and len(value) < 1000:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if _FILE.fullmatch(text) and "\ufffd" not in text:
            yield text
    elif depth and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _paths(part, depth - 1)


def _few_rows(block: Block) -> list[np.ndarray]:
    return np.array_split(np.arange(block.rows), -(-block.rows // _PREVIEW_ROWS) or 1)
