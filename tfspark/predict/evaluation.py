"""Runs the ``Evaluator`` over the partitions of some records, in ordinary Spark tasks."""

from contextlib import ExitStack
from functools import partial
from types import NoneType

import numpy as np

from tfspark.compiler import metric_ops
from tfspark.compiler.batch_sizes import inference_batch_sizes
from tfspark.compiler.inference_graph import BatchPlan
from tfspark.compiler.loss_reduction import Batching
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.row_independence import RowIndependence
from tfspark.errors import DataError, TrainingError
from tfspark.graph.clone import GraphCopy
from tfspark.graph.session import new_session
from tfspark.graph.source_map import where
from tfspark.metrics.evaluator import EvalPass, Evaluator, Tables
from tfspark.spark import jobs
from tfspark.spark.scoring import batching
from tfspark.spark.scoring.records import Records

_LARGEST_SINGLE_BATCH = 4096


def evaluate(model: ModelSpec, records: Records, own_rows: int | None) -> dict[str, float]:
    """Return the metrics of ``model.evaluation``. Their ops are added to a copy of the graph.

    A figure that mixes records is computed on the batches of one process. Unless the user has
    given their size, they have ``own_rows`` records or, if that is None, there is one batch.
    """
    copy, sizes = GraphCopy(model.graph), Batching(records.schema, *[records.batch_rows] * 2)
    analysis = RowIndependence(model, model.validation_roots, sizes)
    with copy.as_default():
        validation, obstacle = metric_ops.validation(model, copy, sizes)
    mixes = obstacle is not None or analysis.pads_by_values() or analysis.training_batch_norm()
    has_ragged = any(number >= len(records.schema.specs) for number in model.inputs)
    copied = ModelSpec(
        inputs={number: copy.lookup(tensor) for number, tensor in model.inputs.items()},
        eval_feeds={copy.lookup(tensor): value for tensor, value in model.eval_feeds.items()},
        outputs=list(map(copy.get_tensor_by_name, validation.fetches)),
        open_store=model.open_store,
    )
    rows = records.rows or own_rows if mixes else records.batch_rows
    plan = BatchPlan(
        *inference_batch_sizes(copied, rows or _LARGEST_SINGLE_BATCH),
        same_shape=() if mixes else analysis.padded_fields(),
        towers=() if mixes else analysis.towers(),
    )
    predictor = records.batch_predictor(copied, plan)
    blocks, state = records.blocks(predictor.used), validation.metric_state

    def gather(eval_pass: EvalPass) -> Tables:
        task = partial(predictor.evaluate, eval_pass)
        tables = jobs.collect(blocks.mapPartitions(task), "evaluating")
        if not tables:
            raise DataError("there are no records to evaluate; check their source and any filter")
        return {name: np.concatenate([each[name] for each in tables]) for name in tables[0]}

    def state_results(sums: np.ndarray) -> list[np.ndarray]:
        assert state is not None
        with new_session(copy) as session:
            return session.run(list(state.results.values()), {state.feed: sums})

    with ExitStack() as stack:
        if mixes or validation.divisors:  # each pass must meet the same records
            kept = records.backend.cache(blocks, NoneType)
            stack.callback(kept.unpersist)
            blocks = kept.items()
        if mixes:
            counts = batching.count_records(blocks)
            _check_batches(plan, sum(counts.values()), rows, where(obstacle) if obstacle else "")
            blocks = batching.in_whole_batches(blocks, counts, plan.rows)
        evaluator = Evaluator(validation, model.evaluation.metrics, has_ragged)
        return evaluator.evaluate(gather, state_results)


def _check_batches(plan: BatchPlan, records: int, rows: int | None, line: str) -> None:
    """Refuse where one process has no figure: it lacks a batch size, or cannot run a batch."""
    cause = "a metric may mix the records of a batch"
    if rows is None and records > plan.rows == _LARGEST_SINGLE_BATCH:
        raise TrainingError(
            f"{cause}, so its value depends on the batch size, and {records} records are too many "
            f"for one batch; pass batch_per_thread{line}"
        )
    if plan.padded_sizes.get(records % plan.rows) == plan.rows:
        raise TrainingError(
            f"{cause}, and the graph takes only {plan.rows} rows, which the last "
            f"{records % plan.rows} records do not fill; leave the batch size open, and read it "
            f"with tf.shape{line}"
        )
