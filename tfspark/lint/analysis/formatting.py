"""Formats shapes and their origins for a finding, with the batch size shown as N."""

from collections.abc import Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.sizes import NEAR
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis.rule_context import RuleContext


def place(op: OpResult) -> str:
    """Returns ``at train.py:11``, or the op's name in a graph that has no source."""
    line = op.call_site.line
    return f"at {line.place}" if line else f"by op {op.node.name!r}"


def sizes(value: Value, ctx: RuleContext) -> list[str]:
    batch = ctx.batch_axes(value)
    return [size_text(size, ctx, axis in batch) for axis, size in enumerate(value.dims)]


def shape(value: Value, ctx: RuleContext) -> str:
    return "unknown" if value.shape is None else f"[{', '.join(sizes(value, ctx))}]"


def size_text(size: int | None, ctx: RuleContext, is_batch: bool = False) -> str:
    if size is None:
        return "?"
    if not (is_batch or ctx.distinct):
        return str(size)
    times = round(size / ctx.rows)
    rest = size - times * ctx.rows
    if times > 0 and abs(rest) <= (NEAR if ctx.distinct else 0):
        multiple = "N*N" if times == ctx.rows and ctx.distinct else f"{times}N"
        return ("N" if times == 1 else multiple) + (f"{rest:+}" if rest else "")
    return f"{size / ctx.rows:.2g}N" if is_batch and ctx.distinct else str(size)


def named(values: Sequence[Value]) -> dict[str, Value]:
    """Returns an op's operands by the names that a finding's details and help both use."""
    names = {1: ["input"], 2: ["left", "right"]}.get(len(values), [f"input{i}" for i in range(4)])
    return dict(zip(names, values, strict=False))


def describe(operands: dict[str, Value], ctx: RuleContext, general: RuleContext) -> list[str]:
    """Returns a line for each tensor, with its name, its shape and its origin."""
    rows = [(f"{name}:", *_described(value, ctx, general)) for name, value in operands.items()]
    name_width, shape_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    return [f"{name:{name_width}} {text:{shape_width}}  {source}" for name, text, source in rows]


def _described(value: Value, ctx: RuleContext, general: RuleContext) -> tuple[str, str]:
    """Returns a value's shape and origin, from the context with a distinct N where possible."""
    if ctx.unfilled is not ctx and ctx.run.certain:
        return shape(value, ctx), _source(value, ctx)  # the finding is about the chosen sizes
    for best in (general, ctx.unfilled):
        usual = best.same_value(value, ctx)
        if usual is not None and usual.shape is not None:
            text = shape(usual, best)
            if value.shape is not None and not _scales(usual, best, value, ctx):
                text += f", but {shape(value, ctx)} when N = {ctx.rows}"
            return text, _source(usual, best)
    return shape(value, ctx), _source(value, ctx)


def _scales(general: Value, best: RuleContext, value: Value, ctx: RuleContext) -> bool:
    """Returns whether ``value`` has the shape of ``general`` at this context's batch size."""
    return len(general.dims) == len(value.dims) and all(
        size == ctx.rows
        for usual, size in zip(general.dims, value.dims, strict=True)
        if usual == best.rows and best.distinct
    )


def _source(value: Value, ctx: RuleContext) -> str:
    value = value.behind(kinds.IDENTITIES | {"ReadVariableOp"})
    op, origin = value.op, ctx.origins[value]
    inputs = ctx.origins.inputs(value)
    if op.node in ctx.feeds.inputs and op.node.type == "Const":
        return "constant data"
    if op.node in ctx.feeds.inputs:
        return f"input {op.node.name!r}"
    if op.type in kinds.VARIABLES:
        return f"variable {op.node.name!r}, made {place(op)}"
    if op.type == "Const":
        return f"a constant, made {place(op)}"
    if origin.is_label and len(inputs) == 1 and ctx.feeds.batch_axis(inputs[0]) == 0:
        record = (ctx.feeds.inputs[inputs[0]].shape or (None,))[1:]
        declared = ", ".join(["N", *("?" if size is None else str(size) for size in record)])
        return f"from input {inputs[0].name!r} [{declared}]"
    return f"made {place(op)}"
