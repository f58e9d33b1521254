"""A softmax runs over one axis of a record, but its result is used as if it ran over another.

Class probabilities then sum to 1 over the time steps, or attention weights over the queries. A mask
that is added along the queries, and not the keys, changes nothing.

Bad:
    log_p = tf.nn.log_softmax(scores, axis=1)  # scores [N, T, C], against one-hot tags

Good:
    log_p = tf.nn.log_softmax(scores, axis=2)
"""

from collections.abc import Iterator, Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map, reduced_axes, source_axis
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import place
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import Softmax, as_softmax, share_axes
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import KerasProblem, Problem


def check(ctx: RuleContext) -> Iterator[Problem]:
    for term in ctx.log_likelihoods:
        axis = _class_axis(term.op, term.logarithm, term.labels, ctx)
        if axis is not None and (softmax := _softmax_across(term.logarithm, axis, ctx)):
            yield _problem(softmax, f"the loss {place(term.op)} has the classes")
    for loss in ctx.cross_entropies:
        if loss.kind != "dense" or not loss.labels.dims:
            continue
        *_, (source, axis) = flow.along_axis(loss.labels, len(loss.labels.dims) - 1)
        is_one_hot = source.op.type == "OneHot"
        if is_one_hot and not _has_classes_on(source, axis) and axis not in ctx.batch_axes(source):
            yield Problem(
                loss.op,
                "the cross-entropy normalises one axis, but the labels are one-hot along another",
                "put the classes on the axis that the loss normalises, by default the last",
                loss.operands,
            )
    yield from _attention(ctx)
    yield from filter(None, (_idle_mask(softmax, ctx) for softmax in ctx.softmaxes))


def _attention(ctx: RuleContext) -> Iterator[Problem]:
    """Reports square weights that do not sum to 1 over the axis that the weighted sum removes."""
    for op in ctx.of_type(kinds.MATMULS | {"Einsum"}):
        for position, weights in enumerate(op.inputs):
            rank = len(weights.dims)
            if rank < 3 or len(op.inputs) != 2 or weights.dims[-1] != weights.dims[-2]:
                continue
            kept = (axis_map(op, position, op.outputs[0]) or {}).values()
            for axis in {rank - 2, rank - 1}.difference(kept):
                softmax = _softmax_across(weights, axis, ctx)
                has_values = ctx.origins[flow.other_operand(op, weights)].inputs
                if softmax and has_values and _compares_inputs(softmax.scores, ctx):
                    yield _problem(softmax, f"the weighted sum {place(op)} has the keys")


def _idle_mask(softmax: Softmax, ctx: RuleContext) -> Problem | None:
    """Reports a mask that adds one number to a whole row of scores, which a softmax ignores."""

    def summands(op: OpResult) -> Sequence[Value]:
        return op.inputs if op.type in kinds.ADDITIONS | {"Sub"} else ()

    scores = softmax.scores
    if len(scores.dims) < 3 or softmax.axes != {len(scores.dims) - 1} or scores.dims[-1] == 1:
        return None
    sums = upstream([scores.op], lambda op: (v for v in summands(op) if v.shape == scores.shape))
    masks = [v for op in sums for v in summands(op) if ctx.origins[v].is_label and v.dims]
    if not masks or any(mask.dims[-2:] != (scores.dims[-2], 1) for mask in masks):
        return None
    if scores.dims[-2] != scores.dims[-1] or flow.root(masks[0]).op.type in kinds.REDUCTIONS:
        return None
    return Problem(
        softmax.op,
        "the mask is the same along the axis of the softmax, so it hides no key",
        "put the mask's steps on the last axis, where the keys are",
        {"scores": scores, "mask": masks[0]},
    )


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    """Keras's loss takes the scores from before the layer, so only the predictions are wrong."""
    if loss.kind in ("dense", "sparse") and loss.softmax_axis not in (None, len(loss.outputs)):
        yield KerasProblem(
            loss.layer_line,
            f"the softmax runs over axis {loss.softmax_axis}, but the classes are on the last",
            "give the layer axis=-1",
        )


def _class_axis(op: OpResult, logarithm: Value, labels: Value, ctx: RuleContext) -> int | None:
    """Returns the axis of the log-probabilities that the loss shows to hold the classes."""
    last = len(logarithm.dims) - 1
    if last < 1 or op.type in kinds.CROSS_ENTROPIES:
        return last if last > 0 else None
    if op.type == "GatherV2" and op.inputs[2].scalar in (-1, last):
        return last if op.node.attr("batch_dims") in (-1, last) else None
    if op.type not in kinds.PRODUCTS or len(labels.dims) != len(logarithm.dims):
        return None
    for axis in range(last + 1):
        *_, (source, at) = flow.along_axis(labels, axis)
        if _has_classes_on(source, at):
            return axis
    if _is_along_a_line_of_pixels(logarithm):
        return last
    sums = [user for user, _ in ctx.uses(op.outputs[0], {"Neg"}) if user.type == "Sum"]
    return last if list(map(reduced_axes, sums)) == [{last}] else None


def _is_along_a_line_of_pixels(logarithm: Value) -> bool:
    """Returns whether a convolution's output is normalised over only its height or its width."""
    if len(logarithm.dims) != 4 or 1 in logarithm.dims[1:]:
        return False
    *_, (source, channels) = flow.along_axis(logarithm, 3, kinds.SOFTMAXES)
    is_maps = source.op.type == "Conv2D" and source.op.node.attr("data_format") == "NHWC"
    found = (as_softmax(value.op) for value, _ in flow.along_axis(logarithm, 3))
    return is_maps and channels == 3 and any(s and len(s.axes) == 1 for s in found)


def _has_classes_on(rows: Value, axis: int) -> bool:
    return rows.op.type == "OneHot" and source_axis(rows.op, 0, rows, axis) is None


def _softmax_across(value: Value, axis: int, ctx: RuleContext) -> Softmax | None:
    """Returns the softmax behind a value, if it runs over neither this axis nor the batch."""
    for source, at in flow.along_axis(value, axis) if value.dims[axis] != 1 else ():
        if not as_softmax(source.op) and at in (share_axes(source.op) or ()):
            return None  # it is normalised again, as in slot attention
        if softmax := as_softmax(source.op):
            is_within_records = softmax.axes.isdisjoint(ctx.batch_axes(softmax.scores))
            return softmax if at not in softmax.axes and is_within_records else None
    return None


def _compares_inputs(scores: Value, ctx: RuleContext) -> bool:
    """Returns whether scores are queries times keys."""
    return any(
        op.type in kinds.MATMULS | {"Einsum"} and all(ctx.origins[v].inputs for v in op.inputs)
        for op in flow.with_same_shape(flow.root(scores))
    )


def _problem(softmax: Softmax, use: str) -> Problem:
    return Problem(
        softmax.op,
        f"the softmax runs over one axis, but {use} on another",
        "give the softmax that other axis, which is usually the last",
        {"scores": flow.root(softmax.scores)},
    )
