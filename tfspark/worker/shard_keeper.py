"""A small process that keeps one worker's shard, so that a later launch need not write it again.

The shard's files have no names by then, and the keeper holds them open. So their room is freed
however it ends: when it is told to, when its executor has gone, or when it has been idle. It lends
the files to one task at a time, which it knows to have ended when their connection closes.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tfspark.worker.neighbours import is_alive, is_own_user

_IDLE_SECONDS, _ANSWER_SECONDS = 300, 30
_BORROW, _DROP, _KEY = b"borrow", b"drop", b"/"  # no file's name starts as the key's message does
_MESSAGE_BYTES = 1024


@dataclass(frozen=True)
class KeptShard:
    rank: int
    files: Mapping[str, int]  # descriptors of this process, by the files' names
    key: bytes = field(repr=False)

    def link_into(self, folder: Path) -> None:
        for name, descriptor in self.files.items():
            (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


@dataclass(frozen=True)
class Keepers:
    """The keepers of one set of shards. Each call reaches only those on the caller's host."""

    workers: int
    name: str = field(default_factory=lambda: secrets.token_hex(16))

    @contextlib.contextmanager
    def keep(self, rank: int, folder: Path, key: bytes) -> Iterator[None]:
        """Starts the keeper of a folder's files, which counts them as lent within this context."""
        with _socket() as lease:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # only time is lost
                files = {
                    p.name: stack.enter_context(p.open("rb")).fileno() for p in folder.iterdir()
                }
                with _socket() as listener:
                    listener.bind(self._address(rank))
                    listener.listen(self.workers)
                    lease.connect(self._address(rank))
                    _start(listener)
                _send(lease, files, key)
            yield

    @contextlib.contextmanager
    def borrow(self) -> Iterator[KeptShard | None]:
        """Yields any of the shards that no other task has."""
        for rank in range(self.workers):
            with _socket() as lease, contextlib.ExitStack() as stack:
                try:
                    self._ask(lease, rank, _BORROW)
                    kept = KeptShard(rank, *_receive(lease, stack))
                except OSError:
                    continue
                yield kept
                return
        yield None

    def drop(self) -> None:
        for rank in range(self.workers if sys.platform == "linux" else 0):
            with contextlib.suppress(OSError), _socket() as connection:
                self._ask(connection, rank, _DROP)
                connection.recv(1)  # until the keeper has closed its files

    def _ask(self, connection: socket.socket, rank: int, request: bytes) -> None:
        connection.connect(self._address(rank))
        if not is_own_user(connection):
            raise PermissionError
        connection.send(request)

    def _address(self, rank: int) -> str:
        return f"\0tfspark-shard-{self.name}-{rank}"


def _socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(_ANSWER_SECONDS)
    return made


def _start(listener: socket.socket) -> None:
    keeper = subprocess.Popen(
        [sys.executable, "-m", __name__, str(listener.fileno()), str(os.getppid())],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        pass_fds=[listener.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    threading.Thread(target=keeper.wait, daemon=True).start()


def _send(connection: socket.socket, files: Mapping[str, int], key: bytes) -> None:
    for name, descriptor in files.items():
        socket.send_fds(connection, [name.encode()], [descriptor])
    connection.send(_KEY + key)


def _receive(
    connection: socket.socket, owner: contextlib.ExitStack
) -> tuple[dict[str, int], bytes]:
    files: dict[str, int] = {}
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 1)
        if message.startswith(_KEY):
            return files, message.removeprefix(_KEY)
        if not descriptors:
            raise ConnectionError
        owner.callback(os.close, descriptors[0])
        files[message.decode()] = descriptors[0]


def main(listener: socket.socket, executor: psutil.Process) -> None:
    lease: socket.socket | None
    lease, idle_since = listener.accept()[0], time.monotonic()
    if not is_own_user(lease):
        return
    with contextlib.ExitStack() as open_files:
        files, key = _receive(lease, open_files)
        while is_alive(executor) and (lease or time.monotonic() - idle_since < _IDLE_SECONDS):
            poll = select.poll()
            for each in filter(None, [listener, lease]):
                poll.register(each, select.POLLIN)
            ready = dict(poll.poll(1000))
            if lease and lease.fileno() in ready:
                lease.close()
                lease, idle_since = None, time.monotonic()
            if listener.fileno() not in ready:
                continue
            connection = listener.accept()[0]
            connection.settimeout(_ANSWER_SECONDS)
            with contextlib.suppress(OSError):
                request = connection.recv(_MESSAGE_BYTES) if is_own_user(connection) else b""
                if request == _DROP:
                    return
                if request == _BORROW and lease is None:
                    _send(connection, files, key)
                    lease = connection
                    continue
            connection.close()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), psutil.Process(int(sys.argv[2])))
