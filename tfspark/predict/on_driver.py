"""Runs a session's model on arrays in this process, without Spark."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.row_independence import plan_prediction
from tfspark.data.blocks import to_blocks
from tfspark.data.feeds import make_feeds
from tfspark.data.schema import FieldSpec, Schema
from tfspark.dataset import distributed
from tfspark.frontends.base import input_spec
from tfspark.frontends.tensors import TensorFrontend
from tfspark.predict.predictor import stacked
from tfspark.spark.scoring.batch_predictor import require_rows
from tfspark.spark.scoring.records import Records


def forward(frontend: TensorFrontend, arrays: Sequence[Any]) -> Any:
    """Run one batch. ``arrays`` has one for each of the front end's inputs."""
    feed = {}
    for (name, tensor), array in zip(frontend.inputs.by_name.items(), arrays, strict=True):
        parts = frontend.inputs.parts_of(tensor)
        if len(parts) == 1 or not len(array):
            feed[tensor] = array
            continue
        # The graph takes it as a sparse or a ragged tensor.
        (block,) = to_blocks(Schema([input_spec(name, tensor)]), zip(array), math.inf)
        (fed,) = make_feeds(block.columns, np.arange(block.rows), list(parts), {}, {})
        feed |= zip(parts.values(), fed.arrays, strict=True)
    return frontend.session.run(frontend.outputs, feed)


def predict(frontend: TensorFrontend, arrays: Sequence[Any], rows: int) -> Any:
    """As on Spark, each record gets the prediction that it gets alone."""
    if (
        frontend.dataset is not None
        and Records.from_dataset(distributed(frontend.dataset)).for_others().is_processed
    ):
        raise ValueError(
            "the dataset's transform runs only on Spark, and so do its maps; leave out "
            "distributed=False, or give transformed arrays to forward()"
        )
    if len(counts := {len(array) for array in arrays}) > 1:
        raise ValueError(f"the arrays need the same number of rows, but have {sorted(counts)}")
    if not len(arrays[0]):
        return forward(frontend, arrays)
    arrays, inputs = list(map(_by_record, arrays)), frontend.inputs.by_name
    specs = list(map(_spec, inputs, inputs.values(), arrays))
    model = replace(frontend.prediction_by_position(), keeps_state=True)
    plan = plan_prediction(model, Schema(specs), rows)
    plan = replace(plan, is_alone=plan.is_alone or bool(plan.same_shape))
    results = []
    for batch in plan.batches(np.arange(len(arrays[0]))):
        filled = plan.filled(batch)
        fetched = tf.nest.flatten(forward(frontend, [_take(array, filled) for array in arrays]))
        for tensor, array in zip(tf.nest.flatten(frontend.outputs), fetched, strict=True):
            require_rows(tensor.name, array, len(filled))
        results.append([array[: len(batch)] for array in fetched])
    return tf.nest.pack_sequence_as(frontend.outputs, list(map(_joined, *results)))


def _by_record(given: Any) -> np.ndarray:
    if hasattr(given, "__array__"):
        return np.asarray(given)
    return np.fromiter(given, object, len(given))  # since the rows' shapes may differ


def _spec(name: str, tensor: tf.Tensor, array: np.ndarray) -> FieldSpec:
    shapes = {np.shape(row) for row in array} if array.dtype == object else {array.shape[1:]}
    shape = tuple(own[0] if len(set(own)) == 1 else None for own in zip(*shapes, strict=False))
    return FieldSpec(name, shape, tensor.dtype.name)


def _take(array: np.ndarray, rows: np.ndarray) -> Any:
    return array[rows].tolist() if array.dtype == object else array[rows]


def _joined(*parts: np.ndarray) -> np.ndarray:
    is_regular = len({part.shape[1:] for part in parts}) == 1
    return np.concatenate(parts) if is_regular else stacked(*chain(*parts))
