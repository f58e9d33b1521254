"""The collectives between hosts, over one connection for each pair of them."""

from __future__ import annotations

import select
import socket
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tfspark.distributed.communicator import CollectiveError
from tfspark.distributed.even_shares import Piece, even_shares

#: For each host, some contiguous arrays.
Parts: TypeAlias = Sequence[Sequence[np.ndarray]]

# So much fits any socket's buffer, so it can be sent to a host that is not yet listening.
_EAGER_BYTES = 16 << 10
_CHUNK_BYTES = 4 << 20  # of what is received before it is added, so that it stays in cache
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class HostMesh:
    """Each host sums its own share of a buffer, so its traffic does not grow with the hosts.

    Every host adds in the same order, so all get the same bits.
    """

    def __init__(self, links: Sequence[socket.socket | None]) -> None:
        self.host, self.size = links.index(None), len(links)
        # Each host begins with the next one, so that they do not all send to the same.
        order = ((self.host + step) % self.size for step in range(1, self.size))
        self._links = {host: link for host in order if (link := links[host]) is not None}

    def all_reduce(self, flat: np.ndarray) -> None:
        if flat.nbytes * len(self._links) > _EAGER_BYTES:  # a small one goes whole, in one round
            shares = [[share] for share in np.array_split(flat, self.size)]
            self.reduce_scatter(shares)
            return self._gather(shares)
        everyone = np.empty((self.size, len(flat)), flat.dtype)
        everyone[self.host] = flat
        self._gather(everyone[:, None])
        with np.errstate(all="ignore"):
            np.sum(everyone, axis=0, dtype=flat.dtype, out=flat)

    def reduce_scatter(self, parts: Parts) -> None:
        """Replace this host's parts by their sums over the hosts."""
        self._meet_before(parts)
        if (shares := even_shares(parts)) is None:
            return self._sum(parts)
        self._sum([[piece.array for piece in share] for share in shares])
        lent, borrowed = self._loans(shares)
        self._exchange(borrowed, lent)

    def _sum(self, parts: Parts) -> None:
        dtype = parts[0][0].dtype
        length = max(1, _CHUNK_BYTES // dtype.itemsize // len(self._links))
        chunks = [
            [part[at : at + length] for part in own for at in range(0, len(part), length)]
            for own in parts
        ]
        received = np.empty((self.size, min(length, max(map(len, parts[self.host])))), dtype)
        for number in range(max(map(len, chunks))):
            sent = [own[number : number + 1] for own in chunks]
            totals = sent[self.host]
            taken = [[row[: len(total)] for total in totals] for row in received]
            self._exchange(sent, taken)
            with np.errstate(all="ignore"):
                for host in self._links if totals else ():
                    totals[0] += taken[host][0]

    def all_gather(self, parts: Parts) -> None:
        """Fill every other host's parts with its own."""
        self._meet_before(parts)
        if (shares := even_shares(parts)) is None:
            return self._gather(parts)
        self._exchange(*self._loans(shares))
        own = shares[self.host]
        self._exchange(
            [[array for owner, array in own if owner != host] for host in range(self.size)],
            [[array for owner, array in share if owner != self.host] for share in shares],
        )

    def all_to_all(self, sent: Parts, taken: Parts, most_bytes: int) -> None:
        """Fill ``taken`` with what each host sends here. None sends more than ``most_bytes``."""
        if most_bytes > _EAGER_BYTES:
            self._meet()
        for source, target in zip(sent[self.host], taken[self.host], strict=True):
            target[:] = source
        self._exchange(sent, taken)

    def broadcast(self, flat: np.ndarray) -> None:
        """Fill the array with host 0's. The others pass its shares on, which spares its link."""
        self._meet()
        nothing: list[list[np.ndarray]] = [[] for _ in range(self.size)]
        shares = [[], *([share] for share in np.array_split(flat, self.size - 1))]
        if self.host == 0:
            return self._exchange(shares, nothing)
        self._exchange(nothing, [shares[self.host], *nothing[1:]])
        self._exchange([[], *[shares[self.host]] * (self.size - 1)], shares)

    def _loans(self, shares: Sequence[Sequence[Piece]]) -> tuple[Parts, Parts]:
        """What each host handles for this one, and what this one handles for each."""
        own = shares[self.host]
        return (
            [[array for owner, array in share if owner == self.host] for share in shares],
            [[array for owner, array in own if owner == host] for host in range(self.size)],
        )

    def _meet_before(self, parts: Parts) -> None:
        if any(sum(part.nbytes for part in own) > _EAGER_BYTES for own in parts):
            self._meet()

    def _meet(self) -> None:
        """Wait for a late host. The kernel would take a link that stays full for a dead one."""
        self._gather(np.zeros((self.size, 1, 1), np.uint8))

    def _gather(self, parts: Parts | np.ndarray) -> None:
        self._exchange([parts[self.host]] * self.size, parts)

    def _exchange(self, sent: Parts | np.ndarray, taken: Parts | np.ndarray) -> None:
        """Send to all other hosts and receive from them, asleep whenever no link can move."""
        transfers = {
            link.fileno(): (link, _octets(sent[host]), _octets(taken[host]))
            for host, link in self._links.items()
        }
        ready, poller = list(transfers), select.poll()
        try:
            while True:
                for number in ready:
                    link, unsent, unfilled = transfers[number]
                    _move(unsent, link.send)
                    _move(unfilled, link.recv_into)
                    events = select.POLLOUT * bool(unsent) | select.POLLIN * bool(unfilled)
                    poller.register(number, events)
                    if not events:
                        poller.unregister(number)
                        del transfers[number]
                if not transfers:
                    return
                ready = [number for number, _ in poller.poll()]
        except OSError as error:
            raise CollectiveError(error.strerror or str(error)) from None


def _octets(arrays: Sequence[np.ndarray]) -> deque[memoryview]:
    return deque(array.reshape(-1).view(np.uint8).data for array in arrays if array.size)


def _move(buffers: deque[memoryview], transfer: Callable[[memoryview], int]) -> None:
    """Transfer as much as can be without waiting, and leave the rest in ``buffers``."""
    try:
        while buffers:
            if not (count := transfer(buffers[0])):
                raise ConnectionError("the connection was closed")
            if len(rest := buffers.popleft()[count:]):
                buffers.appendleft(rest)
    except _WOULD_BLOCK:
        pass
