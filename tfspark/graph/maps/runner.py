"""Runs compiled maps on rows of records, in a worker or a Spark task, and names what fails.

A task imports this module as it is unpickled, so TensorFlow is left for ``import_tensorflow``.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.column import Column, to_arrow
from tfspark.data.feeds import Run
from tfspark.data.processor import BadRecordError, Epochs, Processor, record_name
from tfspark.data.sampler import derived_seed, random_keys
from tfspark.data.schema import FieldSpec, Schema
from tfspark.data.transform import Transform
from tfspark.graph.preload import import_tensorflow

#: In a copied op's name, before the number of its line in ``Program.lines``.
LINE_MARK = "_at_line_"
_EACH_EPOCH, _ALL_EPOCHS = 3, 4  # for ``derived_seed``, after the samplers' and the transform's
_MISSING_FILE = "; the executors read the files, so give absolute paths that they all see"
_NODE = re.compile(r"\{\{.*?\}\}|\[\[.*|\s+Detected at node.*", re.S)


@dataclass(frozen=True)
class Program:
    """The graph of a dataset's maps, as plain data."""

    graph_def: bytes
    feeds: Sequence[str]  # the keys, then each input and, if they vary, its shapes
    fetches: Sequence[str]  # each output, likewise
    fills: Sequence[str]
    lines: Sequence[str]  # the user's

    def __hash__(self) -> int:
        return hash(self.graph_def)

    def cause(self, error: Any, remedy: str = "") -> str:
        """TensorFlow's error without its nodes' names, and with the user's line."""
        cause = " ".join(_NODE.sub("", error.message).split())[:300] + remedy
        line = re.search(rf"{LINE_MARK}(\d+)", error.message)
        return cause + (f"\n  --> {self.lines[int(line[1])]}" if line else "")


@dataclass(frozen=True)
class MapRunner(Processor):
    """``specs`` are the outputs. ``given`` describes the inputs, which ``transform`` may make."""

    program: Program
    specs: Sequence[FieldSpec]
    given: Schema
    stored: Schema
    transform: Transform | None
    split: str | None  # None when scoring, where positions count within a partition
    threads: int
    partition: int = 0  # the partition being scored, for error messages

    def apply(
        self,
        schema: Schema | None,
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
        seed: int,
        epoch: Epochs,
    ) -> Block:
        """Without a ``schema``, the outputs are as ``specs`` says."""
        if self.transform is not None:
            block = self.transform.apply(self.given, columns, rows, positions, seed, epoch)
            columns, rows = block.columns, np.arange(block.rows)
        keys = [
            random_keys(positions, derived_seed(seed, _EACH_EPOCH), epoch),
            random_keys(positions, derived_seed(seed, _ALL_EPOCHS), 0),
        ]
        feeds = [np.stack(keys, 1).view(np.int64)]
        for column in columns:
            feeds.append(column.batch(rows))
            feeds += [np.array(column.shapes(rows))] * column.spec.varies
        run = open_program(self.program, self.threads)
        from tensorflow import errors

        try:
            fetched = iter(self._in_parts(run, feeds))
        except errors.OpError as error:
            raise self._first_failure(run, feeds, columns, rows, positions) or error from None
        specs, arrays = self.specs if schema is None else schema.specs, []
        for spec in specs:
            values = next(fetched).ravel()
            values = values.astype(np.float32) if spec.is_narrowed else values
            arrays.append(to_arrow(spec, len(rows), values, next(fetched) if spec.varies else ()))
        return Block.of(specs, arrays)

    def _in_parts(self, run: Run, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Each thread takes a part of the records."""
        if (count := min(self.threads, len(feeds[0]))) == 1:
            return run(*feeds)
        parts = self._pool.map(run, *(np.array_split(feed, count) for feed in feeds))
        return list(map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.threads, "map")

    def _first_failure(
        self,
        run: Run,
        feeds: Sequence[np.ndarray],
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
    ) -> BadRecordError | None:
        from tensorflow import errors

        for number, position in enumerate(positions.tolist()):
            try:
                run(*(feed[number : number + 1] for feed in feeds))
            except errors.OpError as error:
                values = [next(iter(each.records(rows[number : number + 1]))) for each in columns]
                name = record_name(self.split, self.partition, position, values)
                remedy = _MISSING_FILE if isinstance(error, errors.NotFoundError) else ""
                cause = self.program.cause(error, remedy)
                return BadRecordError(f"the map failed on {name}: {cause}", position)
        return None


@lru_cache(maxsize=2)  # one for each split; Spark's Python workers live on, and see many
def open_program(program: Program, threads: int) -> Run:
    import_tensorflow()
    import tensorflow.compat.v1 as tf

    from tfspark.graph import op_libraries
    from tfspark.graph.session import make_callable, new_session, worker_config

    graph_def = tf.GraphDef.FromString(program.graph_def)
    op_libraries.load(graph_def)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    config = worker_config(1)  # a record's ops run on the calling thread
    config.intra_op_parallelism_threads = threads  # the process's first session sizes that pool
    config.device_count["GPU"] = 0
    session = new_session(graph, config)
    session.run(list(program.fills))
    return make_callable(session, program.feeds, program.fetches)
