"""Turns a worker's rows of one batch into the feeds of the runs that cover them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfspark.data.filling import micro_batches
from tfspark.data.spool import Shard


class Feed(NamedTuple):
    arrays: list[np.ndarray]
    real: int  # rows from the front that are records
    size: int  # rows in all; the rest repeat the real ones


class Feeder:
    def __init__(
        self,
        shard: Shard,
        inputs: Mapping[int, str],
        constants: Mapping[str, np.ndarray],
        fill_sizes: Mapping[int, int],
    ) -> None:
        self.shard = shard
        self.names = [*inputs.values(), *constants]
        self._columns = [shard.columns[number] for number in inputs]
        self._constants = list(constants.values())
        self._fill_sizes = fill_sizes

    def feeds(self, rows: np.ndarray) -> Iterator[Feed]:
        for fed, real in micro_batches(rows, self._fill_sizes):
            arrays = [column.batch(fed) for column in self._columns]
            yield Feed(arrays + self._constants, real, len(fed))
