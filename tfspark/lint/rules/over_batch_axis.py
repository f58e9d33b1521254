"""A softmax, an argmax or `l2_normalize` runs across the records instead of within each.

`tf.argmax` takes axis 0 unless told otherwise, and `l2_normalize` and `reduce_sum` take every axis.
A record's result then depends on the others in its batch. A loss that ranks the batch is allowed.

Bad:
    probabilities = tf.nn.softmax(logits, axis=0)

Good:
    probabilities = tf.nn.softmax(logits, axis=-1)
"""

from collections.abc import Iterator
from dataclasses import replace

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.graph.symbolic.values import OpResult, Value, element_count
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.probabilities import (
    CLIPS,
    Softmax,
    as_norm,
    as_softmax,
    log_share_axes,
    share_axes,
    unit_length_axes,
)
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite

_SOFTMAX = "softmax normalises across the records of the batch, not across classes"
_TOWARDS_LOG_LOSS = kinds.ADDITIONS | CLIPS | {"Identity", "Log", "Neg"}


def explain(failure: Failure) -> Problem | None:
    found = (_argmax_behind(value, failure.ctx) for value in failure.operands)
    return next(filter(None, found), None)


def check(ctx: RuleContext) -> Iterator[Problem]:
    across = [s for s in ctx.softmaxes if _crosses_records(s.scores, s.axes, ctx)]
    if any(_normalises_labels(op, ctx) for op in ctx.of_type(kinds.SOFTMAXES | kinds.DIVISIONS)):
        return  # the loss ranks the whole batch as one list
    yield from _unit_lengths(ctx)
    yield from _norms_of_the_batch(ctx)
    yield from _shares_by_hand(ctx)
    for softmax in across:
        if not _is_trained_through(softmax.op.outputs[0], ctx):
            continue  # these are targets balanced over the batch, as by Sinkhorn's method
        if _class_axis(softmax.scores, ctx) is not None or _has_complement(softmax, ctx):
            scores = softmax.scores
            is_inner = scores.op.call_site.call == softmax.op.call_site.call
            if is_inner and scores.op.type == "Transpose":
                scores = scores.op.inputs[0]  # softmax moves its axis to the end
            rewrite = fixes.softmax_over(softmax.op, _class_axis(scores, ctx), ctx)
            advice = "normalise each record by itself"
            yield Problem(softmax.op, _SOFTMAX, advice, {"scores": scores}, rewrites=[rewrite])
    for loss in ctx.cross_entropies:
        if problem := _argmax_behind(loss.labels, ctx):
            yield problem
        elif (
            loss.kind == "dense"
            and _crosses_records(loss.logits, {1}, ctx)
            and flow.root(loss.labels).op.type == "Placeholder"
        ):
            axis = _class_axis(loss.given_logits, ctx)
            fix = (
                "call a sigmoid cross-entropy"
                if axis is None
                else f"the classes are on axis {axis}"
            )
            yield Problem(loss.op, _SOFTMAX, fix, {"scores": loss.given_logits})


def check_metric(ctx: RuleContext) -> Iterator[Problem]:
    """Reports an accuracy that compares the winning record of each class."""
    for op, _, _ in ctx.scoring(["Equal", "NotEqual"]):
        for value in op.inputs:
            if problem := _argmax_behind(value, ctx, least_rank=1):
                yield replace(problem, cause=op.node)


def _normalises_labels(op: OpResult, ctx: RuleContext) -> bool:
    softmax = as_softmax(op)
    axes = softmax.axes if softmax else share_axes(op)
    if not axes or not ctx.origins[op.inputs[0]].is_label:
        return False
    return not axes.isdisjoint(ctx.batch_axes(op.inputs[0]))


def _is_trained_through(value: Value, ctx: RuleContext) -> bool:
    (loss,) = ctx.run.results
    uses = ctx.uses(value, lambda op: op.type != "StopGradient" and op is not loss.op)
    return any(op is loss.op for op, _ in uses)


def _unit_lengths(ctx: RuleContext) -> Iterator[Problem]:
    """Reports an ``l2_normalize`` that gives the whole batch, or each column of it, length 1."""
    for op in ctx.of_type(["Mul"]):
        if not (axes := unit_length_axes(op)):
            continue
        vectors = op.inputs[0]
        axis, learned = _class_axis(vectors, ctx), ctx.origins[vectors].is_prediction
        if not (learned and axis is not None and _crosses_records(vectors, axes, ctx)):
            continue
        if axis in axes or not _is_correlated(op, ctx):
            yield Problem(
                op,
                "l2_normalize runs across the records of the batch, not within each",
                "name the axis",
                {"input": vectors},
                rewrites=[Rewrite(f"tf.nn.l2_normalize(input, axis={axis})")],
            )


