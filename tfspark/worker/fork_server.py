"""A process that has imported TensorFlow, and forks a worker for each connection.

Importing TensorFlow takes seconds and a fork milliseconds. MPI starts only once in a process, and
a fork hangs once any session has been opened, so neither a Spark Python worker nor this server
may do either. The server kills a worker whose supervisor disconnects, tells the supervisor how its
worker ended, and exits when idle or when its executor has gone. No worker outlives it.
"""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
import traceback
from typing import NoReturn

import psutil

from tfspark.data.watchdog import watchdog
from tfspark.distributed.bootstrap import kill_worker
from tfspark.graph.preload import import_tensorflow
from tfspark.worker.main import run_worker
from tfspark.worker.neighbours import is_alive, is_own_user

NUMBER = struct.Struct("!q")  # the server sends the worker's pid, and later its exit code
_IDLE_SECONDS = 300
_PR_SET_PDEATHSIG = 1


def main(listener_fd: int, owner_pid: int) -> None:
    owner, own_pid = psutil.Process(owner_pid), os.getpid()
    listener = socket.socket(fileno=listener_fd)
    faulthandler.register(signal.SIGUSR1, 2)  # workers inherit this, and print their stacks
    with contextlib.suppress(Exception):  # the worker will get the same error, and report it
        import_tensorflow()
        import tfspark.optim.methods
        import tfspark.worker.loop  # noqa: F401

    supervisors: dict[int, socket.socket] = {}  # by the worker's pid
    last_busy = time.monotonic()
    while is_alive(owner) and time.monotonic() - last_busy < _IDLE_SECONDS:
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        for connection in supervisors.values():
            poll.register(connection, 0)  # only a hang-up
        ready = dict(poll.poll(50 if supervisors else 250))
        for pid, connection in list(supervisors.items()):
            last_busy = time.monotonic()
            if _reap(pid, connection, kill=connection.fileno() in ready):
                del supervisors[pid]
        if listener.fileno() in ready:
            connection, _ = listener.accept()
            if not is_own_user(connection):
                connection.close()
            elif pid := os.fork():
                supervisors[pid] = connection
                _send_number(connection, pid)
            else:
                _become_worker(own_pid, connection, [listener, *supervisors.values()])
    for pid, connection in supervisors.items():
        _reap(pid, connection, kill=True)
    os._exit(0)


def _reap(pid: int, connection: socket.socket, kill: bool) -> bool:
    if kill:
        kill_worker(pid)
    ended, status = os.waitpid(pid, 0 if kill else os.WNOHANG)
    if ended:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # such as a download that a transform started
        _send_number(connection, os.waitstatus_to_exitcode(status))
        connection.close()
    return bool(ended)


def _send_number(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(NUMBER.pack(number))


def _become_worker(
    server: int, connection: socket.socket, inherited: list[socket.socket]
) -> NoReturn:
    try:
        # Only the kernel can end a frozen worker once this server has been killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != server:
            os._exit(1)
        os.setpgid(0, 0)
        for other in inherited:
            other.close()
        _, (output, crash_log), _, _ = socket.recv_fds(connection, 1, 2)
        os.dup2(output, 1)
        os.dup2(output, 2)
        watchdog.log_to(crash_log)
        with connection, connection.makefile("rb") as stream:
            environment, sys.path[:], folder, arguments = pickle.load(stream)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        run_worker(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
