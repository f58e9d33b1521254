"""What worker 0 tells the driver: steps, validation results, histograms and snapshots."""

from __future__ import annotations

import time
from collections.abc import Mapping

import numpy as np

from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import (
    BEFORE_VALIDATION,
    Evaluated,
    Histograms,
    Snapshot,
    Steps,
)
from tfspark.training_progress import EvalResult, TrainingProgress
from tfspark.worker.config import WorkerConfig
from tfspark.worker.failures import NotFinite
from tfspark.worker.replica import Replica

STEP_TAGS = ("Loss", "Throughput", "LearningRate")
PARAMETERS = "Parameters"

_REPORT_SECONDS = 0.2
# The time between two snapshots for recovery is this many times the cost of one.
_SNAPSHOT_SPACING = 100
_MIN_SNAPSHOT_SECONDS = 2.0
_ASSUMED_BYTES_PER_SECOND = 500e6


class Reporter:
    def __init__(self, config: WorkerConfig, replica: Replica, driver: DriverClient) -> None:
        self._config, self._replica, self._driver = config, replica, driver
        self._trained = config.step_spec.weights
        triggers = config.log_triggers
        self._bits = [(1 << n, triggers[tag]) for n, tag in enumerate(STEP_TAGS) if tag in triggers]
        self._unsent_steps: list[tuple[float, ...]] = []
        self._unsent_logs: list[Mapping[str, float]] = []
        self._report_due = 0.0
        self._eval_results_sent = len(config.position.eval_results)
        tables = (each.whole for each in config.step_spec.split.shards)
        size = sum(4 * np.prod(s.shape) for s in (*config.step_spec.stored, *tables) if s.changes)
        self._plan_snapshot(size / _ASSUMED_BYTES_PER_SECOND)

    def step(
        self,
        position: TrainingProgress,
        epoch: int,
        records: int,
        rate: float,
        seconds: tuple[float, ...],
        logs: Mapping[str, float] | None,
    ) -> None:
        logged = sum(bit for bit, trigger in self._bits if trigger.fires(position))
        row = position.steps, epoch + 1, position.batch_loss, records, rate, logged, time.time()
        self._unsent_steps.append(row + seconds)
        if logs is not None:
            self._unsent_logs.append(logs)
        if time.monotonic() >= self._report_due:
            self.flush()

    def histograms(self, step: int, by_variable: Mapping[str, np.ndarray]) -> None:
        self._driver.send(Histograms(step, by_variable))

    def eval_result(self, eval_result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        self.flush()
        self._driver.send(Evaluated(eval_result, training_metrics))

    @property
    def wants_snapshot(self) -> bool:
        """Whether a snapshot for recovery is due."""
        return time.monotonic() >= self._snapshot_due

    def snapshot(
        self, position: TrainingProgress, save: bool, best: bool, pause: str | None, is_last: bool
    ) -> None:
        """The other workers must call ``Replica.gather_state`` meanwhile."""
        self.flush()
        started = time.monotonic()
        values = self._replica.gather_state()
        for name in self._trained:
            if not np.isfinite(values[name]).all():
                raise NotFinite(f"the variable {name!r} is not finite")
        new_results = position.eval_results[self._eval_results_sent :]
        counters = position.to_json()
        self._driver.send(Snapshot(counters, new_results, values, save, best, pause, is_last))
        if pause == BEFORE_VALIDATION:
            return
        self._eval_results_sent = len(position.eval_results)
        self._plan_snapshot(time.monotonic() - started)

    def flush(self) -> None:
        if self._unsent_steps:
            self._driver.send(Steps(np.array(self._unsent_steps), tuple(self._unsent_logs)))
            self._unsent_steps, self._unsent_logs = [], []
        self._report_due = time.monotonic() + _REPORT_SECONDS

    def _plan_snapshot(self, cost: float) -> None:
        spacing = max(_MIN_SNAPSHOT_SECONDS, _SNAPSHOT_SPACING * cost)
        self._snapshot_due = time.monotonic() + spacing
