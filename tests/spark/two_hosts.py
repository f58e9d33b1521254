"""A standalone Spark cluster of two hosts, each a network namespace with one core.

``link0`` joins them. ``aaa0`` leads nowhere, sorts first, and has the same subnet on both.
"""

import contextlib
import os
import subprocess

from tests.spark.hosts import ip, namespaces, standalone

FIRST, SECOND = (f"tfspark-{os.getpid()}-{name}" for name in "ab")
ADDRESSES = {FIRST: "10.77.0.1", SECOND: "10.77.0.2"}
MASTER = "spark://10.77.0.1:7077"
#: For a driver on the first host.
CONF = {
    "spark.master": MASTER,
    "spark.driver.host": "10.77.0.1",
    "spark.cores.max": "2",
    "spark.executor.cores": "1",
    "spark.ui.enabled": "false",
}
NEEDS = "needs iproute2, and the right to make network namespaces"


def is_possible():
    probe = f"ip netns add {FIRST} && ip netns delete {FIRST}"
    return not subprocess.run(probe, shell=True, capture_output=True, timeout=30).returncode


@contextlib.contextmanager
def network():
    with namespaces(ADDRESSES):
        for host in ADDRESSES:
            ip(f"-n {host} link add aaa0 type veth peer name aaa1")
        ip(f"-n {FIRST} link add link0 type veth peer name link0 netns {SECOND}")
        for host, address in ADDRESSES.items():
            ip(f"-n {host} address add {address}/24 dev link0")
            ip(f"-n {host} address add {address.replace('77', '66')}/24 dev aaa0")
            for interface in ("aaa0", "aaa1", "link0"):
                ip(f"-n {host} link set {interface} up")
        yield


@contextlib.contextmanager
def cluster(folder, environment):
    with network(), standalone(folder, environment, ADDRESSES, dict.fromkeys(ADDRESSES, 1)):
        yield
