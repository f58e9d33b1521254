"""The ways to add up a step's buffer, against NumPy. Threads stand in for the workers."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tfspark.distributed import all_reduce
from tfspark.distributed.communicator import Communicator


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


def assert_adds_up(kind, workers, gradients, tail, dtype=np.float32, is_one_host=True):
    """Twice, as a buffer is used again in every step."""
    given = np.random.default_rng(0).normal(size=(2, workers, gradients + tail)).astype(dtype)

    def work(communicator):
        total, results = (
            all_reduce.make_all_reduce(communicator, gradients, tail, np.dtype(dtype), False),
            [],
        )
        assert type(total) is kind
        for step in given:
            total.gradients[:], total.tail[:] = np.split(step[communicator.rank], [gradients])
            squares = total.all_reduce()
            results.append(np.concatenate([total.gradients, total.tail, [squares]]))
        return np.array(results)

    first, *others = together(workers, work, is_one_host)
    for other in others:
        np.testing.assert_array_equal(other, first)
    for found, step in zip(first, given.astype(np.float64), strict=True):
        expected = step.sum(axis=0)
        np.testing.assert_allclose(found[:-1], expected, atol=1e-5)
        assert found[-1] == pytest.approx(np.square(expected[:gradients]).sum(), rel=1e-3)


@pytest.mark.parametrize("is_one_host", [True, False])
@pytest.mark.parametrize("workers", [2, 5])
@pytest.mark.parametrize(
    ("gradients", "tail", "dtype"),
    [
        (0, 3, np.float32),
        (16, 3, np.float32),
        (1024, 1024, np.float32),
        (48, 70_000, np.float64),
        (1_100_000, 5, np.float32),
    ],
)
def test_every_worker_gets_the_same_sum(is_one_host, workers, gradients, tail, dtype):
    kind = all_reduce.SharedMemoryAllReduce if is_one_host else all_reduce.AllReduce
    assert_adds_up(kind, workers, gradients, tail, dtype, is_one_host)


@pytest.mark.parametrize("function", ["memfd_create", "stat"])
def test_if_one_worker_cannot_share_memory_none_does(monkeypatch, function):
    original, refusals = getattr(os, function), [PermissionError()]

    def refusing_once(name, *rest, **options):
        if str(name).startswith(("tfspark-", "/proc/")) and refusals:
            raise refusals.pop()
        return original(name, *rest, **options)

    monkeypatch.setattr(os, function, refusing_once)
    assert_adds_up(all_reduce.AllReduce, 3, 5000, 3)
