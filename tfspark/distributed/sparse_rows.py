"""Sends the rows of sparse gradients to every worker or, for split tables, to their owners."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from ml_dtypes import bfloat16

from tfspark.compiler.step_spec import GradientSpec
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.row_exchange import RowExchange
from tfspark.distributed.row_routing import locate, owned_rows
from tfspark.distributed.sum_buffer import squared_norm


class SparseRows:
    """A step calls ``add`` for each run, ``post`` and ``collect``. An id may then come twice.

    Either all ``gradients`` are of split tables, or none is. A split table's ids arrive as the
    numbers of their owner's rows.
    """

    def __init__(
        self,
        gradients: Sequence[GradientSpec],
        dtype: np.dtype,
        communicator: Communicator,
        compress: bool,
    ) -> None:
        self._gradients, self._dtype, self._communicator = gradients, dtype, communicator
        self.are_split = gradients[0].stack is not None
        self._sent = bfloat16 if compress and not communicator.is_one_host else dtype
        shapes = [(*[2] * each.has_squares, *each.shape[1:]) for each in gradients]
        kinds = [kind for shape in shapes for kind in ((np.int64, ()), (self._sent, shape))]
        self._exchange = RowExchange(communicator, kinds)
        self._none = [(np.empty(0, np.int64), np.empty((0, *each), dtype)) for each in shapes]
        self._own: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in gradients]
        self._feeds = [name for each in gradients for name in (each.feed_ids, each.feed) if name]
        receivers = communicator.size if self.are_split else 1
        self._counts_shape = communicator.size, len(gradients), receivers
        self.counts_size = math.prod(self._counts_shape)

    def add(self, fetched: Iterator[np.ndarray], weight: np.floating, counts: bool) -> None:
        """Take each gradient's ids and rows. A lazy update moves even rows of zeros."""
        for own, spec, ids, rows in zip(self._own, self._gradients, fetched, fetched, strict=False):
            if not self._communicator.rank if spec.is_whole else counts:
                own.append(
                    (ids, rows if weight == 1 else rows * weight if weight else np.zeros_like(rows))
                )

    def post(self, counts: np.ndarray) -> float:
        """Write the numbers of rows into zeros that are to be summed. Return their squared norm."""
        workers, squares = self._communicator.size, 0.0
        arrays, numbers = list[np.ndarray](), list[list[int]]()
        for spec, own, none in zip(self._gradients, self._own, self._none, strict=True):
            parts = zip(none, *own, strict=True)
            ids, rows = own[0] if len(own) == 1 else map(np.concatenate, parts)
            own.clear()
            if spec.stack is None:
                numbers.append([len(ids)])
            else:
                owners, ids = locate(spec.stack, ids, workers)
                order = owners.astype(np.uint16).argsort(kind="stable")  # by radix
                ids, rows = ids[order], rows.take(order, axis=0)
                numbers.append(np.bincount(owners, minlength=workers).tolist())
            squares += squared_norm(rows)
            arrays += ids, rows.astype(self._sent, copy=False)
        self._exchange.post(arrays, [each for each in numbers for _ in range(2)])
        counts.reshape(self._counts_shape)[self._communicator.rank] = numbers
        return squares

    def collect(self, counts: np.ndarray) -> None:
        by_array = counts.reshape(self._counts_shape).astype(np.int64).repeat(2, axis=1)
        self._totals = self._exchange.collect(by_array)
        if self._sent is bfloat16:
            self._totals[1::2] = [rows.astype(self._dtype) for rows in self._totals[1::2]]
        self._is_summed = False

    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for rows in self._totals[1::2])

    def summed(self, keeps_zeros: bool) -> list[np.ndarray]:
        """Add up the rows of each id, since only their sum can be clipped, and return the sums."""
        place, self._is_summed = (self._communicator.rank, self._communicator.size), True
        for number, spec in enumerate(self._gradients):
            ids, rows = self._totals[2 * number : 2 * number + 2]
            rows, held = rows[:, 0] if spec.has_squares else rows, spec.shape[0]
            if spec.stack is not None:
                held = len(owned_rows(spec.stack, held, *place))
            distinct = np.unique(ids) if keeps_zeros else np.arange(held)
            sums = np.zeros((len(distinct), *rows.shape[1:]), rows.dtype)
            np.add.at(sums, np.searchsorted(distinct, ids), rows)
            self._totals[2 * number : 2 * number + 2] = distinct, sums
        return self._totals[1::2]

    def totals(self) -> dict[str, np.ndarray]:
        """After clipping, each id has one row, so its sum of squares is that row's square."""
        totals = dict(zip(self._feeds, self._totals, strict=True))
        for spec in self._gradients if self._is_summed else ():
            if spec.has_squares:
                totals[spec.feed] = np.stack([totals[spec.feed], totals[spec.feed] ** 2], axis=1)
        return totals
