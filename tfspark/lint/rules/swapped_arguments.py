"""A cross-entropy gets the model's output as its labels, and the labels as its predictions.

`tf.losses` and Keras take the labels first, and older code has them second. The loss still falls,
but towards the wrong optimum, or it has no gradient at all.

Bad:
    tf.losses.softmax_cross_entropy(logits, onehot)

Good:
    tf.losses.softmax_cross_entropy(onehot_labels=onehot, logits=logits)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import is_layer_output, is_probability, probability_makers
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "swapped-arguments"

_CLIPS = ("ClipByValue", "Maximum")


def check(view: View) -> Iterator[Problem]:
    logs = [step for step in view.steps if step.op in ("Log", "LogSoftmax")]
    scored = [loss.logits for loss in view.cross_entropies] + [log.inputs[0] for log in logs]
    # Reverse KL and symmetric cross-entropy also take the logarithm of the same predictions.
    also_scored = {view.origins[value].weights for value in scored}

    def is_swapped(predicted: Value, wanted: Value) -> bool:
        origin = view.origins[predicted]
        learns = origin.is_prediction and origin.weights not in also_scored
        return learns and bool(origin.weights) and view.origins[wanted].is_label

    for loss in view.cross_entropies:
        if is_swapped(loss.labels, loss.logits):
            yield _problem(loss.step, loss.given_labels, loss.given_logits, view)
    for log in logs:
        for step, logarithm in view.uses(log.outputs[0], flow.is_rearrangement):
            if step.op not in kinds.PRODUCTS:
                continue
            factor = flow.other_operand(step, logarithm)
            if is_swapped(factor, logarithm) and _is_model_output(factor, log, view):
                yield _problem(step, factor, log.inputs[0], view)


def _is_model_output(value: Value, log: Step, view: View) -> bool:
    """As against a loss, or a hidden layer, that the logarithm of some input weighs."""
    makers = probability_makers(value, view)
    # Keras clips what it takes for probabilities, and may add an epsilon after that.
    clipped = any(v.op in _CLIPS for v in (log.inputs[0], *log.inputs[0].step.inputs[:1]))
    by_keras = clipped and log.maker.call == log.inputs[0].step.maker.call
    return all(is_probability(maker) or (by_keras and is_layer_output(maker)) for maker in makers)


def _problem(step: Step, labels: Value, predictions: Value, view: View) -> Problem:
    return Problem(
        step,
        "the loss gets the model's output as labels, and the labels as predictions",
        "swap the two arguments, and pass them by name",
        {"as labels": labels, "as predictions": predictions},
        cause=("weights", view.origins[labels].weights),
    )
