"""``Callback``, and the ``CallbackList`` that hands worker 0's reports to each one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
        self._last_step = self._last_eval = self._last_histograms = self._last_timings = 0

    def __enter__(self) -> CallbackList:
        for callback in self._callbacks:
            callback.on_train_begin()
        return self

    def __exit__(self, *exception: object) -> None:
        for callback in self._callbacks:
            callback.on_train_end()

    def on_launch(self, last_step: float) -> None:
        for callback in self._callbacks:
            callback.on_launch(last_step)

    @property
    def stop_training(self) -> bool:
        return any(callback.stop_training for callback in self._callbacks)

    def on_pause(self, is_before_validation: bool) -> None:
        for callback in self._callbacks:
            callback.on_pause(is_before_validation)

    def on_resume(self) -> None:
        for callback in self._callbacks:
            callback.on_resume()

    def on_report(self, message: Report) -> None:
        if isinstance(message, Steps):
            if reports := [row for row in message.reports() if row.step > self._last_step]:
                self._last_step = int(reports[-1].step)
                for callback in self._callbacks:
                    callback.on_steps(reports)
        elif isinstance(message, Evaluated) and message.result.step > self._last_eval:
            self._last_eval = message.result.step
            for callback in self._callbacks:
                callback.on_eval(message.result, message.training_metrics)
        elif isinstance(message, Histograms) and message.step > self._last_histograms:
            self._last_histograms = message.step
            for callback in self._callbacks:
                callback.on_histograms(message.step, message.by_variable)
        elif isinstance(message, Timings) and message.step > self._last_timings:
            self._last_timings = message.step
            for callback in self._callbacks:
                callback.on_timings(message.seconds)
        elif isinstance(message, Profile):
            for callback in self._callbacks:
                callback.on_profile(message.content)
        elif isinstance(message, MetricSums):
            for callback in self._callbacks:
                callback.on_metric_sums(message)
        elif isinstance(message, Diverged):
            for callback in self._callbacks:
                callback.on_diverged()
