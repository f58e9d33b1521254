"""Runs a broadcast model on the blocks of a partition, in a Spark task."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfspark.compiler.inference_graph import BatchPlan, TensorInfo, nest
from tfspark.data.blocks import Block
from tfspark.data.casting import cast_numbers
from tfspark.data.feeds import Feed, Run, make_feeds
from tfspark.data.padding import micro_batches
from tfspark.data.schema import STRING, BadValue, FieldSpec, Part, shape_text
from tfspark.errors import DataError, TFSparkError, TrainingError
from tfspark.metrics.evaluator import EvalPass, Tables
from tfspark.spark.scoring import batching
from tfspark.spark.scoring.model_broadcast import BroadcastModel

#: One output for consecutive records: an array or, if their shapes differ, a list of arrays.
Rows: TypeAlias = np.ndarray | list[np.ndarray]

_WAITING_BYTES = 64 << 20  # of predictions that wait for those of earlier records


class _Window(NamedTuple):
    """Consecutive records of a block, and what a tower or the rest of the model needs for them."""

    block: Block
    rows: np.ndarray
    same_shape: Sequence[int]  # as in ``BatchPlan``
    inputs: Sequence[int]
    given: Mapping[str, np.ndarray]  # the towers' outputs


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
        names, window = [output.name for output in self.model.net.outputs], self.plan.rows
        for block in self._pooled(blocks):
            start = 0
            while start < block.rows:
                rows = np.arange(start, min(start + min(window, self._most_rows), block.rows))
                outputs, size = self._fetch(self._window(block, rows), names)
                if self.plan.same_shape:  # the more records at once, the fuller the batches
                    window = max(self.plan.rows, _WAITING_BYTES * len(rows) // max(size, 1))
                start += len(rows)
                yield outputs

    def evaluate(self, eval_pass: EvalPass, blocks: Iterable[Block]) -> list[Tables | TFSparkError]:
        """Run a pass of the ``Evaluator``. An error is returned, since Spark would retry it."""
        most, numbers = self._most_rows, tuple(self.model.net.inputs)
        windows = (
            self._window(block, np.arange(start, min(start + most, block.rows)))
            for block in self._pooled(blocks)
            for start in range(0, block.rows, most)
        )
        feeds = (
            self._feed(window, *part)
            for window in windows
            for batch in self._batches(window)
            for part in micro_batches(batch, self.plan.padded_sizes)
        )
        given = [name for tower in self.plan.towers for name in tower.outputs]
        make_run = partial(self._callable, numbers, given)
        try:
            first = next(feeds, None)
            return [] if first is None else [eval_pass(make_run, chain([first], feeds))]
        except TFSparkError as error:
            return [error]

    def _pooled(self, blocks: Iterable[Block]) -> Iterable[Block]:
        return batching.pooled(blocks) if self.plan.same_shape else blocks

    @cached_property
    def _most_rows(self) -> int:
        """How many records' outputs of the towers may wait for the rest of the model."""
        row_bytes = sum(tower.row_bytes for tower in self.plan.towers)
        return max(self.plan.rows, _WAITING_BYTES // row_bytes) if row_bytes else sys.maxsize

    def _window(self, block: Block, rows: np.ndarray) -> _Window:
        """Run the towers on these rows."""
        given: dict[str, Any] = {}
        for tower in self.plan.towers:
            own = _Window(block, rows, tower.same_shape, tower.inputs, {})
            given.update(zip(tower.outputs, self._fetch(own, tower.outputs)[0], strict=True))
        same_shape = () if given else self.plan.same_shape
        return _Window(block, rows, same_shape, tuple(self.model.net.inputs), given)

    def _batches(self, window: _Window) -> Iterator[np.ndarray]:
        columns = [window.block.columns[self.used.index(field)] for field in window.same_shape]
        return chain.from_iterable(map(self.plan.batches, batching.by_shape(columns, window.rows)))

    def _fetch(self, window: _Window, names: Sequence[str]) -> tuple[list[Rows], int]:
        """Return these tensors for the window's records, and their bytes."""
        run = self._callable(window.inputs, list(window.given), (), names)
        batches, results = list(self._batches(window)), []
        for batch in batches:
            feed = self._feed(window, self.plan.filled(batch), len(batch))
            fetched = run(*feed.arrays)
            for name, array in zip(names, fetched, strict=True):
                require_rows(name, array, feed.size)
            if feed.size > len(batch):  # a copy, so that the rows that filled the batch are freed
                fetched = [array[: len(batch)].copy() for array in fetched]
            results.append(fetched)
        size = sum(array.nbytes for arrays in results for array in arrays)
        return [in_order(batches, parts) for parts in zip(*results, strict=True)], size

    def _feed(self, window: _Window, rows: np.ndarray, num_valid: int) -> Feed:
        block, parts = window.block, [self._parts[number] for number in window.inputs]
        (feed,) = make_feeds(block.columns, rows, parts, {}, {})
        arrays = [
            _conform(array, block.specs[part % len(self.used)], self.model.net.inputs[number])
            for array, part, number in zip(feed.arrays, parts, window.inputs, strict=True)
        ]
        arrays += (array[rows - window.rows[0]] for array in window.given.values())
        return Feed(arrays, num_valid, len(rows))

    @cached_property
    def _parts(self) -> dict[int, int]:
        """For each of the model's inputs, its number among the parts of the blocks' columns."""
        numbers = [part.number(number, len(self.names)) for part in Part for number in self.used]
        return {number: numbers.index(number) for number in self.model.net.inputs}

    def _callable(
        self,
        numbers: Sequence[int],
        given: Sequence[str],
        extra_feeds: Sequence[str],
        fetches: Sequence[str],
    ) -> Run:
        inputs = {self.model.net.inputs[n].name: n % len(self.names) for n in numbers}
        computed = [name for name in fetches if name not in given]  # no run feeds and fetches one
        run = self.model.callable([*inputs, *given, *extra_feeds], computed)

        def run_with_short_errors(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                found = dict(zip(computed, run(*arrays), strict=True))
                found.update(zip(given, arrays[len(inputs) :], strict=False))
                return [found[name] for name in fetches]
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
