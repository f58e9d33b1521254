"""A softmax or another normalisation, or an argmax, runs over an axis of size 1.

The softmax of one score is always 1, and its argmax is always 0, whatever the model says. Sparse
cross-entropy over one logit fails on every label but 0.

Bad:
    tf.nn.softmax_cross_entropy_with_logits_v2(labels=flag, logits=score)  # score [N, 1]

Good:
    tf.nn.sigmoid_cross_entropy_with_logits(labels=flag, logits=score)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import reduced_axes
from tfspark.lint.analysis.probabilities import (
    Softmax,
    as_softmax,
    share_axes,
    softmaxes,
    unit_length_axes,
)
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Value, upstream
from tfspark.lint.rules.problem import Problem

CODE = "single-class"

_TWO_CLASSES = (
    "for two classes and one logit use tf.nn.sigmoid_cross_entropy_with_logits, with float labels "
    "of the logits' shape; otherwise give the last layer one unit for each class"
)


def check(view: View) -> Iterator[Problem]:
    for loss in view.cross_entropies:
        if loss.kind != "sigmoid" and _always_one(loss.logits, {len(loss.logits.dims) - 1}, view):
            result = "every label but 0 fails" if loss.kind == "sparse" else "the loss is always 0"
            makers = flow.makers(loss.given_logits, view)
            yield Problem(
                loss.step,
                f"softmax cross-entropy gets one logit, so {result}",
                _TWO_CLASSES,
                loss.operands,
                "error",
                cause=makers[0].node,
            )
    yield from _softmaxes(view)
    for step in view.steps:
        axes = None if as_softmax(step) else share_axes(step) or unit_length_axes(step)
        if (
            axes
            and view.origins[step.inputs[0]].learned
            and _always_one(step.inputs[0], axes, view)
        ):
            yield Problem(
                step,
                "normalising over an axis of size 1 gives the same whatever the model says",
                "for one output use binary cross-entropy or a regression loss; "
                "otherwise give the last layer one unit for each class",
                {"input": step.inputs[0]},
                cause=flow.makers(step.inputs[0], view)[0].node,
            )
        if step.op in kinds.ARG_EXTREMES and _always_one(step.inputs[0], reduced_axes(step), view):
            labels = {flow.root(loss.labels) for loss in view.cross_entropies}
            yield Problem(
                step,
                f"{step.op.lower()} over an axis of size 1 is always 0",
                "class ids need no argmax: use tf.squeeze(input, axis=-1); "
                "for one probability, compare it with 0.5",
                {"input": step.inputs[0]},
                "error" if step.outputs[0] in labels else "warning",
            )


def _softmaxes(view: View) -> Iterator[Problem]:
    found = softmaxes(view)
    lone = [softmax for softmax in found if _always_one(softmax.scores, softmax.axes, view)]
    # A decoder attends to one position at its first step, and to more at the later ones.
    grown = {softmax.step.maker.call for softmax in found if softmax not in lone}
    for softmax in lone:
        if softmax.step.maker.call in grown or _attends_to_one_key(softmax, view):
            continue
        scores, batch = softmax.scores, view.batch_axes(softmax.scores)
        others = [a for a, size in enumerate(scores.dims) if size != 1 and a not in batch]
        yield Problem(
            softmax.step,
            "softmax over an axis of size 1 gives 1 whatever the scores",
            f"name the axis to normalise: tf.nn.softmax(scores, axis={others[-1]})"
            if others
            else "for two classes use tf.sigmoid(scores); otherwise give the layer a unit for each",
            {"scores": scores},
        )


def _always_one(value: Value, axes: set[int] | None, view: View) -> bool:
    """Not by the luck of a made-up size, nor because the batch has one record."""
    value = view.unfilled.counterpart(value, view) or value
    if not axes or not value.dims:
        return False
    if view.rows == 1 and (0 in axes or value.op == "Transpose" or set(value.dims) == {1}):
        return False
    return all(value.dims[axis] == 1 for axis in axes)


def _attends_to_one_key(softmax: Softmax, view: View) -> bool:
    """Queries times transposed keys: a general layer, which may be given one key on purpose."""
    sources = upstream(
        [softmax.scores.step], lambda s: s.inputs if s.op in kinds.ELEMENTWISE else ()
    )
    return any(
        (step.op == "Einsum" or step.node.attr("adj_y") or step.inputs[1].op == "Transpose")
        and all(view.origins[value].inputs for value in step.inputs)
        for step in sources
        if step.op in kinds.MATMULS or (step.op == "Einsum" and len(step.inputs) == 2)
    )
