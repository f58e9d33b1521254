"""Validation: every worker runs its share of the records, and all get the same exact results."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfspark.errors import TrainingError
from tfspark.optim.validation import OutputMethod
from tfspark.worker.assignment import Assignment
from tfspark.worker.feeding import Feed, Feeder
from tfspark.worker.group import Group
from tfspark.worker.means import Divisors
from tfspark.worker.replica import Replica


class Validator:
    """Treats the whole validation set as one batch, of which each run is a part."""

    def __init__(
        self, assignment: Assignment, replica: Replica, feeder: Feeder, group: Group
    ) -> None:
        validation = assignment.program.validation
        assert validation is not None
        self._metrics, self._means = assignment.metrics, validation.means
        self._feeder, self._group = feeder, group
        self._pairs = len(validation.outputs)
        types = {n: t for mean in self._means.values() for n, t in (mean.divisors or {}).items()}
        self._divisors = Divisors(replica, feeder, types)
        fetches = [name for m in self._means.values() for name in (m.value, m.weight or m.value)]
        fetches += [*validation.outputs, *validation.labels]
        self._run = replica.callable(feeder.names + self._divisors.names, fetches)

    def validate(self) -> dict[str, float]:
        self._divisors.measure(self._feeds(), self._feeder.shard.plan.records, self._group)
        methods = {name: method for name, method in self._metrics.items() if method is not None}
        tallies: dict[str, list[np.ndarray]] = {name: [] for name in methods}
        # For each mean: the sum and the weight by its own count, then the same by rows.
        sums = np.zeros((len(self._means), 4))
        for feed in self._feeds():
            fetched = self._run(*feed.arrays, *self._divisors.shares(feed))
            for index, mean in enumerate(self._means.values()):
                value, count = fetched[2 * index : 2 * index + 2]
                if mean.weight and count:
                    sums[index, :2] += np.array([value, 1]) * (count * feed.real / feed.size)
                sums[index, 2:] += np.array([value, 1]) * feed.real
            arrays = [self._real_rows(array, feed) for array in fetched[2 * len(self._means) :]]
            for name, (method, pair) in methods.items():
                outputs, labels = arrays[pair], arrays[self._pairs + pair]
                if len(outputs) or len(labels):  # a ragged input may have no values at all
                    tallies[name].append(_tally(method, outputs, labels))

        self._group.add_up(sums)
        results = {
            name: float(row[0] / row[1] if row[1] else row[2] / row[3])
            for name, row in zip(self._means, sums, strict=True)
        }
        for name, (method, _) in methods.items():
            everyone = self._group.gather(method.merge(tallies[name]))
            results[name] = method.result(method.merge([everyone]))
        return {name: results[name] for name in self._metrics}

    def _feeds(self) -> Iterator[Feed]:
        for _, feeds in self._feeder.steps([0]):
            yield from feeds

    def _real_rows(self, fetched: np.ndarray, feed: Feed) -> np.ndarray:
        """Filler repeats all real rows alike, so their part is the first of equal ones."""
        array, copies = np.asarray(fetched), feed.size // feed.real
        if not array.ndim or len(array) % (copies if self._feeder.has_ragged else feed.size):
            raise TrainingError(
                "val_outputs and val_labels must have the batch as their first axis, but one has "
                f"shape {list(array.shape)} for {feed.size} rows; pass a scalar under metrics= "
                "instead"
            )
        return array[: len(array) // copies]


def _tally(method: OutputMethod, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    try:
        return method.tally(outputs, labels)
    except ValueError as error:
        raise TrainingError(f"{error}; check val_outputs and val_labels") from None
