"""The batch axis is summed, averaged or indexed away before each record has been scored.

A reduction without `axis` also runs over the batch, and `outputs[-1]` of a batch-major tensor is
the last record. The loss then compares one prediction with every label, or lets errors cancel. A
mask that multiplies a mean hides nothing.

Bad:
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(user * item) - rating))

Good:
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(user * item, axis=1) - rating))
"""

from collections.abc import Iterator
from dataclasses import replace

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import named, place
from tfspark.lint.analysis.probabilities import is_probability
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite

_HINGES = {"Maximum", "Relu", "Sigmoid", "Softplus"}
_SCORING = kinds.DIFFERENCES | kinds.PRODUCTS | kinds.CROSS_ENTROPIES


def explain(failure: Failure) -> Problem | None:
    ctx = failure.ctx
    if len(failure.operands) != 2 or not (failure.loss or failure.op.type in kinds.DIFFERENCES):
        return None
    for pooled, other in (failure.operands, failure.operands[::-1]):
        origin = ctx.origins[pooled]
        if origin.pooled_by and origin.learned and ctx.origins[other].is_label:
            return _problem(
                origin.pooled_by, f"before it meets the labels {place(failure.op)}", ctx
            )
    return None


def check(ctx: RuleContext) -> Iterator[Problem]:
    meetings = _meetings(ctx)
    met = 0
    for _, inputs in meetings:
        met |= inputs
    for op in ctx.of_type(_SCORING | {"Abs", "Log", "Square"}):
        if op.type in _SCORING and (pooling := _pooled_side(op, met, ctx)):
            yield _problem(pooling, f"before predictions meet labels {place(op)}", ctx)
        elif op.type in ("Abs", "Log", "Square") and (pooling := _cancels(op, meetings, ctx)):
            yield _problem(
                pooling, f"before the {op.type.lower()}, so records offset each other", ctx
            )
    for op in ctx.of_type(kinds.MATMULS | {"Einsum", "Sum"}):
        if _is_dot_product(op, ctx) and _is_added_to_predictions(op.outputs[0], ctx):
            yield _problem(op, "to one score that every record then shares", ctx)
    yield from filter(None, (_summed_by_einsum(op, ctx) for op in ctx.of_type(["Einsum"])))
    yield from _weighted_late(ctx)
    if len(ctx.terms) == 1 and (pooling := _hinge_of_totals(ctx.terms[0].op, ctx)):
        yield _problem(pooling, "before the hinge, so records offset each other", ctx)


def _weighted_late(ctx: RuleContext) -> Iterator[Problem]:
    """Reports the mean in ``sum(mean(losses) * mask)``, unless Keras itself applies the mask."""
    for op, mean, mask in ctx.scoring(["Mul"]):
        pooling = mean.shape == () and ctx.batch_axes(mask) and ctx.origins[mean].pooled_by
        if not pooling or any("weighted" in frame.name for frame in op.node.frames):
            continue
        uses = ctx.uses(op.outputs[0], kinds.REARRANGEMENTS)
        if all(user.type in kinds.AVERAGES for user, _ in uses):
            late = _problem(pooling, f"before the mask or the weights {place(op)} apply", ctx)
            yield replace(late, help="reduce last; give a Keras loss reduction=None")


def _summed_by_einsum(op: OpResult, ctx: RuleContext) -> Problem | None:
    """Reports an equation that gives the batch two letters, and sums one of them away."""
    terms, _, result = op.node.attr("equation").partition("->")
    if len(op.inputs) != 2 or "." in terms:
        return None
    letters = [
        {term[axis] for axis in ctx.batch_axes(value) if ctx.origins[value].per_record}
        for term, value in zip(terms.split(","), op.inputs, strict=True)
    ]
    for own, other in (letters, letters[::-1]):
        is_summed = len(own) == 1 and terms.count(min(own)) == 1 and min(own) not in result
        if is_summed and len(other) == 1 and min(other) in result:
            return Problem(
                op,
                "the einsum sums one operand over the batch, so every record meets all the others",
                f"name the batch axis of both operands {min(other)!r}",
                named(op.inputs),
            )
    return None


def _meetings(ctx: RuleContext) -> list[tuple[OpResult, int]]:
    """Returns the ops where per-record inputs enter a layer or meet another input's prediction."""
    meetings = []
    for op in ctx.ops:
        origins = [ctx.origins[value] for value in op.inputs]
        for own in origins:
            if own.per_record and any(
                other.learned and (not other.inputs or other.per_record & ~own.per_record)
                for other in origins
            ):
                meetings.append((op, own.per_record))
    return meetings


