"""Gives the rows of split tables' gradients to their owners, in two collectives for all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfspark.compiler.step_spec import GradientSpec
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.row_routing import Channel, RowRouter, owned_rows
from tfspark.distributed.sparse_rows import SparseRows
from tfspark.distributed.sum_buffer import squared_norm


class RoutedRows(SparseRows):
    """A step calls ``begin``, ``add`` and ``route``. The ids then count this worker's own rows."""

    def __init__(
        self,
        gradients: Sequence[GradientSpec],
        dtype: np.dtype,
        communicator: Communicator,
        compress: bool,
    ) -> None:
        super().__init__(gradients, dtype, communicator, compress)
        self._gradients, self._channels = [], list[Channel]()
        for each in gradients:
            (rows, *row), stack = each.shape, each.stack or 0
            own = owned_rows(stack, rows, communicator.rank, communicator.size)
            self._gradients.append(replace(each, shape=(len(own), *row)))
            shape = (rows, *[2] * each.has_squares, *row)
            self._channels.append(Channel(stack, shape, np.dtype(self._sent)))
        self._router = RowRouter(communicator, self._channels) if gradients else None

    def route(self) -> float:
        """Return the squared norm of the rows that have come."""
        self._is_summed = False
        if self._router is None:
            return 0.0
        pairs = [
            own[0] if own else (np.empty(0, np.int64), np.empty((0, *channel.shape[1:])))
            for own, channel in zip(self._own, self._channels, strict=True)
        ]
        sent = [rows.astype(self._sent, copy=False) for _, rows in pairs]
        for ids, rows in zip(*self._router.send([ids for ids, _ in pairs], sent), strict=True):
            self._totals += ids, rows.astype(self._dtype, copy=False)
        return sum(map(squared_norm, self._totals[1::2]))

    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for rows in self._totals[1::2])

    def summed(self, keeps_zeros: bool) -> list[np.ndarray]:
        self._is_summed = True
        for place in self._with_squares():
            self._totals[place] = self._totals[place][:, 0]
        return super().summed(keeps_zeros)

    def totals(self) -> dict[str, np.ndarray]:
        """After clipping, each id has one row, so its sum of squares is that row's square."""
        for place in self._with_squares() if self._is_summed else ():
            self._totals[place] = np.stack([self._totals[place], self._totals[place] ** 2], axis=1)
        return super().totals()

    def _with_squares(self) -> list[int]:
        return [2 * number + 1 for number, each in enumerate(self._gradients) if each.has_squares]
