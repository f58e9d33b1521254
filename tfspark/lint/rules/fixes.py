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


def softmax_over(op: OpResult, axis: int | None) -> str:
    """Returns the code for a softmax or its logarithm over an axis, or for a sigmoid over none."""
    is_log = op.type == "LogSoftmax"
    if axis is None:
        return "tf.math.log_sigmoid(scores)" if is_log else "tf.sigmoid(scores)"
    return f"tf.nn.{'log_' * is_log}softmax(scores, {axis=})"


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


def squeezed_name(op: OpResult, default: str) -> str:
    """Returns the name that the user's line gives to the argument of its one bare squeeze."""
    line = op.call_site.line
    names = re.findall(r"squeeze\((\w+)\)", line.text) if line else []
    return names[0] if len(names) == 1 else default


def of_operand(code: str, name: str, operands: dict[str, Value], reader: OpResult) -> Rewrite:
    """Returns the rewrite that gives ``reader`` the code in place of one of its operands."""
    return Rewrite(code, operands, operands[name], reader)


def of_result(code: str, names: dict[str, Value], op: OpResult, ctx: RuleContext) -> Rewrite:
    """Returns the rewrite that puts the code in place of the library call that made ``op``."""
    result = op.outputs[0]
    while (users := ctx.consumers(result)) and users[0].type in ("Reshape", "Transpose"):
        if users[0].call_site.call != op.call_site.call:
            break
        result = users[0].outputs[0]
    return Rewrite(code, names, result)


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
