"""The collectives in real processes, on one host and on several, which differ only in name."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.harness import fresh_environment
from tfspark.distributed import mpi
from tfspark.distributed.control_server import ControlServer
from tfspark.distributed.messages import Hello, InitialState, Listening
from tfspark.distributed.rpc import Role, connect

WORKER = """
import json, os, pickle, socket, struct, sys, time
import ml_dtypes
import numpy as np
import psutil
from tfspark.distributed import bootstrap, network
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import InitialState
from tfspark.settings import Settings

coordinator, rank, hosts = pickle.load(sys.stdin.buffer)
network.host_identity = lambda endpoint: hosts[rank]
driver = DriverClient(coordinator, rank, lambda: None, None)
world = bootstrap.create_communicator(driver, rank, "localhost", Settings.of([]))
assert world.is_one_host == (len(set(hosts)) == 1)
state = world.broadcast(driver.receive(InitialState) if rank == 0 else None)
pattern = state.values["pattern"]
assert np.array_equal(pattern, np.arange(len(pattern)) % 1021 + 1)
connections = psutil.Process().net_connections("all")
assert not [each for each in connections if each.status == "LISTEN"], connections


def bytes_sent():
    # The kernel counts the bytes that the other hosts have acknowledged.
    world.barrier()
    links = (c for c in connections if c.raddr and c.raddr[1] != coordinator.port)
    opened = (socket.fromfd(each.fd, each.family, each.type) for each in links)
    infos = (each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128) for each in opened)
    return sum(struct.unpack_from("Q", info, 120)[0] for info in infos)


before, totals = bytes_sent(), set()
for length in [10, 2000, len(pattern)]:
    numbers = pattern[:length] * (rank + 1)
    world.all_reduce(numbers)
    totals |= set(np.unique(numbers / pattern[:length]))
