"""A short job that asks whether the executors can connect to a client."""

import contextlib
import socket
from collections.abc import Iterable
from functools import partial

from tfspark.distributed.control_server import ControlServer
from tfspark.distributed.rpc import CoordinatorAddress, Role, connect
from tfspark.errors import ClusterError
from tfspark.log import logger
from tfspark.settings import SLOT_TIMEOUT
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.jobs import Job
from tfspark.spark.worker_process import warm_up

_CONNECT_SECONDS = 3.0


def is_reachable(backend: Backend, timeout: float) -> bool:
    if backend.is_reachable is None:
        backend.is_reachable = not backend.settings().relays and _probe(backend, timeout)
        if not backend.is_reachable:
            logger.info(
                "the executors will not connect to this client; one task slot relays for it"
            )
    return backend.is_reachable


def run_promptly(tasks: Partitions, doing: str, timeout: float) -> list:
    """Runs a short job, which Spark would keep waiting for ever if it had no executor."""
    if (result := Job(tasks, doing).wait(timeout)) is None:
        raise no_slot(timeout)
    return result


def no_slot(seconds: float | None) -> ClusterError:
    return ClusterError(
        f"Spark has no task slot{f' free after {seconds:g} s' if seconds else ''}; let other jobs "
        "finish, check that the cluster can grant the executors' cores and memory, or raise "
        + SLOT_TIMEOUT
    )


def _probe(backend: Backend, timeout: float) -> bool:
    try:
        bind, advertise = backend.addresses()
    except OSError:  # only a proxy knows the way to the server
        return False
    with contextlib.closing(ControlServer(bind, advertise, backend.settings().ports, 1, 60)) as own:
        task = backend.range(1).mapPartitions(partial(_call, own.coordinator))
        return run_promptly(task, "calling the client", timeout + _CONNECT_SECONDS) == [True]


def _call(client: CoordinatorAddress, _: Iterable[int]) -> list[bool]:
    warm_up()
    try:
        socket.create_connection((client.host, client.port), _CONNECT_SECONDS).close()
        connect(client, Role.SUPERVISOR, 0).close()
    except OSError:
        return [False]
    return [True]
