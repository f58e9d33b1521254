"""The logits and the labels disagree on the number of classes.

Bad:
    tf.losses.softmax_cross_entropy(tf.one_hot(y, 10), slim.fully_connected(h, 9, None))

Good:
    tf.losses.softmax_cross_entropy(tf.one_hot(y, 10), slim.fully_connected(h, 10, None))
"""

from collections.abc import Iterator

from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import sizes
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import KerasProblem, Problem


def explain(failure: Failure) -> Problem | None:
    loss = failure.loss
    if loss is None or not loss.given_logits.dims or not loss.given_labels.dims:
        return None
    logits, labels = loss.given_logits, loss.given_labels
    have = sizes(logits, failure.ctx)[-1]
    if loss.kind == "sparse":
        ids = [label for label in loss.labels.spec.const or () if label is not None]
        if not ids or max(ids) < (logits.dims[-1] or max(ids) + 1):
            return None
        want = str(max(ids) + 1)
    else:
        if logits.dims[:-1] != labels.dims[:-1] or len(logits.dims) < 2:
            return None
        want = sizes(labels, failure.ctx)[-1]
    return Problem(
        loss.op,
        f"logits have {have} classes but labels have {want}",
        f"give the last layer {want} units, or encode the labels with {have} classes",
        loss.operands,
    )


def check(ctx: RuleContext) -> Iterator[Problem]:
    """Reports ids taken by argmax from rows wider than the logits: the last classes will fail."""
    for loss in ctx.cross_entropies:
        argmax = flow.root(loss.labels).op
        if loss.kind != "sparse" or argmax.type != "ArgMax" or not loss.logits.dims:
            continue
        for axis in reduced_axes(argmax) or ():
            have, want = loss.logits.dims[-1], argmax.inputs[0].dims[axis]
            if have and want and 1 < have < want and axis not in ctx.batch_axes(argmax.inputs[0]):
                yield Problem(
                    loss.op,
                    f"logits have {have} classes but labels have {want}",
                    f"give the last layer {want} units",
                    {"logits": loss.given_logits, "labels": argmax.inputs[0]},
                )


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if loss.kind is None or loss.has_one_label or loss.labels[:-1] != loss.outputs[:-1]:
        return
    if loss.labels and loss.labels != loss.outputs:
        yield KerasProblem(
            loss.layer_line,
            f"the last layer has {loss.units} units but the labels have {loss.labels[-1]} classes",
            f"give the last layer {loss.labels[-1]} units, or encode the labels to match it",
            "error",
        )
