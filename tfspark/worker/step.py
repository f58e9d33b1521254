"""Runs one training step: each stage of the program, and the exchange that follows it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfspark.compiler.step_spec import (
    COPIES,
    GradientExchange,
    ReceiveWeights,
    RunCollectives,
    SendBucket,
)
from tfspark.data.feeds import Feed
from tfspark.distributed.collectives import Collectives
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.gradient_sum import GradientSum, NotFiniteStep
from tfspark.training_progress import TrainingProgress
from tfspark.worker.config import WorkerConfig
from tfspark.worker.overlap_trial import OverlapTrial
from tfspark.worker.parts import PartsRunner
from tfspark.worker.replica import Replica
from tfspark.worker.table_lookups import TableLookups


class Requests(NamedTuple):
    """What one worker wants all to do after a step. They travel with the gradients."""

    stop: bool
    snapshot: bool


class StepResult(NamedTuple):
    loss: float
    rate: float  # of the first optim method or the graph's own optimizer; NaN if it is not known
    logs: dict[str, float]  # the metrics of the epoch so far
    requests: Requests  # of any worker
    seconds: tuple[float, float, float, float]  # input, compute, all-reduce, update


class StepRunner:
    """``feeds`` are the names of a ``Feed``'s arrays."""

    def __init__(
        self,
        config: WorkerConfig,
        replica: Replica,
        feeds: Sequence[str],
        communicator: Communicator,
    ) -> None:
        self._spec, self._program = spec, program = config.step_spec, replica.program
        self._methods, self._replica, self._communicator = config.methods, replica, communicator
        self._feeds, self._values = feeds, dict[str, np.ndarray]()
        dtype, clipping = np.dtype(spec.dtype), config.clipping
        self._sums = {
            number: GradientSum(
                stage.exchange, dtype, communicator, clipping, config.compress_gradients
            )
            for number, stage in enumerate(program.stages)
            if isinstance(stage.exchange, GradientExchange)
        }
        self._parts = None
        if program.parts is not None:
            self._parts = PartsRunner(program.parts, spec, replica, feeds, communicator)
        self._collectives = Collectives(communicator)
        replica.calls.functions |= {n: self._function(call) for n, call in program.calls.items()}
        if spec.split.training is not None:
            lookups = TableLookups(spec.split.training, spec.split.stacks, communicator).functions
            replica.calls.functions |= {n: partial(self._timed, f) for n, f in lookups.items()}
        overlaps = any(isinstance(call, SendBucket) for call in program.calls.values())
        self._trial = OverlapTrial(communicator) if overlaps else None
        self._stages = list(map(self._make_stage, range(len(program.stages))))
        self._reset = replica.callable([], [], [spec.reset])
        reads = {each.name: each.read for each in spec.stored}
        self._read_early = replica.stage_callable(
            [], map(reads.__getitem__, program.written_early), []
        )
        starts = config.position.optimizer_starts
        self._starts = [[starts.get(name, 0) for name in names] for names in spec.trained]
        first = program.stages[0].exchange
        self._logs_loss = not (isinstance(first, GradientExchange) and first.loss)
        #: Whether the variables are those that a whole step has left, also after an error.
        self.is_between_steps = True

    def splits(self, batch_rows: int) -> bool:
        """Whether a batch is split. Otherwise every worker computes all of it."""
        return batch_rows // self._communicator.size >= self._spec.min_rows

    def run(
        self,
        local_batch: Iterable[Feed],
        batch_rows: int,
        position: TrainingProgress,
        requests: Requests,
    ) -> StepResult:
        """Train on a batch of ``batch_rows`` records; ``local_batch`` is this worker's part."""
        started = time.perf_counter()
        feeds, program, values = list(local_batch), self._program, self._values
        fed = computed = time.perf_counter()
        rates = self._prepare(feeds[0], batch_rows, position)
        before = self._read_early()
        in_background = self._trial is not None and self._trial.in_background
        loss, self._exchanging = math.nan, 0.0
        for number, stage in enumerate(program.stages):
            run = self._stages[number]
            if (total := self._sums.get(number)) is None:
                fetched = run()
                if stage.exchange is not None:
                    self._timed(self._replica.sharded[number].exchange, fetched, in_background)
                continue
            total.begin(self._is_split, in_background)
            if self._parts is None:
                total.add(run())
            else:
                counts = self._is_split or not self._communicator.rank
                for each in self._parts.run(run, values, feeds, batch_rows, counts):
                    total.add(*each)
            computed = time.perf_counter() - self._exchanging
            try:
                own, flags = self._timed(total.finish, requests, feeds[0].size, values)
            except NotFiniteStep:
                self._replica.assign(dict(zip(program.written_early, before, strict=True)))
                self.is_between_steps = number == 0
                raise
            self._replica.tables.note_updates(total.routed, values)
            loss, requests = loss if number else own, Requests(*flags)
        rate, *figures = fetched[-1].tolist()
        logs = dict(zip(self._spec.log_names, figures, strict=True))
        if self._logs_loss and "loss" in logs and not math.isfinite(loss := logs["loss"]):
            self.is_between_steps = False
            raise NotFiniteStep(f"the loss is {loss}")
        update = time.perf_counter() - computed - self._exchanging
        seconds = fed - started, computed - fed, self._exchanging, update
        if self._trial is not None:
            self._trial.after_update()
        return StepResult(loss, rates[0] if rates else rate, logs, requests, seconds)

    def _prepare(self, feed: Feed, batch_rows: int, position: TrainingProgress) -> list[float]:
        """Set what the stages are fed. Return the optim methods' learning rates."""
        values, communicator = self._values, self._communicator
        if not position.epoch_steps:
            self._reset()
        self._is_split = self.splits(batch_rows)
        values |= zip(self._feeds, feed.arrays, strict=True)
        values[COPIES] = np.array(feed.size // feed.num_valid, np.int32)
        if (layout := self._program.layout) is not None:
            place = (communicator.rank, communicator.size) if self._is_split else (0, 1)
            rows = batch_rows if self._is_split else feed.size
            values[layout] = np.array([*place, feed.size, rows], np.int32)
        # Each variable's coefficients count the steps from when its state began.
        rates, numbers = [method.rate(position) for method in self._methods], list[float]()
        for method, rate, starts in zip(self._methods, rates, self._starts, strict=True):
            own = {n: method.coefficients(rate, position.steps + 1 - n) for n in set(starts)}
            for start in starts:
                numbers += own[start]
        values[self._spec.coefficients] = np.array(numbers, np.float64)
        return rates

    def _make_stage(self, number: int) -> Callable[[], list[np.ndarray]]:
        """The last stage fetches the figures after its exchange's tensors."""
        program, stage = self._program, self._program.stages[number]
        feeds, fetches = list(stage.feeds), list(stage.exchange.fetches if stage.exchange else ())
        if number == 0 and (parts := program.parts):
            feeds += parts.divisors
            fetches += filter(None, [parts.weight])
        if stage is program.stages[-1]:
            fetches += [self._spec.figures]
        run = self._replica.stage_callable(feeds, fetches, stage.targets)
        return lambda: run(*map(self._values.__getitem__, feeds))

    def _function(self, call: RunCollectives | SendBucket | ReceiveWeights) -> Callable[..., Any]:
        if isinstance(call, SendBucket):
            return partial(self._sums[call.stage].send, call.bucket)
        if isinstance(call, ReceiveWeights):
            return partial(self._timed, self._replica.sharded[call.stage].receive, call.bucket)

        def run(layout: np.ndarray, *arrays: np.ndarray) -> Sequence[np.ndarray]:
            rows = int(layout[2]) if self._is_split else None
            return self._timed(self._collectives.run, call.collectives, rows, arrays)

        return run

    def _timed(self, exchange: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = exchange(*arguments)
        self._exchanging += time.perf_counter() - started
        return result