def _pooled_side(op: OpResult, met: int, ctx: RuleContext) -> OpResult | None:
    pair = ctx.origins.prediction_and_label(op.inputs)
    if pair is None:
        return None
    predicted, wanted = (ctx.origins[value] for value in pair)
    if wanted.inputs & met or not any(map(ctx.batch_axes, op.inputs)):
        return None
    if wanted.inputs & predicted.inputs:
        return None  # the prediction is a statistic of the labels themselves
    if wanted.per_record:
        return predicted.pooled_by
    # Two totals compare statistics on purpose, and a product with a label's total is a weighting.
    return wanted.pooled_by if predicted.per_record and op.type not in kinds.PRODUCTS else None


def _cancels(
    op: OpResult, meetings: list[tuple[OpResult, int]], ctx: RuleContext
) -> OpResult | None:
    """Finds the reduction in ``square(mean(p - y))`` or ``log(sum(p * y))``, if y's only use."""
    pooling = flow.root(op.inputs[0]).op
    if pooling.type not in kinds.AVERAGES or ctx.origins[op.inputs[0]].pooled_by is not pooling:
        return None
    scores = flow.root(pooling.inputs[0])
    if scores.op.type != ("Mul" if op.type == "Log" else "Sub") or len(ctx.consumers(scores)) > 1:
        return None
    if (pair := ctx.origins.prediction_and_label(scores.op.inputs)) is None:
        return None
    predicted, wanted = pair
    if op.type == "Log" and not _is_whole_likelihood(op, predicted, ctx):
        return None
    labels = ctx.origins[wanted].inputs
    others = [other for other, inputs in meetings if inputs & labels and other is not scores.op]
    return None if others else pooling


def _is_whole_likelihood(log: OpResult, predicted: Value, ctx: RuleContext) -> bool:
    alone = ctx.terms == list(log.outputs)  # the log of a Dice ratio has more terms
    return alone and all(map(is_probability, flow.producers(predicted)))


def _hinge_of_totals(hinge: OpResult, ctx: RuleContext) -> OpResult | None:
    """Finds the reduction in a ranking loss that sums scores over the batch, then compares them."""
    if hinge.type == "Log" and hinge.inputs[0].op.type == "Sigmoid":
        hinge = hinge.inputs[0].op
    if hinge.type not in _HINGES or (gap := ctx.origins.varying_operand(hinge)) is None:
        return None

    def summands(op: OpResult) -> list[Value]:
        linear = op.type in kinds.ADDITIONS | {"Neg", "Sub"}
        return [v for v in op.inputs if linear and not ctx.origins[v].is_constant]

    totals = flow.producers(gap, summands)
    pooled = all(ctx.origins[op.outputs[0]].pooled_by is op for op in totals)
    return totals[0] if len(totals) == 2 and pooled else None


def _is_dot_product(total: OpResult, ctx: RuleContext) -> bool:
    """Returns whether an op sums, over the batch too, the product of two per-record predictions."""
    if ctx.origins[total.outputs[0]].pooled_by is not total:
        return False
    product = flow.root(total.inputs[0]).op if total.type == "Sum" else total
    if total.type == "Sum" and product.type != "Mul":
        return False
    factors = {flow.root(value) for value in product.inputs}
    origins = [ctx.origins[value] for value in factors]
    return len(factors) == 2 and all(origin.learned and origin.per_record for origin in origins)


def _is_added_to_predictions(total: Value, ctx: RuleContext) -> bool:
    """Returns whether a scalar, plus per-record terms such as biases, then meets the labels."""
    scoring = {loss.op for loss in ctx.cross_entropies}
    return any(
        (op.type in kinds.DIFFERENCES or op in scoring or op.type == "Mul")
        and ctx.origins[used].per_record
        and (pair := ctx.origins.prediction_and_label(op.inputs))
        and not ctx.origins[pair[1]].inputs & ctx.origins[used].inputs
        for op, used in ctx.uses(total, kinds.ADDITIONS | kinds.POINTWISE | kinds.RESHAPES)
    )


def _problem(pooling: OpResult, when: str, ctx: RuleContext) -> Problem:
    source = pooling.inputs[0]
    operands, batch = {"input": source, "result": pooling.outputs[0]}, ctx.batch_axes(source)
    what, rewrites = "the batch axis is reduced", []
    if pooling.type == "StridedSlice":
        what, advice = "one record is picked", "index the axis after the batch axis"
        rewrites = [Rewrite(f"input[:, {(pooling.inputs[1].spec.const or (0,))[0]}]")]
    elif pooling.type not in kinds.REDUCTIONS:
        advice = "multiply the two tensors elementwise, and sum over every axis but the batch"
        operands = {**named(list(map(flow.root, pooling.inputs))), "result": pooling.outputs[0]}
    else:
        others = [axis for axis in range(len(source.dims)) if axis not in batch]
        wanted = sorted((reduced_axes(pooling) or set()) - batch.keys()) or others[:1]
        advice = (
            f"reduce only axis {fixes.listed(wanted)}" if wanted else "leave out this reduction"
        )
        advice += ", and average over the batch last"
    return Problem(pooling, f"{what} {when}", advice, operands, rewrites=rewrites)
