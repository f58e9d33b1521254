"""A softmax or another normalisation, or an argmax, runs over an axis of size 1.

The softmax of one score is always 1, and its argmax is always 0, whatever the model says. Sparse
cross-entropy over one logit fails on every label but 0.

Bad:
    tf.nn.softmax_cross_entropy_with_logits_v2(labels=flag, logits=score)  # score [N, 1]

Good:
    tf.nn.sigmoid_cross_entropy_with_logits(labels=flag, logits=score)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import Softmax, as_softmax, share_axes, unit_length_axes
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.edits import find_word
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import KerasProblem, Problem

_CONSTANT = "softmax over an axis of size 1 gives 1 whatever the scores"
_ONE_UNIT = "for two classes take a sigmoid; otherwise give the layer a unit for each class"
_TWO_CLASSES = (
    "for two classes and one logit use tf.nn.sigmoid_cross_entropy_with_logits, with float labels "
    "of the logits' shape; otherwise give the last layer one unit for each class"
)


def check(ctx: RuleContext) -> Iterator[Problem]:
    yield from check_metric(ctx)
    yield from _softmaxes(ctx)
    for op in ctx.of_type(kinds.DIVISIONS | kinds.DIFFERENCES | {"Mul"}):
        axes = None if as_softmax(op) else share_axes(op) or unit_length_axes(op) or _centred(op)
        if axes and ctx.origins[op.inputs[0]].learned and _always_one(op.inputs[0], axes, ctx):
            yield Problem(
                op,
                "normalising over an axis of size 1 gives the same whatever the model says",
                "for one output use binary cross-entropy or a regression loss; "
                "otherwise give the last layer one unit for each class",
                {"input": op.inputs[0]},
                cause=flow.producers(op.inputs[0])[0].node,
            )


def check_metric(ctx: RuleContext) -> Iterator[Problem]:
    for loss in ctx.cross_entropies:
        if loss.kind != "sigmoid" and _always_one(loss.logits, {len(loss.logits.dims) - 1}, ctx):
            result = "every label but 0 fails" if loss.kind == "sparse" else "the loss is always 0"
            producers = flow.producers(loss.given_logits)
            yield Problem(
                loss.op,
                f"softmax cross-entropy gets one logit, so {result}",
                _TWO_CLASSES,
                loss.operands,
                "error",
                cause=producers[0].node,
            )
    for op in ctx.of_type(kinds.ARG_EXTREMES):
        if _always_one(op.inputs[0], reduced_axes(op), ctx):
            labels = {flow.root(loss.labels) for loss in ctx.cross_entropies}
            yield Problem(
                op,
                f"{op.type.lower()} over an axis of size 1 is always 0",
                "a column of class ids needs no argmax; for one probability, compare it with 0.5",
                {"input": op.inputs[0]},
                "error" if op.outputs[0] in labels else "warning",
            )


def _softmaxes(ctx: RuleContext) -> Iterator[Problem]:
    lone = [each for each in ctx.softmaxes if _always_one(each.scores, each.axes, ctx)]
    # A decoder attends to one position at its first step, and to more at the later ones.
    grown = {softmax.op.call_site.call for softmax in ctx.softmaxes if softmax not in lone}
    for softmax in lone:
        if softmax.op.call_site.call in grown or _attends_to_one_key(softmax, ctx):
            continue
        scores, others = softmax.scores, ctx.record_axes(softmax.scores)
        is_mask = len(scores.dims) > 3 and len(others) == len(scores.dims) - 2  # of pixels
        axis = others[-1] if others and not is_mask else None
        yield Problem(
            softmax.op,
            _CONSTANT,
            _ONE_UNIT if axis is None else "name the axis to normalise",
            {"scores": scores},
            rewrites=[fixes.softmax_over(softmax.op, axis, ctx)],
        )


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if loss.units != 1 or not loss.has_one_label:
        return
    if loss.activation == "softmax":
        word = find_word(loss.layer_line, "softmax") if loss.kind == "sigmoid" else None
        edits = word.renamed("softmax", "sigmoid") if word else []
        yield KerasProblem(loss.layer_line, _CONSTANT, _ONE_UNIT, "error", edits)
    elif loss.kind in ("dense", "sparse") and loss.outputs:
        message = f"{loss.name} gets one output, so it has no classes to choose between"
        advice = "compile with binary_crossentropy, or give the last layer a unit for each class"
        yield KerasProblem(loss.loss_line, message, advice, "error")


def _centred(op: OpResult) -> set[int] | None:
    """Returns the last axis, if an op subtracts a tensor's own mean over it."""
    axes = share_axes(op, kinds.DIFFERENCES, "Mean")
    return axes if len(op.inputs[0].dims) > 1 and axes == {len(op.inputs[0].dims) - 1} else None


def _always_one(value: Value, axes: set[int] | None, ctx: RuleContext) -> bool:
    """Returns whether the axes have size 1 for any open size and any batch size."""
    value = ctx.unfilled.same_value(value, ctx) or value
    if not axes or not value.dims:
        return False
    if ctx.rows == 1 and (0 in axes or value.op.type == "Transpose" or set(value.dims) == {1}):
        return False
    return all(value.dims[axis] == 1 for axis in axes)


def _attends_to_one_key(softmax: Softmax, ctx: RuleContext) -> bool:
    """Returns whether the scores are queries times keys, where a single key may be deliberate."""
    sources = upstream(
        [softmax.scores.op], lambda s: s.inputs if s.type in kinds.ELEMENTWISE else ()
    )
    return any(
        (op.type == "Einsum" or op.node.attr("adj_y") or op.inputs[1].op.type == "Transpose")
        and all(ctx.origins[value].inputs for value in op.inputs)
        for op in sources
        if op.type in kinds.MATMULS or (op.type == "Einsum" and len(op.inputs) == 2)
    )
