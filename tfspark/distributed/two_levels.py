"""The ``Communicator`` for workers on several hosts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfspark.distributed.communicator import Communicator
from tfspark.distributed.host_mesh import HostMesh


class TwoLevelCommunicator(Communicator):
    """A host's workers combine their arrays, and its first worker exchanges those with the others.

    ``hosts`` has the number of each worker's host. Only a host's first worker has a ``mesh``.
    """

    is_one_host = False

    def __init__(
        self, rank: int, hosts: Sequence[int], local: Communicator, mesh: HostMesh | None
    ) -> None:
        self.rank, self.size, self._local, self._mesh = rank, len(hosts), local, mesh
        self._ranks: list[list[int]] = [[] for _ in set(hosts)]
        for other, host in enumerate(hosts):
            self._ranks[host].append(other)
        self._neighbours = self._ranks[hosts[rank]]
        local.background = self.background

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1, np.uint8))

    def all_reduce(self, buffer: np.ndarray) -> None:
        self.background.finish()
        self._local.reduce_to_first(buffer)
        if self._mesh is not None:
            self._mesh.all_reduce(buffer.reshape(-1))
        self._local.copy_from_first(buffer)

    def reduce_scatter(self, rows: np.ndarray) -> None:
        self.background.finish()
        self._local.reduce_to_first(rows)
        if self._mesh is not None:
            self._mesh.reduce_scatter([[rows[rank] for rank in own] for own in self._ranks])
        for rank in self._neighbours[1:]:
            self._local.copy_from_first(rows[rank])

    def all_gather(self, array: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        if lengths is None:
            lengths = np.full(self.size, len(array))
            self.all_gather_rows(lengths[:, None])
        joined = np.empty((lengths.sum(), *array.shape[1:]), array.dtype)
        parts = np.split(joined, np.cumsum(lengths)[:-1])
        parts[self.rank][:] = array
        self._gather(parts, joined)
        return joined

    def all_to_all(self, array: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        self.background.finish()
        own = self._neighbours
        inward, outward = np.zeros((2, len(own), len(own)), np.int64)
        inward[:, 0], outward[0] = lengths[own].sum(axis=1), lengths[:, own].sum(axis=0)
        leaving = self._local.all_to_all(array, inward) if len(own) > 1 else array
        arriving = np.empty(0 if self._mesh is None else outward.sum(), array.dtype)
        if self._mesh is not None:
            # By the place of a worker on this host, and then by the rank at the other end.
            sent, taken = _cut(leaving, lengths[own]), _cut(arriving, lengths.T[own])
            self._mesh.all_to_all(
                [[parts[rank] for parts in sent for rank in ranks] for ranks in self._ranks],
                [[parts[rank] for rank in ranks for parts in taken] for ranks in self._ranks],
                max(lengths[ranks].sum() for ranks in self._ranks) * array.itemsize,
            )
        return self._local.all_to_all(arriving, outward) if len(own) > 1 else arriving

    def all_gather_rows(self, rows: np.ndarray) -> None:
        self._gather(list(rows[:, None]), rows)

    def copy_from_first(self, array: np.ndarray) -> None:
        self.background.finish()
        if self._mesh is not None:
            self._mesh.broadcast(array.reshape(-1))
        self._local.copy_from_first(array)

    def _gather(self, parts: Sequence[np.ndarray], whole: np.ndarray) -> None:
        """``parts`` are the views of ``whole`` that each worker fills."""
        self.background.finish()
        if len(self._neighbours) > 1:
            lengths = np.array([len(parts[rank]) for rank in self._neighbours])
            found = np.split(self._local.all_gather(parts[self.rank], lengths), np.cumsum(lengths))
            for rank, part in zip(self._neighbours, found, strict=False):
                parts[rank][:] = part
        if self._mesh is not None:
            self._mesh.all_gather([[parts[rank] for rank in own] for own in self._ranks])
        self._local.copy_from_first(whole)


def _cut(flat: np.ndarray, lengths: np.ndarray) -> list[list[np.ndarray]]:
    """Views of ``flat``, one for each entry of a matrix of lengths."""
    ends = np.cumsum(lengths).reshape(lengths.shape)
    rows = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
    return [[flat[start:end] for start, end in zip(*row, strict=True)] for row in rows]