rows = world.all_gather(np.full((rank, 2), rank))
assert rows.tolist() == [[other] * 2 for other in range(len(hosts)) for _ in range(other)]
share = pattern[: len(pattern) // len(hosts)]
shards = np.stack([share + owner for owner in range(len(hosts))])
summed = shards * (rank + 1)
world.reduce_scatter(summed)
world.all_gather_rows(summed)
assert np.array_equal(summed, shards * sum(range(len(hosts) + 1)))
traffic = bytes_sent() - before
for most in [1, 5, len(pattern) // 2]:
    lengths = np.random.default_rng(most).integers(0, most, (len(hosts), len(hosts)))
    part = lambda one, other: pattern[: lengths[one, other]] + 1e4 * one + 1e5 * other
    everyone = range(len(hosts))
    taken = world.all_to_all(np.concatenate([part(rank, each) for each in everyone]), lengths)
    assert np.array_equal(taken, np.concatenate([part(each, rank) for each in everyone]))
noise = np.random.default_rng(rank).normal(size=(2, 9000)).astype(np.float32)
for sums in (noise[0, :50], noise[1]):
    world.all_reduce(sums)
    assert (world.all_gather(sums[None]) == sums).all(), "the workers' sums differ"
halves = np.ones(10_000, ml_dtypes.bfloat16)
time.sleep(0.5 * (rank == 0))
busy = time.thread_time()
world.all_reduce(halves)
assert time.thread_time() - busy < 0.15, "a worker spun while it waited"
assert (halves == len(hosts)).all()
world.all_reduce(halves[:3])
assert (halves[:3] == len(hosts) ** 2).all()
shared = {line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line}
world.barrier()
print(json.dumps([list(map(float, totals)), list(shared), traffic]), flush=True)
os._exit(0)
"""


def all_reduce(hosts, prefix=(), length=100_000, encrypts=False, meddle=None, **environment):
    """Checks the collectives on one worker for each of ``hosts``.

    Returns the files in /dev/shm, and the most bytes that one host sent to the others.
    """
    with contextlib.ExitStack() as stack:
        server = ControlServer("127.0.0.1", "127.0.0.1", None, len(hosts), 60, encrypts)
        stack.callback(server.close)
        workers, shared, traffic = [], set(), Counter()
        for rank in range(len(hosts)):
            worker = subprocess.Popen(
                [*prefix, sys.executable, "-c", WORKER],
                env=fresh_environment(**environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            worker.stdin.write(pickle.dumps((server.coordinator, rank, hosts)))
            worker.stdin.flush()
            workers.append(worker)
        for event in iter(lambda: server.events.get(timeout=60), None):
            if meddle and isinstance(event.message, Listening):
                meddle(server.coordinator, event.message, stack)
            is_bootstrap = isinstance(event.message, Hello | Listening)
            if is_bootstrap and server.introduce(event.rank, event.message):
                break
        # The period is prime, so that no two chunks are alike.
        pattern = (np.arange(length) % 1021 + 1).astype(np.float32)
        server.send(0, InitialState(b"", None, {"pattern": pattern}, {}, {}, {}))
        for host, worker in zip(hosts, workers, strict=True):
            output = worker.communicate(timeout=60)[0].decode()
            assert worker.returncode == 0, output
            totals, files, sent = json.loads(output)
            assert totals == [sum(range(len(hosts) + 1))]
            traffic[host] += sent
            shared.update(files)
        return shared, max(traffic.values())


@contextlib.contextmanager
def small_shared_memory(megabytes):
    """Yields the command that runs another where /dev/shm is that small."""
    mount = f"mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && echo && exec cat"
    command = ["unshare", "--mount", "sh", "-c", mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this host does not allow a private mount")
        yield ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", "--"]


@pytest.mark.parametrize(("hosts", "encrypts"), [("ab", False), ("abacb", False), ("abca", True)])
def test_buffers_of_several_chunks(hosts, encrypts):
    all_reduce(hosts, length=3 * mpi._CHUNK_BYTES // 4 + 1001, encrypts=encrypts)


def test_a_hosts_traffic_grows_neither_with_its_workers_nor_much_with_the_hosts():
    two, four_workers, eight = (all_reduce(hosts)[1] for hosts in ("ab", "aabb", "abcdefgh"))
    assert two > 2 * 400_000
    assert four_workers < 1.1 * two
    assert eight < 1.8 * two


@pytest.mark.parametrize("encrypts", [False, True])
def test_a_caller_without_the_secret_gets_nothing_from_a_worker(encrypts):
    def meddle(launch, worker, stack):
        for junk in (b"", b"GET / HTTP/1.0\r\n\r\n" * 9):
            strangers.append(socket.create_connection((worker.address, worker.port), 60))
            strangers[-1].sendall(junk)
        guess = replace(launch, host=worker.address, port=worker.port, secret=bytes(32))
        refusals.append(
            stack.enter_context(ThreadPoolExecutor()).submit(connect, guess, Role.PEER, 1)
        )

    strangers, refusals = [], []
    all_reduce("ab", encrypts=encrypts, meddle=meddle)
    assert [isinstance(each.exception(), ConnectionError) for each in refusals] == [True, True]
    for stranger in strangers:
        with stranger, contextlib.suppress(ConnectionError):
            assert len(stranger.recv(1000)) <= 32  # the challenge, which is random
            assert stranger.recv(1000) == b""


def test_two_launches_share_no_file():
    (first, _), (second, _) = all_reduce("aa"), all_reduce("aa")
    assert first
    assert not first & second


def test_the_variables_of_another_launcher_are_ignored():
    inherited = {"PMIX_NAMESPACE": "slurm.pmix.7.0", "PMIX_RANK": "3", "PMI_SPAWNED": "1"}
    all_reduce("aa", **inherited, PMI_VERSION="2", PMI_SUBVERSION="0")


@pytest.mark.skipif(os.geteuid() != 0, reason="a private mount needs root")
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_small_dev_shm_is_enough(hosts):
    with small_shared_memory(16) as prefix:
        assert not [file for file in all_reduce(hosts, prefix)[0] if "ucx" in file]
