"""A softmax, an argmax or `l2_normalize` runs across the records instead of within each.

`tf.argmax` takes axis 0 unless told otherwise, and `l2_normalize` and `reduce_sum` take every axis.
A record's result then depends on the others in its batch. Ranking a batch as one list is let be.

Bad:
    probabilities = tf.nn.softmax(logits, axis=0)

Good:
    probabilities = tf.nn.softmax(logits, axis=-1)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import reduced_axes
from tfspark.lint.analysis.probabilities import (
    Softmax,
    as_softmax,
    share_axes,
    softmaxes,
    unit_length_axes,
)
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "over-batch-axis"


def explain(failure: Failure, survey: Survey) -> Problem | None:
    found = (_argmax_behind(value, failure.view) for value in failure.operands)
    return next(filter(None, found), None)


def check(view: View) -> Iterator[Problem]:
    across = [s for s in softmaxes(view) if _crosses_records(s.scores, s.axes, view)]
    if any(_normalises_labels(step, view) for step in view.steps):
        return  # the batch is a list
    yield from _unit_lengths(view)
    for softmax in across:
        if not _is_trained_through(softmax.step.outputs[0], view):
            continue  # targets balanced over the batch, as by Sinkhorn's method
        if _class_axis(softmax.scores, view) is not None or _has_complement(softmax, view):
            scores = softmax.scores
            if scores.op == "Transpose" and scores.step.maker.call == softmax.step.maker.call:
                scores = scores.step.inputs[0]  # softmax moves its axis to the end
            axis = _class_axis(scores, view)
            fix = "tf.sigmoid(scores)" if axis is None else f"tf.nn.softmax(scores, axis={axis})"
            yield _softmax_problem(softmax.step, scores, f"use {fix}")
    for loss in view.cross_entropies:
        if problem := _argmax_behind(loss.labels, view):
            yield problem
        elif (
            loss.kind == "dense"
            and _crosses_records(loss.logits, {1}, view)
            and flow.root(loss.labels).op == "Placeholder"
        ):
            axis = _class_axis(loss.given_logits, view)
            fix = "use sigmoid cross-entropy" if axis is None else f"pass axis={axis}"
            yield _softmax_problem(loss.step, loss.given_logits, fix)


def _normalises_labels(step: Step, view: View) -> bool:
    softmax = as_softmax(step)
    axes = softmax.axes if softmax else share_axes(step)
    if not axes or not view.origins[step.inputs[0]].is_label:
        return False
    return not axes.isdisjoint(view.batch_axes(step.inputs[0]))


def _is_trained_through(value: Value, view: View) -> bool:
    (loss,) = view.trace.results
    uses = view.uses(value, lambda step: step.op != "StopGradient" and step is not loss.step)
    return any(step is loss.step for step, _ in uses)


def _unit_lengths(view: View) -> Iterator[Problem]:
    """``tf.nn.l2_normalize`` with no axis gives the whole batch, not each record, length 1."""
    for step in view.steps:
        if not (axes := unit_length_axes(step)):
            continue
        vectors = step.inputs[0]
        axis, learned = _class_axis(vectors, view), view.origins[vectors].is_prediction
        if learned and axis in axes and _crosses_records(vectors, axes, view):
            yield Problem(
                step,
                "l2_normalize runs across the records of the batch, not within each",
                f"name the axis: tf.nn.l2_normalize(input, axis={axis})",
                {"input": vectors},
            )


def _softmax_problem(step: Step, scores: Value, fix: str) -> Problem:
    return Problem(
        step,
        "softmax normalises across the records of the batch, not across classes",
        f"{fix}, so that each record is normalised by itself",
        {"scores": scores},
    )


def _argmax_behind(value: Value, view: View) -> Problem | None:
    step = view.origins[value].pooled_by
    if step is None or step.op not in kinds.ARG_EXTREMES or view.origins[value].per_record:
        return None
    scores = step.inputs[0]
    if not (_crosses_records(scores, reduced_axes(step), view) and len(scores.dims) > 1):
        return None
    return Problem(
        step,
        f"{step.op.lower()} runs across the records of the batch, not across classes",
        f"name the class axis: tf.{step.op.lower()}(input, axis=-1)",
        {"input": scores, "result": step.outputs[0]},
    )


def _crosses_records(value: Value, axes: set[int] | None, view: View) -> bool:
    """A grid of records against records has classes that are records, so it does not count."""
    batch = view.batch_axes(value)
    if len(batch) != 1 or not axes or None in value.dims or not view.origins[value].per_record:
        return False
    (axis,) = batch
    folded = value.dims[axis] != view.rows and len(axes) == 1  # say, over all of a batch's steps
    # With a batch size written into the graph, a grid's second batch axis may go unnoticed.
    unclear = not view.distinct and value.dims.count(view.rows) > 1 and value.op != "Transpose"
    return axis in axes and not folded and not unclear


def _class_axis(value: Value, view: View) -> int | None:
    batch = view.batch_axes(value)
    axes = [axis for axis, size in enumerate(value.dims) if size != 1 and axis not in batch]
    return max(axes, default=None)


def _has_complement(softmax: Softmax, view: View) -> bool:
    """``1 - p`` shows that the one score of each record was meant as a probability."""
    uses = view.uses(softmax.step.outputs[0], flow.is_rearrangement)
    return any(step.op == "Sub" and step.inputs[0].scalar == 1 for step, _ in uses)
