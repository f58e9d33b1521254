"""Flat buffers of arrays, which the workers sum or gather by shards."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
from ml_dtypes import bfloat16

from tfspark.distributed.aligned import ALIGNMENT, aligned_zeros
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.shared_memory import share_one, share_segments

# A few chunks of this size fit a core's cache, so memory is read once and written once.
_CHUNK_BYTES = 256 << 10


class ShardLayout:
    """Lays variables end to end in a flat buffer, of which each worker owns an equal shard.

    A worker's shard may hold all of a variable, a part of it, or none of it.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], dtype: np.dtype, communicator: Communicator
    ) -> None:
        self.dtype, self._shapes = dtype, shapes
        unit, page = ALIGNMENT // dtype.itemsize, mmap.PAGESIZE // dtype.itemsize
        sizes = list(map(math.prod, shapes))
        *starts, total = np.cumsum([0, *(-(-size // unit) * unit for size in sizes)]).tolist()
        self._spans = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]
        each = -(-max(total, 1) // (communicator.size * page)) * page
        self.length = each * communicator.size
        self.shard = slice(communicator.rank * each, (communicator.rank + 1) * each)
        #: For each variable, the range of its flattened elements that this worker owns.
        self.owned = [
            slice(*(min(max(end - at, 0), size) for end in (self.shard.start, self.shard.stop)))
            for at, size in zip(starts, sizes, strict=True)
        ]

    def whole(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of the variables in such a buffer."""
        pairs = zip(self._spans, self._shapes, strict=True)
        return [flat[span].reshape(shape) for span, shape in pairs]

    def parts(self, flat: np.ndarray) -> list[np.ndarray]:
        """Flat views of this worker's parts of them."""
        return [flat[span][own] for span, own in zip(self._spans, self.owned, strict=True)]


class SumBuffer:
    """A worker fills ``arrays``, and calls ``sum``. All workers must create this together.

    Workers on one host map each other's buffers, and each sums one shard of them in place. MPI
    would copy every number into a message and out again, which takes twice as long. With
    ``compress``, what travels between hosts is bfloat16.
    """

    def __init__(
        self, layout: ShardLayout, communicator: Communicator, compress: bool = False
    ) -> None:
        self._communicator = communicator
        self._compress = compress and not communicator.is_one_host
        shared = share_segments(communicator, layout.length, layout.dtype)
        self._flat = aligned_zeros(layout.length, layout.dtype) if shared is None else shared.own
        self._layout, self.shard = layout, self._flat[layout.shard]
        self.arrays, self.parts = layout.whole(self._flat), layout.parts(self._flat)
        self._chunks = None
        if shared is not None:
            others = [each for n, each in enumerate(shared.segments) if n != communicator.rank]
            length = _CHUNK_BYTES // self._flat.itemsize
            spans = (slice(first, first + length) for first in range(0, len(self.shard), length))
            self._chunks = [(self.shard[span], [each[span] for each in others]) for span in spans]

    def sum(self, scatters: bool) -> float:
        """Sum all of ``arrays`` or, if it ``scatters``, only ``parts``.

        Returns the squared norm of ``shard``. Other workers may still be using this buffer, so a
        collective must precede the next use.
        """
        if self._chunks is None:
            self._sum_by_messages(scatters)
            return squared_norm(self.shard)
        self._communicator.barrier()
        squares = 0.0
        for own, others in self._chunks:
            for other in others:
                own += other
            squares += squared_norm(own)
            for other in () if scatters else others:
                other[:] = own
        return squares

    def _sum_by_messages(self, scatters: bool) -> None:
        sent = self._flat.astype(bfloat16) if self._compress else self._flat
        if scatters:
            self._communicator.reduce_scatter(sent.reshape(self._communicator.size, -1))
        else:
            self._communicator.all_reduce(sent)
        if self._compress:
            summed = self._layout.shard if scatters else slice(None)
            self._flat[summed] = sent[summed]


def gather_buffer(layout: ShardLayout, communicator: Communicator) -> tuple[np.ndarray, bool]:
    """A buffer of which each worker writes its shard, and whether all workers see the same one."""
    shared = share_one(communicator, layout.length, layout.dtype)
    return (aligned_zeros(layout.length, layout.dtype), False) if shared is None else (shared, True)


def squared_norm(numbers: np.ndarray) -> float:
    return float(np.vdot(numbers, numbers))
