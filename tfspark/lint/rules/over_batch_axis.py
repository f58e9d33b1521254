"""A softmax or an argmax runs across the records instead of across the classes.

`tf.argmax` takes axis 0 unless told otherwise, and a hand-written softmax sums over every axis. A
record's result then depends on the others in its batch. Ranking a batch as one list is let be.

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
from tfspark.lint.analysis.probabilities import Softmax, softmaxes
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
    if any(view.origins[softmax.scores].is_label for softmax in across):
        return  # the labels are normalised in the same way: the batch is a list
    for softmax in across:
        if _has_classes(softmax.scores, view):
            yield _softmax_problem(softmax.step, softmax.scores, "tf.nn.softmax(scores, axis=-1)")
        elif _has_complement(softmax, view):
            yield _softmax_problem(softmax.step, softmax.scores, "tf.sigmoid(scores)")
    for loss in view.cross_entropies:
        if problem := _argmax_behind(loss.labels, view):
            yield problem
        elif (
            loss.kind == "dense"
            and _crosses_records(loss.logits, {1}, view)
            and flow.root(loss.labels).op == "Placeholder"
        ):
            use = "axis=-1" if _has_classes(loss.logits, view) else "the sigmoid cross-entropy"
            yield _softmax_problem(loss.step, loss.logits, use)


def _softmax_problem(step: Step, scores: Value, use: str) -> Problem:
    if scores.op == "Transpose" and scores.step.maker.call == step.maker.call:
        scores = scores.step.inputs[0]  # softmax moves its axis to the end
    return Problem(
        step,
        "softmax normalises across the records of the batch, not across classes",
        f"use {use}, so that each record is normalised by itself",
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
    if len(batch) != 1 or not axes or not view.origins[value].per_record:
        return False
    (axis,) = batch
    own_size = value.dims[axis] == view.rows or len(axes) > 1
    return (
        axis in axes
        and own_size
        and (view.distinct or value.dims.count(view.rows) == 1 or (value.op == "Transpose"))
    )


def _has_classes(value: Value, view: View) -> bool:
    batch = view.batch_axes(value)
    return any(size != 1 for axis, size in enumerate(value.dims) if axis not in batch)


def _has_complement(softmax: Softmax, view: View) -> bool:
    """``1 - p`` shows that the one score of each record was meant as a probability."""
    uses = view.uses(softmax.step.outputs[0], flow.is_rearrangement)
    return any(step.op == "Sub" and step.inputs[0].scalar == 1 for step, _ in uses)
