"""Carries ids and rows between the workers that use them and the workers that own them.

Row ``r`` of table ``t`` belongs to worker ``(r + t) % workers``, as its row ``r // workers``. The
frequent ids of a vocabulary are neighbours, so they have different owners, and so has each
table's padding id.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tfspark.distributed.communicator import Communicator


def owned_rows(table: int, rows: int, rank: int, workers: int) -> range:
    return range((rank - table) % workers, rows, workers)


class Channel(NamedTuple):
    """Rows of one table, or of one gradient."""

    table: int
    shape: tuple[int, ...]  # the number of the table's rows, and then the shape of what one carries
    dtype: np.dtype


class RowRouter:
    """All channels share each collective. Those with like rows also share all the NumPy calls."""

    def __init__(self, communicator: Communicator, channels: Sequence[Channel]) -> None:
        self._communicator, self._channels = communicator, channels
        stacks = defaultdict(list)
        for number, channel in enumerate(channels):
            stacks[channel.shape[1:], channel.dtype].append(number)
        self._stacks = list(stacks.values())
        # A key is a row's number plus its channel's offset, and its owner is ``key % workers``.
        span = max(each.shape[0] + each.table for each in channels)
        self._stride = -(-span // communicator.size) * communicator.size
        self._offsets = np.array([n * self._stride + c.table for n, c in enumerate(channels)])

    def request(self, ids: Sequence[np.ndarray] | None) -> RowRequest | None:
        """Ask for each channel's rows. Each distinct id is sent once.

        A worker that only serves the others passes None. If all do, all get None.
        """
        workers, limit = self._communicator.size, self._stride * len(self._channels)
        given = [np.empty(0, np.int64)] * len(self._channels) if ids is None else ids
        keys, places, counts = [], [], []
        for every in self._keys(given):
            ordered, place = np.unique(every % workers * limit + every, return_inverse=True)
            owners, distinct = np.divmod(ordered, limit)
            keys.append(distinct)
            places.append(place)
            counts.append(np.bincount(owners, minlength=workers))
        matrix = self._count([*counts, np.full(workers, ids is not None)])
        if not matrix[..., -1].any():
            return None
        wanted, orders = self._by_channel(self._exchange(keys, matrix[..., :-1]))
        return RowRequest(wanted, orders, matrix[..., :-1], places, list(map(len, given)))

    def deliver(self, request: RowRequest, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give the ``request.wanted`` rows, and return the row for each id that was asked for."""
        replies = []
        for stack, order in zip(self._stacks, request.orders, strict=True):
            back = np.empty_like(order)
            back[order] = np.arange(len(order))
            replies.append(np.concatenate([rows[number] for number in stack]).take(back, axis=0))
        received = self._exchange(replies, request.counts.swapaxes(0, 1))
        return self._unstack(received, request.places, request.lengths)

    def send(
        self, ids: Sequence[np.ndarray], rows: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Send rows to their owners. Return this worker's, in the order of their senders."""
        workers, arrays, counts = self._communicator.size, [], []
        for stack, keys in zip(self._stacks, self._keys(ids), strict=True):
            owners = keys % workers
            order = _stable_order(owners)
            arrays += [keys[order], np.concatenate([rows[n] for n in stack]).take(order, axis=0)]
            counts.append(np.bincount(owners, minlength=workers))
        received = self._exchange(arrays, self._count(counts).repeat(2, axis=2))
        own, orders = self._by_channel(received[::2])
        return own, self._unstack(received[1::2], orders, list(map(len, own)))

    def _keys(self, ids: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            np.concatenate([ids[number] for number in stack], dtype=np.int64)
            + self._offsets[stack].repeat([len(ids[number]) for number in stack])
            for stack in self._stacks
        ]

    def _by_channel(self, keys: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each channel's rows among this worker's, and for each stack the order that sorts them."""
        numbers = [each // self._stride for each in keys]
        rows = [
            (each - self._offsets[own]) // self._communicator.size
            for each, own in zip(keys, numbers, strict=True)
        ]
        orders = list(map(_stable_order, numbers))
        lengths = np.bincount(np.concatenate(numbers), minlength=len(self._channels)).tolist()
        return self._unstack(rows, orders, lengths), orders

    def _unstack(
        self, arrays: Sequence[np.ndarray], orders: Sequence[np.ndarray], lengths: Sequence[int]
    ) -> list[np.ndarray]:
        """Reorder each stack's array, and cut it into its channels."""
        parts = {}
        for stack, array, order in zip(self._stacks, arrays, orders, strict=True):
            ordered, ends = array.take(order, axis=0), accumulate(lengths[n] for n in stack)
            for number, (start, end) in zip(stack, pairwise([0, *ends]), strict=True):
                parts[number] = ordered[start:end]
        return [parts[number] for number in range(len(lengths))]

    def _count(self, counts: Sequence[np.ndarray]) -> np.ndarray:
        """All workers' counts for each receiver, as ``[sender, receiver, array]``."""
        matrix = np.empty((self._communicator.size, len(counts[0]) * len(counts)), np.int64)
        matrix[self._communicator.rank] = np.stack(counts, axis=1).reshape(-1)
        self._communicator.all_gather_rows(matrix)
        return matrix.reshape(len(matrix), len(matrix), -1)

    def _exchange(self, arrays: Sequence[np.ndarray], counts: np.ndarray) -> list[np.ndarray]:
        """One all-to-all of several arrays, whose rows lie in the order of their receivers."""
        rank = self._communicator.rank
        sizes = counts * [math.prod(each.shape[1:]) * each.itemsize for each in arrays]
        octets = (each.reshape(-1).view(np.uint8) for each in arrays)
        parts = list(map(_cut, octets, sizes[rank].T))
        sent = np.concatenate([part for own in zip(*parts, strict=True) for part in own])
        taken = _cut(self._communicator.all_to_all(sent, sizes.sum(axis=2)), sizes[:, rank].ravel())
        return [
            np.concatenate(taken[number :: len(arrays)]).view(a.dtype).reshape(-1, *a.shape[1:])
            for number, a in enumerate(arrays)
        ]


class RowRequest(NamedTuple):
    wanted: list[np.ndarray]  # for each channel, which of its own rows this worker must give
    orders: list[np.ndarray]
    counts: np.ndarray
    places: list[np.ndarray]  # of each id among the distinct ones
    lengths: list[int]


def _stable_order(numbers: np.ndarray) -> np.ndarray:
    """NumPy sorts such short integers by radix."""
    return np.argsort(numbers.astype(np.uint16), kind="stable")


def _cut(array: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [array[start:end] for start, end in pairwise(accumulate(lengths.tolist(), initial=0))]
