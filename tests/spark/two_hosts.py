"""A standalone Spark cluster of two hosts, each a network namespace with one core.

``link0`` joins them. ``aaa0`` leads nowhere, sorts first, and has the same subnet on both.
"""

import contextlib
import os
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pyspark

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
_ALL_PROTOCOLS = 3


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, timeout=30)


def is_possible():
    probe = f"ip netns add {FIRST} && ip netns delete {FIRST}"
    return not subprocess.run(probe, shell=True, capture_output=True, timeout=30).returncode


@contextlib.contextmanager
def capture():
    """Collects the packets of this process's host, on all of its interfaces."""
    packets, is_over = [], threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) as tap:
        tap.settimeout(0.2)

        def listen():
            while not is_over.is_set():
                with contextlib.suppress(TimeoutError):
                    packets.append(tap.recv(1 << 17))

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield packets
        finally:
            is_over.set()
            listener.join()


@contextlib.contextmanager
def cluster(folder, environment):
    daemons = []
    spark_class = Path(pyspark.__file__).parent / "bin" / "spark-class"

    def start(host, name, *arguments):
        own = {
            **environment,
            "SPARK_LOCAL_IP": ADDRESSES[host],
            "SPARK_HOME": str(spark_class.parents[1]),
        }
        command = [
            spark_class,
            f"org.apache.spark.deploy.{name}",
            "--host",
            ADDRESSES[host],
            *arguments,
        ]
        with open(folder / f"{host}-{name}.log", "w") as log:
            daemons.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", host, *command], env=own, stdout=log, stderr=log
                )
            )

    try:
        for host in ADDRESSES:
            ip(f"netns add {host}")
            ip(f"-n {host} link add aaa0 type veth peer name aaa1")
        ip(f"-n {FIRST} link add link0 type veth peer name link0 netns {SECOND}")
        for host, address in ADDRESSES.items():
            ip(f"-n {host} address add {address}/24 dev link0")
            ip(f"-n {host} address add {address.replace('77', '66')}/24 dev aaa0")
            for interface in ("lo", "aaa0", "aaa1", "link0"):
                ip(f"-n {host} link set {interface} up")
        start(FIRST, "master.Master")
        for host in ADDRESSES:
            start(
                host,
                "worker.Worker",
                "--cores",
                "1",
                "--memory",
                "1g",
                "--work-dir",
                folder / host,
                MASTER,
            )
        yield
    finally:
        for daemon in daemons:
            for child in psutil.Process(daemon.pid).children():
                child.kill()
            daemon.kill()
            daemon.wait()
        for host in ADDRESSES:
            subprocess.run(["ip", "netns", "delete", host], timeout=30)