def _is_correlated(scaling: OpResult, ctx: RuleContext) -> bool:
    """Returns whether columns of length 1 are centred, or multiplied and summed over the batch."""
    centring = scaling.inputs[0].op
    if centring.type == "Sub" and ctx.origins[centring.inputs[1]].pooled_by:
        return True
    uses = ctx.uses(scaling.outputs[0], kinds.REARRANGEMENTS | {"Mul"})
    return any(
        op.type in kinds.MATMULS | {"Einsum", "Sum"} and not ctx.batch_axes(op.outputs[0])
        for op, _ in uses
    )


def _norms_of_the_batch(ctx: RuleContext) -> Iterator[Problem]:
    """Reports each record's value divided by a ``tf.norm`` that was given no axis."""
    for op in ctx.of_type(["Sqrt"]):
        if not (found := as_norm(op)) or not ctx.origins[op.inputs[0]].is_prediction:
            continue
        vectors, axes = found
        if _class_axis(vectors, ctx) not in axes or not _crosses_records(vectors, axes, ctx):
            continue
        uses = ctx.uses(op.outputs[0], lambda user: element_count(user.outputs[0].shape) == 1)
        if any(user.type in kinds.DIVISIONS and user.inputs[1] is norm for user, norm in uses):
            message = "the norm runs across the records of the batch, not within each"
            yield Problem(
                op, message, "name the axis", {"input": vectors}, cause=(__name__, "norm")
            )


def _shares_by_hand(ctx: RuleContext) -> Iterator[Problem]:
    """Reports ``p / sum(p)`` or ``s - logsumexp(s)`` over the batch, where labels then weigh it."""
    for op in ctx.of_type(kinds.DIVISIONS | {"Sub"}):
        scores = op.inputs[0]
        axes = log_share_axes(op) if op.type == "Sub" else not as_softmax(op) and share_axes(op)
        if not axes or not _crosses_records(scores, axes, ctx) or _class_axis(scores, ctx) is None:
            continue
        uses = ctx.uses(op.outputs[0], _TOWARDS_LOG_LOSS)
        if ctx.origins[scores].learned and any(
            user.type in kinds.PRODUCTS and ctx.origins.prediction_and_label(user.inputs)
            for user, _ in uses
        ):
            message = "the scores are normalised across the records of the batch, not within each"
            advice = "reduce over the class axis, with keepdims=True"
            yield Problem(op, message, advice, {"scores": scores})


def _argmax_behind(value: Value, ctx: RuleContext, least_rank: int = 2) -> Problem | None:
    op = ctx.origins[value].pooled_by
    if op is None or op.type not in kinds.ARG_EXTREMES or ctx.origins[value].per_record:
        return None
    scores = op.inputs[0]
    if not (_crosses_records(scores, reduced_axes(op), ctx) and len(scores.dims) >= least_rank):
        return None
    name = op.type.lower()
    return Problem(
        op,
        f"{name} runs across the records of the batch, not across classes",
        "name the class axis" if len(scores.dims) > 1 else f"class ids need no {name}",
        {"input": scores, "result": op.outputs[0]},
        rewrites=[Rewrite(f"tf.{name}(input, axis=-1)")],
        edits=fixes.add_argument(op, name, "axis=-1"),
    )


def _crosses_records(value: Value, axes: set[int] | None, ctx: RuleContext) -> bool:
    """Returns whether ``axes`` include the batch axis. In an [N, N] tensor they are classes."""
    batch = ctx.batch_axes(value)
    if len(batch) != 1 or not axes or None in value.dims or not ctx.origins[value].per_record:
        return False
    (axis,) = batch
    folded = value.dims[axis] != ctx.rows and len(axes) == 1  # as over all time steps
    # With a fixed batch size, the second batch axis of a pairwise tensor may go unnoticed.
    unclear = not ctx.distinct and value.dims.count(ctx.rows) > 1 and value.op.type != "Transpose"
    return axis in axes and not folded and not unclear


def _class_axis(value: Value, ctx: RuleContext) -> int | None:
    return max(ctx.record_axes(value), default=None)


def _has_complement(softmax: Softmax, ctx: RuleContext) -> bool:
    """Returns whether ``1 - p`` is taken, which shows that each score is meant as a probability."""
    uses = ctx.uses(softmax.op.outputs[0], kinds.REARRANGEMENTS)
    return any(op.type == "Sub" and op.inputs[0].scalar == 1 for op, _ in uses)
