"""A worker's side of forming the group: it meets the others through the driver."""

import os
import signal

from tfspark.distributed import network
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.host_mesh import HostMesh
from tfspark.distributed.links import link_hosts
from tfspark.distributed.messages import Hello, Listening, Peers, Topology
from tfspark.distributed.mpi import MpiCommunicator, unlink_shared_memory
from tfspark.distributed.rpc import Role, connect
from tfspark.distributed.two_levels import TwoLevelCommunicator
from tfspark.settings import Settings


def create_communicator(
    driver: DriverClient, rank: int, spark_host: str, settings: Settings
) -> Communicator:
    """Join the other workers of the launch. All of them must call this."""
    endpoint = network.choose_endpoint(spark_host, driver.own_address, settings.interface)
    driver.send(Hello(network.host_identity(endpoint), os.getpid()))
    hosts = driver.receive(Topology).hosts
    place, neighbours = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    local, mesh = Communicator(), None
    if any(hosts) and place == 0:
        listener = network.listen(endpoint.address, settings.ports)
        driver.send(Listening(rank, endpoint.address, listener.getsockname()[1]))
        leaders = driver.receive(Peers).listeners
        mesh = HostMesh(link_hosts(rank, endpoint, listener, leaders, driver.coordinator))
    if neighbours > 1:
        local = MpiCommunicator(place, neighbours, connect(driver.coordinator, Role.PMI, rank))
    return TwoLevelCommunicator(rank, hosts, local, mesh) if any(hosts) else local


def kill_worker(pid: int) -> None:
    """Kill a process that may have joined a group, and remove the files that it would leave."""
    unlink_shared_memory(pid)
    os.kill(pid, signal.SIGKILL)
