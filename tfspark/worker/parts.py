"""Runs the first stage of a graph that has its rows built in, once for each part of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfspark.compiler.step_spec import PartsSpec, StepSpec
from tfspark.data.feeds import Feed
from tfspark.distributed.communicator import Communicator
from tfspark.metrics.global_counts import GlobalCounts
from tfspark.worker.replica import Replica


class PartsRunner:
    """``feeds`` are the names of a ``Feed``'s arrays."""

    def __init__(
        self,
        spec: PartsSpec,
        step_spec: StepSpec,
        replica: Replica,
        feeds: Sequence[str],
        communicator: Communicator,
    ) -> None:
        self._spec, self._replica, self._communicator = spec, replica, communicator
        self._counts = counts = GlobalCounts(spec.divisors)
        self._count = replica.callable(feeds, counts.names) if counts.names else None
        seeds = {each.name for each in step_spec.stored if each.is_seed}
        self._state = [name for name in replica.program.written_early if name not in seeds]
        self._feeds = [*feeds, *counts.names]

    def run(
        self,
        stage: Callable[[], list[np.ndarray]],
        values: dict[str, np.ndarray],
        feeds: Sequence[Feed],
        batch_rows: int,
        counts: bool,
    ) -> list[tuple[list[np.ndarray], float]]:
        """Return each run's results and its share of the batch.

        ``counts`` is False on a worker that only repeats worker 0's runs.
        Every run starts from the same variables, which then get the average of the changes.
        """
        replica, runs = self._replica, list[tuple[list[np.ndarray], float, float]]()
        if self._count is not None:
            totals = self._counts.count(self._count, feeds)
            self._communicator.all_reduce(totals)
            self._counts.set_totals(totals)
        before = after = replica.read(self._state)
        # Averaging the change, and not the value, keeps unchanged state exact. An integer, such
        # as a count of steps, changes alike in every run.
        bases = {
            name: np.where(np.isfinite(value), value, 0)
            for name, value in before.items()
            if value.dtype.kind == "f" or name in self._spec.summed
        }
        changes = {name: np.zeros(base.shape) for name, base in bases.items()}
        for feed in feeds:
            if runs and before:
                replica.assign({name: value.copy() for name, value in before.items()})
            values |= zip(self._feeds, feed.arrays + self._counts.shares(feed), strict=True)
            fetched, valid = stage(), feed.num_valid / feed.size
            count = float(fetched.pop()) * valid if self._spec.weight else 0.0
            runs.append((fetched, count, feed.num_valid / batch_rows))
            after = replica.read(self._state)
            for name, change in changes.items():
                change += (after[name] - bases[name]) * (
                    valid if name in self._spec.summed else runs[-1][2]
                )
        total = sum(count for _, count, _ in runs)
        if changes or self._spec.weight:
            flat = np.concatenate([total, *changes.values()], axis=None) * counts
            self._communicator.all_reduce(flat)
            total, start = flat[0], 1
            for name, base in bases.items():
                change = flat[start : (start := start + base.size)].reshape(base.shape)
                after[name] = (base + change).astype(base.dtype)
            replica.assign(after)
        # If the whole batch is masked, the rest of the loss, such as weight decay, still applies.
        return [(fetched, count / total if total else share) for fetched, count, share in runs]
