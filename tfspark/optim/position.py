"""How far training has come. Triggers and schedules are pure functions of this."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

TRAINING_LOSS = "loss"
SCORE = "score"
EPOCH_KEYS = ("epoch", TRAINING_LOSS, "records", "seconds")  # History has them beside the metrics


@dataclass(frozen=True)
class Review:
    """What was known after a step that ended an epoch, was followed by validation, or both."""

    step: int
    batch_loss: float
    epoch_loss: float | None  # None in the middle of an epoch
    validation: tuple[tuple[str, float], ...]  # in the order declared; the first is the score

    def value(self, monitor: str) -> float | None:
        """The figure that ``monitor`` names, if this review has it."""
        if monitor == TRAINING_LOSS:
            return self.epoch_loss
        metrics = dict(self.validation)
        name = find_metric(monitor, metrics)
        return None if name is None else metrics[name]


@dataclass(frozen=True)
class Position:
    """The counters of a run. Every worker holds the same one."""

    steps: int = 0
    epochs: int = 0
    epoch_steps: int = 0  # steps taken in the unfinished epoch
    epoch_loss_sum: float = 0.0  # of those steps, each weighted by its records
    batch_loss: float = math.inf
    call_start: int = 0  # ``steps`` when the last ``optimize()`` returned
    reviews: tuple[Review, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Position:
        reviews = tuple(
            Review(**{**review, "validation": tuple(map(tuple, review["validation"]))})
            for review in fields["reviews"]
        )
        return cls(**{**fields, "reviews": reviews})


def find_metric(monitor: str, names: Collection[str]) -> str | None:
    """The validation metric that ``monitor`` means: its name, ``val_<name>``, or ``score``."""
    if monitor in names:
        return monitor
    if monitor == SCORE:
        return next(iter(names), None)
    return next((name for name in names if monitor.lower() == f"val_{name.lower()}"), None)


def require_metric(owner: str, monitor: str, names: Collection[str]) -> str:
    """As ``find_metric``, but a monitor that will never have a value is an error."""
    name = find_metric(monitor, names)
    if name is None:
        known = (
            f"the validation metrics are {', '.join(map(repr, names))}"
            if names
            else "nothing is validated: give the dataset a val_rdd, and TFOptimizer a val_method"
        )
        raise ValueError(f"{owner} watches {monitor!r}, but {known}")
    return name
