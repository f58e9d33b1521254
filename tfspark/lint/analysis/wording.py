"""Puts shapes and origins into words, with the batch as N."""

from __future__ import annotations

from collections.abc import Sequence

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.survey import NEAR, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value


def place(step: Step) -> str:
    """``at train.py:11``, or the op's name in a graph that has no source."""
    line = step.maker.line
    return f"at {line.place}" if line else f"by op {step.node.name!r}"


def sizes(value: Value, view: View) -> list[str]:
    batch = view.batch_axes(value)
    return [size_text(size, view, axis in batch) for axis, size in enumerate(value.dims)]


def shape(value: Value, view: View) -> str:
    return "unknown" if value.shape is None else f"[{', '.join(sizes(value, view))}]"


def size_text(size: int | None, view: View, is_batch: bool = False) -> str:
    if size is None:
        return "?"
    if not (is_batch or view.distinct):
        return str(size)
    times = round(size / view.rows)
    rest = size - times * view.rows
    if times > 0 and abs(rest) <= (NEAR if view.distinct else 0):
        multiple = "N*N" if times == view.rows and view.distinct else f"{times}N"
        return ("N" if times == 1 else multiple) + (f"{rest:+}" if rest else "")
    return f"{size / view.rows:.2g}N" if is_batch and view.distinct else str(size)


def named(values: Sequence[Value]) -> dict[str, Value]:
    """Names for an op's operands, for the details and the help to share."""
    names = {1: ["input"], 2: ["left", "right"]}.get(len(values), [f"input{i}" for i in range(4)])
    return dict(zip(names, values, strict=False))


def describe(operands: dict[str, Value], view: View, survey: Survey) -> list[str]:
    """A line for each tensor: its name, its shape and where it came from."""
    rows = [(f"{name}:", *_described(value, view, survey)) for name, value in operands.items()]
    name_width, shape_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    return [f"{name:{name_width}} {text:{shape_width}}  {source}" for name, text, source in rows]


def _described(value: Value, view: View, survey: Survey) -> tuple[str, str]:
    """Shapes read best where the batch is distinct and no size has been made up."""
    if view.unfilled is not view and view.trace.certain:
        return shape(value, view), _source(value, view)  # the made-up sizes are the point
    for best in (survey.general, view.unfilled):
        general = best.counterpart(value, view)
        if general is not None and general.shape is not None:
            text = shape(general, best)
            if value.shape is not None and not _scales(general, best, value, view):
                text += f", but {shape(value, view)} when N = {view.rows}"
            return text, _source(general, best)
    return shape(value, view), _source(value, view)


def _scales(general: Value, best: View, value: Value, view: View) -> bool:
    """Whether a shape is what the general one comes to at this view's batch size."""
    return len(general.dims) == len(value.dims) and all(
        size == view.rows
        for usual, size in zip(general.dims, value.dims, strict=True)
        if usual == best.rows and best.distinct
    )


def _source(value: Value, view: View) -> str:
    while value.op in kinds.IDENTITIES | {"ReadVariableOp"} and data_inputs(value.step):
        value = value.step.inputs[0]
    step, origin = value.step, view.origins[value]
    inputs = view.origins.inputs(origin.inputs)
    if step.node in view.feeds.inputs:
        return f"input {step.node.name!r}"
    if step.op in kinds.VARIABLES:
        return f"variable {step.node.name!r}, made {place(step)}"
    if step.op == "Const":
        return f"a constant, made {place(step)}"
    if origin.is_label and len(inputs) == 1:
        record = (view.feeds.inputs[inputs[0]].shape or (None,))[1:]
        declared = ", ".join(["N", *("?" if size is None else str(size) for size in record)])
        return f"from input {inputs[0].name!r} [{declared}]"
    return f"made {place(step)}"
