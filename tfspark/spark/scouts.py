"""Scouts are tasks that only hold a task slot. They count slots, and ask Spark for executors."""

import contextlib
import queue
import threading
import time
from functools import partial

from tfspark.distributed import messages
from tfspark.distributed.rpc import CoordinatorAddress
from tfspark.errors import ClusterError
from tfspark.settings import spark_seconds
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.executor import TaskConnection
from tfspark.spark.jobs import Job
from tfspark.spark.task_group import TaskGroup
from tfspark.spark.worker_process import warm_up

_PROGRESS = "spark.connect.progress.reportInterval"


class Scouts(TaskGroup):
    def __init__(self, backend: Backend, size: int) -> None:
        def tasks(coordinator: CoordinatorAddress) -> Partitions:
            return backend.tasks(size, partial(_hold_slot, coordinator))

        backend.prepare()
        super().__init__(backend, size, tasks, "looking for task slots")

    def count(self, seconds: float = 0.0) -> int:
        """How many hold a slot. It waits up to ``seconds`` for that to change."""
        with contextlib.suppress(queue.Empty):
            while event := self.server.events.get(timeout=seconds):
                seconds = 0
                match event.message:
                    case messages.TaskStarted(host, executor):
                        self.add(event.rank, host, executor)
                    case messages.Disconnected() | messages.TimedOut():
                        self.arrived.pop(event.rank, None)
        return len(self.arrived)


class SilentScouts:
    """Scouts for a client that they cannot call, and whose couriers they would leave no slot.

    The Spark Connect server's reports of progress say how many are running.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        self._delay = spark_seconds(backend.conf().get(_PROGRESS, "2s"))
        if not self._delay:
            raise ClusterError(f"the free task slots cannot be counted; unset {_PROGRESS}")
        self.size, self._found, self._changed = size, 0, time.monotonic()
        self.executors: set[str] = set()  # which stay unknown
        self.job = Job(backend.tasks(size, _sleep), "looking for task slots")

    def count(self, seconds: float) -> int:
        self.job.ended.wait(seconds)
        if (found := self.job.running_tasks()) != self._found:
            self._found, self._changed = found, time.monotonic()
        return found

    def waited_seconds(self) -> float:
        return time.monotonic() - self._changed - self._delay

    def close(self) -> None:
        self.job.cancel()


def _sleep(_: int) -> None:
    warm_up()
    threading.Event().wait()  # until the job is cancelled


def _hold_slot(coordinator: CoordinatorAddress, number: int) -> None:
    warm_up()
    with contextlib.closing(TaskConnection(coordinator, number)) as driver:
        if driver.wait_for_admission():
            driver.closed.wait()
