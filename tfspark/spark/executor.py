"""What a Spark task knows of its executor, and how it calls the driver."""

import contextlib
import socket
import threading
from dataclasses import dataclass
from itertools import pairwise

import psutil

from tfspark.distributed import messages
from tfspark.distributed.rpc import Channel, CoordinatorAddress, Role, connect
from tfspark.errors import ClusterError
from tfspark.settings import PORT_RANGE


@dataclass(frozen=True)
class Executor:
    id: str  # empty under a local master, as is ``host``
    host: str  # the address that Spark knows it by


def own_executor() -> Executor:
    """A task's context names neither, but every cluster manager passes both to the JVM."""
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            words = parent.cmdline()
            options = dict(pairwise(words))
            if "--executor-id" in options and "--hostname" in options:
                return Executor(options["--executor-id"], options["--hostname"].strip("[]"))
    return Executor("", "")


class TaskConnection:
    """A task's end of the control channel. ``closed`` is set once the driver has hung up."""

    def __init__(self, coordinator: CoordinatorAddress, number: int) -> None:
        executor = own_executor()
        try:
            connection = connect(coordinator, Role.SUPERVISOR, number)
        except OSError as error:
            raise ClusterError(
                f"the executor on {executor.host or socket.gethostname()} cannot reach the driver "
                f"at {coordinator.host}:{coordinator.port} ({error.strerror or error}); check "
                f"spark.driver.host, or open some ports to it and name them in {PORT_RANGE}"
            ) from None
        self.host = executor.host or connection.getsockname()[0]
        self.closed = threading.Event()
        self._channel = Channel(connection, coordinator.tls(is_server=False))
        self.send(messages.TaskStarted(self.host, executor.id))
        self._channel.keep_alive(coordinator.heartbeat_seconds)

    def wait_for_admission(self) -> bool:
        """A second copy of a task, such as a speculative one, waits here until the launch ends.

        If it returned, Spark would kill the first copy.
        """
        try:
            self._channel.receive()
        except OSError:
            self.closed.set()
            return False
        threading.Thread(target=self._wait_for_close, daemon=True).start()
        return True

    def send(self, message: messages.Message) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def close(self) -> None:
        self._channel.close()

    def _wait_for_close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.receive()
        self.closed.set()
