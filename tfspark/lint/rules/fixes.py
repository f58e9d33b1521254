"""Builds the code that rules suggest, and the edits that ``--fix`` tries."""

import re
from collections import Counter
from collections.abc import Sequence

from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint import edits
from tfspark.lint.analysis.keras_losses import NAMES, KerasLoss, Kind
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.edits import Edit
from tfspark.lint.rules.problem import Rewrite


def unit_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.dims) if size == 1]


def listed(axes: Sequence[int]) -> int | list[int]:
    return axes[0] if len(axes) == 1 else list(axes)


def squeeze(name: str, axes: Sequence[int]) -> str:
    return f"tf.squeeze({name}, axis={listed(axes)})"


def softmax_over(op: OpResult, axis: int | None, ctx: RuleContext) -> Rewrite:
    """Returns the rewrite of a softmax's call to run over an axis, or to a sigmoid for None."""
    is_log = op.type == "LogSoftmax"
    code = f"tf.nn.{'log_' * is_log}softmax(scores, {axis=})"
    if axis is None:
        code = "tf.math.log_sigmoid(scores)" if is_log else "tf.sigmoid(scores)"
    while (users := ctx.consumers(op.outputs[0])) and users[0].type in ("Reshape", "Transpose"):
        if users[0].call_site.call != op.call_site.call:
            break
        op = users[0]
    return Rewrite(code, op=op)


def moved_axis(value: Value, source: int, destination: int) -> list[int]:
    """Returns the permutation for ``tf.transpose`` that moves one axis."""
    order = list(range(len(value.dims)))
    order.insert(destination, order.pop(source))
    return order


def permutation(before: Sequence[int | None], after: Sequence[int | None]) -> list[int] | None:
    """Returns the transpose that turns one shape into another, or None if none does."""
    if list(before) == list(after) or Counter(before) != Counter(after):
        return None
    order: list[int] = []
    for size in after:
        order.append(next(at for at, own in enumerate(before) if own == size and at not in order))
    return order


def is_bare_squeeze(op: OpResult) -> bool:
    return op.type == "Squeeze" and not op.node.attr("squeeze_dims")


def squeeze_only(op: OpResult, axes: Sequence[int], name: str) -> tuple[list[Rewrite], list[Edit]]:
    """Returns the fix that gives a bare squeeze its axes. ``name`` serves if the line has none."""
    if not axes:
        return [], []
    line = op.call_site.line
    written = re.findall(r"squeeze\((\w+)\)", line.text) if line else []
    name = written[0] if len(written) == 1 else name
    rewrite = Rewrite(squeeze(name, axes), op=op, names={name: op.inputs[0]})
    return [rewrite], add_argument(op, "squeeze", f"axis={listed(axes)}")


def dropping(axes: Sequence[int]) -> str:
    """Returns the subscript that removes some axes of size 1."""
    return ", ".join("0" if axis in axes else ":" for axis in range(max(axes) + 1))


def subscript_operand(op: OpResult, operand: Value, index: str) -> list[Edit]:
    """Returns the edits that subscript one operand of an elementwise op."""
    operation = edits.find_operation(op.call_site.line, op.type)
    expression = operation and operation.argument(list(op.inputs).index(operand))
    return expression.subscripted(index) if expression else []


def add_argument(op: OpResult, function: str, text: str) -> list[Edit]:
    """Returns the edit that gives a second argument to a call that has only one."""
    call = edits.find_call(op.call_site.line, function)
    return call.with_argument(text) if call and not call.argument(1, "axis") else []


def set_reshape_size(reshape: OpResult, axis: int, text: str) -> list[Edit]:
    """Returns the edit that replaces one size in the list that ``tf.reshape`` gets."""
    call = edits.find_call(reshape.call_site.line, "reshape")
    sizes = call and call.argument(1, "shape", "newshape")
    size = sizes and sizes.argument(axis)
    return size.replaced(text) if size else []


def switch_keras_loss(loss: KerasLoss, kind: Kind) -> list[Edit]:
    """Returns the edit that names another kind of cross-entropy."""
    for old, new in zip(NAMES[loss.kind], NAMES[kind], strict=True) if loss.kind else ():
        if word := edits.find_word(loss.loss_line, old):
            return word.renamed(old, new)
    return []
