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

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import (
    is_probability,
    log_likelihoods,
    probability_makers,
)
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step
from tfspark.lint.rules.problem import Problem

CODE = "logits-as-probabilities"

_SIGNED = {"BiasAdd", "Elu", "FusedBatchNormV3", "LeakyRelu", "LogSoftmax", "Selu", "Tanh"}
_LAYERS = kinds.MATMULS | {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Einsum"}


def check(view: View) -> Iterator[Problem]:
    for term in log_likelihoods(view):
        if term.log.op != "Log":
            continue
        makers = probability_makers(term.log.inputs[0], view)
        if all(_can_be_negative(maker, view) or _is_cut_at_one(maker, view) for maker in makers):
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
            if all(_can_be_negative(maker, view) for maker in makers):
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


def _can_be_negative(step: Step, view: View) -> bool:
    """The output of a layer that has no activation, or of one that keeps the sign."""
    if step.op in _SIGNED:
        return True
    sources = [flow.root(value).step for value in step.inputs]
    if step.op in kinds.ADDITIONS:
        return any(source.op in _LAYERS and _can_be_negative(source, view) for source in sources)
    # Probabilities times a matrix that a constraint keeps stochastic are probabilities again.
    return (
        step.op in _LAYERS
        and any(source.op in kinds.VARIABLES for source in sources)
        and not any(map(is_probability, sources))
    )
