"""Decides which batches make up an epoch.

By default, an epoch is one pass of the split's sampler. ``Passes`` also cuts passes into epochs of
another length. ``Mixture`` draws each record from one of several endless streams.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfspark.data.bucket_sampler import Sampler
from tfspark.data.sampler import BatchSampler, derived_seed, permute, random_keys
from tfspark.errors import DataError

_SOURCES, _RECORDS, _BATCHES = 5, 6, 7  # for ``derived_seed``, after the buckets' and the maps'
_RECORDS_AT_ONCE = 1 << 14
_Batch = TypeVar("_Batch")


@dataclass(frozen=True)
class EpochOptions:
    steps: int | None = None  # ``steps_per_epoch``, or ``validation_steps``
    first: int = 0  # the epoch in which those steps begin with the first record
    repeats: str = ""  # 'records' or 'batches', if a pipeline repeats those for ever
    drops_remainder: bool = False
    is_shuffled: bool = False  # even in validation, because its pipeline shuffles
    keeps_batches: bool = False  # shuffling reorders the batches, and not their records
    weights: tuple[float, ...] = ()  # of the datasets that are sampled from
    records: int | None = None  # that an epoch draws from them


class Stretch(NamedTuple):
    """Consecutive steps of one pass over the records."""

    number: int
    first_step: int
    steps: int


@dataclass(frozen=True)
class Passes:
    """As in Keras, an epoch of ``options.steps`` goes on where the last one ended.

    Unless the batches repeat, it also ends where the records do.
    """

    sampler: Sampler
    options: EpochOptions = EpochOptions()
    seed: int | None = None  # of the order of whole batches, under ``options.keeps_batches``

    @property
    def steps(self) -> int:
        """The most steps in an epoch."""
        wanted = self.options.steps or self._pass_steps
        return wanted if self.options.repeats else min(wanted, self._pass_steps)

    @property
    def sizes(self) -> Sampler:
        """A sampler that has all the batch sizes that an epoch may have."""
        if self._pass_steps == self.sampler.steps:
            return self.sampler
        size = self.sampler.batch_size
        return BatchSampler(self._pass_steps * size, size, self.sampler.workers)

    @property
    def signature(self) -> tuple[int, ...]:
        """What a resumed epoch must share with the one that was cut short, besides the sampler."""
        is_usual = self.steps == self.sampler.steps and self.seed is None
        return () if is_usual else (self.steps, self.seed is not None)

    def steps_in(self, epoch: int) -> int:
        if self.options.steps is None or self.options.repeats:
            return self.steps
        return next(self.stretches(epoch)).steps

    def stretches(self, epoch: int, first_step: int = 0) -> Iterator[Stretch]:
        length, first = self._pass_steps, self.options.first
        if self.options.repeats:
            start = (epoch - first) * self.steps
            end = start + self.steps
        else:
            number, part = divmod(epoch - first, -(-length // self.steps))
            start = number * length + part * self.steps
            end = min(start + self.steps, (number + 1) * length)
        start += first_step
        while start < end:
            number, step = divmod(start, length)
            steps = min(end - start, length - step)
            yield Stretch(_pass_number(first, number), step, steps)
            start += steps

    def batch_rows(self, epoch: int) -> Iterator[int]:
        for stretch in self.stretches(epoch):
            own = self.taken(stretch, self.sampler.schedule(0, stretch.number))
            yield from (rows for rows, _ in own)

    def taken(self, stretch: Stretch, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """The stretch's part of the sampler's ``batches`` of its pass."""
        if self.seed is not None:
            listed = list(islice(batches, self._pass_steps))
            seed = derived_seed(self.seed, _BATCHES)
            keys = random_keys(np.arange(len(listed)), seed, stretch.number)
            batches = map(listed.__getitem__, np.argsort(keys).tolist())
        return islice(batches, stretch.first_step, stretch.first_step + stretch.steps)

    @property
    def _pass_steps(self) -> int:
        sampler = self.sampler
        if self.options.drops_remainder and isinstance(sampler, BatchSampler):
            return sampler.records // sampler.batch_size
        return sampler.steps


@dataclass(frozen=True)
class Mixture:
    """Each source is a stream of passes over its records, which goes on from epoch to epoch.

    The sources lie one after the other in the split, and ``sampler`` only says which worker holds
    each record. A batch is a pure function of the seed, the epoch and the step.
    """

    sampler: BatchSampler
    counts: tuple[int, ...]  # of each source's records
    options: EpochOptions
    seed: int | None  # None keeps the order within each source

    @property
    def sizes(self) -> BatchSampler:
        options, size = self.options, self.sampler.batch_size
        records = options.steps * size if options.steps else options.records or sum(self.counts)
        return replace(self.sampler, records=records)

    @property
    def steps(self) -> int:
        return self.sizes.steps

    @property
    def signature(self) -> tuple[int, ...]:
        return (self.seed is not None, *self.counts, *self._quotas().tolist())

    def steps_in(self, epoch: int) -> int:
        return self.steps

    def batch_rows(self, epoch: int) -> Iterator[int]:
        return map(self.sizes.batch_rows, range(self.steps))

    def batches(self, epoch: int, first_step: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's positions in the split, and the pass that each record is from."""
        size, records = self.sampler.batch_size, self.sizes.records
        stride = max(1, _RECORDS_AT_ONCE // size) * size
        for start in range(first_step * size, records, stride):
            drawn = self._draw(epoch, np.arange(start, min(start + stride, records)))
            cuts = range(size, len(drawn[0]), size)
            yield from zip(np.split(drawn[0], cuts), np.split(drawn[1], cuts), strict=True)

    def _draw(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        quotas, first = self._quotas(), self.options.first
        if len(quotas) > 1:
            seed = derived_seed(self.seed or 0, _SOURCES, epoch)
            places = permute(places, int(quotas.sum()), seed)
        sources = np.searchsorted(np.cumsum(quotas), places, side="right")
        positions, passes = np.empty((2, len(places)), np.int64)
        for source in np.unique(sources).tolist():
            own, count = sources == source, self.counts[source]
            drawn = (epoch - first) * quotas[source] + places[own] - quotas[:source].sum()
            numbers, offsets = np.divmod(drawn, count)
            passes[own] = numbers = _pass_number(first, numbers)
            if self.seed is not None:
                seed = derived_seed(self.seed, _RECORDS, source)
                offsets = permute(offsets, count, seed, numbers)
            positions[own] = sum(self.counts[:source]) + offsets
        return positions, passes

    def _quotas(self) -> np.ndarray:
        """How many records an epoch draws from each source."""
        weights, records = np.array(self.options.weights or [1]), self.sizes.records
        ends = np.round(np.cumsum(weights) / weights.sum() * records).astype(np.int64)
        quotas = np.diff(ends, prepend=0)
        if (unused := weights[(weights > 0) & (quotas == 0)]).size:
            raise DataError(
                f"an epoch of {records} records has none for the dataset of weight {unused[0]:g}; "
                "draw more records, or raise that weight"
            )
        return quotas


EpochPlan: TypeAlias = Passes | Mixture


def _pass_number(first: int, number: Any) -> Any:
    """Passes that begin anew in the epoch ``first`` draw other numbers than all earlier ones."""
    return (first << 32) + number
