"""Times one all-reduce between two hosts: over MPI's open TCP, and over tfspark's connections.

``slow_link.py`` starts it with ``mpiexec``. The first process prints milliseconds, as JSON.
"""

import json
import secrets
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

from tfspark.distributed import network, tls
from tfspark.distributed.host_mesh import HostMesh
from tfspark.distributed.links import link_hosts
from tfspark.distributed.messages import Listening
from tfspark.distributed.rpc import CoordinatorAddress

WORLD = MPI.COMM_WORLD
ROUNDS = 9


def mesh(address: str, encrypts: bool) -> HostMesh:
    secret = secrets.token_bytes(32)
    certificate = tls.new_certificate(secret) if encrypts else b""
    launch = WORLD.bcast(CoordinatorAddress("", 0, secret, 60, certificate))
    listener = network.listen(address, None)
    leaders = WORLD.allgather(Listening(WORLD.rank, address, listener.getsockname()[1]))
    endpoint = network.Endpoint("link0", address)
    return HostMesh(link_hosts(WORLD.rank, endpoint, listener, leaders, launch))


def main(address: str, weights: int) -> None:
    exchanges = {
        "open": lambda buffer: WORLD.Allreduce(MPI.IN_PLACE, buffer),
        "authenticated": mesh(address, False).all_reduce,
        "encrypted": mesh(address, True).all_reduce,
    }
    times: dict[str, list[float]] = {name: [] for name in exchanges}
    for _ in range(ROUNDS):
        for name, all_reduce in exchanges.items():
            buffer = np.ones(weights, np.float32)
            WORLD.Barrier()
            start = time.perf_counter()
            all_reduce(buffer)
            times[name].append(1000 * (time.perf_counter() - start))
            assert (buffer == 2).all()
    if WORLD.rank == 0:
        print(json.dumps({name: statistics.median(own) for name, own in times.items()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
