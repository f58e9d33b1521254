"""How often each token occurs, and in how many records, for a vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfspark.adapt.counts import Counts
from tfspark.adapt.inputs import Input
from tfspark.data.blocks import Block
from tfspark.data.column import wrap_numbers
from tfspark.data.schema import STRING
from tfspark.errors import DataError
from tfspark.spark.scoring.model_broadcast import BroadcastModel

#: A block's distinct tokens, and for each occurrence, its token's index and its record's row.
Tokens: TypeAlias = tuple[pa.Array, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TokenCounts(Counts):
    """A table of ``key``, ``count`` and, for TF-IDF, ``documents``."""

    count: Callable[[Block], pa.Table]
    limit: int | None  # the driver needs only this many of the commonest

    def of(self, block: Block) -> pa.Table:
        return self.count(block)

    def prune(self, state: pa.Table) -> pa.Table:
        is_short = self.limit is None or len(state) <= self.limit
        return state if is_short else ranked(state, self.limit)


def count_elements(inputs: Sequence[Input], block: Block) -> pa.Table:
    return pa.table(_elements(inputs, block).value_counts().flatten(), ["key", "count"])


def count_tokens(
    tokenize: Callable[[Block], Tokens], counts_documents: bool, block: Block
) -> pa.Table:
    keys, indices, rows = tokenize(block)
    columns = {"key": keys, "count": np.bincount(indices, minlength=len(keys))}
    if counts_documents:
        pairs = np.unique(indices.astype(np.int64) * block.rows + rows)
        columns["documents"] = np.bincount(pairs // block.rows, minlength=len(keys))
    return pa.table(columns)


def ranked(counts: pa.Table, limit: int | None = None) -> pa.Table:
    """Returns the commonest tokens in Keras's order: of two with one count, the greater first."""
    order = pc.sort_indices(counts, [("count", "descending"), ("key", "descending")])
    return counts.take(order[:limit])  # a slice of the table would be pickled with all its buffer


def _elements(inputs: Sequence[Input], block: Block) -> pa.Array:
    """Returns the inputs' elements. Floats are truncated, as ``IntegerLookup`` truncates them."""
    parts = [
        each.strings(block)
        if each.spec.dtype == STRING
        else wrap_numbers(each.numbers(block).astype(np.int64), pa.int64())
        for each in inputs
    ]
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def elements_as_tokens(inputs: Sequence[Input], block: Block) -> Tokens:
    encoded = _elements(inputs, block).dictionary_encode()
    rows = [np.repeat(np.arange(block.rows), each.sizes(block)) for each in inputs]
    return encoded.dictionary, encoded.indices.to_numpy(), np.concatenate(rows)


def run_tokenizer(tokenizer: BroadcastModel, text: Input, block: Block) -> Tokens:
    """Runs the graph that ``trace_tokenizer`` made."""
    arrays = [text.strings(block).to_numpy(zero_copy_only=False), text.sizes(block)]
    net = tokenizer.net
    feeds, fetches = [each.name for each in net.inputs.values()], [out.name for out in net.outputs]
    try:
        keys, indices, rows = tokenizer.callable(feeds, fetches)(*(arrays[n] for n in net.inputs))
    except Exception as error:
        if not type(error).__module__.startswith("tensorflow"):
            raise
        message = " ".join(str(getattr(error, "message", error)).split())
        raise DataError(
            f"splitting {text.spec.name!r} into tokens failed: {message:.400}"
        ) from None
    return pa.array(keys, pa.large_binary()), indices, rows
