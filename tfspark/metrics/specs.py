"""The tensor names by which a worker computes the loss and the metrics. Plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat


@dataclass(frozen=True)
class MeanSpec:
    """A scalar, and how its values on parts of a batch combine into its value on the whole.

    Each part counts by its rows or, if there is a ``weight``, by that tensor.
    """

    value: str
    weight: str | None = None


@dataclass(frozen=True)
class MetricStateSpec:
    """Metrics that are functions of sums over records, as Keras's are."""

    size: int
    fetch: str  # a vector of what one run adds to the sums
    feed: str  # the sums over all runs
    results: Mapping[str, str]  # by metric name

    def by_name(self, fetched: Sequence[SupportsFloat]) -> dict[str, float]:
        return dict(zip(self.results, map(float, fetched), strict=True))


@dataclass(frozen=True)
class ValidationSpec:
    """The tensors of an evaluation. ``outputs`` and ``labels`` pair up by position."""

    means: Mapping[str, MeanSpec]  # by metric name
    outputs: tuple[str, ...]
    labels: tuple[str, ...]
    inputs: Mapping[int, str]  # as in ``StepSpec``
    divisors: Mapping[str, str]  # for ``GlobalCounts``
    metric_state: MetricStateSpec | None = None
    needs_whole_batches: bool = False  # something is no mean over records, so no batch is split
    is_stateful: bool = False  # it changes variables, so each worker runs every batch, in order

    @property
    def fetches(self) -> tuple[str, ...]:
        """What an evaluation run fetches, in the order that ``Evaluator`` reads it."""
        means = [name for m in self.means.values() for name in (m.value, m.weight or m.value)]
        state = [self.metric_state.fetch] if self.metric_state else []
        return (*means, *self.outputs, *self.labels, *state)
