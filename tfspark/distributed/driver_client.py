"""A worker's end of the control channel."""

import os
import queue
import threading
from collections.abc import Callable
from typing import NoReturn

from tfspark.distributed.communicator import AnyMessage
from tfspark.distributed.messages import Message, Snapshot, SnapshotAck, Stop
from tfspark.distributed.mpi import unlink_shared_memory
from tfspark.distributed.rpc import Channel, CoordinatorAddress, Role, connect


class DriverClient:
    """The process exits as soon as this connection ends, whatever its main thread is doing.

    ``on_exit`` is called just before that. ``out_of_memory`` gives the message to send if one
    from the driver does not fit in memory.
    """

    def __init__(
        self,
        coordinator: CoordinatorAddress,
        rank: int,
        on_exit: Callable[[], None],
        out_of_memory: Callable[[MemoryError], Message],
    ) -> None:
        connection = connect(coordinator, Role.WORKER, rank)
        self.coordinator, self.own_address = coordinator, connection.getsockname()[0]
        self.wants_stop = self.is_resizing = False
        self._channel = Channel(connection, coordinator.tls(is_server=False))
        self._on_exit = on_exit
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._may_snapshot = threading.Semaphore()
        self._channel.keep_alive(coordinator.heartbeat_seconds)
        threading.Thread(target=self._listen, args=[out_of_memory], daemon=True).start()

    def send(self, message: Message) -> None:
        """A ``Snapshot`` first waits until the driver has handled the previous one."""
        if isinstance(message, Snapshot):
            self._may_snapshot.acquire()
        try:
            self._channel.send(message)
        except OSError:
            self._exit()

    def receive(self, expected: type[AnyMessage]) -> AnyMessage:
        message = self._inbox.get()
        assert isinstance(message, expected)
        return message

    def wait_for_exit(self) -> NoReturn:
        """Block until the driver closes the connection."""
        while True:
            self._inbox.get()

    def _listen(self, out_of_memory: Callable[[MemoryError], Message]) -> None:
        try:
            while True:
                self._dispatch(self._channel.receive())
        except OSError:
            self._exit()
        except MemoryError as error:
            self.send(out_of_memory(error))
            self._exit()

    def _dispatch(self, message: Message) -> None:
        match message:
            case Stop(is_resize):
                self.is_resizing, self.wants_stop = is_resize, True
            case SnapshotAck():
                self._may_snapshot.release()
            case _:
                self._inbox.put(message)

    def _exit(self) -> NoReturn:
        unlink_shared_memory()
        self._on_exit()
        os._exit(0)
