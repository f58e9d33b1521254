"""Arithmetic on unsigned integers wraps round: in uint8, 3 - 5 is 254 and 200 + 100 is 44.

Images often arrive as uint8, and a cast after the arithmetic comes too late.

Bad:
    x = tf.cast(image - 128, tf.float32)

Good:
    x = tf.cast(image, tf.float32) - 128
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import named
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "unsigned-wrap"

_ARITHMETIC = kinds.ADDITIONS | kinds.DIFFERENCES | {"Mul", "Neg", "Square", "Sum"}


def check(view: View) -> Iterator[Problem]:
    for step in view.steps:
        dtype = step.outputs[0].spec.dtype if step.op in _ARITHMETIC and step.outputs else None
        if dtype and dtype.startswith("uint") and (way := _wraps(step, dtype, view)):
            operands = step.inputs[:1] if step.op == "Sum" else step.inputs
            yield Problem(
                step,
                f"{step.op} on {dtype} values wraps round {way}",
                "cast first, as in tf.cast(x, tf.float32), and do the arithmetic after",
                named(operands),
                cause=(CODE, view.origins[step.outputs[0]].inputs),
            )


def _wraps(step: Step, dtype: str, view: View) -> str | None:
    wide = [_spans_its_type(value, view) for value in step.inputs]
    users = view.consumers(step.outputs[0])
    if users and all(user.op in ("Select", "SelectV2") for user in users):
        return None  # where(a > b, a - b, b - a) throws the wrapped values away
    if step.op == "Neg" or step.op in kinds.DIFFERENCES:
        return "below 0" if wide[0] and not _stays_positive(step) else None
    if dtype != "uint8":
        return None
    if step.op == "Mul":
        overflows = wide[0] and step.inputs[0] is step.inputs[1]  # any other factor may be a mask
    elif step.op in kinds.ADDITIONS:
        shifts_an_image = any(wide) and any((v.scalar or 0) > 1 for v in step.inputs)
        overflows = all(wide) or (shifts_an_image and len(step.outputs[0].dims) > 2)
    else:
        overflows = wide[0]
    return "above 255" if overflows else None


def _spans_its_type(value: Value, view: View) -> bool:
    """Not a constant, a condition, or something already divided, clipped or masked down."""
    source = flow.root(value)
    bounded = source.op in ("BitwiseAnd", "FloorDiv", "FloorMod", "Minimum", "OneHot", "RightShift")
    return bool(view.origins[value].inputs) and source.spec.dtype != "bool" and not bounded


def _stays_positive(step: Step) -> bool:
    if step.op != "Sub":
        return False
    left, right = step.inputs
    if right.scalar is not None and right.scalar <= 1:
        return left.op != "Mul"  # ids counted from 1, as against 2 * flag - 1
    larger, smaller = flow.root(left).step, flow.root(right).step
    return larger.op in ("Max", "Maximum") or smaller.op in ("FloorMod", "Min", "Minimum")
