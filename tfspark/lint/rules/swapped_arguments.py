"""A loss gets the model's output as its labels, and the labels as its predictions.

`tf.losses` and Keras take the labels first, and older code has them second. The loss still falls,
but towards the wrong optimum, or it has no gradient at all.

Bad:
    tf.losses.softmax_cross_entropy(logits, onehot)

Good:
    tf.losses.softmax_cross_entropy(onehot_labels=onehot, logits=logits)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import (
    is_layer_output,
    is_probability,
    probability_producers,
)
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_CLIPS = ("ClipByValue", "Maximum")


def check(ctx: RuleContext) -> Iterator[Problem]:
    logs = ctx.of_type(["Log", "LogSoftmax"])
    scored = [loss.logits for loss in ctx.cross_entropies] + [log.inputs[0] for log in logs]
    # Reverse KL and symmetric cross-entropy also take the logarithm of the same predictions.
    also_scored = {ctx.origins[value].weights for value in scored}

    def is_swapped(predicted: Value, wanted: Value) -> bool:
        origin = ctx.origins[predicted]
        learns = origin.is_prediction and origin.weights not in also_scored
        return learns and bool(origin.weights) and ctx.origins[wanted].is_label

    for loss in ctx.cross_entropies:
        if is_swapped(loss.labels, loss.logits):
            yield _problem(loss.op, loss.given_labels, loss.given_logits, ctx)
    for log in logs:
        for op, logarithm in ctx.uses(log.outputs[0], kinds.REARRANGEMENTS):
            if op.type not in kinds.PRODUCTS:
                continue
            factor = flow.other_operand(op, logarithm)
            if is_swapped(factor, logarithm) and _is_model_output(factor, log, op, ctx):
                yield _problem(op, factor, log.inputs[0], ctx)
    for op in ctx.of_type(["Mul"]):
        if (labels := _hinge_labels(op)) and is_swapped(labels, op.inputs[1]):
            yield _problem(op, labels, op.inputs[1], ctx)


def _hinge_labels(product: OpResult) -> Value | None:
    """Returns the labels in the ``(2 * labels - 1) * logits`` of a library's hinge loss."""
    signs = product.inputs[0].op
    if signs.type != "Sub" or signs.call_site.call != product.call_site.call:
        return None
    doubled = signs.inputs[0].op
    is_hinge = doubled.type == "Mul" and doubled.inputs[0].scalar == 2
    return doubled.inputs[1] if is_hinge and "hinge" in product.node.name else None


def _is_model_output(value: Value, log: OpResult, product: OpResult, ctx: RuleContext) -> bool:
    """Returns whether a value is a model's output, and not a loss or a hidden layer."""
    producers = probability_producers(value, ctx.origins)
    # Keras clips what it takes for probabilities, and may add an epsilon after that.
    clipped = any(v.op.type in _CLIPS for v in (log.inputs[0], *log.inputs[0].op.inputs[:1]))
    by_keras = clipped and log.call_site.call == log.inputs[0].op.call_site.call
    is_scored = by_keras or product.outputs[0] in ctx.terms
    return all(
        is_probability(producer) or (is_scored and is_layer_output(producer))
        for producer in producers
    )


def _problem(op: OpResult, labels: Value, predictions: Value, ctx: RuleContext) -> Problem:
    return Problem(
        op,
        "the loss gets the model's output as labels, and the labels as predictions",
        "swap the two arguments, and pass them by name",
        {"as labels": labels, "as predictions": predictions},
        cause=("weights", ctx.origins[labels].weights),
    )
