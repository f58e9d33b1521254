"""Finds the softmaxes in a trace, and the cross-entropies that the user wrote out by hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import reduced_axes
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value

_EPSILON = 0.01  # a constant up to this size only keeps a logarithm finite


class Softmax(NamedTuple):
    step: Step
    scores: Value
    axes: set[int]


class LogLikelihood(NamedTuple):
    """``log`` takes the logarithm, and ``step`` weighs or picks its elements by ``labels``."""

    log: Step
    step: Step
    logarithm: Value
    labels: Value


def as_softmax(step: Step) -> Softmax | None:
    """The op itself, or ``exp(x) / reduce_sum(exp(x))``."""
    if step.op in kinds.SOFTMAXES and step.inputs[0].dims:
        return Softmax(step, step.inputs[0], {len(step.inputs[0].dims) - 1})
    if step.op in kinds.DIVISIONS and step.inputs[0].op == "Exp":
        scores, total = step.inputs[0].step.inputs[0], flow.root(step.inputs[1]).step
        if total.op == "Sum" and total.inputs[0].op == "Exp":
            axes = reduced_axes(total)
            if axes and total.inputs[0].step.inputs[0] is scores:
                return Softmax(step, scores, axes)
    return None


def softmaxes(view: View) -> list[Softmax]:
    return [softmax for step in view.steps if (softmax := as_softmax(step))]


def is_probability(step: Step) -> bool:
    return step.op == "Sigmoid" or (step.op != "LogSoftmax" and as_softmax(step) is not None)


def probability_makers(value: Value, view: View) -> list[Step]:
    """What made the argument of a logarithm, behind clipping, ``1 - p`` and renormalising."""

    def further(step: Step) -> Sequence[Value]:
        if step.op in kinds.DIVISIONS:
            if view.origins[step.inputs[0]].is_label:
                return step.inputs[1:]  # the ratio in a KL divergence
            total = flow.root(step.inputs[1]).step
            return (
                step.inputs[:1] if total.op == "Sum" and total.inputs[0] is step.inputs[0] else ()
            )
        value = flow.varying_operand(step, view)
        if value is None:
            return ()
        if step.op in ("ClipByValue", "Maximum", "Minimum"):
            return [value]
        if step.op in kinds.ADDITIONS or step.op == "Sub":
            constant = flow.other_operand(step, value).scalar
            complement = step.op == "Sub" and value is step.inputs[1]
            if constant is not None and abs(constant - complement) <= _EPSILON:
                return [value]
        return ()

    return flow.makers(value, view, lambda step: () if as_softmax(step) else further(step))


def log_likelihoods(view: View) -> Iterator[LogLikelihood]:
    """Logarithms of predictions that labels weigh, pick from, or meet in a cross-entropy op."""

    def scales(step: Step) -> bool:
        if step.op in kinds.PRODUCTS:
            return not any(view.origins[value].is_label for value in step.inputs)
        return step.op == "Neg" or flow.is_rearrangement(step)

    for log in view.steps:
        if log.op in ("Log", "LogSoftmax") and view.origins[log.outputs[0]].is_prediction:
            for step, logarithm in view.uses(log.outputs[0], scales):
                if step.op in _SCORING:
                    labels = flow.other_operand(step, logarithm)
                    if view.origins[labels].is_label:
                        yield LogLikelihood(log, step, logarithm, labels)


_SCORING = kinds.PRODUCTS | kinds.CROSS_ENTROPIES | {"GatherNd", "GatherV2"}
