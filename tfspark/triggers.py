"""Triggers say when to stop, validate, save or log.

They are pure functions: each worker asks its own copy about the same progress, and gets the
same answer, so no step waits for the driver.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from tfspark.arguments import check_float, check_int
from tfspark.training_progress import (
    SCORE,
    TRAINING_LOSS,
    EvalResult,
    TrainingProgress,
    find_metric,
    require_metric,
)

_SIGNS = {"min": -1, "max": 1}
# A match must end a word: "terrain_accuracy" is no error, and "vaccine_cost" is no accuracy.
_FALLING = re.compile(r"(?i:loss(es)?|err(ors?|s)?|mse|mae|perplexity)(?![a-z])")
_RISING = re.compile(r"(?i:acc(uracy|uracies)?|auc(roc|pr)?|precision|recall|f1(score)?)(?![a-z])")


class Trigger(ABC):
    """The base of all triggers."""

    @abstractmethod
    def fires(self, position: TrainingProgress) -> bool:
        """Test the trigger between two steps.

        Args:
            position: The run's counters and evaluation results.

        Returns:
            Whether it fires.
        """

    def check(self, metrics: Collection[str]) -> None:  # noqa: B027
        """Raise ``ValueError`` if the trigger watches a metric that is never computed.

        Args:
            metrics: The names of the validation metrics.
        """

    def last_step(self, position: TrainingProgress, steps_per_epoch: int) -> float:
        """Predict the end of a run, for the progress bar.

        Args:
            position: The run's counters and evaluation results.
            steps_per_epoch: The number of steps in an epoch.

        Returns:
            The step by which the trigger is sure to have fired, or infinity.
        """
        return math.inf

    def members(self) -> Iterator[Trigger]:
        """Flatten ``TriggerAnd`` and ``TriggerOr``.

        Returns:
            The simple triggers inside this one.
        """
        yield self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


def require_trigger(name: str, value: object) -> Trigger:
    if not isinstance(value, Trigger):
        raise TypeError(
            f"{name} must be a trigger, such as MaxEpoch(5) or EveryEpoch(), not {value!r}"
        )
    return value


class MaxEpoch(Trigger):
    """Fires once enough epochs are complete.

    Args:
        max_epoch: The number of epochs, counted over all ``optimize()`` calls.
    """

    def __init__(self, max_epoch: int) -> None:
        self.max_epoch = check_int("max_epoch", max_epoch)

    def fires(self, position: TrainingProgress) -> bool:
        return position.epochs >= self.max_epoch

    def last_step(self, position: TrainingProgress, steps_per_epoch: int) -> float:
        epoch_start = position.steps - position.epoch_steps
        return epoch_start + (self.max_epoch - position.epochs) * steps_per_epoch


class MaxIteration(Trigger):
    """Fires once enough steps are complete.

    Args:
        max: The number of steps, counted over all ``optimize()`` calls.
    """

    def __init__(self, max: int) -> None:
        self.max = check_int("max", max)

    def fires(self, position: TrainingProgress) -> bool:
        return position.steps >= self.max

    def last_step(self, position: TrainingProgress, steps_per_epoch: int) -> float:
        return self.max


class EveryEpoch(Trigger):
    """Fires after the last step of each epoch."""

    def fires(self, position: TrainingProgress) -> bool:
        return position.epoch_steps == 0 and position.steps > position.call_start


class AfterEpochs(EveryEpoch):
    """Keras's ``validation_freq``: every so many epochs, or a list of them.

    Keras's numbers for the epochs are those of the counter, plus ``offset``.
    """

    def __init__(self, frequency: int | list[int], offset: int) -> None:
        self.offset, self.frequency = offset, frequency
        if isinstance(frequency, Collection) and not isinstance(frequency, str):
            self.frequency = [check_int("each of validation_freq", each) for each in frequency]
        else:
            self.frequency = check_int("validation_freq", frequency, least=1)

    def fires(self, position: TrainingProgress) -> bool:
        epoch, wanted = position.epochs + self.offset, self.frequency
        is_due = epoch in wanted if isinstance(wanted, list) else epoch % wanted == 0
        return is_due and super().fires(position)


class SeveralIteration(Trigger):
    """Fires after steps n, 2n, 3n and so on.

    Args:
        interval: The n, at least 1.
    """

    def __init__(self, interval: int) -> None:
        self.interval = check_int("interval", interval, least=1)

    def fires(self, position: TrainingProgress) -> bool:
        return position.steps % self.interval == 0 and position.steps > position.call_start


class MinLoss(Trigger):
    """Fires when the last batch's training loss is below a threshold.

    Args:
        min: The threshold.
    """

    def __init__(self, min: float) -> None:
        self.min = check_float("min", min)

    def fires(self, position: TrainingProgress) -> bool:
        return position.batch_loss < self.min


class MaxScore(Trigger):
    """Fires when the first validation metric's latest value is above a threshold.

    Args:
        max: The threshold.
    """

    def __init__(self, max: float) -> None:
        self.max = check_float("max", max)

    def fires(self, position: TrainingProgress) -> bool:
        def latest(score: float, eval_result: EvalResult) -> float:
            return score if (value := eval_result.value(SCORE)) is None else value

        return position.eval_results.fold("MaxScore", latest, -math.inf, position.steps) > self.max

    def check(self, metrics: Collection[str]) -> None:
        require_metric("MaxScore", SCORE, metrics)


class EarlyStopping(Trigger):
    """Fires when a metric has stopped improving. NaN is no improvement, and gets a warning.

    Args:
        monitor: ``"loss"`` (the epoch's training loss), a validation metric's name with or without
            ``val_`` in front, or ``"score"`` (the first validation metric).
        patience: How many evaluations of this ``optimize()`` may pass without an improvement.
        min_delta: An improvement must exceed this.
        mode: Whether ``"min"`` or ``"max"`` is better. ``"auto"`` infers it from the name.
        restore_best_weights: Whether the run ends with the weights of the best evaluation,
            whichever trigger ended it.

    Example:
        >>> from tfspark import EarlyStopping, MaxEpoch, TriggerOr
        >>> stop = EarlyStopping("val_loss", patience=2, restore_best_weights=True)
        >>> end_trigger = TriggerOr(MaxEpoch(50), stop)  # for optimizer.optimize(end_trigger)
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = False,
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', not {mode!r}")
        self.monitor = monitor
        self.patience = check_int("patience", patience)
        self.min_delta = check_float("min_delta", min_delta, least=0)
        self.mode = mode
        self.restore_best_weights = restore_best_weights

    def fires(self, position: TrainingProgress) -> bool:
        return self._best(position).since >= max(self.patience, 1)

    def best_step(self, position: TrainingProgress) -> int | None:
        """Find the best evaluation of this ``optimize()``.

        Args:
            position: The run's counters and evaluation results.

        Returns:
            Its step, or None if there is none yet.
        """
        return self._best(position).step

    def check(self, metrics: Collection[str]) -> None:
        if self.monitor != TRAINING_LOSS:
            name = require_metric("EarlyStopping", self.monitor, metrics)
            if self.mode == "auto":
                _auto_sign(name)

    def _best(self, position: TrainingProgress) -> _Best:
        def add(so_far: _Best, result: EvalResult) -> _Best:
            value = result.value(self.monitor)
            if value is None or result.step <= position.call_start:
                return so_far
            name = find_metric(self.monitor, dict(result.validation)) or self.monitor
            merit = value * (_auto_sign(name) if self.mode == "auto" else _SIGNS[self.mode])
            if merit > so_far.merit + self.min_delta:
                return _Best(merit, result.step, 0)
            return _Best(so_far.merit, so_far.step, so_far.since + 1)

        key = "EarlyStopping", self.monitor, self.mode, self.min_delta, position.call_start
        return position.eval_results.fold(key, add, _Best(-math.inf, None, 0), position.steps)


class _Best(NamedTuple):
    merit: float  # the monitor's value, negated where lower is better
    step: int | None
    since: int  # the evaluations after it


@cache
def _auto_sign(metric: str) -> int:
    """Return 1 if the name says that higher is better, and -1 if lower is."""
    falling, rising = (
        max((match.end() for match in words.finditer(metric)), default=0)
        for words in (_FALLING, _RISING)
    )
    if falling > rising:
        return -1
    if rising and not falling:
        return 1
    raise ValueError(
        f"EarlyStopping cannot tell whether {metric!r} should rise or fall; "
        "pass mode='max' or mode='min'"
    )


def find_early_stopping(end_trigger: Trigger) -> EarlyStopping | None:
    """Return the member that has ``restore_best_weights``, if there is one."""
    stoppers = (member for member in end_trigger.members() if isinstance(member, EarlyStopping))
    return next((stopper for stopper in stoppers if stopper.restore_best_weights), None)


class _Combination(Trigger):
    def __init__(self, first: Trigger, *other: Trigger) -> None:
        name = f"each argument of {type(self).__name__}"
        self.triggers = tuple(require_trigger(name, trigger) for trigger in (first, *other))

    def check(self, metrics: Collection[str]) -> None:
        for trigger in self.triggers:
            trigger.check(metrics)

    def members(self) -> Iterator[Trigger]:
        for trigger in self.triggers:
            yield from trigger.members()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.triggers))})"


class TriggerAnd(_Combination):
    """Fires when all of its members fire.

    Args:
        first, *other: The member triggers.
    """

    def fires(self, position: TrainingProgress) -> bool:
        return all(trigger.fires(position) for trigger in self.triggers)

    def last_step(self, position: TrainingProgress, steps_per_epoch: int) -> float:
        return max(trigger.last_step(position, steps_per_epoch) for trigger in self.triggers)


class TriggerOr(_Combination):
    """Fires when any of its members fires.

    Args:
        first, *other: The member triggers.
    """

    def fires(self, position: TrainingProgress) -> bool:
        return any(trigger.fires(position) for trigger in self.triggers)

    def last_step(self, position: TrainingProgress, steps_per_epoch: int) -> float:
        return min(trigger.last_step(position, steps_per_epoch) for trigger in self.triggers)
