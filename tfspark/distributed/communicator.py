"""The collective operations among the workers of one launch."""

from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from tfspark.distributed import wire
from tfspark.distributed.background import BackgroundExchanges
from tfspark.distributed.messages import Message

AnyMessage = TypeVar("AnyMessage", bound=Message)


class CollectiveError(Exception):
    """A collective failed, usually because another worker has died."""


class Communicator:
    """Every worker must call the same collectives in the same order.

    This base class is the group of one worker. ``bootstrap.create_communicator`` picks the class.
    """

    rank = 0
    size = 1
    is_one_host = True

    @cached_property
    def background(self) -> BackgroundExchanges:
        """A subclass calls ``background.finish()`` at the start of each collective."""
        return BackgroundExchanges()

    def barrier(self) -> None:
        """Return once every worker has called this."""

    def all_reduce(self, buffer: np.ndarray) -> None:
        """Replace ``buffer``, on every worker, by the sum of all workers' buffers."""

    def all_gather(self, array: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        """All workers' arrays, concatenated along the first axis in the order of their ranks.

        If all workers know the arrays' ``lengths``, passing them saves a round of messages.
        """
        return array

    def all_to_all(self, array: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Send each worker its part of a flat array, and return the parts that were sent here.

        ``lengths[sender, receiver]`` is the same on all workers. Parts lie in the order of ranks.
        """
        parts = np.split(self.all_gather(array), np.cumsum(lengths)[:-1])
        return np.concatenate(parts[self.rank :: self.size])

    def reduce_scatter(self, rows: np.ndarray) -> None:
        """Replace ``rows[rank]`` by its sum over the workers. The other rows become undefined."""
        self.all_reduce(rows)

    def all_gather_rows(self, rows: np.ndarray) -> None:
        """Replace each of ``rows`` by that of the worker whose rank is its index."""
        rows[:] = self.all_gather(rows[self.rank, None])

    def reduce_to_first(self, buffer: np.ndarray) -> None:
        """Replace worker 0's ``buffer`` by the sum of all. The others' become undefined."""
        self.all_reduce(buffer)

    def copy_from_first(self, array: np.ndarray) -> None:
        """Fill ``array`` with worker 0's."""

    def broadcast(self, message: AnyMessage | None) -> AnyMessage:
        """Worker 0's message. The other workers pass None."""
        if message is None:
            return cast(AnyMessage, wire.read(self.copy_from_first))
        if self.size > 1:
            wire.write(message, self.copy_from_first)
        return message
