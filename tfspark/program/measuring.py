"""Adds the ops that measure the loss and the metrics to a copy of the graph, and names them."""

from __future__ import annotations

from collections.abc import Set

import tensorflow.compat.v1 as tf

from tfspark.program.ancestry import ancestors
from tfspark.program.cells import Cell
from tfspark.program.copying import GraphCopy
from tfspark.program.model import Model, Tallied
from tfspark.program.spec import EpochTallies, Mean, Tallies, Validation

EPOCH_SUMS = ".metrics/sums"


def inputs(model: Model, needed: Set[tf.Operation]) -> dict[int, str]:
    return {n: tensor.name for n, tensor in enumerate(model.inputs) if tensor.op in needed}


def mean(model: Model, copy: GraphCopy, scalar: tf.Tensor) -> Mean:
    value = tf.reduce_mean(tf.cast(copy.twin(scalar), tf.float64)).name
    if scalar is model.loss and model.loss_weight is not None:
        weight = model.loss_weight
    else:
        averaging = model.averaging(scalar)
        if averaging.selection is not None:
            return Mean(value, tf.cast(tf.size(copy.twin(averaging.selection)), tf.float64).name)
        weight = averaging.weight
        if weight is None:
            divisors = {tensor.name: tensor.dtype.name for tensor in averaging.divisors}
            return Mean(value, divisors=divisors or None)
    return Mean(value, tf.reshape(tf.cast(copy.twin(weight), tf.float64), []).name)


def validation(model: Model, copy: GraphCopy) -> Validation | None:
    if not model.validation_roots:
        return None
    checks = model.checks
    return Validation(
        means={name: mean(model, copy, tensor) for name, tensor in checks.means.items()},
        outputs=tuple(_fetchable(copy, tensor) for tensor in checks.outputs),
        labels=tuple(_fetchable(copy, tensor) for tensor in checks.labels),
        inputs=inputs(model, ancestors(model.validation_roots, model.fed)),
        tallies=None if checks.tallied is None else _tallies(checks.tallied, copy),
    )


def epoch_tallies(
    tallied: Tallied, copy: GraphCopy, dtype: tf.DType
) -> tuple[EpochTallies, tf.Operation]:
    """With the op that adds a batch's sums, which are fed as ``dtype``, to the epoch's."""
    tallies = _tallies(tallied, copy)
    shape = (tallies.size,)
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float64, shape=shape, shared_name=EPOCH_SUMS)
    sums, feed = Cell(EPOCH_SUMS, handle, shape, tf.float64), tf.placeholder(dtype, shape)
    add = sums.assign(sums.read() + tf.cast(feed, tf.float64))
    return EpochTallies(tallies, sums.stored(changes=True, initial=0.0), feed.name), add


def _tallies(tallied: Tallied, copy: GraphCopy) -> Tallies:
    return Tallies(
        size=tallied.feed.shape.num_elements(),
        fetch=_fetchable(copy, tallied.fetch),
        feed=tallied.feed.name,
        results={name: _fetchable(copy, tensor) for name, tensor in tallied.results.items()},
    )


def _fetchable(copy: GraphCopy, tensor: tf.Tensor) -> str:
    """A tensor cannot be both fed and fetched, as labels would be."""
    return tf.identity(copy.twin(tensor)).name
