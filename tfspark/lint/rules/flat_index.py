"""Each record's index is looked up in a flattened batch, without the offset of its row.

Every record then reads from the first record's row, or with a wrong offset from another record's.
`tf.gather_nd` goes wrong in the same way if its row numbers are stacked in the wrong column.

Bad:
    chosen = tf.gather(tf.reshape(q_values, [-1]), action)

Good:
    chosen = tf.gather(q_values, action, batch_dims=1)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.ranges import integer_range
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem


def check(ctx: RuleContext) -> Iterator[Problem]:
    yield from filter(None, (_swapped_columns(op, ctx) for op in ctx.of_type(["GatherNd"])))
    for op in ctx.of_type(["Gather", "GatherV2"]):
        flat, indices = op.inputs[:2]
        order = ctx.batch_axes(flat).get(0)
        on_rows = op.type == "Gather" or (
            op.inputs[2].scalar == 0 and not op.node.attr("batch_dims")
        )
        if not (on_rows and order and order.reshape and (order.stride or 0) > 1):
            continue
        width = int(order.stride or 0)
        if indices.dims[:1] != (ctx.rows,) or not ctx.origins[indices].per_record:
            continue
        span, step = integer_range(indices, ctx), _row_step(indices, ctx)
        if step in (None, width) or (step == 0 and span and span.high >= width):
            continue  # fed indices may have their offsets already
        message = "the indices have no offset for their row, so every record reads the first record"
        yield Problem(
            op,
            f"the indices step by {step} from row to row, but a row has {width}"
            if step
            else message,
            f"gather before flattening, with batch_dims=1, or add {width} for each row",
            {"flattened": flat, "indices": indices},
        )


def _swapped_columns(op: OpResult, ctx: RuleContext) -> Problem | None:
    """Reports index pairs for ``tf.gather_nd`` whose row numbers are not on the batch axis."""
    table, pairs = op.inputs
    columns = flow.root(pairs).op
    if columns.type != "Pack" or pairs.dims != (ctx.rows, 2) or not ctx.distinct:
        return None
    steps = [_row_step(column, ctx) for column in columns.inputs]
    if sorted(steps, key=str) != [0, 1] or list(ctx.batch_axes(table)) != [steps.index(0)]:
        return None
    return Problem(
        op,
        "the row numbers index another axis than the batch, and the ids index the batch",
        "stack the two columns of indices in the other order",
        {"input": table, "indices": pairs},
    )


def _row_step(indices: Value, ctx: RuleContext) -> int | None:
    """Returns what the indices add for each row of the batch, or None if that is not known."""
    op = flow.root(indices).op
    if op.node in ctx.feeds.inputs or op.type in kinds.REDUCTIONS or indices.scalar is not None:
        return 0
    if op.type == "Range":
        return op.inputs[2].scalar if op.outputs[0].dims == (ctx.rows,) else None
    if op.type not in kinds.ADDITIONS | {"Mul", "Sub"}:
        return None
    first, second = (_row_step(value, ctx) for value in op.inputs)
    if first is None or second is None:
        return None
    if op.type != "Mul":
        return first - second if op.type == "Sub" else first + second
    factor = op.inputs[0 if second else 1].scalar
    return None if factor is None else (first + second) * factor
