"""The records are in another order than that of the tensor that they are paired with.

A reshape keeps elements in order: it cannot swap the batch and time axes, and flattening [T, N]
orders rows differently from flattening [N, T]. The shapes fit, but labels go to the wrong records.
Shuffling, rolling or reversing the features without their labels does the same.

Bad:
    time_major = tf.reshape(x, [steps, -1, width])  # x [N, steps, width]

Good:
    time_major = tf.transpose(x, [1, 0, 2])
"""

from collections.abc import Iterator
from itertools import combinations

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map
from tfspark.graph.symbolic.values import OpResult, Value, element_count
from tfspark.lint.analysis.batch_axes import MIXED, RowOrder
from tfspark.lint.analysis.flow import leaves
from tfspark.lint.analysis.formatting import place
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite

_PAIRING = kinds.BROADCASTS | kinds.CROSS_ENTROPIES | {"AddN", "ConcatV2", "Select"}


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(_PAIRING):
        for size, orders in _lined_up(op, ctx):
            for pair in combinations(orders, 2):
                if pair[0].stride == pair[1].stride:
                    continue
                blamed = sorted(pair, key=lambda o: (o.fits(size, ctx.rows), o.reshape is None))
                if blamed[0].reshape is not None:
                    yield _problem(blamed[0].reshape, op, ctx)
    yield from _shuffled_apart(ctx)
    yield from filter(None, (_mixed_pairs(op, ctx) for op in ctx.of_type(["Reshape"])))


def _shuffled_apart(ctx: RuleContext) -> Iterator[Problem]:
    """Reports labels that no prediction meets in their own order, as negative samples would."""
    scoring = [loss.op for loss in ctx.cross_entropies] + [term.op for term in ctx.log_likelihoods]
    apart, matched = [], 0
    for op in dict.fromkeys(scoring + ctx.of_type(kinds.DIFFERENCES)):
        pair = ctx.origins.prediction_and_label(op.inputs[:2])
        orders = [ctx.batch_axes(value).get(0, RowOrder()) for value in pair or ()]
        if pair is None or not all(order.is_known for order in orders):
            continue
        shuffles = {order.shuffle for order in orders}
        if len(shuffles) == 1 or MIXED in shuffles:
            matched |= ctx.origins[pair[1]].inputs
        else:
            apart.append((op, pair, pair[orders[0].shuffle is None]))
    for op, (predicted, wanted), shuffled in apart:
        if not ctx.origins[wanted].inputs & matched:
            yield Problem(
                _first_reordering(shuffled, ctx),
                f"the records are reordered here, so they meet other records' labels {place(op)}",
                "make one permutation of the rows, and gather features and labels with it",
                {"predictions": predicted, "labels": wanted},
                cause=(__name__, ctx.origins[wanted].inputs),
            )


def _first_reordering(value: Value, ctx: RuleContext) -> OpResult:
    def reordered(op: OpResult) -> list[OpResult]:
        return [v.op for v in op.inputs if any(o.shuffle for o in ctx.batch_axes(v).values())]

    return next(leaves([value.op], reordered))


def _mixed_pairs(reshape: OpResult, ctx: RuleContext) -> Problem | None:
    """Reports an [N, A, N, B] tensor that is cut into blocks that span several pairs of records."""
    source, result = reshape.inputs[0], reshape.outputs[0]
    before, after = ctx.batch_axes(source), ctx.batch_axes(result)
    if len(before) < 2 or len(after) != 1 or not ctx.distinct:
        return None
    own = element_count(source.dims[max(before) + 1 :])
    block = element_count(result.dims[max(after) + 1 :])
    if not own or not block or own % block == 0:
        return None
    return Problem(
        reshape,
        "this reshape cuts a tensor of all pairs of records into blocks that mix several records",
        "tf.tensordot pairs every record with every other; to multiply within each record, "
        "call tf.matmul on the batches of matrices",
        {"input": source, "result": result},
    )


def _lined_up(op: OpResult, ctx: RuleContext) -> Iterator[tuple[int | None, list[RowOrder]]]:
    """Yields, for each axis of the result, its size and the operands' known row orders."""
    output = op.outputs[0]
    orders: dict[int, list[RowOrder]] = {}
    for position, value in enumerate(op.inputs):
        batch = ctx.batch_axes(value) if ctx.origins[value].per_record else {}
        for out, axis in (axis_map(op, position, output) or {}).items() if batch else ():
            order = batch.get(axis)
            if order and order.stride is not None and value.dims[axis] == output.dims[out]:
                orders.setdefault(out, []).append(order)
    return ((output.dims[out], found) for out, found in orders.items())


def _problem(reshape: OpResult, pairing: OpResult, ctx: RuleContext) -> Problem:
    source, result = reshape.inputs[0], reshape.outputs[0]
    if order := fixes.permutation(source.dims, result.dims):
        advice = "a reshape cannot move an axis"
        rewrites = [Rewrite(f"tf.transpose(input, {order})")]
    elif len(result.dims) < len(source.dims):
        advice = "flatten both sides in the same order"
        rewrites = [Rewrite(f"tf.transpose(input, {fixes.moved_axis(source, 1, 0)})", source)]
    else:
        advice = "split the rows in the order in which they were joined, and then transpose"
        rewrites = []
    return Problem(
        reshape,
        f"after this reshape, rows are paired with those of other records {place(pairing)}",
        advice,
        {"input": source, "result": result},
        rewrites=rewrites,
    )
