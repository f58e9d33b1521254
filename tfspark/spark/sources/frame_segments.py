"""Splits a DataFrame's Arrow batches into segments. This runs in Spark's Python workers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfspark.data.encoding import Key

_ROW_BITS = 33  # of Spark's ``monotonically_increasing_id``, below the partition's number


def partition_batches(
    read: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]],
    batches: Iterable[pa.RecordBatch],
) -> Iterator[tuple[Key, pa.RecordBatch]]:
    """Yields one segment: what ``read`` makes of all the columns but the last.

    That is ``monotonically_increasing_id``, whose first value is the key. A task's own number would
    be another if Spark computed the partition again within a later task, and
    ``spark_partition_id`` is 0 throughout a local table.
    """
    rest = filter(len, batches)
    for first in rest:
        key = divmod(first.columns[-1][0].as_py(), 1 << _ROW_BITS)
        values = (batch.select(range(batch.num_columns - 1)) for batch in chain([first], rest))
        yield from ((key, batch) for batch in read(values))


def keyed_batches(
    columns: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[Key, pa.RecordBatch]]:
    """Yields the first ``columns`` of each run of rows that agree in the others, with that key."""
    for batch in filter(len, batches):
        keys, values, cuts = batch.columns[columns:], batch.select(range(columns)), []
        if any(key[0] != key[-1] for key in keys):  # a segment's rows are adjacent
            changes = [pc.not_equal(key[1:], key[:-1]).to_numpy(False) for key in keys]
            cuts = (np.flatnonzero(np.any(changes, axis=0)) + 1).tolist()
        for start, end in pairwise([0, *cuts, len(batch)]):
            yield tuple(key[start].as_py() for key in keys), values.slice(start, end - start)
