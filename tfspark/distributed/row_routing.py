"""Carries ids and rows between the workers that use them and the workers that own them.

Row ``r`` of stack ``s`` belongs to worker ``(r + s) % workers``, as its row ``r // workers``. The
frequent ids of a vocabulary are neighbours, so they have different owners.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfspark.distributed.communicator import Communicator
from tfspark.distributed.row_exchange import RowExchange
from tfspark.graph.variable_specs import VariableSpec


def owned_rows(stack: int, rows: int, rank: int, workers: int) -> range:
    return range((rank - stack) % workers, rows, workers)


def locate(stack: int, ids: np.ndarray, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """Each id's owner, and its row there. NumPy's ``//`` is much faster than its ``%``."""
    shifted = ids + stack
    return shifted - shifted // workers * workers, ids // workers


class RowRequest(NamedTuple):
    wanted: list[np.ndarray]  # for each stack, which of its own rows this worker must give
    counts: np.ndarray  # by owner, stack and asking worker
    places: list[np.ndarray]  # of each id among the distinct ones


class RowRouter:
    """Looks up rows in ``stacks``, which are given by their numbers. All share each collective."""

    def __init__(self, communicator: Communicator, stacks: Mapping[int, VariableSpec]) -> None:
        self._communicator, self._stacks = communicator, stacks
        self._ids = RowExchange(communicator, [(np.int64, ())] * len(stacks))
        self._rows = RowExchange(communicator, [(s.dtype, s.shape[1:]) for s in stacks.values()])

    def request(self, ids: Sequence[np.ndarray] | None) -> RowRequest | None:
        """Ask for each stack's rows. Each distinct id is sent once.

        A worker that only serves the others passes None. If all do, all get None.
        """
        rank, workers = self._communicator.rank, self._communicator.size
        given = [np.empty(0, np.int64)] * len(self._stacks) if ids is None else ids
        asked, places, counts = [], [], []
        for (number, stack), own in zip(self._stacks.items(), given, strict=True):
            (owners, rows), span = locate(number, own, workers), stack.shape[0]
            keys, place = np.unique(owners * span + rows, return_inverse=True)
            ends = keys.searchsorted(np.arange(0, span * workers + 1, span)).tolist()
            counts.append([end - start for start, end in pairwise(ends)])
            asked.append(keys)
            places.append(place)
        self._ids.post(asked, counts)
        table = np.empty((workers, len(counts) + 1, workers), np.int64)
        table[rank] = [*counts, [ids is not None] * workers]
        self._communicator.all_gather_rows(table.reshape(workers, -1))
        if ids is None and not table[:, -1].any():
            return None
        pairs = zip(self._ids.collect(table[:, :-1]), self._stacks.values(), strict=True)
        wanted = [keys - rank * stack.shape[0] for keys, stack in pairs]
        return RowRequest(wanted, table[:, :-1].T, places)

    def deliver(self, request: RowRequest, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give the ``request.wanted`` rows, and return the row for each id that was asked for."""
        self._rows.post(rows, request.counts[self._communicator.rank].tolist())
        received = self._rows.collect(request.counts, has_met=False)
        return [own.take(at, axis=0) for own, at in zip(received, request.places, strict=True)]
