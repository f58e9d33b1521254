"""Validation over all workers' records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice

import numpy as np

from tfspark.data.feeds import Feed
from tfspark.data.schema import Split
from tfspark.distributed.communicator import Communicator
from tfspark.metrics.evaluator import EvalPass, Evaluator, Tables
from tfspark.worker.config import WorkerConfig
from tfspark.worker.input_pipeline import InputPipeline
from tfspark.worker.replica import Replica
from tfspark.worker.table_lookups import TableLookups


class Validator:
    """Runs the ``Evaluator`` on every worker's validation shard. All get the same results."""

    def __init__(
        self,
        config: WorkerConfig,
        replica: Replica,
        pipeline: InputPipeline,
        communicator: Communicator,
    ) -> None:
        validation = config.step_spec.validation
        assert validation is not None
        self._pipeline, self._communicator = pipeline, communicator
        self._is_split = not validation.needs_whole_batches or communicator.size == 1
        self._is_stateful = validation.is_stateful
        #: The state of Keras's metrics after the latest validation.
        self.sums: np.ndarray | None = None
        self._evaluator = Evaluator(validation, config.metrics, pipeline.has_ragged)
        self._make_run = cache(
            lambda extra, fetches: replica.callable([*pipeline.names, *extra], fetches)
        )
        self._serve_others: Callable[[], None] = lambda: None
        if (spec := config.step_spec.split.validation) is not None:
            lookups = TableLookups(spec, config.step_spec.split.stacks, communicator)
            replica.calls.functions |= lookups.functions
            run = replica.callable(spec.ids, [], [spec.deliver])
            self._serve_others = partial(lookups.serve_others, run)
        state = validation.metric_state
        self._state_results = (
            replica.callable([state.feed], state.results.values()) if state else None
        )
        if Split.VALIDATION in config.transforms:  # refuse a random one before an epoch is spent
            for _, feeds in islice(pipeline.steps([0]), 1):
                list(feeds)

    def validate(self) -> dict[str, float]:
        return self._evaluator.evaluate(self._gather, self._results)

    def _results(self, sums: np.ndarray) -> list[np.ndarray]:
        assert self._state_results is not None
        self.sums = sums
        return self._state_results(sums)

    def _gather(self, eval_pass: EvalPass) -> Tables:
        tables = eval_pass(self._make_run, self._feeds())
        if self._is_stateful and self._communicator.rank:
            tables = {name: table[:0] for name, table in tables.items()}
        return {name: self._communicator.all_gather(table) for name, table in tables.items()}

    def _feeds(self) -> Iterator[Feed]:
        for feeds in self._rounds():
            yield from feeds
            self._serve_others()

    def _rounds(self) -> Iterator[Iterable[Feed]]:
        """All workers have equally many rounds, but not equally many runs in each."""
        steps = (feeds for _, feeds in self._pipeline.steps([0], 0, lambda _: self._is_split))
        if self._is_split or self._is_stateful:
            yield from steps
            return
        # The workers take turns at whole batches. They gather one for each, then all compute.
        # The last worker gets the last batch, so that the gathered tables end with it.
        rank, workers = self._communicator.rank, self._communicator.size
        while batches := [list(feeds) for feeds in islice(steps, workers)]:
            turn = rank - (workers - len(batches))
            yield batches[turn] if turn >= 0 else []
