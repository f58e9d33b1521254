"""Event files for TensorBoard, written by the driver."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.distributed.messages import StepReport
from tfspark.storage import locate
from tfspark.train.callbacks.callback_list import Callback
from tfspark.train.callbacks.event_files import open_events, read_events
from tfspark.training_progress import EvalResult
from tfspark.triggers import SeveralIteration, Trigger, require_trigger
from tfspark.worker.reporting import PARAMETERS, STEP_TAGS


class _Summary:
    _subfolder: str

    def __init__(self, log_dir: str | os.PathLike[str], app_name: str) -> None:
        locate(log_dir)  # so that a mistyped URL fails here
        self.folder = os.path.join(os.path.expanduser(log_dir), app_name, self._subfolder)

    def read_scalar(self, tag: str) -> list[list[float]]:
        """Read a scalar back, earlier runs included. Another thread may call it during training.

        Args:
            tag: The scalar's name, such as ``"Loss"``.

        Returns:
            A list of ``[step, value, wall_time]``, sorted by step.
        """
        rows = [
            [event.step, value.simple_value, event.wall_time]
            for event in read_events(locate(self.folder))
            for value in event.summary.value
            if value.tag == tag and value.HasField("simple_value")
        ]
        return sorted(rows, key=lambda row: (row[0], row[2]))


class TrainSummary(_Summary):
    """Writes ``Loss`` and ``Throughput`` (records a second) for TensorBoard.

    Pass it to ``TFOptimizer.set_train_summary``.

    Args:
        log_dir: A folder or URL.
        app_name: The run's name. The files go to ``<log_dir>/<app_name>/train``.

    Example:
        >>> from tfspark import EveryEpoch, TrainSummary
        >>> summary = TrainSummary("logs", "mnist").set_summary_trigger("Parameters", EveryEpoch())
        >>> summary.folder
        'logs/mnist/train'
    """

    _subfolder = "train"

    def __init__(self, log_dir: str | os.PathLike[str], app_name: str) -> None:
        super().__init__(log_dir, app_name)
        self._triggers: dict[str, Trigger] = dict.fromkeys(STEP_TAGS[:2], SeveralIteration(1))

    def set_summary_trigger(self, name: str, trigger: Trigger) -> TrainSummary:
        """Set when a tag is written.

        Args:
            name: ``"Loss"``, ``"Throughput"``, ``"LearningRate"`` or ``"Parameters"`` (a histogram
                of each weight). The last two are off by default.
            trigger: The tag is written after each step at which it fires.

        Returns:
            This summary.
        """
        tags = (*STEP_TAGS, PARAMETERS)
        if name not in tags:
            raise ValueError(f"name must be one of {', '.join(tags)}, not {name!r}")
        self._triggers[name] = require_trigger("trigger", trigger)
        return self


class ValidationSummary(_Summary):
    """Writes each validation metric, under its name, for TensorBoard.

    Pass it to ``TFOptimizer.set_val_summary``.

    Args:
        log_dir: A folder or URL.
        app_name: The run's name. The files go to ``<log_dir>/<app_name>/validation``.
    """

    _subfolder = "validation"


class TensorBoard(Callback):
    """Writes the events of one ``optimize()`` into a new file in each summary's folder."""

    def __init__(self, train: TrainSummary | None, validation: ValidationSummary | None) -> None:
        self._summaries = train, validation
        #: When the workers report each tag.
        self.triggers = {} if train is None else dict(train._triggers)

    def on_train_begin(self) -> None:
        self._train, self._validation = (
            None if each is None else open_events(locate(each.folder)) for each in self._summaries
        )

    def on_steps(self, reports: Sequence[StepReport]) -> None:
        if self._train:
            self._train.write(
                _scalars(int(report.step), report.wall_time, _logged(report))
                for report in reports
                if report.logged
            )

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        files = (self._train, training_metrics), (self._validation, dict(result.validation))
        for file, metrics in files:
            if file and metrics:
                file.write([_scalars(result.step, time.time(), metrics)])

    def on_histograms(self, step: int, histograms: Mapping[str, np.ndarray]) -> None:
        assert self._train is not None
        event = tf.Event(step=step, wall_time=time.time())
        for name, numbers in histograms.items():
            moments = dict(zip(("min", "max", "num", "sum", "sum_squares"), numbers, strict=False))
            limits, counts = np.split(numbers[len(moments) :], 2)
            histogram = tf.HistogramProto(**moments, bucket_limit=limits, bucket=counts)
            event.summary.value.add(tag=name, histo=histogram)
        self._train.write([event])

    def on_train_end(self) -> None:
        for file in filter(None, (self._train, self._validation)):
            file.close()


def _scalars(step: int, wall_time: float, values: Mapping[str, float]) -> tf.Event:
    event = tf.Event(step=step, wall_time=wall_time)
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def _logged(report: StepReport) -> dict[str, float]:
    values = report.loss, report.records / report.seconds, report.rate
    return {
        tag: value
        for bit, (tag, value) in enumerate(zip(STEP_TAGS, values, strict=True))
        if int(report.logged) >> bit & 1 and not math.isnan(value)
    }
