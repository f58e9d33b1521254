"""The collectives inside a partitioned graph, and the gathering of a whole batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from tfspark.compiler.partitioner.spec import AllGather, Collective
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.sum_buffer import ShardLayout, SumBuffer

_LARGE = 8192  # a sum of so many numbers gets a buffer, which workers on one host share
_REDUCTIONS: dict[str, Any] = {
    "All": np.all,
    "Any": np.any,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
}


class Collectives:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        # Every worker asks for the same buffers in the same order, so all keep the same ones.
        self._buffer = lru_cache(16)(
            lambda shapes, dtype: SumBuffer(ShardLayout(shapes, dtype, communicator), communicator)
        )

    def run(
        self, collectives: Sequence[Collective], rows: int | None, arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Run one collective on each array, which a worker with so many ``rows`` has computed.

        ``rows`` is None if every worker has computed the whole batch.
        """
        results, sums = list(map(np.asarray, arrays)), defaultdict(list)
        for number, (collective, array) in enumerate(zip(collectives, results, strict=True)):
            if isinstance(collective, AllGather):
                if rows is not None:
                    results[number] = _gather_along(self._communicator, array, rows, collective)
            elif rows is None and not collective.is_always:
                continue
            elif collective.op == "Sum":
                sums[_summed_as(array), array.size >= _LARGE].append(number)
            else:
                everyone = gather_records(self._communicator, array[None])
                results[number] = np.asarray(_REDUCTIONS[collective.op](everyone, 0), array.dtype)
        for (dtype, is_large), numbers in sums.items():
            add = self._sum_large if is_large else self._sum_small
            with np.errstate(over="ignore"):  # as a float16 sum may, under loss scaling
                for number, total in zip(
                    numbers, add([results[n] for n in numbers], dtype), strict=True
                ):
                    results[number] = total.astype(results[number].dtype)
        return results

    def _sum_small(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
        flat, start, totals = np.concatenate(parts, axis=None, dtype=dtype), 0, []
        self._communicator.all_reduce(flat)
        for part in parts:
            totals.append(flat[start : (start := start + part.size)].reshape(part.shape))
        return totals

    def _sum_large(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
        buffer = self._buffer(tuple(part.shape for part in parts), dtype)
        for own, part in zip(buffer.arrays, parts, strict=True):
            own[...] = part
        buffer.sum(scatters=False)
        self._communicator.barrier()
        return buffer.arrays


def _summed_as(array: np.ndarray) -> np.dtype:
    """Small sums are widened, so that one message holds all that are floats."""
    if array.dtype.kind in "iuc":
        return array.dtype
    return np.dtype(np.float64 if array.size < _LARGE or array.itemsize == 8 else np.float32)


def gather_records(communicator: Communicator, own: np.ndarray) -> np.ndarray:
    """All workers' rows in the batch's order, in which the workers take turns."""
    if own.dtype == object:
        lengths = communicator.all_gather(
            np.fromiter(map(len, own.flat), np.int64).reshape(own.shape)
        )
        text = communicator.all_gather(np.frombuffer(b"".join(own.flat), np.uint8)).tobytes()
        ends = pairwise(np.cumsum([0, *lengths.flat]).tolist())
        by_rank = np.array([text[start:end] for start, end in ends], object).reshape(lengths.shape)
    else:  # as bytes, since MPI lacks some of TensorFlow's types
        octets = np.ascontiguousarray(own)[..., None].view(np.uint8)
        by_rank = communicator.all_gather(octets).view(own.dtype)[..., 0]
    whole = np.empty_like(by_rank)
    whole[np.argsort(np.arange(len(whole)) % communicator.size, kind="stable")] = by_rank
    return whole


def _gather_along(
    communicator: Communicator, array: np.ndarray, rows: int, along: AllGather
) -> np.ndarray:
    before, size, after = (
        array.shape[: along.axis],
        array.shape[along.axis],
        array.shape[along.axis + 1 :],
    )
    stride = along.stride or size // rows
    outer = size // (rows * stride) if size else 1
    own = np.moveaxis(array.reshape(*before, outer, rows, stride, *after), along.axis + 1, 0)
    whole = gather_records(communicator, own)
    return np.moveaxis(whole, 0, along.axis + 1).reshape(
        *before, outer * len(whole) * stride, *after
    )
