"""A job of ordinary Spark tasks that connect to the driver, and run until it hangs up."""

import time
from collections.abc import Callable

from tfspark.distributed.control_server import ControlServer
from tfspark.distributed.rpc import CoordinatorAddress
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.connect.tunnel import TunnelledServer
from tfspark.spark.jobs import Job

_EXIT_SECONDS = 5.0  # how long disconnected tasks get to end before Spark is told to kill them


class TaskGroup:
    """``tasks`` makes the job. When that ends, ``server.events`` gets a None."""

    def __init__(
        self,
        backend: Backend,
        size: int,
        tasks: Callable[[CoordinatorAddress], Partitions],
        doing: str,
    ) -> None:
        settings = backend.settings()
        self.size = size
        #: The host and the executor of each task that is connected, by its number.
        self.arrived: dict[int, tuple[str, str]] = {}
        self.executors: set[str] = set()  # on which a task has ever started
        if backend.is_reachable:
            bind, advertise = backend.addresses()
            server = ControlServer(
                bind, advertise, settings.ports, size, settings.heartbeat_timeout, settings.encrypts
            )
        else:
            server = TunnelledServer(backend, size)
        self.server = server
        try:
            self.job = Job(tasks(server.coordinator), doing, lambda: server.events.put(None))
        except BaseException:
            server.close()
            raise
        self._changed = time.monotonic()

    def add(self, number: int, host: str, executor: str) -> None:
        self.arrived[number], self._changed = (host, executor), time.monotonic()
        self.executors.add(executor)

    def waited_seconds(self) -> float:
        """The time since a task arrived, or since the stages in front of these were running."""
        if not self.arrived and self.job.running_tasks():
            self._changed = time.monotonic()
        return time.monotonic() - self._changed

    def close(self) -> None:
        """Hangs up first, since a cancel kills the Python workers, which are slow to replace."""
        try:
            self.server.hang_up()
            if len(self.arrived) == self.size:
                self.job.ended.wait(_EXIT_SECONDS)
            self.job.cancel()
        finally:
            self.server.close()
