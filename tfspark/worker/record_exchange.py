"""Brings each worker its rows of a batch whose records any worker may hold."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from tfspark.data.blocks import Block
from tfspark.data.column import Column
from tfspark.data.sampler import BatchSampler
from tfspark.data.shard_files import Shard
from tfspark.distributed.communicator import Communicator


class RecordExchange:
    """The shard's records were dealt by ``sampler``, which does not shuffle."""

    def __init__(self, shard: Shard, sampler: BatchSampler, communicator: Communicator) -> None:
        self._shard, self._sampler, self._communicator = shard, sampler, communicator
        self._rows = np.concatenate([rows for _, rows in shard.epoch(0)])  # by increasing position
        owners = sampler.owners(np.arange(sampler.batch_size))
        self._columns = np.flatnonzero(owners == communicator.rank)

    def own(self, batch_rows: int) -> np.ndarray:
        """This worker's places in a batch."""
        return self._columns[self._columns < batch_rows]

    def fetch(self, positions: np.ndarray) -> tuple[list[Column], np.ndarray]:
        """Return columns, and the rows that are this worker's ``own``. All workers call this."""
        communicator, sampler, columns = self._communicator, self._sampler, self._shard.columns
        holders, takers = sampler.owners(positions), sampler.owners(np.arange(len(positions)))
        is_held = holders == communicator.rank
        row, column = np.divmod(positions[is_held], sampler.batch_size)
        held = self._rows[row * len(self._columns) + np.searchsorted(self._columns, column)]
        if communicator.size == 1:
            return list(columns), held
        sent = [self._message(held[takers[is_held] == n]) for n in range(communicator.size)]
        one_each = np.ones(communicator.size, np.int64)
        lengths = communicator.all_gather(np.array([list(map(len, sent))]), one_each)
        received = communicator.all_to_all(np.concatenate(sent), lengths)
        if not len(received):
            return list(columns), held[:0]
        specs = [each.spec for each in columns]
        messages = np.split(received, np.cumsum(lengths[:-1, communicator.rank]))
        parts = [Block.from_ipc(specs, each).batch.columns for each in messages if len(each)]
        joined = Block.of(specs, list(map(pa.concat_arrays, zip(*parts, strict=True))))
        by_holder = np.argsort(holders[takers == communicator.rank], kind="stable")
        return list(joined.columns), np.argsort(by_holder)

    def _message(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty(0, np.uint8)
        columns = self._shard.columns
        block = Block.of([each.spec for each in columns], [each.to_arrow(rows) for each in columns])
        return np.frombuffer(block.batch.serialize(), np.uint8)
