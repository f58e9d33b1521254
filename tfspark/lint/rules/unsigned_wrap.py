"""Arithmetic on unsigned integers wraps around: in uint8, 3 - 5 is 254 and 200 + 100 is 44.

Images often arrive as uint8, and a cast after the arithmetic comes too late.

Bad:
    x = tf.cast(image - 128, tf.float32)

Good:
    x = tf.cast(image, tf.float32) - 128
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import named
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_ARITHMETIC = kinds.ADDITIONS | kinds.DIFFERENCES | {"Mul", "Neg", "Square", "Sum"}
_BOUNDING = {"BitwiseAnd", "FloorDiv", "FloorMod", "Minimum", "OneHot", "RightShift"}


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(_ARITHMETIC):
        dtype = op.outputs[0].spec.dtype if op.outputs else None
        if dtype and dtype.startswith("uint") and (way := _wraps(op, dtype, ctx)):
            operands = op.inputs[:1] if op.type == "Sum" else op.inputs
            yield Problem(
                op,
                f"{op.type} on {dtype} values wraps around {way}",
                "cast first, as in tf.cast(x, tf.float32), and do the arithmetic after",
                named(operands),
                cause=(__name__, ctx.origins[op.outputs[0]].inputs),
            )


def _wraps(op: OpResult, dtype: str, ctx: RuleContext) -> str | None:
    wide = [_spans_its_type(value, ctx) for value in op.inputs]
    users = ctx.consumers(op.outputs[0])
    if users and all(user.type in ("Select", "SelectV2") for user in users):
        return None  # where(a > b, a - b, b - a) throws the wrapped values away
    if op.type == "Neg" or op.type in kinds.DIFFERENCES:
        return "below 0" if wide[0] and not _stays_positive(op) else None
    if dtype != "uint8":
        return None
    if op.type == "Mul":
        overflows = wide[0] and op.inputs[0] is op.inputs[1]  # another factor may be a mask
    elif op.type in kinds.ADDITIONS:
        shifts_an_image = any(wide) and any((v.scalar or 0) > 1 for v in op.inputs)
        overflows = all(wide) or (shifts_an_image and len(op.outputs[0].dims) > 2)
    else:
        overflows = wide[0]
    return "above 255" if overflows else None


def _spans_its_type(value: Value, ctx: RuleContext) -> bool:
    """Returns whether a value may span its type: it is no constant, condition or clipped value."""
    source = flow.root(value)
    bounded = source.op.type in _BOUNDING
    return bool(ctx.origins[value].inputs) and source.spec.dtype != "bool" and not bounded


def _stays_positive(op: OpResult) -> bool:
    if op.type != "Sub":
        return False
    left, right = op.inputs
    if right.scalar is not None and right.scalar <= 1:
        return left.op.type != "Mul"  # ids may count from 1, but 2 * flag - 1 wraps
    larger, smaller = flow.root(left).op, flow.root(right).op
    return larger.type in ("Max", "Maximum") or smaller.type in ("FloorMod", "Min", "Minimum")
