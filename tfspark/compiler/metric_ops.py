"""Adds the ops that measure the loss and the metrics to a copy of the graph, and names them."""

from __future__ import annotations

from collections.abc import Sequence, Set

import tensorflow.compat.v1 as tf

from tfspark.compiler.loss_reduction import Batching, Reductions, Weight
from tfspark.compiler.model_spec import MetricState, ModelSpec
from tfspark.graph.clone import GraphCopy
from tfspark.graph.traversal import ancestors
from tfspark.graph.variables import VariableHandle
from tfspark.metrics.specs import MeanSpec, MetricStateSpec, ValidationSpec

EPOCH_SUMS = ".metrics/sums"


def inputs(model: ModelSpec, needed: Set[tf.Operation]) -> dict[int, str]:
    return {n: tensor.name for n, tensor in model.inputs.items() if tensor.op in needed}


def mean(copy: GraphCopy, scalar: tf.Tensor, weight: Weight | None) -> MeanSpec:
    value = tf.reduce_mean(tf.cast(copy.lookup(scalar), tf.float64)).name
    if weight is None:
        return MeanSpec(value)
    tensor = copy.lookup(weight.tensor)
    count = tf.size(tensor) if weight.is_size else tf.reshape(tensor, [])
    return MeanSpec(value, tf.cast(count, tf.float64).name)


def validation(
    model: ModelSpec, copy: GraphCopy, batching: Batching
) -> tuple[ValidationSpec, tf.Operation | None]:
    """Add the ops of ``model.evaluation``. Also return an op that mixes records, if one does."""
    spec, state = model.evaluation, model.evaluation.metric_state
    found = Reductions(model, model.validation_roots, batching, is_training=False)
    means = {name: mean(copy, each, found.mean(each)) for name, each in spec.means.items()}
    for tensor in (*spec.outputs, *spec.labels):
        found.rows(tensor)
    if state is not None:
        found.sum(state.fetch)
    mixes_records = found.obstacle is not None or found.has_batch_norm
    validation_spec = ValidationSpec(
        means=means,
        outputs=tuple(_fetchable(copy, tensor) for tensor in spec.outputs),
        labels=tuple(_fetchable(copy, tensor) for tensor in spec.labels),
        inputs=inputs(model, ancestors(model.validation_roots, model.fed)),
        divisors=found.divisors,
        metric_state=None if state is None else _state_spec(state, copy),
        needs_whole_batches=bool(spec.written) or (mixes_records and not found.is_built_in),
        is_stateful=bool(spec.written),
    )
    return validation_spec, found.obstacle


def epoch_means(
    means: Sequence[tf.Tensor], batch: tf.Tensor
) -> tuple[VariableHandle, tf.Operation, list[tf.Tensor]]:
    """A variable for sums over the epoch, the op that adds the batch's, and the means after it."""
    shape, rows = (1 + len(means),), tf.cast(tf.shape(batch)[0], tf.float64)
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float64, shape=shape, shared_name=EPOCH_SUMS)
    sums = VariableHandle(EPOCH_SUMS, handle, shape, tf.float64)
    added = tf.stack([rows, *(tf.cast(each, tf.float64) * rows for each in means)])
    add = tf.raw_ops.AssignAddVariableOp(resource=handle, value=added)
    with tf.control_dependencies([add]):
        count, *totals = tf.unstack(sums.read(), len(means) + 1)
    return sums, add, [total / count for total in totals]


def _state_spec(metric_state: MetricState, copy: GraphCopy) -> MetricStateSpec:
    return MetricStateSpec(
        size=metric_state.feed.shape.num_elements(),
        fetch=_fetchable(copy, metric_state.fetch),
        feed=metric_state.feed.name,
        results={name: _fetchable(copy, tensor) for name, tensor in metric_state.results.items()},
    )


def _fetchable(copy: GraphCopy, tensor: tf.Tensor) -> str:
    """A tensor cannot be both fed and fetched, as labels would be."""
    return tf.identity(copy.lookup(tensor)).name
