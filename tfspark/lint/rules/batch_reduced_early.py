"""The batch axis is summed, averaged or indexed away before each record has been scored.

A reduction without `axis` also runs over the batch, and `outputs[-1]` of a batch-major tensor is
the last record. The loss then compares one prediction with every label, or lets errors cancel.

Bad:
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(user * item) - rating))

Good:
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(user * item, axis=1) - rating))
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import reduced_axes
from tfspark.lint.analysis.probabilities import is_probability
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.terms import data_terms
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import place
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "batch-reduced-early"

_HINGES = {"Maximum", "Relu", "Sigmoid", "Softplus"}
_SCORING = kinds.DIFFERENCES | kinds.PRODUCTS | kinds.CROSS_ENTROPIES


def explain(failure: Failure, survey: Survey) -> Problem | None:
    view = failure.view
    if len(failure.operands) != 2 or not (failure.loss or failure.step.op in kinds.DIFFERENCES):
        return None
    for pooled, other in (failure.operands, failure.operands[::-1]):
        origin = view.origins[pooled]
        if origin.pooled_by and origin.learned and view.origins[other].is_label:
            return _problem(
                origin.pooled_by, f"before it meets the labels {place(failure.step)}", view
            )
    return None


def check(view: View) -> Iterator[Problem]:
    meetings = _meetings(view)
    met = 0
    for _, inputs in meetings:
        met |= inputs
    for step in view.steps:
        if step.op in _SCORING and (pooling := _pooled_side(step, met, view)):
            yield _problem(pooling, f"before predictions meet labels {place(step)}", view)
        elif step.op in ("Abs", "Log", "Square") and (pooling := _cancels(step, meetings, view)):
            yield _problem(
                pooling, f"before the {step.op.lower()}, so records offset each other", view
            )
    terms = data_terms(view)
    if len(terms) == 1 and (pooling := _hinge_of_totals(terms[0].step, view)):
        yield _problem(pooling, "before the hinge, so records offset each other", view)


def _meetings(view: View) -> list[tuple[Step, int]]:
    """Where inputs, record by record, enter a layer or meet a prediction made from others."""
    meetings = []
    for step in view.steps:
        origins = [view.origins[value] for value in step.inputs]
        for own in origins:
            if own.per_record and any(
                other.learned and (not other.inputs or other.per_record & ~own.per_record)
                for other in origins
            ):
                meetings.append((step, own.per_record))
    return meetings


def _pooled_side(step: Step, met: int, view: View) -> Step | None:
    predicted, wanted = sorted((view.origins[v] for v in step.inputs), key=lambda o: o.is_label)
    if not (predicted.is_prediction and wanted.is_label) or wanted.inputs & met:
        return None
    if not any(map(view.batch_axes, step.inputs)):
        return None
    if wanted.inputs & predicted.inputs:
        return None  # a statistic of the labels themselves
    if wanted.per_record:
        return predicted.pooled_by
    # Two totals compare statistics on purpose, and a product with a label's total is a weighting.
    return wanted.pooled_by if predicted.per_record and step.op not in kinds.PRODUCTS else None


def _cancels(step: Step, meetings: list[tuple[Step, int]], view: View) -> Step | None:
    """``square(mean(p - y))`` or ``log(sum(p * y))``, where nothing else scores those labels."""
    pooling = flow.root(step.inputs[0]).step
    if pooling.op not in kinds.AVERAGES or view.origins[step.inputs[0]].pooled_by is not pooling:
        return None
    scores = flow.root(pooling.inputs[0])
    if scores.op != ("Mul" if step.op == "Log" else "Sub") or len(view.consumers(scores)) > 1:
        return None
    predicted, wanted = sorted(scores.step.inputs, key=lambda v: view.origins[v].is_label)
    if not (view.origins[predicted].is_prediction and view.origins[wanted].is_label):
        return None
    if step.op == "Log" and not _is_whole_likelihood(step, predicted, view):
        return None
    labels = view.origins[wanted].inputs
    others = [other for other, inputs in meetings if inputs & labels and other is not scores.step]
    return None if others else pooling


def _is_whole_likelihood(log: Step, predicted: Value, view: View) -> bool:
    alone = data_terms(view) == list(log.outputs)  # the log of a Dice ratio has more terms
    return alone and all(map(is_probability, flow.makers(predicted, view)))


def _hinge_of_totals(hinge: Step, view: View) -> Step | None:
    """A triplet or ranking loss whose scores are summed over the batch before they are compared."""
    if hinge.op == "Log" and hinge.inputs[0].op == "Sigmoid":
        hinge = hinge.inputs[0].step
    if hinge.op not in _HINGES or (gap := flow.varying_operand(hinge, view)) is None:
        return None

    def summands(step: Step) -> list[Value]:
        linear = step.op in kinds.ADDITIONS | {"Neg", "Sub"}
        return [v for v in step.inputs if linear and not flow.is_constant(v, view)]

    totals = flow.makers(gap, view, summands)
    pooled = all(view.origins[step.outputs[0]].pooled_by is step for step in totals)
    return totals[0] if len(totals) == 2 and pooled else None


def _problem(pooling: Step, when: str, view: View) -> Problem:
    source = pooling.inputs[0]
    batch = view.batch_axes(source)
    if pooling.op == "StridedSlice":
        index = (pooling.inputs[1].spec.const or (0,))[0]
        what, fix = "one record is picked", f"index the next axis instead: input[:, {index}]"
    else:
        what = "the batch axis is reduced"
        others = [axis for axis in range(len(source.dims)) if axis not in batch]
        wanted = sorted((reduced_axes(pooling) or set()) - batch.keys()) or others[:1]
        if wanted:
            fix = f"keep the batch axis: pass axis={wanted[0] if len(wanted) == 1 else wanted}"
        else:
            fix = "leave out this reduction"
        fix += ", and average over the batch last"
    return Problem(pooling, f"{what} {when}", fix, {"input": source, "result": pooling.outputs[0]})
