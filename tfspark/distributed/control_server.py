"""The driver's end of the control channel. It turns connections into one queue of events."""

import contextlib
import queue
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tfspark.distributed import messages, network, tls
from tfspark.distributed.messages import Hello, Listening, Message, RowMessage
from tfspark.distributed.rendezvous import Rendezvous
from tfspark.distributed.rpc import Channel, CoordinatorAddress, Role, authenticate, close_socket
from tfspark.errors import ClusterError, DiskError
from tfspark.settings import Ports


@dataclass(frozen=True)
class Event:
    role: Role
    rank: int
    message: Message


class ControlServer:
    def __init__(
        self,
        bind: str,
        advertise: str,
        ports: Ports,
        workers: int,
        timeout: float,
        encrypts: bool = False,
    ) -> None:
        self._listener = network.listen(bind, ports)
        port = self._listener.getsockname()[1]
        secret = secrets.token_bytes(32)
        certificate = tls.new_certificate(secret) if encrypts else b""
        self.coordinator = CoordinatorAddress(advertise, port, secret, timeout, certificate)
        self._tls = self.coordinator.tls(is_server=True)
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        #: A worker's next message waits for this, so its rows never pile up in ``events``.
        self.answer_rows: Callable[[RowMessage], Message | None] = lambda _: None
        self._rendezvous: list[Rendezvous] = []  # that of each worker's host
        self._ranks = range(workers)
        self._workers: dict[int, Channel] = {}
        self._admitted: set[int] = set()  # the ranks whose supervisor is connected
        self._host_ids: dict[int, str] = {}
        self._listening: dict[int, Listening] = {}
        self._open: set[socket.socket] = set()
        self._has_hung_up = self._is_closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def send(self, rank: int, message: Message) -> None:
        """Send to a worker. The thread that reads from that worker reports any failure."""
        with contextlib.suppress(OSError):
            self._workers[rank].send(message)

    def introduce(self, rank: int, message: Hello | Listening) -> bool:
        """The driver's side of ``bootstrap``. True once all workers have what they need to join."""
        if isinstance(message, Hello):
            self._host_ids[rank] = message.host_id
            return len(self._host_ids) == len(self._ranks) and self._send_topology()
        self._listening[rank] = message
        if len(self._listening) < len(set(self._host_ids.values())):
            return False
        leaders = tuple(self._listening[rank] for rank in sorted(self._listening))
        for leader in leaders:
            self.send(leader.rank, messages.Peers(leaders))
        return True

    def hang_up(self) -> None:
        """Close every connection, which ends the workers and their Spark tasks.

        A task that starts later is hung up on too. It would fail if it could not connect.
        """
        with self._lock:
            self._has_hung_up = True
            for connection in self._open:
                close_socket(connection)
        for rendezvous in self._rendezvous:
            rendezvous.close()

    def close(self) -> None:
        self._is_closed = True
        close_socket(self._listener)
        ControlServer.hang_up(self)

    def _send_topology(self) -> bool:
        """Returns whether all workers are on one host."""
        counts = Counter(self._host_ids[rank] for rank in self._ranks)
        numbers = {name: number for number, name in enumerate(counts)}
        hosts = tuple(numbers[self._host_ids[rank]] for rank in self._ranks)
        by_host = list(map(Rendezvous, counts.values()))
        self._rendezvous = [by_host[host] for host in hosts]
        for rank in self._ranks:
            self.send(rank, messages.Topology(hosts))
        return len(counts) == 1

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.05)  # closed, or out of descriptors until a handshake times out
                continue
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            role, rank = authenticate(connection, self.coordinator.secret)
            with self._lock:
                if self._has_hung_up:
                    return close_socket(connection)
                self._open.add(connection)
            connection.settimeout(None if role is Role.PMI else self.coordinator.timeout)
            if role is Role.PMI:
                self._rendezvous[rank].serve(connection)
            elif role is Role.SUPERVISOR:
                self._admit(Channel(connection, self._tls), rank)
            else:
                self._receive(Channel(connection, self._tls), role, rank)
        with self._lock:
            self._open.discard(connection)
        close_socket(connection)

    def _admit(self, channel: Channel, rank: int) -> None:
        """A second copy of a task is left waiting, and makes no events."""
        with self._lock:
            is_first = rank not in self._admitted
            self._admitted.add(rank)
        while not is_first:
            channel.receive()
        with contextlib.suppress(OSError):
            channel.send(messages.Admitted())
        self._receive(channel, Role.SUPERVISOR, rank)
        self._admitted.discard(rank)

    def _receive(self, channel: Channel, role: Role, rank: int) -> None:
        if role is Role.WORKER:
            self._workers[rank] = channel
        last: Message
        try:
            while True:
                if not isinstance(message := channel.receive(), RowMessage):
                    self.events.put(Event(role, rank, message))
                elif (answer := self.answer_rows(message)) is not None:
                    channel.send(answer)
                del message  # or a snapshot would stay in memory until the next message
        except DiskError as error:
            last = messages.Failed.of(error)
        except TimeoutError:
            last = messages.TimedOut()
        except OSError:
            last = messages.Disconnected()
        except MemoryError:
            text = "the driver ran out of memory while receiving the weights; give it more"
            last = messages.Failed.of(ClusterError(text))
        self.events.put(Event(role, rank, last))
