"""The training loop. Every worker runs it, and worker 0 also reports to the driver."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tfspark.data.feeds import Feed
from tfspark.data.schema import Split
from tfspark.data.shard_files import Shard
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.gradient_sum import NotFiniteStep
from tfspark.distributed.messages import (
    AFTER_STEP,
    BEFORE_VALIDATION,
    Diverged,
    InitialState,
    MetricSums,
    Resume,
)
from tfspark.errors import TrainingError
from tfspark.training_progress import EvalResult
from tfspark.triggers import find_early_stopping
from tfspark.worker.config import WorkerConfig
from tfspark.worker.evaluator import Validator
from tfspark.worker.failures import NotFinite
from tfspark.worker.histograms import weight_histograms
from tfspark.worker.input_pipeline import InputPipeline
from tfspark.worker.profiler import StepProfiler
from tfspark.worker.replica import Replica
from tfspark.worker.reporting import PARAMETERS, Reporter
from tfspark.worker.step import Requests, StepRunner
from tfspark.worker.timing import StepClock


class TrainingLoop:
    def __init__(
        self,
        config: WorkerConfig,
        initial_state: InitialState,
        shards: Mapping[Split, Shard],
        communicator: Communicator,
        driver: DriverClient,
    ) -> None:
        self._config, self._driver = config, driver
        self._epochs = config.epoch_plan(Split.TRAINING)
        self._position = config.position
        self._snapshot_step = config.position.steps
        self._early_stopping = find_early_stopping(config.end_trigger)
        self._is_validating = False
        step_spec = config.step_spec
        self._communicator = communicator
        self._replica = replica = Replica(config, initial_state, communicator, driver)
        batch_rows = self._epochs.batch_rows(config.position.epochs)
        self._epoch_records = sum(itertools.islice(batch_rows, config.position.epoch_steps))
        inputs, constants = step_spec.inputs, replica.training_constants
        pipeline = InputPipeline(
            config, Split.TRAINING, shards[Split.TRAINING], inputs, constants, communicator
        )
        self._pipeline = pipeline
        self._step = StepRunner(config, replica, pipeline.names, communicator)
        self._validator = None
        if Split.VALIDATION in shards and step_spec.validation is not None:
            inputs, constants = step_spec.validation.inputs, replica.validation_constants
            pipeline = InputPipeline(
                config, Split.VALIDATION, shards[Split.VALIDATION], inputs, constants, communicator
            )
            self._validation_pipeline = pipeline
            self._validator = Validator(config, replica, pipeline, communicator)
        self._clock, is_first = StepClock(communicator, driver), communicator.rank == 0
        self._reporter = Reporter(config, replica, driver) if is_first else None
        profiled = config.pauses.profiled if config.pauses and is_first else range(0)
        self._profiler = StepProfiler(profiled, driver)

    @property
    def doing(self) -> str:
        """What the loop is doing, for an error message."""
        steps = self._position.steps
        return f"validation after step {steps}" if self._is_validating else f"step {steps + 1}"

    def run(self) -> None:
        try:
            epochs = itertools.count(self._position.epochs)
            steps = self._pipeline.steps(epochs, self._position.epoch_steps, self._step.splits)
            stop = False
            while not stop and not self._config.end_trigger.fires(self._position):
                stop = self._train(*next(steps))
            self._profiler.finish()
            self._snapshot()
        except (NotFiniteStep, NotFinite) as problem:
            if isinstance(problem, NotFiniteStep) and self._step.is_between_steps:
                with contextlib.suppress(NotFinite):
                    self._snapshot()
            inputs = self._non_finite_inputs() if isinstance(problem, NotFiniteStep) else ()
            if self._reporter is None:
                return  # worker 0 reports the same error, after it has sent the weights
            step = self._position.steps + isinstance(problem, NotFiniteStep)
            self._reporter.flush()
            self._driver.send(Diverged(inputs))
            raise TrainingError(f"{problem} at step {step}") from None

    def _non_finite_inputs(self) -> tuple[int, ...]:
        """The inputs in which the next step's batch has NaN or infinity. All workers call this."""
        position, fields = self._position, len(self._config.schema.specs)
        _, feeds = next(self._pipeline.steps([position.epochs], position.epoch_steps))
        counts = np.zeros(fields)
        for feed in feeds:
            for number, array in zip(self._config.step_spec.inputs, feed.arrays, strict=False):
                counts[number % fields] += array.dtype.kind == "f" and not np.isfinite(array).all()
        self._communicator.all_reduce(counts)
        return tuple(np.flatnonzero(counts).tolist())

    def _train(self, records: int, feeds: Iterable[Feed]) -> bool:
        """Take one step, then validate and report as due. Returns whether to stop."""
        before = self._position
        wants_snapshot = self._reporter is not None and self._reporter.wants_snapshot
        requests = Requests(self._driver.wants_stop, wants_snapshot)
        ends_epoch = before.epoch_steps + 1 == self._epochs.steps_in(before.epochs)
        pauses = self._config.pauses
        with self._profiler.around(before.steps + 1):
            result = self._step.run(feeds, records, before, requests)
        seconds = self._clock.step(before.steps + 1, result.seconds)
        loss_sum = before.epoch_loss_sum + result.loss * records
        self._position = position = replace(
            before,
            steps=before.steps + 1,
            epochs=before.epochs + ends_epoch,
            epoch_steps=0 if ends_epoch else before.epoch_steps + 1,
            epoch_loss_sum=0.0 if ends_epoch else loss_sum,
            batch_loss=result.loss,
        )
        self._epoch_records = records + (self._epoch_records if before.epoch_steps else 0)
        if self._reporter:
            loss = {} if math.isnan(loss_sum) else {"loss": loss_sum / self._epoch_records}
            logs = loss | result.logs if pauses and pauses.batch_logs else None
            self._reporter.step(position, before.epochs, records, result.rate, seconds, logs)
        self._report_histograms()

        training_metrics = result.logs if ends_epoch else {}
        epoch_loss = (
            training_metrics.get("loss", loss_sum / self._epoch_records) if ends_epoch else None
        )
        checkpoint_due = self._config.checkpoint_trigger.fires(position)
        will_pause = bool(pauses and (ends_epoch or pauses.each_step))
        will_pause |= self._evaluate(checkpoint_due, epoch_loss, training_metrics, ends_epoch)
        stop, best = result.requests.stop, self._has_best_weights()
        save = checkpoint_due and self._config.saves_checkpoints
        if save or best or will_pause or result.requests.snapshot:
            is_stopped = stop and not self._driver.is_resizing
            is_last = will_pause and (is_stopped or self._config.end_trigger.fires(self._position))
            self._snapshot(save, best, AFTER_STEP if will_pause else None, is_last)
        if not will_pause:
            return stop
        reply = self._resume()
        if reply.validates and self._validator and not (ends_epoch or checkpoint_due):
            self._snapshot_step = before.steps  # so that this step has a second snapshot
            self._evaluate(True, None, {}, is_final=True)
            self._snapshot(pause=AFTER_STEP, is_last=True)
            self._resume()
        return reply.stop or stop

    def _report_histograms(self) -> None:
        config, position = self._config, self._position
        trigger = config.log_triggers.get(PARAMETERS)
        if trigger is not None and trigger.fires(position):
            found = weight_histograms(self._replica, config.step_spec.weights, self._communicator)
            if self._reporter:
                self._reporter.histograms(position.steps, found)
            self._clock.skip()

    def _evaluate(
        self,
        validates: bool,
        epoch_loss: float | None,
        training_metrics: Mapping[str, float],
        is_final: bool,
    ) -> bool:
        """Report a validation, an epoch's end, or both. Returns whether the workers paused.

        ``is_final`` says that no step of this epoch follows.
        """
        pauses, position, validator = self._config.pauses, self._position, self._validator
        has_paused = bool(validates and validator and pauses and pauses.before_validation)
        if has_paused:
            self._snapshot(pause=BEFORE_VALIDATION)
            self._resume()
        metrics = self._validate() if validates else {}
        if metrics or epoch_loss is not None:
            self._clock.skip()
            result = EvalResult(
                position.steps, position.batch_loss, epoch_loss, tuple(metrics.items())
            )
            self._position = replace(
                position, eval_results=position.eval_results.extended([result])
            )
            if self._reporter:
                self._reporter.eval_result(result, training_metrics)
                if validator and metrics and is_final:
                    self._driver.send(MetricSums(validator.sums))
        return has_paused

    def _has_best_weights(self) -> bool:
        position, stopping = self._position, self._early_stopping
        results = position.eval_results
        if stopping is None or not results or results[-1].step != position.steps:
            return False
        return stopping.best_step(position) == position.steps

    def _snapshot(
        self,
        save: bool = False,
        best: bool = False,
        pause: str | None = None,
        is_last: bool = False,
    ) -> None:
        """All workers call this together, since each may hold a shard of the optimizer's state."""
        if self._position.steps == self._snapshot_step:
            return
        self._clock.report()
        self._clock.skip()
        if self._reporter:
            self._reporter.snapshot(self._position, save, best, pause, is_last)
        else:
            self._replica.gather_state()
        if pause != BEFORE_VALIDATION:
            self._snapshot_step = self._position.steps
            self._replica.tables.forget_changes()

    def _resume(self) -> Resume:
        """Wait for the driver's callbacks, and take their changes."""
        reply = self._driver.receive(Resume) if self._reporter else None
        reply = self._communicator.broadcast(reply)
        if reply.changed:
            self._replica.assign(reply.changed)
        self._replica.tables.reload(reply.changed_tables)
        return reply

    def _validate(self) -> dict[str, float]:
        if self._validator is None:
            return {}
        if self._reporter:
            self._reporter.flush()
        self._is_validating = True
        self._validation_pipeline.redraw(self._position.steps)
        metrics = self._validator.validate()
        self._is_validating = False
        return metrics
