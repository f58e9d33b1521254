"""Batches records of similar length.

Each bucket has its own ``BatchSampler``, and an epoch interleaves their steps. So all workers are
in the same bucket in every step, and the batches still do not depend on the worker count.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.sampler import BatchSampler, derived_seed, random_keys

_INTERLEAVING, _WITHIN_BUCKET = 0, 1


@dataclass(frozen=True)
class Bucketing:
    """Bucket ``n`` holds the lengths from ``boundaries[n - 1]`` to below ``boundaries[n]``."""

    input: int
    axis: int
    boundaries: tuple[int, ...]

    def buckets(self, block: Block) -> np.ndarray:
        lengths = block.columns[self.input].shapes(np.arange(block.rows))[:, self.axis]
        return np.searchsorted(self.boundaries, lengths, side="right")

    def count(self, buckets: np.ndarray) -> np.ndarray:
        return np.bincount(buckets, minlength=len(self.boundaries) + 1)


@dataclass(frozen=True)
class BucketBatchSampler:
    """A ``BatchSampler`` for each bucket, whose tables of indices lie one below the other."""

    counts: tuple[int, ...]  # of the records in each bucket
    batch_size: int
    workers: int
    seed: int | None = None

    @cached_property
    def _samplers(self) -> list[BatchSampler]:
        return [
            BatchSampler(count, self.batch_size, self.workers, self._seed(_WITHIN_BUCKET, bucket))
            for bucket, count in enumerate(self.counts)
        ]

    @property
    def _nonempty(self) -> list[BatchSampler]:
        return [sampler for sampler in self._samplers if sampler.records]

    @property
    def records(self) -> int:
        return sum(self.counts)

    @cached_property
    def steps(self) -> int:
        return sum(sampler.steps for sampler in self._samplers)

    def shard_size(self, rank: int) -> int:
        return sum(sampler.shard_size(rank) for sampler in self._nonempty)

    def row_counts(self) -> set[int]:
        return {rows for sampler in self._nonempty for rows in sampler.row_counts()}

    def indices(self, buckets: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Returns the indices of consecutive records, after ``earlier`` ones in each bucket."""
        indices, top = np.empty(len(buckets), np.int64), 0
        for bucket, sampler in enumerate(self._samplers):
            rows = np.flatnonzero(buckets == bucket)
            indices[rows] = top + sampler.indices(earlier[bucket] + np.arange(len(rows)))
            top += sampler.steps * self.batch_size
        return indices

    def owners(self, indices: np.ndarray) -> np.ndarray:
        return self._samplers[0].owners(indices)

    def epoch_order(self, rank: int, epoch: int) -> np.ndarray:
        orders, held = [], 0
        for sampler in self._nonempty:
            orders.append(held + sampler.epoch_order(rank, epoch))
            held += len(orders[-1])
        return np.concatenate(orders)

    def schedule(self, rank: int, epoch: int) -> Iterator[tuple[int, slice]]:
        samplers = self._nonempty
        starts = np.cumsum([0, *(sampler.shard_size(rank) for sampler in samplers)]).tolist()
        owner = np.repeat(np.arange(len(samplers)), [sampler.steps for sampler in samplers])
        step = np.concatenate([np.arange(sampler.steps) for sampler in samplers])
        seed = self._seed(_INTERLEAVING)
        if seed is None:  # each bucket's steps in order, spread evenly over the epoch
            keys = (step + 0.5) / np.bincount(owner)[owner]
        else:
            keys = random_keys(np.arange(self.steps), seed, epoch)
        for index in np.argsort(keys, kind="stable"):
            bucket, own_step = owner[index], int(step[index])
            sampler, start = samplers[bucket], starts[bucket]
            span = sampler.span(rank, own_step)
            yield sampler.batch_rows(own_step), slice(start + span.start, start + span.stop)

    def _seed(self, *purposes: int) -> int | None:
        return None if self.seed is None else derived_seed(self.seed, *purposes)


Sampler: TypeAlias = BatchSampler | BucketBatchSampler
