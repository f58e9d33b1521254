"""A broadcast pairs every record with every other, as [N, 1] against [N] does.

The result is [N, N], and its mean scores each prediction against all the labels, so the model
learns their average. `tf.gather` without `batch_dims` does the same, and so does `tf.matmul` in
place of a row-by-row product. The rule allows an [N, N] tensor that compares a tensor with itself,
that has its axes added on both sides, or that is then masked, ranked or searched.

Bad:
    loss = tf.reduce_mean(tf.square(prediction - target))  # [N, 1] - [N]

Good:
    loss = tf.reduce_mean(tf.square(tf.squeeze(prediction, axis=1) - target))
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import named, shape
from tfspark.lint.analysis.pairwise import Pairwise, find_pairwise, is_expanded, is_pairwise
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite

_LINEAR = kinds.ADDITIONS | kinds.IDENTITIES | {"Neg", "Sub"}


def check(ctx: RuleContext) -> Iterator[Problem]:
    all_pairwise = find_pairwise(ctx)
    pairs = {pairwise: pair for pairwise in all_pairwise if (pair := _crossed(pairwise.op, ctx))}
    suspects = {pairwise for pairwise, pair in pairs.items() if not _plainly_meant(pair, ctx)}
    meant = set(all_pairwise) - suspects
    for pairwise in all_pairwise:
        if pairwise.searched or (pairwise.partners - {pairwise}) & meant:
            continue
        if pairwise in suspects:
            elsewhere = bool(meant) or _feeds_kernel(pairwise)
            yield from _broadcast(pairwise.op, pairs[pairwise], elsewhere, ctx)
        elif len(all_pairwise) == 1:
            yield from _gathered_or_multiplied(pairwise, ctx)


def check_metric(ctx: RuleContext) -> Iterator[Problem]:
    """Reports only a prediction against a label, since a fetch may compare records on purpose."""
    for problem in check(ctx):
        if ctx.origins.prediction_and_label(list(problem.operands.values())):
            yield replace(problem, severity="warning")


def check_refused(ctx: RuleContext) -> Iterator[Problem]:
    """Reports the broadcast that made the last tensor [N, N]."""
    if any(is_pairwise(value, ctx) for value in ctx.run.results):
        yield from (replace(problem, severity="error", rewrites=()) for problem in check(ctx))


def _broadcast(
    op: OpResult, pair: tuple[Value, Value], signs_of_intent: bool, ctx: RuleContext
) -> Iterator[Problem]:
    expanded = any(is_expanded(value, ctx) for value in pair)
    if (expanded and signs_of_intent) or _only_averaged(op, ctx):
        return
    name, code, index = _lined_up(pair, ctx)
    certain = not (expanded or signs_of_intent) and ctx.origins.prediction_and_label(pair)
    yield Problem(
        op,
        _message("broadcasting", op, ctx),
        "put the batch on the same axis of both tensors",
        named(pair),
        "error" if certain else "warning",
        cause=(__name__, frozenset(ctx.origins[value].inputs for value in pair)),
        rewrites=[Rewrite(code, named(pair)[name])],
        edits=fixes.subscript_operand(op, named(pair)[name], index) if certain and index else [],
    )


def _gathered_or_multiplied(pairwise: Pairwise, ctx: RuleContext) -> Iterator[Problem]:
    """Reports a gather or matmul that pairs all records where one value for each was meant."""
    op, pair = pairwise.op, pairwise.op.inputs[:2]
    if len(pair) < 2 or any(len(ctx.batch_axes(value)) != 1 for value in pair):
        return
    meets = [
        (user, ctx.origins[value])
        for user in pairwise.users
        for value in user.inputs
        if ctx.batch_axes(value) and not is_pairwise(value, ctx)
    ]
    # A ranking loss compares the pairwise scores with each record's own score.
    contrasted = any(origin.learned for _, origin in meets) or _feeds_kernel(pairwise)
    of_labels = ctx.origins.prediction_and_label(pair) and not contrasted
    scoring = {loss.op for loss in ctx.cross_entropies}
    scored = ctx.origins[op.outputs[0]].learned and any(
        origin.is_label and (user.type in kinds.DIFFERENCES or user in scoring)
        for user, origin in meets
    )
    if op.type == "GatherV2" and of_labels:
        what, advice = "gather", "take each record's own index"
        code = "tf.gather(left, right, batch_dims=1)"
    elif op.type == "MatMul" and (of_labels or scored):
        sides = (
            name if 0 in ctx.batch_axes(value) else f"tf.transpose({name})"
            for name, value in named(pair).items()
        )
        what, advice = "matmul", "multiply row by row"
        code = f"tf.reduce_sum({' * '.join(sides)}, axis=1)"
    else:
        return
    yield Problem(op, _message(what, op, ctx), advice, named(pair), rewrites=[Rewrite(code)])


def _message(what: str, op: OpResult, ctx: RuleContext) -> str:
    return f"{what} pairs each record with every other, giving {shape(op.outputs[0], ctx)}"


def _crossed(op: OpResult, ctx: RuleContext) -> tuple[Value, Value] | None:
    """Returns two operands of a broadcast that each have a batch axis where the other has none."""
    if op.type not in kinds.BROADCASTS:
        return None
    for pair in combinations(op.inputs, 2):
        places = [{axis - len(v.dims) for axis in ctx.batch_axes(v)} for v in pair]
        if all(places) and places[0].isdisjoint(places[1]):
            (at,), (other_at,) = places
            if flow.size_at(pair[1], at) == flow.size_at(pair[0], other_at) == 1:
                return pair
    return None


def _plainly_meant(pair: tuple[Value, Value], ctx: RuleContext) -> bool:
    first, second = (ctx.origins[value] for value in pair)
    if not (first.inputs or second.inputs) or (first.is_label and first == second):
        return True
    if set(flow.producers(pair[0])) == set(flow.producers(pair[1])):
        return True
    expanded = [is_expanded(value, ctx) for value in pair]
    if all(expanded) and len(pair[0].dims) == len(pair[1].dims):
        return True
    return any(expanded) and not ctx.origins.prediction_and_label(pair)


def _only_averaged(op: OpResult, ctx: RuleContext) -> bool:
    """Returns whether pairwise sums are only averaged, which equals the sum of the two means."""

    def linear(user: OpResult) -> bool:
        scaled = user.type == "Mul" and any(value.shape == () for value in user.inputs)
        return user.type in _LINEAR or scaled

    ends = {(user.type, user.outputs[0].shape) for user, _ in ctx.uses(op.outputs[0], linear)}
    return op.type in _LINEAR and ends == {("Mean", ())}


def _feeds_kernel(pairwise: Pairwise) -> bool:
    """Returns whether the tensor goes into ``exp``, as in a kernel density or a softmax."""
    one_plus = {
        value
        for user in pairwise.users
        if user.type == "Log1p"
        or (user.type in kinds.ADDITIONS and 1 in (v.scalar for v in user.inputs))
        for value in user.inputs
    }
    return any(user.type == "Exp" and user.outputs[0] not in one_plus for user in pairwise.users)


def _lined_up(pair: tuple[Value, Value], ctx: RuleContext) -> tuple[str, str, str | None]:
    """Returns the operand to change, the code for it, and a subscript that does the same."""
    (name, longer), (_, shorter) = sorted(named(pair).items(), key=lambda item: -len(item[1].dims))
    extra = len(longer.dims) - len(shorter.dims)
    at, other_at = min(ctx.batch_axes(longer)), min(ctx.batch_axes(shorter))
    spare = [axis for axis in fixes.unit_axes(longer) if axis > at][:extra]
    if extra and len(spare) == extra and at == other_at:
        return name, fixes.squeeze(name, spare), fixes.dropping(spare)
    order = fixes.moved_axis(longer, at, other_at + extra)
    return name, f"tf.transpose({name}, {order})", None
