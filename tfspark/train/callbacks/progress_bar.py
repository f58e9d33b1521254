"""Shows training on the driver: one bar on a terminal or in a notebook, else plain lines."""

import contextlib
import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from tfspark.distributed.messages import StepReport
from tfspark.errors import printable
from tfspark.train.callbacks.callback_list import Callback
from tfspark.train.history import History
from tfspark.training_progress import EPOCH_KEYS, EvalResult
from tfspark.waiting import LINE_SECONDS, NotebookOutput, Wait, is_notebook

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} steps{postfix}"
_OPEN_BAR = "{desc} {n} steps{postfix}"


class ProgressBar(Callback, ABC):
    """Shows the last entry of ``history``."""

    def __init__(self, history: History) -> None:
        self._epochs = history.epochs
        self._step = self._epoch_end = 0  # the latest step, and the latest that ended an epoch
        self._last_step = math.inf
        self._first: tuple[int, float] | None = None  # the first step seen, and when
        self._starting = contextlib.ExitStack()

    def on_launch(self, last_step: float) -> None:
        self._last_step = last_step
        self._starting.close()
        self._starting.enter_context(Wait("dealing out the records and starting the workers"))

    def on_steps(self, reports: Sequence[StepReport]) -> None:
        self._starting.close()
        self._step = int(reports[-1].step)
        self._update(self._step, self._epochs[-1])

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        if result.epoch_loss is not None:
            self._epoch_end = result.step
            self._end_epoch(result.step, self._epochs[-1])

    def on_train_end(self) -> None:
        self._starting.close()
        if self._epoch_end < self._step:
            self._end_epoch(self._step, self._epochs[-1])

    @abstractmethod
    def _update(self, step: int, epoch: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _end_epoch(self, step: int, epoch: Mapping[str, Any]) -> None: ...

    def _figures(self, step: int, epoch: Mapping[str, Any]) -> str:
        parts = [f"loss {epoch['loss']:.4g}"] if "loss" in epoch else []
        parts.append(f"{epoch['records'] / epoch['seconds']:,.0f} records/s")
        parts += [f"{name} {value:.4g}" for name, value in epoch.items() if name not in EPOCH_KEYS]
        self._first = self._first or (step, time.monotonic())
        first_step, since = self._first
        if first_step < step < self._last_step < math.inf:
            left = (time.monotonic() - since) / (step - first_step) * (self._last_step - step)
            parts.append(f"{tqdm.format_interval(left)} left")
        return printable(", ".join(parts)).replace("\n", r"\n")


class _Lines(ProgressBar):
    _due = math.inf

    def _update(self, step: int, epoch: Mapping[str, Any]) -> None:
        figures = self._figures(step, epoch)
        self._due = min(self._due, time.monotonic() + LINE_SECONDS)
        if time.monotonic() >= self._due:
            self._print(f"epoch {epoch['epoch']}, step {step}: {figures}")

    def _end_epoch(self, step: int, epoch: Mapping[str, Any]) -> None:
        self._print(f"epoch {epoch['epoch']}: {self._figures(step, epoch)}")

    def _print(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self._due = time.monotonic() + LINE_SECONDS


class _Bar(ProgressBar):
    _metrics: Mapping[str, Any] = {}  # the last epoch's, which stay in view during the next

    def _update(self, step: int, epoch: Mapping[str, Any]) -> None:
        total = int(self._last_step) if self._last_step < math.inf else None
        figures = self._figures(step, {**self._metrics, **epoch})
        self._draw(f"epoch {epoch['epoch']}", step, total, figures)

    def _end_epoch(self, step: int, epoch: Mapping[str, Any]) -> None:
        self._metrics = {name: value for name, value in epoch.items() if name not in EPOCH_KEYS}
        self._update(step, epoch)

    @abstractmethod
    def _draw(self, title: str, step: int, total: int | None, figures: str) -> None: ...


class _TerminalBar(_Bar):
    _bar: tqdm | None = None

    def _draw(self, title: str, step: int, total: int | None, figures: str) -> None:
        if self._bar is None:
            layout = _BAR if total else _OPEN_BAR
            self._bar = tqdm(
                desc=title, total=total, initial=step, bar_format=layout, dynamic_ncols=True
            )
        self._bar.set_description_str(title, refresh=False)
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(step - self._bar.n)

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._bar is not None:
            self._bar.close()


class _NotebookBar(_Bar):
    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._output = NotebookOutput()

    def _draw(self, title: str, step: int, total: int | None, figures: str) -> None:
        text = f"{title}, step {step}{f' of {total}' if total else ''}: {figures}"
        self._output.draw(text, step, total)


def progress_bar(history: History) -> ProgressBar:
    """Return the display that suits a notebook, a terminal or a log file."""
    if is_notebook():
        return _NotebookBar(history)
    return _TerminalBar(history) if sys.stderr.isatty() else _Lines(history)
