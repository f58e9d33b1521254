"""A short job that asks whether the executors can connect to a client."""

import contextlib
import socket
from functools import partial

from tfspark.distributed.control_server import ControlServer
from tfspark.distributed.rpc import CoordinatorAddress, Role, connect
from tfspark.log import logger
from tfspark.spark import jobs
from tfspark.spark.backend import Backend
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


def _probe(backend: Backend, timeout: float) -> bool:
    try:
        bind, advertise = backend.addresses()
    except OSError:  # only a proxy knows the way to the server
        return False
    with contextlib.closing(ControlServer(bind, advertise, backend.settings().ports, 1, 60)) as own:
        task = backend.tasks(1, partial(_call, own.coordinator))
        return jobs.collect(task, "calling the client", timeout + _CONNECT_SECONDS) == [True]


def _call(client: CoordinatorAddress, _: int) -> bool:
    warm_up()
    try:
        socket.create_connection((client.host, client.port), _CONNECT_SECONDS).close()
        connect(client, Role.SUPERVISOR, 0).close()
    except OSError:
        return False
    return True
