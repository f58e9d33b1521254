"""The ``Communicator`` for the workers of one host, on MPICH's shared memory. It opens no port."""

import contextlib
import math
import os
import re
import socket
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tfspark.distributed.communicator import CollectiveError, Communicator
from tfspark.errors import ClusterError

# MPICH allocates a scratch buffer as large as the message. At this size the allocator reuses it and
# it stays in cache: 100 MB takes a third of the time that it takes as one message.
_CHUNK_BYTES = 4 << 20
# A larger message moves in fragments, and only while both ends poll.
_EAGER_BYTES = 8 << 10
# A waiting worker spins, then offers its core between polls, and at last sleeps between them.
_YIELD_AFTER_SECONDS, _SLEEP_AFTER_SECONDS = 50e-6, 2e-3
_SLEEP_SHARE, _MAX_SLEEP_SECONDS = 0.02, 2e-3  # a sleep is this share of the wait so far
_POLLS_AFTER_SLEEP = 8  # each takes a collective at most one round further
# While the graph computes, the background thread polls in bursts.
_BACKGROUND_POLLS, _BACKGROUND_SLEEP_SECONDS = 16, 1e-3
# TensorFlow registers this name with NumPy. Importing ml_dtypes would cost a Spark task a second.
_BFLOAT16 = "bfloat16"
_LAUNCHER_VARIABLES = ("PMI_", "PMIX_", "MPIR_CVAR_PMI_", "MPIR_PARAM_PMI_", "MPICH_PMI_")


