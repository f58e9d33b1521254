"""The ways to add up a step's buffer, against NumPy. Threads stand in for the workers."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tfspark.distributed.communicator import Communicator
from tfspark.distributed.sum_buffer import ShardLayout, SumBuffer


class Member(Communicator):
    def __init__(self, rank, board, barrier, is_one_host):
        self.rank, self.size, self.is_one_host = rank, len(board), is_one_host
        self._board, self._barrier = board, barrier

    def barrier(self):
        self._barrier.wait()

    def all_gather(self, array):
        self._board[self.rank] = array.copy()
        self._barrier.wait()
        joined = np.concatenate(self._board)
        self._barrier.wait()
        return joined

    def all_reduce(self, buffer):
        buffer[:] = self.all_gather(buffer[None]).sum(axis=0)


def together(workers, work, is_one_host=True):
    board, barrier = [None] * workers, threading.Barrier(workers, timeout=60)
    members = [Member(rank, board, barrier, is_one_host) for rank in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, members))


def assert_adds_up(workers, shapes, dtype=np.float32, is_one_host=True, scatters=False):
    """Twice, as a buffer is used again in every step. Returns whether memory was shared."""
    rng = np.random.default_rng(0)
    given = [rng.normal(size=(2, workers, *shape)).astype(dtype) for shape in shapes]
    expected = [each.astype(np.float64).sum(axis=1) for each in given]

    def work(communicator):
        layout = ShardLayout(shapes, np.dtype(dtype), communicator)
        buffer = SumBuffer(layout, communicator)
        for step in range(2):
            for array, each in zip(buffer.arrays, given, strict=True):
                array[...] = each[step, communicator.rank]
            squares = np.array([buffer.sum(scatters)])
            communicator.all_reduce(squares)
            total = sum(np.square(each[step]).sum() for each in expected)
            assert squares[0] == pytest.approx(total, rel=1e-3)
            for array, own, each in zip(buffer.arrays, layout.owned, expected, strict=True):
                part = own if scatters else slice(None)
                np.testing.assert_allclose(array.ravel()[part], each[step].ravel()[part], atol=1e-5)
            communicator.barrier()
        return buffer._chunks is not None

    (is_shared,) = set(together(workers, work, is_one_host))
    return is_shared


@pytest.mark.parametrize("scatters", [True, False])
@pytest.mark.parametrize("is_one_host", [True, False])
@pytest.mark.parametrize("workers", [2, 5])
@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(), (16,), (0, 3)], np.float32),
        ([(1024,), (32, 32)], np.float32),
        ([(48,), (70_000,)], np.float64),
        ([(1100, 1000), (5,)], np.float32),
    ],
)
def test_every_worker_gets_the_sum(scatters, is_one_host, workers, shapes, dtype):
    assert assert_adds_up(workers, shapes, dtype, is_one_host, scatters) == is_one_host


@pytest.mark.parametrize("function", ["memfd_create", "stat"])
def test_if_one_worker_cannot_share_memory_none_does(monkeypatch, function):
    original, refusals = getattr(os, function), [PermissionError()]

    def refusing_once(name, *rest, **options):
        if str(name).startswith(("tfspark-", "/proc/")) and refusals:
            raise refusals.pop()
        return original(name, *rest, **options)

    monkeypatch.setattr(os, function, refusing_once)
    assert not assert_adds_up(3, [(5000,), (3,)])
