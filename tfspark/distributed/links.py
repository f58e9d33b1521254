"""Connects each host's first worker to those of the other hosts.

A caller must prove that it holds the launch's secret, and the port closes once all have called.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tfspark.distributed.messages import Listening
from tfspark.distributed.network import Endpoint
from tfspark.distributed.rpc import CoordinatorAddress, Role, authenticate, close_socket, connect
from tfspark.errors import ClusterError
from tfspark.settings import INTERFACE, PORT_RANGE

_MOST_CALLS_AT_ONCE = 32


def link_hosts(
    rank: int,
    endpoint: Endpoint,
    listener: socket.socket,
    leaders: Sequence[Listening],
    launch: CoordinatorAddress,
) -> list[socket.socket | None]:
    """Return a connection for each of ``leaders``, and None for this one. It calls earlier ones."""
    arrivals = queue.SimpleQueue[tuple[int, socket.socket]]()
    as_server, as_client = launch.tls(is_server=True), launch.tls(is_server=False)

    def answer(connection: socket.socket) -> None:
        try:
            role, caller = authenticate(connection, launch.secret)
            if role is Role.PEER:
                link = as_server.wrap_socket(connection, True) if as_server else connection
                return arrivals.put((caller, link))
        except OSError:
            pass
        close_socket(connection)

    def accept() -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    def call(peer: Listening) -> tuple[int, socket.socket]:
        try:
            address = replace(launch, host=peer.address, port=peer.port)
            connection = connect(address, Role.PEER, rank, source=endpoint.address)
            return peer.rank, as_client.wrap_socket(connection) if as_client else connection
        except OSError as error:
            raise ClusterError(
                f"worker {rank} at {endpoint.address} ({endpoint.interface}) cannot reach worker "
                f"{peer.rank} at {peer.address}:{peer.port} ({error.strerror or error}); "
                f"check the network and firewall between them, or set {INTERFACE} and {PORT_RANGE}"
            ) from None

    threading.Thread(target=accept, daemon=True).start()
    try:
        with ThreadPoolExecutor(_MOST_CALLS_AT_ONCE) as pool:
            links = dict(pool.map(call, (peer for peer in leaders if peer.rank < rank)))
        # A caller that cannot get through tells the driver, which ends this process.
        links.update(arrivals.get() for peer in leaders if peer.rank > rank)
    finally:
        close_socket(listener)
    for link in links.values():
        _watch(link, launch.timeout)
    return [links.get(peer.rank) for peer in leaders]


def _watch(link: socket.socket, seconds: float) -> None:
    """Have the kernel end a link whose other host is silent for so long, even while it is idle."""
    link.setblocking(False)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        link.setsockopt(socket.IPPROTO_TCP, option, min(max(1, int(seconds / 4)), 60))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
