"""Runs a broadcast model on the blocks of a partition, in a Spark task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from tfspark.compiler.inference_graph import BatchPlan, TensorInfo, nest
from tfspark.data.blocks import Block
from tfspark.data.casting import cast_numbers
from tfspark.data.feeds import Feed, Run, make_feeds
from tfspark.data.schema import STRING, BadValue, FieldSpec, Part, shape_text
from tfspark.errors import DataError, TFSparkError, TrainingError
from tfspark.metrics.evaluator import EvalPass, Tables
from tfspark.spark.scoring import batching
from tfspark.spark.scoring.model_broadcast import BroadcastModel

#: One output for consecutive records: an array or, if their shapes differ, a list of arrays.
Rows: TypeAlias = np.ndarray | list[np.ndarray]

_WAITING_BYTES = 64 << 20  # of predictions that wait for those of earlier records


@dataclass(frozen=True, eq=False)
class BatchPredictor:
    model: BroadcastModel
    names: Sequence[str]  # the user's for the records' fields; see ``Part`` for further numbers
    plan: BatchPlan

    @cached_property
    def used(self) -> tuple[int, ...]:
        """The numbers of the inputs that the model needs, which are the blocks' columns."""
        return tuple(sorted({number % len(self.names) for number in self.model.net.inputs}))

    def predictions(self, blocks: Iterable[Block]) -> Iterator[Any]:
        """Yield one prediction for each record, nested as the model's outputs are."""
        for outputs in self.outputs(blocks):
            yield from (nest(self.model.net.structure, row) for row in zip(*outputs, strict=True))

    def outputs(self, blocks: Iterable[Block]) -> Iterator[list[Rows]]:
        """Yield the model's flat outputs for some records at a time, in the records' order."""
        names, run = [output.name for output in self.model.net.outputs], None
        window = self.plan.rows
        for block in self._pooled(blocks):
            run, start = run or self._callable((), names), 0  # an empty partition loads no model
            while start < block.rows:
                rows = np.arange(start, min(start + window, block.rows))
                batches = list(self._batches(block, rows))
                results = [self._predict(run, block, batch) for batch in batches]
                if self.plan.same_shape:  # the more records at once, the fuller the batches
                    size = sum(array.nbytes for arrays in results for array in arrays)
                    window = max(self.plan.rows, _WAITING_BYTES * len(rows) // max(size, 1))
                start += len(rows)
                yield [in_order(batches, parts) for parts in zip(*results, strict=True)]

    def evaluate(self, eval_pass: EvalPass, blocks: Iterable[Block]) -> list[Tables | TFSparkError]:
        """Run a pass of the ``Evaluator``. An error is returned, since Spark would retry it."""
        feeds = (
            feed
            for block in self._pooled(blocks)
            for batch in self._batches(block, np.arange(block.rows))
            for feed in self._feeds(block, batch, self.plan.padded_sizes)
        )
        try:
            first = next(feeds, None)
            return [] if first is None else [eval_pass(self._callable, chain([first], feeds))]
        except TFSparkError as error:
            return [error]

    def _pooled(self, blocks: Iterable[Block]) -> Iterable[Block]:
        return batching.pooled(blocks) if self.plan.same_shape else blocks

    def _batches(self, block: Block, rows: np.ndarray) -> Iterator[np.ndarray]:
        columns = [block.columns[self.used.index(field)] for field in self.plan.same_shape]
        return chain.from_iterable(map(self.plan.batches, batching.by_shape(columns, rows)))

    def _predict(self, run: Run, block: Block, batch: np.ndarray) -> list[np.ndarray]:
        (feed,) = self._feeds(block, self.plan.filled(batch), {})
        fetched = run(*feed.arrays)
        for output, array in zip(self.model.net.outputs, fetched, strict=True):
            require_rows(output.name, array, feed.size)
        # A copy, so that the rows that filled the batch are freed.
        return fetched if feed.size == len(batch) else [a[: len(batch)].copy() for a in fetched]

    def _feeds(self, block: Block, rows: np.ndarray, padded_sizes: Any) -> Iterator[Feed]:
        specs = (block.specs[number % len(self.used)] for number in self._parts)
        fed = list(zip(specs, self.model.net.inputs.values(), strict=True))
        for feed in make_feeds(block.columns, rows, self._parts, padded_sizes, {}):
            feed.arrays[:] = (_conform(a, *own) for a, own in zip(feed.arrays, fed, strict=True))
            yield feed

    @cached_property
    def _parts(self) -> list[int]:
        """The model's inputs, numbered among the parts of the blocks' columns."""
        numbers = [part.number(number, len(self.names)) for part in Part for number in self.used]
        return list(map(numbers.index, self.model.net.inputs))

    def _callable(self, extra_feeds: Sequence[str], fetches: Sequence[str]) -> Run:
        inputs = {own.name: n % len(self.names) for n, own in self.model.net.inputs.items()}
        run = self.model.callable([*inputs, *extra_feeds], fetches)

        def run_with_short_errors(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                return run(*arrays)
            except Exception as error:
                if not type(error).__module__.startswith("tensorflow"):
                    raise
                from tfspark.graph.failed_ops import explain  # which imports TensorFlow

                columns = {name.partition(":")[0]: self.names[n] for name, n in inputs.items()}
                message = " ".join(str(getattr(error, "message", error)).split())
                shapes = ", ".join(shape_text(array.shape) for array in arrays[: len(inputs)])
                raise TrainingError(
                    f"the model failed on a batch of shape {shapes:.100}: {message:.400}"
                    + explain(self.model.load().graph, message, columns)
                ) from None

        return run_with_short_errors


def require_rows(name: str, output: Any, rows: int) -> None:
    if np.shape(output)[:1] != (rows,):
        raise TrainingError(
            f"the output {name!r} has shape {list(np.shape(output))} for {rows} "
            "records, but a prediction needs one row for each; keep the batch axis"
        )


def in_order(batches: Sequence[np.ndarray], parts: Sequence[np.ndarray]) -> Rows:
    """Join one output's ``parts``, each with a row for each record number in its batch."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(batches))
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)[order]
    rows = list(chain.from_iterable(parts))
    return [rows[number] for number in order]


@cache
def _name(dtype: np.dtype) -> str:
    """NumPy works the name out anew each time, which counts with dozens of inputs."""
    return dtype.name


def _conform(batch: np.ndarray, spec: FieldSpec, tensor: TensorInfo) -> np.ndarray:
    """Give a batch the rank and dtype of its placeholder, such as [N, 1] for a scalar column."""
    if tensor.shape is not None and len(tensor.shape) != batch.ndim:
        batch = batch.reshape(len(batch), *tensor.shape[1:])
    if tensor.dtype in (STRING, _name(batch.dtype)):
        return batch
    try:
        cast = cast_numbers(replace(spec, dtype=tensor.dtype), batch.ravel(), [batch.size])
    except BadValue as error:
        raise DataError(str(error)) from None
    return cast.reshape(batch.shape)
