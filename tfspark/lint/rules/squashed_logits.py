"""Probabilities, or other values that an activation has squashed, are used as logits.

The loss applies its own softmax or sigmoid. Fed values between 0 and 1, it can never become
confident. `slim.fully_connected` and `slim.conv2d` end in a ReLU unless told otherwise.

Bad:
    tf.losses.sparse_softmax_cross_entropy(y, tf.nn.softmax(scores))

Good:
    tf.losses.sparse_softmax_cross_entropy(y, scores)
"""

from collections.abc import Iterator, Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import place
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import (
    as_softmax,
    is_probability,
    probability_producers,
    scores_of,
    unit_length_axes,
)
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import KerasProblem, Problem

_BOUNDED = {"Softsign", "Tanh"}
_NAMES = {"ClipByValue": "clip", "Maximum": "clip", "Mul": "l2_normalize", "RealDiv": "sigmoid"}
_RECTIFIED = {"Relu", "Relu6"}
_POOLING = {"AvgPool", "Max", "MaxPool", "Mean", "ResizeBilinear", "ResizeNearestNeighbor"}
_MOST_GAIN = 2.5  # dropout scales by up to this; more is a deliberate temperature or soft cap


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op, logits, producer, what in _squashed(ctx):
        if ctx.origins[logits].is_prediction:
            name = "softmax" if as_softmax(producer) else _NAMES.get(producer.type, producer.type)
            yield Problem(
                op,
                f"the loss wants raw logits but gets {what}",
                f"pass the scores from before the {name.lower()} {place(producer)}; "
                "for a layer, set its activation to None",
                {"logits": logits},
                cause=producer.node,
            )


def _squashed(ctx: RuleContext) -> Iterator[tuple[OpResult, Value, OpResult, str]]:
    """Yields each loss op whose logits are limited, those, the op that limits them, and how."""
    for op, logits in _logits(ctx):
        producers = _producers(logits, ctx, mixing=True)
        if all(map(is_probability, producers)):
            yield op, logits, producers[0], "probabilities"
        elif all(map(_is_bounded, producers)):
            yield op, logits, producers[0], "values between -1 and 1"
        # A ReLU under global pooling is how SqueezeNet ends, so only a bare one counts.
        elif all(producer.type in _RECTIFIED for producer in _producers(logits, ctx, mixing=False)):
            yield op, logits, producers[0], "values that are never negative"
    for loss in ctx.cross_entropies:
        producer = flow.root(loss.logits).op
        if loss.kind != "sigmoid":
            continue  # a softmax does not mind where the logits start from
        if _is_log_probability(producer, ctx):
            yield loss.op, loss.logits, producer, "values that are never positive"
        elif producer.type in ("Abs", "Exp", "Softplus"):
            yield loss.op, loss.logits, producer, "values that are never negative"
    for op, scores in _hinges(ctx):
        if all(map(is_probability, producers := flow.producers(scores))):
            yield op, scores, producers[0], "probabilities"


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if loss.from_logits and loss.activation in ("sigmoid", "softmax"):
        yield KerasProblem(
            loss.loss_line,
            f"the loss has from_logits=True, but the last layer ends in a {loss.activation}",
            "pass from_logits=False, or take the activation off the last layer",
        )


def _is_bounded(op: OpResult) -> bool:
    if limits := flow.clip_limits(op):
        return max(map(abs, limits)) <= 1
    return is_probability(op) or op.type in _BOUNDED or bool(unit_length_axes(op))


def _is_log_probability(op: OpResult, ctx: RuleContext) -> bool:
    if op.type != "Log":
        return op.type == "LogSoftmax"
    return all(map(is_probability, probability_producers(op.inputs[0], ctx.origins)))


def _hinges(ctx: RuleContext) -> Iterator[tuple[OpResult, Value]]:
    """Yields each ``max(0, 1 - sign * score)`` whose sign is ``2 * label - 1``, and its score."""
    for op in ctx.of_type(["Maximum", "Relu"]):
        gap = ctx.origins.varying_operand(op)
        if gap and gap.op.type == "Sub" and (product := gap.op.inputs[1]).op.type == "Mul":
            pair = ctx.origins.prediction_and_label(product.op.inputs)
            if pair and pair[1].op.type == "Sub":
                yield op, pair[0]


def _logits(ctx: RuleContext) -> Iterator[tuple[OpResult, Value]]:
    for loss in ctx.cross_entropies:
        if flow.root(loss.logits).op.type != "Log":
            yield loss.op, loss.given_logits
    for term in ctx.log_likelihoods:
        if term.log.type == "LogSoftmax":
            yield term.op, term.log.inputs[0]
            continue
        for producer in filter(is_probability, term.producers):
            if scores := scores_of(producer):
                yield producer, scores


def _producers(logits: Value, ctx: RuleContext, mixing: bool) -> list[OpResult]:
    """Returns the ops that made the logits, behind dropout, small gains and (``mixing``) means."""

    def further(op: OpResult) -> Sequence[Value]:
        if as_softmax(op) or is_probability(op) or unit_length_axes(op):
            return ()
        value = ctx.origins.varying_operand(op)
        if mixing and op.type in _POOLING:
            return op.inputs[:1]
        if value is None:
            return op.inputs if mixing and op.type in kinds.ADDITIONS | {"AddN", "Mul"} else ()
        if op.type in ("ClipByValue", "Maximum", "Minimum", "SelectV2"):
            return () if _is_bounded(op) else [value]
        if op.type not in kinds.ADDITIONS | {"Mul", "RealDiv"}:
            return ()
        constant = flow.other_operand(op, value)
        if constant.scalar is None:
            is_mask = constant.op.type == "Cast" and constant.op.inputs[0].spec.dtype == "bool"
            return [value] if op.type == "Mul" and is_mask else ()
        if op.type == "RealDiv":
            return [value] if value is op.inputs[0] and constant.scalar * _MOST_GAIN >= 1 else ()
        most = _MOST_GAIN if op.type == "Mul" else 0.01
        return [value] if 0 <= constant.scalar <= most else ()

    return flow.producers(logits, further)
