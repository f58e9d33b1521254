"""Tells probabilities from raw scores, and finds the cross-entropies that were written by hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import reduced_axes
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value

_EPSILON = 0.01  # a constant up to this size only keeps a logarithm finite
_SIGNED = {"BiasAdd", "Elu", "FusedBatchNormV3", "LeakyRelu", "LogSoftmax", "Selu", "Tanh"}
_LAYERS = kinds.MATMULS | {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Einsum"}
_SCORING = kinds.PRODUCTS | kinds.CROSS_ENTROPIES | {"GatherNd", "GatherV2"}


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
    """A sigmoid or a softmax, as an op or written out."""
    if step.op == "Exp":
        return step.inputs[0].op == "LogSoftmax"
    return step.op != "LogSoftmax" and scores_of(step) is not None


def scores_of(step: Step) -> Value | None:
    """What a sigmoid or a softmax squashed."""
    if softmax := as_softmax(step):
        return softmax.scores
    if step.op == "Sigmoid":
        return step.inputs[0]
    if step.op in kinds.DIVISIONS and step.inputs[0].scalar == 1:
        total = step.inputs[1].step  # 1 / (1 + exp(-x))
        if total.op in kinds.ADDITIONS and any(value.scalar == 1 for value in total.inputs):
            powers = (value.step.inputs[0] for value in total.inputs if value.op == "Exp")
            return next((power.step.inputs[0] for power in powers if power.op == "Neg"), None)
    return None


def unit_length_axes(step: Step) -> set[int] | None:
    """The axes of an ``l2_normalize``, which is ``x * rsqrt(max(sum(square(x)), epsilon))``."""
    if step.op != "Mul" or step.inputs[1].op != "Rsqrt":
        return None
    floor = step.inputs[1].step.inputs[0].step
    total = floor.inputs[0].step if floor.op == "Maximum" else floor
    if total.op != "Sum" or total.inputs[0].op != "Square":
        return None
    return reduced_axes(total) if total.inputs[0].step.inputs[0] is step.inputs[0] else None


def share_axes(step: Step) -> set[int] | None:
    """The axes of an ``x / sum(x)``."""
    total = flow.root(step.inputs[1]).step if step.op in kinds.DIVISIONS else None
    if total is None or total.op != "Sum" or total.inputs[0] is not step.inputs[0]:
        return None
    return reduced_axes(total)


def is_layer_output(step: Step) -> bool:
    """Of a layer that has no activation, or one that keeps the sign."""
    if step.op in _SIGNED:
        return True
    sources = [flow.root(value).step for value in step.inputs]
    if step.op in kinds.ADDITIONS:
        return any(source.op in _LAYERS and is_layer_output(source) for source in sources)
    # Probabilities times a matrix that a constraint keeps stochastic are probabilities again.
    return (
        step.op in _LAYERS
        and any(source.op in kinds.VARIABLES for source in sources)
        and not any(map(is_probability, sources))
    )


def probability_makers(value: Value, view: View) -> list[Step]:
    """What made the argument of a logarithm, behind clipping, ``1 - p`` and renormalising."""

    def further(step: Step) -> Sequence[Value]:
        if step.op in kinds.DIVISIONS:
            if view.origins[step.inputs[0]].is_label:
                return step.inputs[1:]  # the ratio in a KL divergence
            return step.inputs[:1] if share_axes(step) else ()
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
