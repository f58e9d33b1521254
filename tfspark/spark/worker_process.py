"""Starts a worker through the executor's fork server, reads its output and learns how it ended."""

import contextlib
import errno
import hashlib
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tfspark.data.watchdog import KILL_SIGNAL, STALL_REMEDY, CrashLog
from tfspark.distributed.messages import Failed, WorkerExited
from tfspark.errors import ClusterError
from tfspark.spark.executor_env import worker_environment
from tfspark.worker.failures import has_address_limit, memory_remedy
from tfspark.worker.fork_server import NUMBER
from tfspark.worker.main import LaunchConfig, WorkerContext
from tfspark.worker.neighbours import is_own_user
from tfspark.worker.output import OutputBuffer

_START_SECONDS = 300  # mostly for importing TensorFlow, from what may be a slow disk
_READ_BYTES = 1 << 20


def warm_up() -> None:
    """Start this executor's fork server, so that it imports TensorFlow while records are read."""
    if sys.platform == "linux":
        _start_fork_server(subprocess.DEVNULL)


def _start_fork_server(output: int) -> None:
    """Start this executor's fork server unless it is running, and do not wait for it."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_server_address())
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(128)
        arguments = str(listener.fileno()), str(os.getppid())
        server = subprocess.Popen(
            [sys.executable, "-u", "-m", "tfspark.worker.fork_server", *arguments],
            env={**worker_environment(), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    threading.Thread(target=server.wait, daemon=True).start()


def _server_address() -> str:
    """An abstract socket, which leaves no file. All tasks of an executor get the same name."""
    settings = sorted(item for item in worker_environment().items() if item[0].startswith("TF_"))
    identity = repr((os.geteuid(), os.getppid(), sys.executable, __file__, settings))
    return f"\0tfspark-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


class WorkerProcess:
    """The supervisor's handle on a worker, which is killed on ``close`` or if this process dies."""

    def __init__(self, worker: WorkerContext, output: OutputBuffer) -> None:
        self._crash_log = tempfile.TemporaryFile(dir=worker.shard_folder.parent)  # noqa: SIM115
        self.worker, self.output = worker, output
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._server: socket.socket | None = None
        self._memory_kills = _memory_kills()
        _start_fork_server(self._writer)

    def start(self, launch: LaunchConfig, gpus: str) -> None:
        environment = {**worker_environment(), "CUDA_VISIBLE_DEVICES": gpus}
        request = environment, sys.path, os.getcwd(), (launch, self.worker)
        # The server may be going idle just now, or not be listening quite yet.
        for _ in range(3):
            _start_fork_server(self._writer)
            self._server = server = socket.socket(socket.AF_UNIX)
            server.settimeout(_START_SECONDS)
            try:
                server.connect(_server_address())
                if not is_own_user(server):
                    raise ClusterError("another user holds the socket of tfspark's fork server")
                if self._receive_number() is not None:
                    socket.send_fds(server, [b"."], [self._writer, self._crash_log.fileno()])
                    server.sendall(pickle.dumps(request))
                    return
            except TimeoutError:
                break
            except OSError:
                time.sleep(0.2)
            server.close()
        self._read_output()
        remedy = memory_remedy() if has_address_limit() else "check that it can import tensorflow"
        raise ClusterError(
            f"no worker process could be started with {sys.executable} on "
            f"{self.worker.spark_host}; {remedy}{self.output.tail()}"
        )

    def wait(self, seconds: float) -> WorkerExited | Failed | None:
        """A message on how the worker ended, or None if it is still running after ``seconds``."""
        assert self._server is not None
        poll = select.poll()
        poll.register(self._server, select.POLLIN)
        poll.register(self._reader, select.POLLIN)
        deadline = time.monotonic() + seconds
        while self._server.fileno() not in dict(poll.poll(seconds * 1000)):
            self._read_output()
            if (seconds := deadline - time.monotonic()) <= 0:
                self._memory_kills = _memory_kills()
                return None
        self._read_output()
        try:
            code = self._receive_number()
        except OSError:
            code = None
        name, log = self.worker.name, self.crash_log()
        if code is None:
            return WorkerExited(f"{name} lost the process that started it", is_root_cause=False)
        during = "" if log is None else f" while the transform was on {log.record}"
        if code == -signal.SIGKILL and _memory_kills() > self._memory_kills:
            text = f"{name} was killed for using too much memory{during}; {memory_remedy()}"
            return Failed.of(ClusterError(text))
        faulted = log is not None and bool(log.stack) and not log.is_stall
        is_root_cause = faulted or code in (-signal.SIGKILL, -KILL_SIGNAL)
        return WorkerExited(f"{name} {self._describe(code, log, during)}", is_root_cause)

    def crash_log(self) -> CrashLog | None:
        """What the transform is doing, or was doing when the worker ended."""
        text = os.pread(self._crash_log.fileno(), _READ_BYTES, 0)
        return CrashLog.parse(text.decode(errors="replace"))

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._read_output()
        os.close(self._reader)
        os.close(self._writer)
        self._crash_log.close()

    def _describe(self, code: int, log: CrashLog | None, during: str) -> str:
        if log is not None and code == -KILL_SIGNAL:
            return (
                f"was ended, since the transform stalled on {log.record}{log.stack}\n{STALL_REMEDY}"
            )
        if code == -signal.SIGKILL:
            return f"was killed (SIGKILL){during}, as happens past a memory limit"
        names = {-number: number.name for number in signal.Signals}
        how = f"died of {names.get(code, f'signal {-code}')}"
        how = how if code < 0 else f"exited with status {code}"
        stack = "" if log is None or log.is_stall else log.stack
        return how + during + (stack or self.output.tail())

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.output.write(os.read(self._reader, _READ_BYTES))

    def _receive_number(self) -> int | None:
        assert self._server is not None
        received = self._server.recv(NUMBER.size)
        return NUMBER.unpack(received)[0] if len(received) == NUMBER.size else None


def _memory_kills() -> int:
    """How many processes the kernel has killed for memory on this host."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(match[1])
    return 0
