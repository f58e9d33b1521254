"""Reads a worker's rows of each batch from its shard, maps them, and yields feeds."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.column import Column
from tfspark.data.epochs import Passes
from tfspark.data.feeds import Feed, make_feeds
from tfspark.data.padding import micro_batches
from tfspark.data.processor import BadRecordError, Epochs, Processor
from tfspark.data.schema import STRING, Part, Split
from tfspark.data.shard_files import Shard
from tfspark.data.transform import Transform
from tfspark.distributed.collectives import gather_records
from tfspark.distributed.communicator import Communicator
from tfspark.errors import DataError
from tfspark.worker.config import WorkerConfig
from tfspark.worker.record_exchange import RecordExchange

_PREFETCH_STEPS = 2
_BAD_RECORD_REMEDY = ". To leave such records out, give the dataset max_bad_records="


@cache
def _transform_thread() -> ThreadPoolExecutor:
    """Training and validation share one thread, because a transform seeds global generators."""
    return ThreadPoolExecutor(1, "transform")


class _Batch(NamedTuple):
    """A worker's ``rows`` of a batch of ``size`` records."""

    size: int
    columns: Sequence[Column]
    rows: np.ndarray
    passes: Epochs


class InputPipeline:
    """One split's feeds, for the tensors in ``names``. ``inputs`` is as in ``StepSpec``."""

    def __init__(
        self,
        config: WorkerConfig,
        split: Split,
        shard: Shard,
        inputs: Mapping[int, str],
        constants: Mapping[str, np.ndarray],
        communicator: Communicator,
    ) -> None:
        specs = config.schema.specs
        self._config, self._shard, self._communicator = config, shard, communicator
        self._inputs, self._constants = list(inputs), list(constants.values())
        self._padded_sizes = config.padded_sizes[split]
        self._transform = config.transforms.get(split)
        self._plan = config.epoch_plan(split)
        self._exchange: RecordExchange | None = None
        self._draw = 0
        self._ragged_ranks = {
            n: len(spec.shape) for n, spec in enumerate(specs) if n in inputs and spec.varies
        }
        #: The column of each input that has the places of a sparse tensor's values.
        self._sparse = {n: n % len(specs) for n in inputs if n // len(specs) == Part.PLACES}
        self.names = [*inputs.values(), *constants]
        self.has_ragged = any(number >= len(specs) for number in inputs)

    def steps(
        self,
        epochs: Iterable[int],
        first_step: int = 0,
        splits: Callable[[int], bool] | None = None,
    ) -> Iterator[tuple[int, Iterator[Feed]]]:
        """Yield each step's global batch size, and this worker's feeds for it.

        For a batch size that ``splits`` refuses, every worker gets the feeds of the whole batch.
        The feeds are lazy and may communicate, so all workers must iterate over the same steps.
        Maps and transforms run a few steps ahead, while TensorFlow has released the GIL. An error
        is raised by the feeds of its own step, so never for a step that is not taken.
        """
        prefetched: deque[tuple[int, Iterator[Feed]]] = deque()
        for epoch in epochs:
            for batch in self._batches(epoch, first_step):
                is_split = splits is None or splits(batch.size)
                if self._transform is None:
                    yield batch.size, self._feeds(batch.columns, batch.rows, is_split)
                    continue
                block = _transform_thread().submit(self._transformed, self._transform, batch)
                prefetched.append((batch.size, self._feeds_when_ready(block, is_split)))
                if len(prefetched) > _PREFETCH_STEPS:
                    yield prefetched.popleft()
            first_step = 0
        yield from prefetched

    def redraw(self, number: int) -> None:
        """Have a pipeline shuffle and draw anew when an epoch is read again, as in validation."""
        self._draw = 0 if isinstance(self._transform, Transform) else number

    def _batches(self, epoch: int, first_step: int) -> Iterator[_Batch]:
        plan, shard = self._plan, self._shard
        if isinstance(plan, Passes):
            for stretch in plan.stretches(epoch, first_step):
                stretch = stretch._replace(number=stretch.number + self._draw)
                for size, rows in plan.taken(stretch, shard.epoch(stretch.number)):
                    yield _Batch(size, shard.columns, rows, stretch.number)
            return
        self._exchange = self._exchange or RecordExchange(shard, plan.sampler, self._communicator)
        epoch += 0 if plan.seed is None else self._draw
        for positions, passes in plan.batches(epoch, first_step):
            own = passes[self._exchange.own(len(positions))]
            yield _Batch(len(positions), *self._exchange.fetch(positions), own + self._draw)

    def _transformed(self, transform: Processor, batch: _Batch) -> Block:
        if not len(batch.rows):
            return Block.of([], [])
        config, (*columns, position_column) = self._config, batch.columns
        positions = position_column.batch(batch.rows)
        try:
            return transform.apply(
                config.schema, columns, batch.rows, positions, config.seed, batch.passes
            )
        except BadRecordError as error:
            problem, *details = str(error).split("\n", 1)
            remedy = "" if details and isinstance(transform, Transform) else _BAD_RECORD_REMEDY
            raise DataError("\n".join([problem.removesuffix(".") + remedy, *details])) from None

    def _feeds_when_ready(self, transformed: Future[Block], is_split: bool) -> Iterator[Feed]:
        block = transformed.result()
        yield from self._feeds(block.columns, np.arange(block.rows), is_split)

    def _feeds(self, columns: Sequence[Column], rows: np.ndarray, is_split: bool) -> Iterator[Feed]:
        shapes = self._padded_shapes(columns, rows) if self._ragged_ranks else {}
        if self._sparse and (not is_split or self._config.step_spec.gathers_rows):
            shapes |= self._most_nonzeros(columns, rows)
        feeds = make_feeds(
            columns, rows, self._inputs, self._padded_sizes if is_split else {}, shapes
        )
        for feed in feeds if is_split else self._whole_batch(next(feeds, None), shapes):
            feed.arrays.extend(self._constants)
            yield feed

    def _whole_batch(self, own: Feed | None, shapes: Mapping[int, list[int]]) -> Iterator[Feed]:
        specs = self._config.schema.specs

        def no_rows(number: int) -> np.ndarray:
            part, field = divmod(number, len(specs))
            spec = specs[field]
            if part == Part.SHAPES:
                return np.empty((0, len(spec.shape)), np.int64)
            if part != Part.DENSE:
                (length,) = shapes[Part.PLACES.number(field, len(specs))]
                return np.empty((0, length), np.int64 if part == Part.PLACES else spec.dtype)
            dtype = object if spec.dtype == STRING else spec.dtype
            return np.empty((0, *shapes.get(number, spec.shape)), dtype)

        parts = own.arrays if own else map(no_rows, self._inputs)
        arrays = [gather_records(self._communicator, part) for part in parts]
        for fed, num_valid in micro_batches(np.arange(len(arrays[0])), self._padded_sizes):
            yield Feed([array[fed] for array in arrays], num_valid, len(fed))

    def _most_nonzeros(self, columns: Sequence[Column], rows: np.ndarray) -> dict[int, list[int]]:
        """Return the length to pad each sparse input to, so that workers can gather their rows."""
        own = np.ones((1, len(self._sparse)), np.int64)
        if len(rows):
            counts = (columns[n].nonzeros(rows).counts for n in self._sparse.values())
            own[0] = [each.max(initial=1) for each in counts]
        lengths = self._communicator.all_gather(own).max(axis=0).tolist()
        return {number: [length] for number, length in zip(self._sparse, lengths, strict=True)}

    def _padded_shapes(self, columns: Sequence[Column], rows: np.ndarray) -> dict[int, list[int]]:
        """Return each ragged input's longest shape in the global batch, as one process pads it.

        That costs no time, since a step waits for the worker with the longest record anyway.
        """
        ranks = self._ragged_ranks
        own = np.zeros((1, sum(ranks.values())), np.int64)
        if len(rows):
            own[0] = np.concatenate([columns[n].shapes(rows).max(axis=0) for n in ranks])
        sizes = iter(self._communicator.all_gather(own).max(axis=0).tolist())
        return {n: [next(sizes) for _ in range(rank)] for n, rank in ranks.items()}