class MpiCommunicator(Communicator):
    def __init__(self, rank: int, size: int, pmi: socket.socket) -> None:
        """Start MPI, which a process can do only once. ``pmi`` is connected to a ``Rendezvous``."""
        self.rank, self.size = rank, size
        # UCX carries MPICH's traffic. Its TCP transport would let anyone write to this process, and
        # its POSIX one takes up to 4 MB of /dev/shm for each worker, where a container may have 64.
        os.environ["UCX_TLS"] = "self,sysv"
        # An executor that Slurm or mpirun started has the variables that lead to that launcher.
        for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
            del os.environ[name]
        os.environ.update(PMI_FD=str(pmi.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))
        self._mpi = _start_mpi()
        self._world = self._mpi.COMM_WORLD
        if self._world.size != size:
            vendor = self._mpi.get_vendor()[0]
            raise ClusterError(
                f"MPI ({vendor}) joined {self._world.size} of {size} workers; tfspark needs "
                "MPICH: `pip install mpich` on the executors, and unset MPI4PY_LIBMPI"
            )
        self._add_bfloat16 = self._mpi.Op.Create(_add_bfloat16, commute=True)
        self.barrier()
        unlink_shared_memory()

    def barrier(self) -> None:
        self._collective(self._world.Ibarrier)

    def all_reduce(self, buffer: np.ndarray) -> None:
        self._sum(buffer, lambda chunk, add: self._world.Iallreduce(self._mpi.IN_PLACE, chunk, add))

    def reduce_to_first(self, buffer: np.ndarray) -> None:
        def start(chunk: np.ndarray, add: Any) -> Any:
            ends = (chunk, None) if self.rank else (self._mpi.IN_PLACE, chunk)
            return self._world.Ireduce(*ends, add)

        self._sum(buffer, start)

    def copy_from_first(self, array: np.ndarray) -> None:
        self._in_chunks(array.reshape(-1).view(np.uint8), self._world.Ibcast)

    def all_gather(self, array: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        if lengths is None:
            lengths = np.empty(self.size, np.int64)
            self._collective(self._world.Iallgather, np.array([len(array)], np.int64), lengths)
        joined = np.empty((lengths.sum(), *array.shape[1:]), array.dtype)
        counts = lengths * math.prod(array.shape[1:])
        arguments = np.ascontiguousarray(array), [joined, counts]
        self._collective(self._world.Iallgatherv, *arguments, may_sleep=False)
        return joined

    def all_to_all(self, array: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        sizes = lengths * array.itemsize
        received = np.empty(lengths[:, self.rank].sum(), array.dtype)
        sent = [np.ascontiguousarray(array).view(np.uint8), sizes[self.rank].tolist()]
        taken = [received.view(np.uint8), sizes[:, self.rank].tolist()]
        if is_large := sizes.max() > _EAGER_BYTES:
            self.barrier()  # a late worker is waited for here, asleep
        self._collective(self._world.Ialltoallv, sent, taken, may_sleep=not is_large)
        return received

    def reduce_scatter(self, rows: np.ndarray) -> None:
        """An all-to-all of one chunk at a time. MPI's own would need a copy of the whole buffer."""
        length, own = rows.shape[1], rows[self.rank]
        received = np.empty((self.size, min(_CHUNK_BYTES // rows.itemsize, length)), rows.dtype)
        width, flat = received.shape[1], rows.reshape(-1)
        others = np.arange(self.size) != self.rank
        self.barrier()
        for start in range(0, length, width):
            total = own[start : start + width]
            counts, ranks = others * len(total), np.arange(self.size)
            sent = [flat, (counts, ranks * length + start)]
            taken = [received, (counts, ranks * width)]
            self._collective(self._world.Ialltoallv, sent, taken, may_sleep=False)
            for rank in ranks[others]:
                total += received[rank, : len(total)]

    def all_gather_rows(self, rows: np.ndarray) -> None:
        self._collective(self._world.Iallgather, self._mpi.IN_PLACE, rows, may_sleep=False)

    def _sum(self, buffer: np.ndarray, start: Callable[[np.ndarray, Any], Any]) -> None:
        flat, add = buffer.reshape(-1), self._mpi.SUM
        if buffer.itemsize == 2 and buffer.dtype == _BFLOAT16:
            flat, add = flat.view(np.uint16), self._add_bfloat16
        self._in_chunks(flat, start, add)

    def _in_chunks(self, flat: np.ndarray, start: Callable[..., Any], *arguments: Any) -> None:
        length = _CHUNK_BYTES // flat.itemsize
        if is_large := flat.nbytes > _EAGER_BYTES:
            self.barrier()  # a late worker is waited for here, asleep
        for at in range(0, len(flat), length):
            self._collective(start, flat[at : at + length], *arguments, may_sleep=not is_large)

    def _collective(
        self, start: Callable[..., Any], *arguments: Any, may_sleep: bool = True
    ) -> None:
        """MPICH's blocking calls spin, on a core that the worker they wait for may need."""
        background = self.background
        background.finish()
        is_beside_graph = background.is_current_thread
        since = time.monotonic()
        try:
            request, polls = start(*arguments), 0
            while not request.Test():
                waited, polls = time.monotonic() - since, polls + 1
                if is_beside_graph and not background.is_awaited:
                    if polls >= _BACKGROUND_POLLS:
                        time.sleep(_BACKGROUND_SLEEP_SECONDS)
                        polls = 0
                elif may_sleep and waited > _SLEEP_AFTER_SECONDS and polls >= _POLLS_AFTER_SLEEP:
                    time.sleep(min(waited * _SLEEP_SHARE, _MAX_SLEEP_SECONDS))
                    polls = 0
                elif waited > _YIELD_AFTER_SECONDS:
                    os.sched_yield()
        except self._mpi.Exception as error:
            raise CollectiveError(str(error).strip().splitlines()[-1]) from None


def _add_bfloat16(part: Any, total: Any, datatype: Any) -> None:
    sums = np.frombuffer(total, _BFLOAT16)
    with np.errstate(all="ignore"):
        sums += np.frombuffer(part, _BFLOAT16)


def unlink_shared_memory(pid: int | str = "self") -> None:
    """Unlink the files that a process's MPICH has in /dev/shm, which a kill would leave behind.

    The memory stays valid in the processes that have mapped it.
    """
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text()
        for path in set(re.findall(r"/dev/shm/mpich_\S+$", maps, re.M)):
            Path(path).unlink(missing_ok=True)


def _start_mpi() -> Any:
    with contextlib.suppress(metadata.PackageNotFoundError):
        # mpi4py does not find the wheel's library when packages are on PYTHONPATH.
        files = metadata.files("mpich") or []
        found = (
            Path(file.locate()) for file in files if re.fullmatch(r"libmpi\.so\.\d+", file.name)
        )
        library = next((path for path in found if path.exists()), None)
        if library is not None:
            os.environ.setdefault("MPI4PY_LIBMPI", str(library))
    try:
        import mpi4py

        # Collectives run one at a time, but also on TensorFlow's threads and the background one.
        mpi4py.rc(thread_level="serialized", finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise ClusterError(
            f"MPICH cannot be loaded ({str(error).splitlines()[0]}); "
            "`pip install mpi4py mpich` in the executors' Python"
        ) from None
    return MPI
