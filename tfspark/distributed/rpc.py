"""A connection of the control channel, and the handshake that opens it.

Each end proves that it holds the launch's secret, which itself never crosses the connection.
Until then only a fixed number of bytes is read.
"""

import contextlib
import hmac
import secrets
import socket
import ssl
import struct
import threading
import time
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tfspark.distributed import tls, wire
from tfspark.distributed.messages import Heartbeat, Message

_NONCE = 32
_CLAIM = struct.Struct(f"!BI{_NONCE}s")  # role, rank, the caller's nonce
_PROOF = 32
HANDSHAKE_SECONDS = 20.0


class Role(IntEnum):
    SUPERVISOR = 1  # the Spark task
    WORKER = 2  # the process that trains
    PMI = 3  # MPI's start-up look-ups, in MPI's own protocol
    COURIER = 4  # a task that carries messages between the relay and the driver
    PEER = 5  # a worker that calls one on another host


@dataclass(frozen=True)
class CoordinatorAddress:
    """How to reach the driver for one launch."""

    host: str
    port: int
    secret: bytes = field(repr=False)
    timeout: float  # seconds of silence after which either end closes the connection
    certificate: bytes = field(default=b"", repr=False)  # if the launch's traffic is encrypted

    @property
    def heartbeat_seconds(self) -> float:
        return min(self.timeout / 5, 5.0)

    def tls(self, is_server: bool) -> ssl.SSLContext | None:
        return tls.context(self.certificate, self.secret, is_server) if self.certificate else None


def connect(
    coordinator: CoordinatorAddress, role: Role, rank: int, source: str | None = None
) -> socket.socket:
    """``source`` is the address to call from."""
    target, own = (coordinator.host, coordinator.port), None if source is None else (source, 0)
    connection = socket.create_connection(target, HANDSHAKE_SECONDS, own)
    try:
        challenge = _receive(connection, _NONCE)
        claim = _CLAIM.pack(role, rank, secrets.token_bytes(_NONCE))
        connection.sendall(claim + _proof(coordinator.secret, b"caller", challenge, claim))
        expected = _proof(coordinator.secret, b"driver", challenge, claim)
        if not hmac.compare_digest(_receive(connection, _PROOF), expected):
            raise wire.ProtocolError("something without the launch's secret answered")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Heartbeats that go unacknowledged end the connection, so a cut-off worker ends too.
    # Only Linux has the option. Elsewhere the caller is a Spark Connect client, on loopback.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        connection.setsockopt(socket.IPPROTO_TCP, option, int(coordinator.timeout * 1000))
    return connection


def authenticate(connection: socket.socket, secret: bytes) -> tuple[Role, int]:
    """The listener's half of the handshake. Raises OSError if the caller lacks the secret."""
    connection.settimeout(HANDSHAKE_SECONDS)
    challenge = secrets.token_bytes(_NONCE)
    connection.sendall(challenge)
    claim, proof = _receive(connection, _CLAIM.size), _receive(connection, _PROOF)
    if not hmac.compare_digest(proof, _proof(secret, b"caller", challenge, claim)):
        raise wire.ProtocolError("a caller without the secret")
    connection.sendall(_proof(secret, b"driver", challenge, claim))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    role, rank, _ = _CLAIM.unpack(claim)
    return Role(role), rank


class Channel:
    """Messages over a connection. Any thread may send; one at a time may receive."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext | None = None) -> None:
        self._connection = connection
        self._stream = connection if context is None else tls.TlsStream(connection, context)
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending:
            wire.write(message, lambda chunk: self._stream.sendall(chunk.data))

    def receive(self) -> Message:
        return wire.read(lambda chunk: _receive_into(self._stream, chunk))

    def keep_alive(self, seconds: float) -> None:
        """Send heartbeats from a thread, so that they continue during a long step."""

        def beat() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.send(Heartbeat())
                    time.sleep(seconds)

        threading.Thread(target=beat, daemon=True).start()

    def close(self) -> None:
        close_socket(self._connection)


def close_socket(connection: socket.socket) -> None:
    """Close the connection, and wake any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _proof(secret: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join(parts), "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    buffer = np.empty(size, np.uint8)
    _receive_into(connection, buffer)
    return buffer.tobytes()


def _receive_into(connection: socket.socket | tls.TlsStream, buffer: np.ndarray) -> None:
    rest = buffer.data
    while len(rest):
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
