"""Probabilities, or other values that an activation has squashed, are used as logits.

The loss applies its own softmax or sigmoid. Fed values between 0 and 1, it can never become
confident. `slim.fully_connected` and `slim.conv2d` end in a ReLU unless told otherwise.

Bad:
    tf.losses.sparse_softmax_cross_entropy(y, tf.nn.softmax(scores))

Good:
    tf.losses.sparse_softmax_cross_entropy(y, scores)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import (
    as_softmax,
    is_probability,
    log_likelihoods,
    probability_makers,
    scores_of,
    unit_length_axes,
)
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import place
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "squashed-logits"

_BOUNDED = {"Softsign", "Tanh"}
_NAMES = {"ClipByValue": "clip", "Maximum": "clip", "Mul": "l2_normalize", "RealDiv": "sigmoid"}
_RECTIFIED = {"Relu", "Relu6"}
_POOLING = {"AvgPool", "Max", "MaxPool", "Mean", "ResizeBilinear", "ResizeNearestNeighbor"}
_MOST_GAIN = 2.5  # dropout scales by up to this; more is a deliberate temperature or soft cap


def check(view: View) -> Iterator[Problem]:
    for step, logits in _logits(view):
        makers = _makers(logits, view, mixing=True)
        if all(map(is_probability, makers)):
            yield from _problem(step, logits, makers[0], "probabilities", view)
        elif all(map(_is_bounded, makers)):
            yield from _problem(step, logits, makers[0], "values between -1 and 1", view)
        # A ReLU under global pooling is how SqueezeNet ends, so only a bare one counts.
        elif all(maker.op in _RECTIFIED for maker in _makers(logits, view, mixing=False)):
            yield from _problem(step, logits, makers[0], "values that are never negative", view)
    for loss in view.cross_entropies:
        maker = flow.root(loss.logits).step
        if loss.kind != "sigmoid":
            continue  # a softmax does not mind where the logits start from
        if _is_log_probability(maker, view):
            yield from _problem(
                loss.step, loss.logits, maker, "values that are never positive", view
            )
        elif maker.op in ("Abs", "Exp", "Softplus"):
            yield from _problem(
                loss.step, loss.logits, maker, "values that are never negative", view
            )
    for step, scores in _hinges(view):
        if all(map(is_probability, makers := flow.makers(scores, view))):
            yield from _problem(step, scores, makers[0], "probabilities", view)


def _problem(step: Step, logits: Value, maker: Step, what: str, view: View) -> Iterator[Problem]:
    if view.origins[logits].is_prediction:
        name = "softmax" if as_softmax(maker) else _NAMES.get(maker.op, maker.op.lower())
        yield Problem(
            step,
            f"the loss wants raw logits but gets {what}",
            f"pass the scores from before the {name} {place(maker)}; "
            "for a layer, set its activation to None",
            {"logits": logits},
            cause=maker.node,
        )


def _is_bounded(step: Step) -> bool:
    # tf.clip_by_value makes maximum(minimum(x, high), low).
    if step.op == "ClipByValue" or (step.op == "Maximum" and step.inputs[0].op == "Minimum"):
        inner = step.inputs[0].step.inputs[1:] if step.op == "Maximum" else ()
        limits = [value.scalar for value in (*step.inputs[1:], *inner)]
        return None not in limits and max(map(abs, limits)) <= 1
    return is_probability(step) or step.op in _BOUNDED or bool(unit_length_axes(step))


def _is_log_probability(step: Step, view: View) -> bool:
    if step.op != "Log":
        return step.op == "LogSoftmax"
    return all(map(is_probability, probability_makers(step.inputs[0], view)))


def _hinges(view: View) -> Iterator[tuple[Step, Value]]:
    """``max(0, 1 - sign * score)``, with the sign made from a label as ``2 * label - 1``."""
    for step in view.steps:
        if step.op not in ("Maximum", "Relu") or not (gap := flow.varying_operand(step, view)):
            continue
        if gap.op == "Sub" and (product := gap.step.inputs[1]).op == "Mul":
            scores, sign = sorted(product.step.inputs, key=lambda v: view.origins[v].is_label)
            if view.origins[sign].is_label and sign.op == "Sub":
                yield step, scores


def _logits(view: View) -> Iterator[tuple[Step, Value]]:
    for loss in view.cross_entropies:
        if flow.root(loss.logits).op != "Log":
            yield loss.step, loss.given_logits
    for term in log_likelihoods(view):
        if term.log.op == "LogSoftmax":
            yield term.step, term.log.inputs[0]
            continue
        for maker in filter(is_probability, probability_makers(term.log.inputs[0], view)):
            if scores := scores_of(maker):
                yield maker, scores


def _makers(logits: Value, view: View, mixing: bool) -> list[Step]:
    """What made the logits, behind dropout and small gains, and with ``mixing`` behind averages."""

    def further(step: Step) -> Sequence[Value]:
        if as_softmax(step) or is_probability(step) or unit_length_axes(step):
            return ()
        value = flow.varying_operand(step, view)
        if mixing and step.op in _POOLING:
            return step.inputs[:1]
        if value is None:
            return step.inputs if mixing and step.op in kinds.ADDITIONS | {"AddN", "Mul"} else ()
        if step.op in ("ClipByValue", "Maximum", "Minimum", "SelectV2"):
            return () if _is_bounded(step) else [value]
        if step.op not in kinds.ADDITIONS | {"Mul", "RealDiv"}:
            return ()
        constant = flow.other_operand(step, value)
        if constant.scalar is None:
            is_mask = constant.op == "Cast" and constant.step.inputs[0].spec.dtype == "bool"
            return [value] if step.op == "Mul" and is_mask else ()
        if step.op == "RealDiv":
            return [value] if value is step.inputs[0] and constant.scalar * _MOST_GAIN >= 1 else ()
        most = _MOST_GAIN if step.op == "Mul" else 0.01
        return [value] if 0 <= constant.scalar <= most else ()

    return flow.makers(logits, view, further)
