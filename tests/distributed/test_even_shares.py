"""The collectives between hosts whose shares differ, each host a thread."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest

from tfspark.distributed.host_mesh import HostMesh


class Counting(socket.socket):
    sent = 0

    def send(self, content):
        self.sent += (count := super().send(content))
        return count


@pytest.mark.parametrize("seed", range(8))
def test_the_sums_are_right_and_a_host_sends_at_most_two_copies_and_its_share(seed):
    random = np.random.default_rng(seed)
    hosts = int(random.integers(3, 8))
    sizes = [random.choice([0, 1, 7, 30_000, 200_000], random.integers(1, 4)) for _ in range(hosts)]
    sizes[random.integers(hosts)][0] = 500_000
    links = [[None] * hosts for _ in range(hosts)]
    for one, other in combinations(range(hosts), 2):
        pair = [Counting(fileno=end.detach()) for end in socket.socketpair()]
        for end in pair:
            end.setblocking(False)
        links[one][other], links[other][one] = pair
    buffers = random.integers(0, 1000, (hosts, sum(map(sum, sizes))), np.int32)
    expected = buffers.sum(axis=0)

    def exchange(host):
        views = iter(np.split(buffers[host], np.cumsum(np.concatenate(sizes))))
        parts, mesh = [[next(views) for _ in own] for own in sizes], HostMesh(links[host])
        mesh.reduce_scatter(parts)
        for other in set(range(hosts)) - {host}:
            for part in parts[other]:
                part[:] = -1
        mesh.all_gather(parts)

    with ThreadPoolExecutor(hosts) as pool:
        list(pool.map(exchange, range(hosts)))
    assert (buffers == expected).all()
    for own, lengths in zip(links, sizes, strict=True):
        sent = sum(link.sent for link in own if link)
        assert sent < 2 * buffers[0].nbytes + 4 * sum(lengths)
        for link in filter(None, own):
            link.close()
