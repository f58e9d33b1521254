"""The batch axis of one tensor is lined up with some other axis of another.

Broadcasting lines axes up from the right, so [N] meets the last axis of [N, D]. That fails, unless
N happens to equal D, and then it is wrong without failing.

Bad:
    centred = x - tf.reduce_mean(x, axis=1)

Good:
    centred = x - tf.reduce_mean(x, axis=1, keepdims=True)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import axis_map
from tfspark.lint.analysis.losses import CrossEntropy
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import named
from tfspark.lint.analysis.working_size import working_size
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem

CODE = "batch-axis-misaligned"


def explain(failure: Failure, survey: Survey) -> Problem | None:
    step, view = failure.step, failure.view
    if failure.loss:
        problem = _transposed_loss(failure.loss, view)
    else:
        problem = _broadcast(step, view) or _per_class_weights(step, view) or _product(step, view)
    return problem or _other_axis_as_batch(failure, survey)


def _transposed_loss(loss: CrossEntropy, view: View) -> Problem | None:
    logits, labels = (list(view.batch_axes(value)) for value in loss.operands.values())
    if len(logits) != 1 or len(labels) != 1 or logits == labels:
        return None
    order = fixes.moved_axis(loss.given_logits, logits[0], labels[0])
    message = f"the batch is axis {logits[0]} of the logits but axis {labels[0]} of the labels"
    return Problem(loss.step, message, f"use tf.transpose(logits, {order})", loss.operands)


def _other_axis_as_batch(failure: Failure, survey: Survey) -> Problem | None:
    """The op would pass if the batch were as long as a record's first axis, usually time."""
    found = working_size(failure, survey)
    if found is None or found.source.node not in survey.feeds.inputs:
        return None
    if survey.passes(failure, 2 * found.rows):
        return None
    order = fixes.moved_axis(found.source.outputs[0], 1, 0)
    return Problem(
        failure.step,
        f"an axis of size {found.rows} of input {found.source.node.name!r} is taken for the batch",
        f"check time_major on the layers and the loss, or swap the axes: tf.transpose(x, {order})",
        failure.loss.operands if failure.loss else named(failure.tensors),
        cause=("axes of", found.source.node),
    )


def check(view: View) -> Iterator[Problem]:
    # Only a batch size that equals another size lets these run.
    for step in () if view.distinct else view.steps:
        if problem := _broadcast(step, view) or _product(step, view):
            yield problem


def _clash(step: Step, view: View) -> tuple[Value, Value, int] | None:
    """An operand with one batch axis, the other operand, and the size that the axis meets."""
    if step.op not in kinds.BROADCASTS or len(step.inputs) != 2:
        return None
    for own, other in (
        sorted(step.inputs, key=lambda value: len(value.dims))[::s] for s in (1, -1)
    ):
        if len(view.batch_axes(own)) == 1:
            at = next(iter(view.batch_axes(own))) + len(other.dims) - len(own.dims)
            size = other.dims[at] if at >= 0 else None
            if size is not None and size != 1 and at not in view.batch_axes(other):
                return own, other, size
    return None


def _broadcast(step: Step, view: View) -> Problem | None:
    clash = _clash(step, view)
    if clash is None or len(view.batch_axes(clash[1])) != 1:
        return None
    own, other, size = clash
    operands = named(step.inputs)
    own_name, other_name = ("left", "right") if own is step.inputs[0] else ("right", "left")
    (at,), (other_at,) = view.batch_axes(own), view.batch_axes(other)
    missing = len(other.dims) - len(own.dims)
    if missing == 0:
        fix = f"use tf.transpose({own_name}, {fixes.moved_axis(own, at, other_at)})"
    else:
        short, long = (own, other) if missing > 0 else (other, own)
        fix = f"use {own_name if missing > 0 else other_name}[{_index_to_match(short, long)}]"
        fix += ", or keepdims=True in the reduction that made it" * (short.op in kinds.REDUCTIONS)
    message = f"the batch axis of one operand lines up with an axis of size {size} of the other"
    return Problem(step, message, fix, operands)


def _index_to_match(short: Value, long: Value) -> str:
    """The subscript that gives the lower-ranked operand the other's axes."""
    rest, parts = list(short.dims), []
    for at, size in enumerate(long.dims):
        if rest and (rest[0] in (size, 1) or len(rest) == len(long.dims) - at):
            rest.pop(0)
            parts.append(":")
        else:
            parts.append("None")
    return ", ".join(parts)


def _per_class_weights(step: Step, view: View) -> Problem | None:
    clash = _clash(step, view)
    if clash is None or clash[1].dims != (clash[2],):
        return None
    own, _, size = clash
    name = "right" if own is step.inputs[0] else "left"
    class_counts = {loss.logits.dims[-1:] for loss in view.cross_entropies}
    class_counts |= {s.outputs[0].dims[-1:] for s in view.steps if s.op in kinds.SOFTMAXES}
    if size in own.dims:
        fix = f"use {name}[:, None], or put the batch axis first"
    elif (size,) in class_counts:
        fix = f"look up each record's weight by its class: tf.gather({name}, labels)"
    else:
        return None
    message = f"a vector of {size} values, not one for each record, lines up with the batch axis"
    return Problem(step, message, fix, named(step.inputs))


def _product(step: Step, view: View) -> Problem | None:
    """A layer's weights are multiplied along the batch axis."""
    if step.op not in kinds.MATMULS:
        return None
    for position, (data, weights) in enumerate((step.inputs, step.inputs[::-1])):
        batch, rank = view.batch_axes(data), len(data.dims)
        if flow.root(weights).op not in kinds.VARIABLES or len(batch) != 1 or rank != 2:
            continue
        kept = axis_map(step, position, data) or {}
        if batch.keys().isdisjoint(kept.values()) and data.dims[next(iter(batch))] == view.rows:
            features = data.dims[1 - next(iter(batch))]
            flips = ", transpose_a=True" * (1 in batch)
            flips += ", transpose_b=True" * (weights.dims[:1] != (features,))
            fix = f"use tf.matmul(records, weights{flips})"
            message = "matmul sums over the batch axis, not over the features"
            return Problem(step, message, fix, {"records": data, "weights": weights})
    return None
