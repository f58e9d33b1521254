"""What ``optimize()`` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

EPOCH_KEYS = ("epoch", "loss", "records", "seconds")
PHASES = ("input", "compute", "all_reduce", "update")

_LEAST_HINT_SECONDS = 10.0
_HINTS = {
    "all_reduce": (
        "the all-reduce, or waiting for slower workers",
        'try a larger batch_size, fewer workers, or gradient_compression="bfloat16"',
    ),
    "input": (
        "preparing batches",
        "try smaller input types, a lighter transform, or more memory to cache the records in",
    ),
}


@dataclass
class History:
    """The record of one ``optimize()``.

    Attributes:
        epochs: A dict for each epoch that the call trained in, with ``epoch`` (from 1, over all
            calls), ``loss`` (the mean over its batches, by records), ``records``, ``seconds``
            (in training steps) and each validation metric's latest value in that epoch.
        timing: Worker 0's seconds in ``input``, ``compute``, ``all_reduce`` (which includes
            waiting for slower workers) and ``update``.
    """

    epochs: list[dict[str, Any]] = field(default_factory=list)
    timing: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


def speed_hint(history: History) -> str | None:
    """Advice, if a run is long enough to tell, and spends most of its time outside the model."""
    total = sum(history.timing.values())
    for phase, (doing, remedy) in _HINTS.items():
        if total >= _LEAST_HINT_SECONDS and (share := history.timing[phase] / total) > 0.5:
            return f"{share:.0%} of the training time went into {doing}; {remedy}"
    return None
