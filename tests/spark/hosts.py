"""Standalone Spark clusters whose hosts are network namespaces, and a view of their links."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pyspark

_ALL_PROTOCOLS, _SO_RCVBUFFORCE = 3, 33


def ip(arguments):
    command = ["ip", *arguments.split()]
    return subprocess.run(command, check=True, timeout=30, stdout=subprocess.PIPE).stdout


@contextlib.contextmanager
def namespaces(names):
    try:
        for name in names:
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
        yield
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], timeout=30)


@contextlib.contextmanager
def standalone(folder, environment, addresses, cores, conf=()):
    """The master is on the first of ``addresses``. Each host in ``cores`` has a Spark worker."""
    daemons, home = [], Path(pyspark.__file__).parent
    java = Path(environment["JAVA_HOME"], "bin", "java") if "JAVA_HOME" in environment else "java"
    options = [f"-D{key}={value}" for key, value in dict(conf).items()]
    options += ["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{home}/jars/*"]

    def start(host, name, *arguments):
        own = {"SPARK_LOCAL_IP": addresses[host], "SPARK_LOCAL_DIRS": str(folder / host)}
        scala = next((home / "jars").glob("spark-core_*")).name.split("_")[1].split("-")[0]
        command = ["ip", "netns", "exec", host, java, *options, f"org.apache.spark.deploy.{name}"]
        with open(folder / f"{host}-{name}.log", "w") as log:
            daemons.append(
                psutil.Popen(
                    [*command, "--host", addresses[host], *arguments],
                    env={**environment, **own, "SPARK_HOME": home, "SPARK_SCALA_VERSION": scala},
                    stdout=log,
                    stderr=log,
                )
            )

    try:
        start(first := next(iter(addresses)), "master.Master")
        for host, count in cores.items():
            sizes = "--cores", str(count), "--memory", "1g", "--work-dir", folder / host
            start(host, "worker.Worker", *sizes, f"spark://{addresses[first]}:7077")
        yield
    finally:
        for daemon in daemons:
            for process in (*daemon.children(), daemon):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            daemon.wait()


class Switch:
    """A driver's host, which is number 0, and one host for each of ``cores``, on one bridge.

    The hosts with odd numbers have their address on a bridge of their own.
    """

    def __init__(self, cores, name=None):
        self.cores, self.name = cores, name or f"tfspark-{os.getpid()}"
        self.hosts = [f"{self.name}-{number}" for number in range(len(cores) + 1)]
        self.addresses = [f"10.78.0.{number + 1}" for number in range(len(self.hosts))]
        #: For a driver on host 0.
        self.conf = {
            "spark.master": f"spark://{self.addresses[0]}:7077",
            "spark.driver.host": self.addresses[0],
            "spark.executor.memory": "600m",
            "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.ui.enabled": "false",
        }

    def __repr__(self):
        return f"Switch({self.cores}, {self.name!r})"

    @contextlib.contextmanager
    def cluster(self, folder, environment, conf=()):
        addresses = dict(zip(self.hosts, self.addresses, strict=True))
        with namespaces([self.name, *self.hosts]):
            ip(f"-n {self.name} link add switch up type bridge")
            for number, (host, address) in enumerate(addresses.items()):
                ip(f"-n {self.name} link add port{number} type veth peer name link0 netns {host}")
                ip(f"-n {self.name} link set port{number} master switch up")
                ip(f"-n {host} link set link0 up")
                if number % 2:
                    ip(f"-n {host} link add bridge0 up type bridge")
                    ip(f"-n {host} link set link0 master bridge0")
                ip(f"-n {host} address add {address}/24 dev {'bridge0' if number % 2 else 'link0'}")
            cores = dict(zip(self.hosts[1:], self.cores, strict=True))
            with standalone(folder, environment, addresses, cores, conf):
                yield

    def traffic(self):
        """The bytes that each host has sent and received so far, with the packets' headers."""
        links = json.loads(ip(f"-n {self.name} -json -statistics link"))
        ports = {link["ifname"]: link["stats64"] for link in links}
        own = (ports[f"port{number}"] for number in range(len(self.hosts)))
        return [[port["rx"]["bytes"], port["tx"]["bytes"]] for port in own]


@contextlib.contextmanager
def capture(namespace=None):
    """Collects the packets on all interfaces of a namespace, by default this process's."""
    packets, is_open, is_over = [], threading.Event(), threading.Event()

    def listen():
        if namespace is not None:  # which moves only this thread
            with open(f"/run/netns/{namespace}") as file:
                assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) as tap:
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 27)  # so that none is dropped
            tap.settimeout(0.2)
            is_open.set()
            while True:
                try:
                    packets.append(tap.recv(1 << 17))
                except TimeoutError:
                    if is_over.is_set():
                        return

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    assert is_open.wait(30)
    try:
        yield packets
    finally:
        is_over.set()
        listener.join(30)
