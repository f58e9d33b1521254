"""Gives every worker all workers' rows of the sparse gradients, in two collectives for all."""

import math
from collections.abc import Sequence

import numpy as np
from ml_dtypes import bfloat16

from tfspark.compiler.step_spec import GradientSpec
from tfspark.distributed.communicator import Communicator


class SparseRows:
    """A step calls ``begin``, ``add``, ``count`` and ``gather``. A row may then come twice."""

    def __init__(
        self,
        gradients: Sequence[GradientSpec],
        dtype: np.dtype,
        communicator: Communicator,
        compress: bool,
    ) -> None:
        self._gradients, self._dtype, self._communicator = gradients, dtype, communicator
        self._sent = bfloat16 if compress and not communicator.is_one_host else dtype
        self._widths = np.array([math.prod(each.shape[1:]) for each in gradients], np.int64)
        self._feeds = [name for each in gradients for name in (each.feed_ids, each.feed) if name]
        self.counts_size = communicator.size * len(gradients)

    def begin(self) -> None:
        self._own: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in self._gradients]
        self._totals: list[np.ndarray] = []
        self._numbers = np.empty(0, self._dtype)

    def add(self, fetched: Sequence[np.ndarray], weight: np.floating, counts: bool) -> None:
        """``fetched`` has each gradient's ids and rows. A lazy update moves even rows of zeros."""
        for own, spec, ids, rows in zip(
            self._own, self._gradients, fetched[::2], fetched[1::2], strict=True
        ):
            if not self._communicator.rank if spec.is_whole else counts:
                own.append(
                    (ids, rows if weight == 1 else rows * weight if weight else np.zeros_like(rows))
                )

    def count(self, counts: np.ndarray) -> None:
        """Write this worker's numbers of rows into an array of zeros, which is to be summed."""
        own = [sum(len(ids) for ids, _ in parts) for parts in self._own]
        counts.reshape(self._communicator.size, -1)[self._communicator.rank] = own

    def gather(self, counts: np.ndarray) -> None:
        counts = counts.reshape(self._communicator.size, -1).astype(np.int64)
        sizes, parts = counts * self._widths, [part for own in self._own for part in own]
        ids = self._all_gather([ids for ids, _ in parts], np.dtype(np.int64), counts)
        numbers = self._all_gather([rows for _, rows in parts], np.dtype(self._sent), sizes)
        self._numbers = numbers.astype(self._dtype, copy=False)
        pairs = zip(_by_table(ids, counts), _by_table(self._numbers, sizes), strict=True)
        for spec, (own, rows) in zip(self._gradients, pairs, strict=True):
            self._totals += own, rows.reshape(len(own), *spec.shape[1:])

    def is_finite(self) -> bool:
        return not len(self._numbers) or bool(np.isfinite(self._numbers).all())

    def summed(self, keeps_zeros: bool) -> list[np.ndarray]:
        """Add up the rows of each id, since only their sum can be clipped, and return the sums."""
        for number, gradient in enumerate(self._gradients):
            ids, rows = self._totals[2 * number : 2 * number + 2]
            distinct = np.unique(ids) if keeps_zeros else np.arange(gradient.shape[0])
            sums = np.zeros((len(distinct), *rows.shape[1:]), rows.dtype)
            np.add.at(sums, np.searchsorted(distinct, ids), rows)
            self._totals[2 * number : 2 * number + 2] = distinct, sums
        return self._totals[1::2]

    def totals(self) -> dict[str, np.ndarray]:
        return dict(zip(self._feeds, self._totals, strict=True))

    def _all_gather(
        self, parts: Sequence[np.ndarray], dtype: np.dtype, sizes: np.ndarray
    ) -> np.ndarray:
        own = np.concatenate([np.empty(0, dtype), *parts], axis=None).astype(dtype, copy=False)
        lengths = sizes.sum(axis=1) * dtype.itemsize
        return self._communicator.all_gather(own.view(np.uint8), lengths).view(dtype)


def _by_table(flat: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """``flat`` has pieces of these sizes, by worker and then by table. Join each table's."""
    ends = np.cumsum(sizes).reshape(sizes.shape)
    return [
        np.concatenate([flat[start:end] for start, end in zip(starts, own, strict=True)])
        for starts, own in zip((ends - sizes).T.tolist(), ends.T.tolist(), strict=True)
    ]
