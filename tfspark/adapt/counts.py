"""Counts of distinct values, as Arrow tables with a ``key`` column and columns of sums."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from tfspark.data.sampler import random_keys
from tfspark.spark.aggregation import Statistic

_BYTE_HASHES = random_keys(np.arange(256), seed=0, draw=0).astype(np.uint32)


class Counts(Statistic[pa.Table]):
    """Each key goes to one reducer, so no process holds all the distinct keys."""

    def merge(self, states: Sequence[pa.Table]) -> pa.Table:
        if len(states) == 1:
            return states[0]
        # Arrow's ``group_by`` is several times slower once there are many keys.
        table = pa.concat_tables(states)
        encoded = table["key"].combine_chunks().dictionary_encode()
        merged = {"key": encoded.dictionary}
        for name in table.column_names[1:]:
            merged[name] = np.zeros(len(encoded.dictionary), np.int64)
            np.add.at(merged[name], encoded.indices.to_numpy(), table[name].to_numpy())
        return pa.table(merged)

    def scatter(self, state: pa.Table, reducers: int) -> Iterable[tuple[int, pa.Table]]:
        if reducers == 1:
            return [(0, state)]
        owners = self.hashes(state["key"]) % reducers
        return [(number, state.filter(owners == number)) for number in range(reducers)]

    def hashes(self, keys: pa.ChunkedArray) -> np.ndarray:
        """Keys with the same hash meet at one reducer. Python's ``hash`` differs by process."""
        numbers = _sums_of_bytes(keys) if pa.types.is_large_binary(keys.type) else keys.to_numpy()
        # Fibonacci hashing, since ids are often multiples of some number.
        mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(32)).astype(np.int64)


def _sums_of_bytes(keys: pa.ChunkedArray) -> np.ndarray:
    """Returns a number for each string: the sum of a random number for each of its bytes."""
    strings = keys.combine_chunks()
    _, offsets, content = strings.buffers()
    if not (len(strings) and content):
        return np.zeros(len(strings), np.uint32)
    ends = np.frombuffer(offsets, np.int64)[strings.offset :][: len(strings) + 1]
    running = np.zeros(ends[-1] + 1, np.uint32)
    np.cumsum(_BYTE_HASHES[np.frombuffer(content, np.uint8, ends[-1])], out=running[1:])
    return np.diff(running[ends])
