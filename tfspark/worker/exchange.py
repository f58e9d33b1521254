"""Adds up the workers' gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ml_dtypes import bfloat16

from tfspark.errors import ClusterError
from tfspark.optim.clipping import Clipping
from tfspark.program.spec import DenseGradient, Program, SparseGradient
from tfspark.worker.aligned import ALIGNMENT
from tfspark.worker.group import Group
from tfspark.worker.summing import make_sum

LOSS, WEIGHT, STOP = range(3)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_UNWRITTEN = b"\x5a\xa5\xff\x7f\x5a\xa5\xff\x7f"  # as floats of either size, NaNs that no op makes


class Exchange:
    """One flat buffer holds all that a step all-reduces; sparse gradients travel as rows.

    The buffer is the dense gradients, then ``header`` (LOSS, WEIGHT, STOP), ``state_change`` and
    ``tallies``. With ``compress``, the gradients travel as bfloat16, and the rest as it is.

    A run of the graph is fed ``make_room()`` as ``outlets``, has ``deliveries`` among its targets,
    and hands its ``fetches`` to ``add``.
    """

    def __init__(self, program: Program, group: Group, compress: bool) -> None:
        self._group = group
        self._compress = compress and group.size > 1
        dense = [each for each in program.gradients if isinstance(each, DenseGradient)]
        self._sparse = [each for each in program.gradients if isinstance(each, SparseGradient)]
        self.outlets = [gradient.outlet for gradient in dense]
        self.deliveries = [gradient.deliver for gradient in dense]
        self.feeds = [gradient.feed for gradient in dense]
        self.fetches: list[str] = []
        for gradient in self._sparse:
            self.fetches += [gradient.fetch_ids, gradient.fetch]
            self.feeds += [gradient.feed_ids, gradient.feed]

        dtype = np.dtype(program.dtype)
        unit = ALIGNMENT // dtype.itemsize
        starts = np.cumsum([0, *(-(-gradient.size // unit) * unit for gradient in dense)])
        tallies = program.epoch_tallies.tallies.size if program.epoch_tallies else 0
        tail = 3 + program.state_size + tallies
        self._sum = make_sum(group, int(starts[-1]), tail, dtype, compress)
        self._flat = self._sum.gradients
        parts = np.split(self._sum.tail, [3, 3 + program.state_size])
        self.header, self.state_change, self.tallies = parts
        self._dense = [
            self._flat[start : start + gradient.size].reshape(gradient.shape)
            for gradient, start in zip(dense, starts, strict=False)
        ]
        self._outlets = [gradient.reshape(1, gradient.size) for gradient in self._dense]
        self._first = self._flat[:1].view(np.uint8).data
        self._unwritten = _UNWRITTEN[: len(self._first)]
        self._weight = 0.0  # by which the gradients in the buffer count
        self._earlier: np.ndarray | None = None  # the weighted sum of this step's earlier runs
        self._squares = 0.0
        self._parts: list[list[tuple[np.ndarray, np.ndarray]]] = []
        self._rows: list[tuple[np.ndarray, np.ndarray]] = []

    def begin(self) -> None:
        self._weight, self._earlier = 0.0, None
        self.header[:] = self.tallies[:] = 0
        self._parts = [[] for _ in self._sparse]

    def make_room(self) -> list[np.ndarray]:
        self._set_aside()
        self._first[:] = self._unwritten
        return self._outlets

    def add(self, fetched: Sequence[np.ndarray], weight: float) -> None:
        """Count the gradients of the run just made, times ``weight``."""
        if self._unwritten and self._first == self._unwritten:
            raise ClusterError(
                "TensorFlow wrote the gradients into a copy of the array that it was fed; "
                "drop session_config, or use a version that tfspark's README lists"
            )
        self._weight = weight
        for parts, ids, rows in zip(self._parts, fetched[::2], fetched[1::2], strict=True):
            parts.append((ids, rows * weight))

    def all_reduce(self) -> None:
        if self._earlier is not None or not self._weight:
            self._set_aside()
            self._flat[:] = 0 if self._earlier is None else self._earlier
            self._weight, self._earlier = 1.0, None
        with np.errstate(all="ignore"):
            self._squares = self._sum.add_up(self._weight)
        self._rows = []
        for gradient, parts in zip(self._sparse, self._parts, strict=True):
            none = np.empty(0, np.int64), np.empty((0, *gradient.shape[1:]), self._flat.dtype)
            ids, rows = map(np.concatenate, zip(none, *parts, strict=True))
            ids = self._group.gather(ids)
            rows = self._group.gather(rows.astype(bfloat16) if self._compress else rows)
            self._rows.append((ids, rows.astype(self._flat.dtype, copy=False)))

    def scale(self, factor: float) -> None:
        self._squares *= factor * factor
        for gradient in (self._flat, *(rows for _, rows in self._rows)):
            gradient *= factor

    def is_finite(self) -> bool:
        # The squares can overflow, so only their "yes" is final.
        is_dense_finite = self._squares < _FLOAT32_MAX or np.isfinite(self._flat).all()
        return bool(is_dense_finite) and all(np.isfinite(rows).all() for _, rows in self._rows)

    def clip(self, clipping: Clipping) -> None:
        # Workers may have sent the same row, and only its sum can be clipped.
        for index, (gradient, (ids, rows)) in enumerate(zip(self._sparse, self._rows, strict=True)):
            distinct = np.unique(ids) if clipping.keeps_zeros else np.arange(gradient.shape[0])
            sums = np.zeros((len(distinct), *rows.shape[1:]), rows.dtype)
            np.add.at(sums, np.searchsorted(distinct, ids), rows)
            self._rows[index] = distinct, sums
        clipping.apply([*self._dense, *(rows for _, rows in self._rows)])

    def totals(self) -> list[np.ndarray]:
        """The whole batch's gradients, for ``feeds``. A sparse one may list a row twice."""
        return self._dense + [array for pair in self._rows for array in pair]

    def _set_aside(self) -> None:
        if self._weight:
            weighted, self._weight = self._flat * self._weight, 0.0
            if self._earlier is not None:
                weighted += self._earlier
            self._earlier = weighted
