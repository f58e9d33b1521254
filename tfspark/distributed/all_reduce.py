"""The buffer that a step all-reduces, and three ways to sum it over the workers."""

import numpy as np
from ml_dtypes import bfloat16

from tfspark.distributed.aligned import aligned_zeros
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.shared_memory import SharedBuffers, share_segments

# A few chunks of this size fit a core's cache, so memory is read once and written once.
CHUNK_BYTES = 256 << 10


class AllReduce:
    """One flat, aligned array that holds ``gradients`` and then ``tail``, sent as messages."""

    def __init__(self, communicator: Communicator, buffer: np.ndarray, gradients: int) -> None:
        self._communicator, self._buffer = communicator, buffer
        self.gradients, self.tail = buffer[:gradients], buffer[gradients:]

    def all_reduce(self) -> float:
        """Sum both parts over the workers, in place, and return the gradients' squared norm."""
        self._communicator.all_reduce(self._buffer)
        return squared_norm(self.gradients)


class Bf16AllReduce(AllReduce):
    """Sends the gradients as bfloat16, and the tail at full precision."""

    def all_reduce(self) -> float:
        halved = self.gradients.astype(bfloat16)
        self._communicator.all_reduce(halved)
        self.gradients[:] = halved
        self._communicator.all_reduce(self.tail)
        return squared_norm(self.gradients)


class SharedMemoryAllReduce(AllReduce):
    """For workers on one host. Each sums one segment of all the buffers, in place.

    MPI would copy every number into a message and out again, which takes twice as long.
    """

    def __init__(self, communicator: Communicator, shared: SharedBuffers, gradients: int) -> None:
        buffer, start, segments = shared
        super().__init__(communicator, buffer, gradients)
        own = segments[communicator.rank]
        others = [segment for segment in segments if segment is not own]
        own_gradients = own[: max(gradients - start, 0)]
        length = CHUNK_BYTES // own.itemsize
        spans = (slice(first, first + length) for first in range(0, len(own), length))
        self._chunks = [
            (own[span], own_gradients[span], [other[span] for other in others]) for span in spans
        ]
        self._total = np.zeros(1)

    def all_reduce(self) -> float:
        self._communicator.barrier()
        squares = 0.0
        for own, gradients, others in self._chunks:
            for other in others:
                own += other
            squares += squared_norm(gradients)
            for other in others:
                other[:] = own
        self._total[0] = squares
        self._communicator.all_reduce(self._total)  # also waits until every segment is written
        return float(self._total[0])


def make_all_reduce(
    communicator: Communicator, gradients: int, tail: int, dtype: np.dtype, compress: bool
) -> AllReduce:
    """``gradients`` and ``tail`` are numbers of elements. All workers must call this together."""
    if compress:
        return Bf16AllReduce(communicator, aligned_zeros(gradients + tail, dtype), gradients)
    if (shared := share_segments(communicator, gradients + tail, dtype)) is not None:
        return SharedMemoryAllReduce(communicator, shared, gradients)
    return AllReduce(communicator, aligned_zeros(gradients + tail, dtype), gradients)


def squared_norm(numbers: np.ndarray) -> float:
    return float(np.vdot(numbers, numbers))
