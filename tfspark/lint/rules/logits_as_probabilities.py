"""Raw scores are used as if they were probabilities: under a logarithm, or as soft labels.

Keras's losses and `tf.losses.log_loss` expect probabilities by default. Keras clips scores into
(0, 1), which leaves most of them no gradient; a bare `tf.log` gives NaN.

Bad:
    tf.keras.losses.SparseCategoricalCrossentropy()(y, scores)

Good:
    tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, scores)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import (
    is_layer_output,
    log_likelihoods,
    probability_makers,
)
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step
from tfspark.lint.rules.problem import Problem

CODE = "logits-as-probabilities"


def check(view: View) -> Iterator[Problem]:
    for term in log_likelihoods(view):
        if term.log.op != "Log":
            continue
        makers = probability_makers(term.log.inputs[0], view)
        if all(is_layer_output(maker) or _is_cut_at_one(maker, view) for maker in makers):
            yield Problem(
                term.step,
                "the loss takes the logarithm of raw scores, as if they were probabilities",
                "pass from_logits=True to a Keras loss, use a cross-entropy that takes logits, "
                "or apply tf.nn.softmax or tf.sigmoid first",
                {"scores": makers[0].outputs[0], "labels": term.labels},
                cause=makers[0].node,
            )
    for loss in view.cross_entropies:
        # With labels in the logits' place too, the arguments are swapped.
        if loss.kind != "sparse" and all(
            view.origins[v].is_prediction for v in loss.operands.values()
        ):
            makers = flow.makers(loss.given_labels, view)
            if all(is_layer_output(maker) for maker in makers):
                squash = "tf.sigmoid" if loss.kind == "sigmoid" else "tf.nn.softmax"
                yield Problem(
                    loss.step,
                    "the loss wants probabilities as labels but gets raw scores",
                    f"use {squash}(labels)",
                    loss.operands,
                    cause=makers[0].node,
                )


def _is_cut_at_one(step: Step, view: View) -> bool:
    """A ReLU is a fair rate for a Poisson loss, but Keras clips it if it expects a probability."""
    uses = view.uses(step.outputs[0], flow.is_rearrangement) if step.op == "Relu" else ()
    return any(user.op in ("ClipByValue", "Minimum") for user, _ in uses)
