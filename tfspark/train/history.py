"""What ``optimize()`` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

EPOCH_KEYS = ("epoch", "loss", "records", "seconds")
PHASES = ("input", "compute", "all_reduce", "update")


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
