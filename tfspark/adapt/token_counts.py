"""How often each token occurs, and in how many records, for a vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfspark.adapt.counts import Counts
from tfspark.adapt.inputs import Input
from tfspark.data.blocks import Block
from tfspark.data.column import wrap_numbers
from tfspark.data.feeds import Run
from tfspark.data.schema import STRING
from tfspark.errors import DataError
from tfspark.graph.maps.runner import Program, open_program

#: A block's distinct tokens, and for each occurrence, its token's index and its record's row.
Tokens: TypeAlias = tuple[pa.Array, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TokenCounts(Counts):
    """A table of ``key``, ``count`` and, for TF-IDF, ``documents``."""

    inputs: Sequence[Input]
    tokenizer: Program | None  # see ``trace_tokenizer``; without one, each element is a token
    threads: int  # of the tokenizer
    counts_documents: bool
    limit: int | None  # the driver needs only this many of the commonest

    def of(self, block: Block) -> pa.Table:
        if self.tokenizer is not None:
            keys, indices, rows = self._tokenized(self.tokenizer, block)
        elif self.counts_documents:
            keys, indices, rows = _elements_as_tokens(self.inputs, block)
        else:
            counts = _elements(self.inputs, block).value_counts()
            return pa.table(counts.flatten(), ["key", "count"])
        columns = {"key": keys, "count": np.bincount(indices, minlength=len(keys))}
        if self.counts_documents:
            pairs = np.unique(indices.astype(np.int64) * block.rows + rows)
            columns["documents"] = np.bincount(pairs // block.rows, minlength=len(keys))
        return pa.table(columns)

    def prune(self, state: pa.Table) -> pa.Table:
        is_short = self.limit is None or len(state) <= self.limit
        return state if is_short else ranked(state, self.limit)

    @cached_property
    def _run(self) -> Run:
        """A task keeps it, since its layers may be more than the process's cache holds."""
        return open_program(self.tokenizer, self.threads)

    def _tokenized(self, tokenizer: Program, block: Block) -> Tokens:
        run, (text,) = self._run, self.inputs
        from tensorflow import errors

        try:
            keys, indices, rows = run(text.strings(block).to_numpy(False), text.sizes(block))
        except errors.OpError as error:
            problem = f"splitting {text.spec.name!r} into tokens failed: {tokenizer.cause(error)}"
            raise DataError(problem) from None
        return pa.array(keys, pa.large_binary()), indices, rows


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


def _elements_as_tokens(inputs: Sequence[Input], block: Block) -> Tokens:
    encoded = _elements(inputs, block).dictionary_encode()
    rows = [np.repeat(np.arange(block.rows), each.sizes(block)) for each in inputs]
    return encoded.dictionary, encoded.indices.to_numpy(), np.concatenate(rows)
