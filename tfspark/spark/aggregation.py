"""Computes statistics of a split's records in one Spark job, which merges them on the executors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from tfspark.data.blocks import BLOCK_BYTES, BadRecord, Block
from tfspark.data.encoding import Layout, placed_segments
from tfspark.data.processor import Processor
from tfspark.data.schema import Schema
from tfspark.errors import DataError, TFSparkError
from tfspark.spark import jobs
from tfspark.spark.cached_split import CachedSplit

_State = TypeVar("_State")
_MOST_REDUCERS = 64  # the driver gets a pruned state from each
_STATE_OVERHEAD = 4096  # bytes; so that many tiny states are merged too


class Statistic(ABC, Generic[_State]):
    """A summary of records whose states can be merged in any order. A state has ``nbytes``."""

    @abstractmethod
    def of(self, block: Block) -> _State:
        """Summarizes a block. Raises ``BadRecord``, with a row of the block."""

    @abstractmethod
    def merge(self, states: Sequence[_State]) -> _State:
        """Merges one or more states."""

    def scatter(self, state: _State, reducers: int) -> Iterable[tuple[int, _State]]:
        """Splits a state into parts, each with the number of the reducer that merges it."""
        return [(0, state)]

    def prune(self, state: _State) -> _State:
        """Drops what the driver does not need of a reducer's complete state."""
        return state


def aggregate(
    split: CachedSplit, schema: Schema, statistics: Sequence[Statistic], doing: str
) -> list[Any]:
    """Returns each statistic's state over the records, which have ``schema`` once transformed."""
    split.require_records()
    reducers = min(len(split.segments()), split.source.backend.parallelism(), _MOST_REDUCERS)
    read = partial(_read, split.transform(), schema)
    task = partial(_map, split.name, read, split.layout(), statistics, reducers)
    parts = split.blocks(is_grouped=True).mapPartitions(task)
    reduced = parts.partitionBy(reducers, int).mapPartitions(partial(_reduce, statistics))
    states = jobs.collect(reduced, doing)
    return [
        statistic.merge([state for owner, state in states if owner == number])
        for number, statistic in enumerate(statistics)
    ]


class _Combiner:
    """Merges states whenever their size has doubled, which keeps the work linear."""

    def __init__(self, statistic: Statistic) -> None:
        self._statistic = statistic
        self.states: list[Any] = []
        self.merged_bytes = self._added_bytes = 0

    def add(self, state: Any) -> None:
        self.states.append(state)
        self._added_bytes += state.nbytes + _STATE_OVERHEAD
        if self._added_bytes > max(self.merged_bytes, BLOCK_BYTES):
            self.states = [self._statistic.merge(self.states)]
            self.merged_bytes, self._added_bytes = self.states[0].nbytes, 0

    def pop(self) -> Any:
        states, self.states = self.states, []
        self.merged_bytes = self._added_bytes = 0
        return self._statistic.merge(states)


def _read(
    transform: Processor | None, schema: Schema, start: int, segment: Iterable[Block]
) -> Iterator[tuple[int, Block]]:
    """Yields blocks of what the model gets, each with the position of its first record."""
    for stored in segment:
        if transform is None:
            blocks: Iterable[Block] = stored.narrowed(schema.specs).small_when_dense()
        else:
            blocks = transform.preview_blocks(schema, stored, start)
        for block in blocks:
            yield start, block
            start += block.rows


def _map(
    split: str,
    read: Any,
    layout: Layout,
    statistics: Sequence[Statistic],
    reducers: int,
    encoded: Iterable[Any],
) -> Iterator[tuple[int, tuple[int, Any]]]:
    """Yields ``(reducer, (statistic's number, state))``, or ``(0, (segment's start, error))``."""
    combiners = list(map(_Combiner, statistics))

    def flush(number: int) -> Iterator[tuple[int, tuple[int, Any]]]:
        for reducer, part in statistics[number].scatter(combiners[number].pop(), reducers):
            yield (reducer + number) % reducers, (number, part)

    def add(start: int, block: Block) -> Iterator[tuple[int, tuple[int, Any]]]:
        for number, combiner in enumerate(combiners):
            try:
                combiner.add(statistics[number].of(block))
            except BadRecord as bad:
                where = f"{split} record {start + bad.index} (counted from 0)"
                raise DataError(f"{where}: {bad}") from None
            if combiner.merged_bytes > BLOCK_BYTES:
                yield from flush(number)

    failed_at = math.inf  # only an earlier segment can then hold the first error
    for _, first, blocks in placed_segments(layout, encoded):
        try:
            for start, block in read(first, blocks) if first < failed_at else ():
                yield from add(start, block)
        except TFSparkError as error:  # returned, since Spark would retry it
            failed_at = first
            yield 0, (first, error)
    for number, combiner in enumerate(combiners):
        if combiner.states:
            yield from flush(number)


def _reduce(statistics: Sequence[Statistic], parts: Iterable[Any]) -> list[Any]:
    """Returns ``(statistic's number, state)`` pairs, or the error of the earliest segment."""
    combiners, errors = list(map(_Combiner, statistics)), {}
    for _, (number, part) in parts:
        if isinstance(part, TFSparkError):
            errors[number] = part
        else:
            combiners[number].add(part)
    if errors:
        return [errors[min(errors)]]
    return [
        (number, statistics[number].prune(combiner.pop()))
        for number, combiner in enumerate(combiners)
        if combiner.states
    ]
