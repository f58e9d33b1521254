"""The callback that fills a ``History``."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tfspark.distributed.messages import StepReport
from tfspark.train.callbacks.callback_list import Callback
from tfspark.train.history import PHASES, History
from tfspark.training_progress import EvalResult


class HistoryRecorder(Callback):
    """It must come before the callbacks that read ``history``."""

    def __init__(self, history: History) -> None:
        self._history = history

    def on_steps(self, reports: Sequence[StepReport]) -> None:
        epochs = self._history.epochs
        for report in reports:
            if not epochs or epochs[-1]["epoch"] != report.epoch:
                loss = {} if math.isnan(report.loss) else {"loss": 0.0}  # a step may log none
                epochs.append({"epoch": int(report.epoch), **loss, "records": 0, "seconds": 0.0})
            entry = epochs[-1]
            entry["records"] += int(report.records)
            if "loss" in entry:
                entry["loss"] += (report.loss - entry["loss"]) * report.records / entry["records"]
            entry["seconds"] += report.seconds

    def on_timings(self, seconds: np.ndarray) -> None:
        timing = self._history.timing
        timing.workers += [dict.fromkeys(PHASES, 0.0) for _ in seconds[len(timing.workers) :]]
        for totals, own in zip([timing, *timing.workers], [seconds[0], *seconds], strict=False):
            for phase, spent in zip(PHASES, own.tolist(), strict=True):
                totals[phase] += spent

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        self._history.epochs[-1].update({**training_metrics, **dict(result.validation)})
