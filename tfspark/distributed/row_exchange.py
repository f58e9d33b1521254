"""Carries a varying number of rows of several arrays between the workers, as one message each."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike

from tfspark.distributed.aligned import aligned_empty
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.shared_memory import share_one

_SLOT_BYTES = 4 << 20
_ALIGNED_BYTES = 64 << 10  # TensorFlow copies a smaller array faster than it can be aligned


class RowExchange:
    """``kinds`` has each array's type and the shape of its rows. All workers make each call.

    Workers on one host leave their messages in slots of shared memory, unless one is too large. A
    worker has two slots in turn, since a slower worker may still be reading its last message.
    """

    def __init__(
        self, communicator: Communicator, kinds: Sequence[tuple[DTypeLike, tuple[int, ...]]]
    ) -> None:
        self._communicator, self._kinds = communicator, kinds
        self._widths = [math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in kinds]
        slots = share_one(communicator, 2 * communicator.size * _SLOT_BYTES, np.dtype(np.uint8))
        self._slots = [] if slots is None else np.split(slots, 2)

    def post(self, arrays: Sequence[np.ndarray], counts: Sequence[Sequence[int]]) -> None:
        """Offer ``counts[array][receiver]`` rows, which lie in the order of their receivers.

        With one count for each array, every worker receives all of its rows.
        """
        parts, size = [], 0
        for array, own, width in zip(arrays, counts, self._widths, strict=True):
            octets, end = array.ravel().view(np.uint8), 0
            parts.append([octets[end : (end := end + count * width)] for count in own])
            size += end
        self._slots.reverse()
        start = self._communicator.rank * _SLOT_BYTES
        slot = self._slots[0][start : start + size] if self._slots and size <= _SLOT_BYTES else None
        by_receiver = [part for own in zip(*parts, strict=True) for part in own]
        self._message = np.concatenate(by_receiver, out=slot)

    def collect(self, counts: np.ndarray, has_met: bool = True) -> list[np.ndarray]:
        """Return this worker's rows of each array, in the order of their senders.

        ``counts[sender, array, receiver]`` is what all have posted. ``has_met`` says that a
        collective has run since, as one that spreads those counts does.
        """
        communicator, is_for_all = self._communicator, counts.shape[2] == 1
        receiver, lengths = 0 if is_for_all else communicator.rank, np.matmul(self._widths, counts)
        sent = lengths.tolist()
        if self._slots and max(map(sum, sent)) <= _SLOT_BYTES:
            if not has_met:
                communicator.barrier()
            source = self._slots[0]
            starts = [n * _SLOT_BYTES + sum(own[:receiver]) for n, own in enumerate(sent)]
        else:
            if is_for_all:
                source = communicator.all_gather(self._message, lengths[:, 0])
            else:
                source = communicator.all_to_all(self._message, lengths)
            starts = list(accumulate((own[receiver] for own in sent[:-1]), initial=0))
        received, by_array = [], counts[:, :, receiver].T.tolist()
        for (dtype, shape), width, own in zip(self._kinds, self._widths, by_array, strict=True):
            ends = [start + count * width for start, count in zip(starts, own, strict=True)]
            parts = [source[start:end] for start, end in zip(starts, ends, strict=True)]
            starts, size = ends, sum(own) * width
            joined = aligned_empty(size, np.uint8) if size > _ALIGNED_BYTES else None
            received.append(
                np.ndarray((sum(own), *shape), dtype, np.concatenate(parts, out=joined))
            )
        return received
