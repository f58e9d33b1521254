"""``Callback``, and the ``CallbackList`` that hands worker 0's reports to each one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfspark.distributed.messages import (
    Diverged,
    Evaluated,
    Histograms,
    MetricSums,
    Profile,
    Report,
    StepReport,
    Steps,
    Timings,
)
from tfspark.training_progress import EvalResult


class Callback:
    """The hooks of one ``optimize()``. Each does nothing by default."""

    @property
    def stop_training(self) -> bool:
        """Whether to end the run. It is read after each pause."""
        return False

    def on_train_begin(self) -> None:
        """Called once, before the first launch."""

    def on_launch(self, last_step: float) -> None:
        """Called before each launch of the workers. ``last_step`` is infinite if it is unknown."""

    def on_steps(self, reports: Sequence[StepReport]) -> None:
        """Called a few times a second, with at least one new step."""

    def on_timings(self, seconds: np.ndarray) -> None:
        """Called now and then, with each worker's seconds in each phase since the last call."""

    def on_profile(self, content: bytes) -> None:
        """Called with worker 0's profile, if a callback has asked for one."""

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        """Called after each epoch and after each validation."""

    def on_metric_sums(self, sums: MetricSums) -> None:
        """Called after each epoch, and before each pause."""

    def on_histograms(self, step: int, histograms: Mapping[str, np.ndarray]) -> None:
        """Called with a histogram of each weight, if a summary has asked for them."""

    def on_pause(self, is_before_validation: bool) -> None:
        """Called while the workers wait. The model has their values, and they get its changes."""

    def on_resume(self) -> None:
        """Called at the end of a pause that another step follows, after any checkpoint."""

    def on_diverged(self) -> None:
        """Called if a step is not finite. Training ends, with an error unless ``stop_training``."""

    def on_train_end(self) -> None:
        """Called once, even after an error."""


class CallbackList:
    """Calls its callbacks in order. Steps that a relaunch repeats are passed on only once."""

    def __init__(self, *callbacks: Callback) -> None:
        self._callbacks = callbacks
        self._last_steps: dict[type, float] = {}  # for each kind of report

    def __enter__(self) -> CallbackList:
        self.call("on_train_begin")
        return self

    def __exit__(self, *exception: object) -> None:
        self.call("on_train_end")

    @property
    def stop_training(self) -> bool:
        return any(callback.stop_training for callback in self._callbacks)

    def call(self, hook: str, *arguments: Any) -> None:
        """``hook`` names a method of ``Callback``."""
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)

    def on_report(self, message: Report) -> None:
        def is_new(step: float) -> bool:
            last = self._last_steps.get(type(message), 0)
            self._last_steps[type(message)] = max(last, step)
            return step > last

        match message:
            case Steps() if reports := [row for row in message.reports() if is_new(row.step)]:
                self.call("on_steps", reports)
            case Evaluated() if is_new(message.result.step):
                self.call("on_eval", message.result, message.training_metrics)
            case Histograms() if is_new(message.step):
                self.call("on_histograms", message.step, message.by_variable)
            case Timings() if is_new(message.step):
                self.call("on_timings", message.seconds)
            case Profile():
                self.call("on_profile", message.content)
            case MetricSums():
                self.call("on_metric_sums", message)
            case Diverged():
                self.call("on_diverged")
