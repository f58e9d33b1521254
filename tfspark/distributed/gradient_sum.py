"""Runs a ``GradientExchange``: sums the gradients over the workers, checks them, and clips them."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice

import numpy as np

from tfspark.compiler.partitioner.spec import AllReduce
from tfspark.compiler.step_spec import GradientExchange
from tfspark.distributed.collectives import Collectives
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.sparse_rows import SparseRows
from tfspark.distributed.sum_buffer import ShardLayout, SumBuffer, squared_norm
from tfspark.optim.clipping import Clipping

_LOSS, _SQUARES, _FLAGS = 0, 1, slice(2, 4)  # the header's parts, before the numbers of rows
_FLOAT16_MAX, _FLOAT32_MAX = (float(np.finfo(each).max) for each in (np.float16, np.float32))


class NotFiniteStep(Exception):
    """The loss or a gradient is not finite. Every worker raises this in the same step."""


class GradientSum:
    """A step calls ``begin``, ``add`` for each run that counts, and ``finish``.

    One small all-reduce, the header, follows the buckets. It carries the loss, the riders and the
    sparse gradients' sizes, and it ends the other workers' use of this one's buffers.
    """

    def __init__(
        self,
        spec: GradientExchange,
        dtype: np.dtype,
        communicator: Communicator,
        clipping: Clipping,
        compress: bool,
    ) -> None:
        self._spec, self._communicator, self._clipping = spec, communicator, clipping
        self._collectives, self._scalar = Collectives(communicator), dtype.type
        self._buffers, self._totals = list[SumBuffer](), dict[str, np.ndarray]()
        for bucket in spec.buckets:
            layout = ShardLayout([each.shape for each in bucket.gradients], dtype, communicator)
            self._buffers.append(buffer := SumBuffer(layout, communicator, compress))
            totals = buffer.parts if bucket.is_sharded else buffer.arrays
            self._totals |= zip((each.feed for each in bucket.gradients), totals, strict=True)
        self._fetched = [
            (array, gradient.is_whole)
            for bucket, buffer in zip(spec.buckets, self._buffers, strict=True)
            if not bucket.is_sent_early
            for array, gradient in zip(buffer.arrays, bucket.gradients, strict=True)
        ]
        self.routed, end = spec.routed, _FLAGS.stop
        self._rows: dict[SparseRows, slice] = {}  # and where the header has their numbers
        for gradients in filter(None, (spec.sparse, self.routed)):
            rows = SparseRows(gradients, dtype, communicator, compress)
            self._rows[rows] = slice(end, end := end + rows.counts_size)
        self._header = np.zeros(end)
        self._kinds = [AllReduce("Sum", is_always=True), *(each.collective for each in spec.riders)]

    def begin(self, is_split: bool, in_background: bool) -> None:
        """Unless the batch ``is_split``, every worker computes all of it, and worker 0's counts."""
        self._is_split, self._in_background = is_split, in_background
        self._counts = is_split or not self._communicator.rank
        self._is_empty = True
        self._started: dict[int, Future[float]] = {}
        self._header[:] = 0

    def send(self, number: int, *gradients: np.ndarray) -> None:
        """Take a bucket from a run that is under way."""
        for total, gradient in zip(self._buffers[number].arrays, gradients, strict=True):
            total[...] = gradient if self._counts else 0
        if self._in_background:
            self._started[number] = self._communicator.background.start(partial(self._sum, number))

    def add(self, fetched: Sequence[np.ndarray], weight: float = 1) -> None:
        """Add one run's ``fetches``, times ``weight``. A run without weight may have NaN."""
        spec, given = self._spec, iter(fetched)
        weight = self._scalar(weight * self._counts)
        for (total, is_whole), gradient in zip(self._fetched, given, strict=False):
            if is_whole or (self._is_empty and weight == 1):
                total[...] = gradient
            elif self._is_empty:
                total[...] = gradient * weight if weight else 0
            elif weight:
                total += gradient * weight
        self._is_empty = False
        for rows in self._rows:
            rows.add(given, weight, self._counts)
        self._riders = list(islice(given, len(spec.riders)))
        if spec.loss is not None:
            (loss,) = next(given)
            self._header[_LOSS] += loss * weight if weight else 0
        self._scale = 1.0 if spec.loss_scale is None else float(next(given)[0])

    def finish(
        self, flags: Sequence[bool], rows: int, values: dict[str, np.ndarray]
    ) -> tuple[float, list[bool]]:
        """Put the results in ``values``. Return the loss, and any worker's ``flags``."""
        spec, header, riders = self._spec, self._header, self._riders
        self._communicator.background.finish()
        for number in range(len(self._buffers)):
            started = self._started.get(number)
            header[_SQUARES] += started.result() if started else self._sum(number)
        header[_FLAGS] = flags
        for each, counts in self._rows.items():
            header[_SQUARES] += each.post(header[counts])
        if riders:
            own_rows = rows if self._is_split else None
            header, *riders = self._collectives.run(self._kinds, own_rows, [header, *riders])
        else:
            self._communicator.all_reduce(header)
        for each, counts in self._rows.items():
            each.collect(header[counts])
        loss = math.nan if spec.loss is None else float(header[_LOSS])
        if spec.loss is not None and not math.isfinite(loss):
            raise NotFiniteStep(f"the loss is {loss}")
        if not self._is_finite(header[_SQUARES]):
            if not spec.may_overflow:
                raise NotFiniteStep("a gradient is not finite")
        elif (self._clipping.bounds or self._clipping.norm) and not self._overflows():
            self._clip(self._clipping.scaled(self._scale))
        values |= self._totals
        for each in self._rows:
            values |= each.totals()
        values |= zip((each.feed for each in spec.riders), riders, strict=True)
        return loss, list(map(bool, header[_FLAGS]))

    def _sum(self, number: int) -> float:
        bucket, buffer = self._spec.buckets[number], self._buffers[number]
        is_whole = bucket.gradients[0].is_whole
        return squared_norm(buffer.shard) if is_whole else buffer.sum(bucket.is_sharded)

    def _is_finite(self, squares: float) -> bool:
        # A finite norm proves it. The norm can overflow, though, while every gradient is finite.
        if squares < _FLOAT32_MAX:
            return True
        faults = np.array([sum(not np.isfinite(each.shard).all() for each in self._buffers)])
        faults += sum(not each.is_finite() for each in self._rows)
        self._communicator.all_reduce(faults)
        return not faults[0]

    def _overflows(self) -> bool:
        """Whether a loss-scaling optimizer is about to skip the step, which clipping would hide."""
        halves = (each for each in self._spec.gradients if each.is_half and self._spec.may_overflow)
        return any(np.abs(self._totals[each.feed]).max(initial=0) > _FLOAT16_MAX for each in halves)

    def _clip(self, clipping: Clipping) -> None:
        whole, shards = list[np.ndarray](), list[np.ndarray]()
        for rows in self._rows:
            (shards if rows.are_split else whole).extend(rows.summed(clipping.keeps_zeros))
        for bucket, buffer in zip(self._spec.buckets, self._buffers, strict=True):
            if bucket.is_sharded:
                shards += buffer.parts
            else:
                whole += buffer.arrays
        clipping.apply(whole, shards, self._communicator.all_reduce)
