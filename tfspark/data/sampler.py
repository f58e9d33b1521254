"""Decides which worker holds each record, and which records make up each batch.

Picture the records in a table with a row for each batch and ``batch_size`` columns. A record's
*index* is its place in that table, read row by row.

- Unshuffled, the index is the record's position in the source. Shuffled, it is a seeded
  permutation of that position.
- Column ``c`` lives on worker ``c % workers``, so every batch, including a short last one, is
  split as evenly as possible.
- Each epoch reorders the records within every column, so no record moves between workers.

The table does not depend on the worker count, so neither do the batches. Checkpoints resume by
epoch and step, so these orders must not change.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class BatchSampler:
    records: int
    batch_size: int
    workers: int
    seed: int | None = None  # None keeps the source's order

    @property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        return -(-self.records // self.batch_size)

    def batch_rows(self, step: int) -> int:
        return min(self.batch_size, self.records - step * self.batch_size)

    def worker_rows(self, rank: int, step: int) -> int:
        return len(range(rank, self.batch_rows(step), self.workers))

    def shard_size(self, rank: int) -> int:
        """Returns how many records a worker holds."""
        return self.span(rank, self.steps - 1).stop

    def row_counts(self) -> set[int]:
        """Returns every nonzero number of rows that some worker has in some step."""
        ends = [(rank, step) for rank in (0, self.workers - 1) for step in (0, self.steps - 1)]
        return {self.worker_rows(rank, step) for rank, step in ends} - {0}

    def indices(self, positions: np.ndarray) -> np.ndarray:
        """Returns the indices of the records at these positions in the source."""
        if self.seed is None:
            return positions
        return permute(positions, self.records, self.seed)

    def owners(self, indices: np.ndarray) -> np.ndarray:
        return indices % self.batch_size % self.workers

    def epoch_order(self, rank: int, epoch: int) -> np.ndarray:
        """Returns the order in which a worker visits its records, numbered by increasing index.

        ``span`` says which part of it belongs to a step.
        """
        columns = np.arange(rank, self.batch_rows(0), self.workers)
        count = self.shard_size(rank)
        if self.seed is None:
            return np.arange(count)
        indices = np.arange(self.steps)[:, None] * self.batch_size + columns
        keys = random_keys(indices, self.seed, epoch)
        keys[indices >= self.records] = np.iinfo(np.uint64).max  # empty cells stay in the last row
        rows = np.argsort(keys, axis=0, kind="stable")
        return (rows * len(columns) + np.arange(len(columns))).reshape(-1)[:count]

    def span(self, rank: int, step: int) -> slice:
        start = step * self.worker_rows(rank, 0)
        return slice(start, start + self.worker_rows(rank, step))

    def schedule(self, rank: int, epoch: int) -> Iterator[tuple[int, slice]]:
        """Yields, for each step, the size of the whole batch and the worker's ``span``."""
        return ((self.batch_rows(step), self.span(rank, step)) for step in range(self.steps))


def random_keys(numbers: np.ndarray, seed: int, draw: int | np.ndarray) -> np.ndarray:
    """Returns a random uint64 for each of ``numbers``, as a pure function of the arguments."""
    return _mix(numbers.astype(np.uint64) + _key(seed, _FEISTEL_ROUNDS + draw))


def derived_seed(seed: int, *purposes: int) -> int:
    """Returns a seed whose random keys are independent of those of ``seed``."""
    for purpose in purposes:
        seed = int(_key(seed, 2**64 - 1 - purpose)[0])
    return seed


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash. Unlike NumPy's generators, it is the same in every NumPy version."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _key(seed: int, purpose: int | np.ndarray) -> np.ndarray:
    return _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.asarray(purpose, np.uint64))


def permute(
    positions: np.ndarray, count: int, seed: int, draws: np.ndarray | None = None
) -> np.ndarray:
    """Maps ``positions`` through a seeded permutation of ``range(count)`` without building it.

    A Feistel network permutes the next power of four; values out of range go through again.
    Positions with different ``draws`` go through different permutations.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [_key(seed, number) for number in range(_FEISTEL_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        salt = np.uint64(0) if draws is None else _mix(draws[outside].astype(np.uint64))
        for key in keys:
            left, right = right, left ^ (_mix(right + (key ^ salt)) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)
