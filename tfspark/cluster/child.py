"""Starts a worker process through the executor's fork server, and learns how it ended."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from tfspark.cluster.forkserver import NUMBER, is_own_user
from tfspark.errors import ClusterError
from tfspark.worker.failures import has_address_limit, memory_remedy
from tfspark.worker.process import Orders, Placement

# By default glibc hands a step's tensors back to the kernel, and faults them in again a step later.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

TENSORFLOW_DEFAULTS = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}

_START_SECONDS = 300  # mostly for importing TensorFlow, from what may be a slow disk
_LOG_TAIL_BYTES, _LOG_TAIL_LINES = 2000, 4


def environment() -> dict[str, str]:
    """A worker's environment. These are read at start-up, so the fork server gets them too."""
    return {**TENSORFLOW_DEFAULTS, **ALLOCATOR, **os.environ, "OPENBLAS_NUM_THREADS": "1"}


def warm_up(log: IO[bytes] | None = None) -> None:
    """Start this executor's fork server unless it is running, and do not wait for it."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_server_address())
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(128)
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tfspark.cluster.forkserver",
                str(listener.fileno()),
                str(os.getppid()),
            ],
            env={**environment(), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log or subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        )
    threading.Thread(target=server.wait, daemon=True).start()


def _server_address() -> str:
    """An abstract socket, which leaves no file. Spark's Python workers on one executor have one
    parent, so they agree on it."""
    settings = sorted(item for item in environment().items() if item[0].startswith("TF_"))
    identity = repr((os.geteuid(), os.getppid(), sys.executable, __file__, settings))
    return f"\0tfspark-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


class Child:
    """A worker process. Closing this, or dying, ends it."""

    def __init__(self, folder: Path) -> None:
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._server: socket.socket | None = None
        self._memory_kills = _memory_kills()
        warm_up(self._log)

    def start(self, orders: Orders, placement: Placement, settings: Mapping[str, str]) -> None:
        request = {**environment(), **settings}, sys.path, os.getcwd(), (orders, placement)
        # The server may be going idle just now, or not be listening quite yet.
        for _ in range(3):
            warm_up(self._log)
            self._server = server = socket.socket(socket.AF_UNIX)
            server.settimeout(_START_SECONDS)
            try:
                server.connect(_server_address())
                if not is_own_user(server):
                    raise ClusterError("another user holds the socket of tfspark's fork server")
                if self._number() is not None:
                    socket.send_fds(server, [b"."], [self._log.fileno()])
                    server.sendall(pickle.dumps(request))
                    return
            except TimeoutError:
                break
            except OSError:
                time.sleep(0.2)
            server.close()
        remedy = memory_remedy() if has_address_limit() else "check that it can import tensorflow"
        raise ClusterError(
            f"no worker process could be started with {sys.executable} on {placement.spark_host}; "
            f"{remedy}{self._log_tail()}"
        )

    def wait(self, seconds: float) -> tuple[str, bool] | None:
        """How it ended and whether that was for lack of memory, or None if it has not."""
        assert self._server is not None
        self._server.settimeout(seconds)
        try:
            code = self._number()
        except TimeoutError:
            self._memory_kills = _memory_kills()
            return None
        except OSError:
            code = None
        if code is None:
            return "lost the process that started it", False
        if code == -signal.SIGKILL:
            return (
                "was killed (SIGKILL), as happens past a memory limit",
                _memory_kills() > self._memory_kills,
            )
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return how + self._log_tail(), False

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._log.close()

    def _number(self) -> int | None:
        assert self._server is not None
        received = self._server.recv(NUMBER.size)
        return NUMBER.unpack(received)[0] if len(received) == NUMBER.size else None

    def _log_tail(self) -> str:
        descriptor = self._log.fileno()
        start = max(0, os.fstat(descriptor).st_size - _LOG_TAIL_BYTES)
        lines = os.pread(descriptor, _LOG_TAIL_BYTES, start).decode(errors="replace").splitlines()
        return "".join(f"\n  | {line[:200]}" for line in lines[-_LOG_TAIL_LINES:] if line.strip())


def _memory_kills() -> int:
    """How many processes the kernel has killed for memory on this host."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(match[1])
    return 0
