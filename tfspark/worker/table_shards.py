"""A worker's rows of the split tables. They come from the driver and go back to it in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from tfspark.compiler.step_spec import GradientSpec
from tfspark.compiler.table_specs import ShardSpec, SplitTables
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import ChangedRows, Rows, RowsKept, RowsSent, RowsWanted
from tfspark.distributed.row_routing import owned_rows
from tfspark.graph.session import Run
from tfspark.worker.failures import NotFinite

_CHUNK_BYTES = 2 << 20
_CHUNKS_AHEAD = 4  # so many are asked for at a time, which hides the way to the driver and back


class TableShards:
    """``make_run`` takes feeds, fetches and targets. All workers call each method together."""

    def __init__(
        self,
        tables: SplitTables,
        make_run: Callable[..., Run],
        communicator: Communicator,
        driver: DriverClient,
    ) -> None:
        self._shards, self._communicator, self._driver = tables.shards, communicator, driver
        self._make_run, self._snapshots = cache(make_run), 0
        rank, workers = communicator.rank, communicator.size
        stacks = (
            owned_rows(n, each.shape[0], rank, workers) for n, each in enumerate(tables.stacks)
        )
        self._is_changed = [np.zeros(len(rows), bool) for rows in stacks]
        for shard in self._shards:
            if not shard.place.first:
                whole, rows = shard.whole, len(self._is_changed[shard.place.stack])
                first = np.full((1, *whole.shape[1:]), whole.initial or 0, whole.dtype)
                copies = np.array([rows, *first.shape[:1] * (first.ndim - 1)], np.int64)
                make_run((shard.ids, shard.feed), (), (shard.allocate,))(copies, first)
            self._load(shard)

    def reload(self, names: Collection[str]) -> None:
        """Take the variables that the driver's callbacks have changed."""
        for shard in self._shards:
            if shard.whole.name in names:
                self._load(shard)
                for _, held in self._chunks(shard):
                    self._is_changed[shard.place.stack][held] = True

    def note_updates(self, routed: Sequence[GradientSpec], fed: Mapping[str, np.ndarray]) -> None:
        for gradient in routed:
            self._is_changed[gradient.stack or 0][fed[gradient.feed_ids or ""]] = True

    def send_changes(self) -> None:
        """Send the driver this worker's part of a snapshot."""
        if not self._shards:
            return
        faults = np.zeros(len(self._shards), np.int64)
        for number, shard in enumerate(self._shards):
            name = shard.whole.name
            chunks = self._read(shard, shard.is_updated_whole) if shard.whole.changes else ()
            for ids, rows in chunks:
                faults[number] |= shard.is_trained and not np.isfinite(rows).all()
                self._driver.send(ChangedRows(self._snapshots, name, ids, rows))
        self._snapshots += 1
        self._driver.send(RowsSent())
        self._driver.receive(RowsKept)
        self._communicator.all_reduce(faults)  # after which the driver has every worker's rows
        if faults.any():
            name = self._shards[faults.argmax()].whole.name
            raise NotFinite(f"the variable {name!r} is not finite")

    def forget_changes(self) -> None:
        """Call this after a snapshot that the driver keeps."""
        for is_changed in self._is_changed:
            is_changed[:] = False

    def trained(self) -> dict[str, Callable[[], Iterator[np.ndarray]]]:
        """For each trained table, a function that reads this worker's rows in chunks."""

        def chunks(shard: ShardSpec) -> Iterator[np.ndarray]:
            return (rows for _, rows in self._read(shard, is_whole=True))

        return {each.whole.name: partial(chunks, each) for each in self._shards if each.is_trained}

    def _load(self, shard: ShardSpec) -> None:
        write = self._make_run((shard.ids, shard.feed), (), (shard.write,))
        chunks = self._chunks(shard)
        for number in range(len(chunks) + _CHUNKS_AHEAD):
            if number >= _CHUNKS_AHEAD:
                rows, (_, held) = self._driver.receive(Rows).values, chunks[number - _CHUNKS_AHEAD]
                if rows is not None:
                    write(np.arange(held.start, held.stop), rows)
            if number < len(chunks):
                own, _ = chunks[number]
                self._driver.send(RowsWanted(shard.whole.name, own.start, own.stop, own.step))

    def _read(self, shard: ShardSpec, is_whole: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the table's ids and rows: all this worker's, or those that have changed."""
        read = self._make_run((shard.ids,), (shard.read,))
        for own, held in self._chunks(shard):
            chosen = np.flatnonzero(self._is_changed[shard.place.stack][held] | is_whole)
            if len(chosen):
                yield own.start + own.step * chosen, read(held.start + chosen)[0]

    def _chunks(self, shard: ShardSpec) -> list[tuple[range, slice]]:
        """Pairs of this worker's rows of the table, and where they lie in its part of the stack."""
        (stack, first, rows), workers = shard.place, self._communicator.size
        owned = owned_rows(stack + first, rows, self._communicator.rank, workers)
        row_bytes = math.prod(shard.whole.shape[1:]) * np.dtype(shard.whole.dtype).itemsize
        length, start = max(1, _CHUNK_BYTES // row_bytes), (first + owned.start) // workers
        chunks = ((start + at, owned[at : at + length]) for at in range(0, len(owned), length))
        return [(own, slice(at, at + len(own))) for at, own in chunks]
