"""Which interface a worker uses, which workers share a host, and on which port to listen."""

import contextlib
import errno
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from tfspark.errors import ClusterError
from tfspark.settings import INTERFACE, PORT_RANGE, Ports


@dataclass(frozen=True)
class Endpoint:
    interface: str
    address: str


def choose_endpoint(spark_host: str, towards_driver: str, interface: str | None) -> Endpoint:
    """The named interface, or else the one with the executor's address in Spark.

    If that address is loopback or not on this host (NAT), it is the interface facing the driver.
    """
    known = [
        Endpoint(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for family in (socket.AF_INET, socket.AF_INET6)
        for entry in entries
        if entry.family == family
    ]
    if interface is not None:
        for endpoint in known:
            if endpoint.interface == interface:
                return endpoint
        names = ", ".join(sorted({endpoint.interface for endpoint in known}))
        raise ClusterError(f"{INTERFACE} is {interface!r}, but {spark_host} has only {names}")
    addresses = []
    with contextlib.suppress(OSError):
        addresses = [info[4][0] for info in socket.getaddrinfo(spark_host, None)]
    for address in (*addresses, towards_driver):
        for endpoint in known:
            if endpoint.address == address and endpoint.interface != "lo":
                return endpoint
    return Endpoint("lo", "127.0.0.1")


def host_identity(endpoint: Endpoint) -> str:
    """A name that is equal only for workers that can share memory. Two containers cannot."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "ipc", "pid")]
    return repr((endpoint.address, boot, spaces, os.stat("/dev/shm").st_dev))


def listen(address: str, ports: Ports) -> socket.socket:
    family = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)[0][0]
    for port in [0] if ports is None else range(ports[0], ports[1] + 1):
        try:
            return socket.create_server((address, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ClusterError(f"cannot listen on {address}: {error.strerror}") from None
    raise ClusterError(f"every port of {PORT_RANGE} is in use on {address}; widen the range")
