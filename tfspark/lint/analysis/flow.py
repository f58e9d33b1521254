"""Follows a tensor's values back through the ops that move them about but hardly change them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.axes import axis_map, sliced_axes
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.fold import slice_index
from tfspark.lint.infer.values import Step, Value, known, upstream

Columns = frozenset[int] | None  # the places along the last axis that matter; None for all
Further = Callable[[Step], Sequence[Value]]

_PICKS = {"Gather", "GatherNd", "GatherV2", "ReverseV2", "Slice", "SplitV", "StridedSlice", "Tile"}
_PICKS |= {"ResourceGather", "TensorListGetItem", "TensorListStack", "Unpack"}
_JOINS = {"ConcatV2", "Merge", "Pack"}


def root(value: Value) -> Value:
    """The value before any reshaping, casting or transposing."""
    while (value.op in kinds.REARRANGEMENTS or value.op == "ReadVariableOp") and value.step.inputs:
        value = value.step.inputs[0]
    return value


def with_same_rows(value: Value) -> Iterator[Step]:
    """The steps behind a value for as long as the first axis keeps its size, nearest first."""
    rows = value.dims[:1]
    return upstream(
        [value.step] if rows else [], lambda step: (v for v in step.inputs if v.dims[:1] == rows)
    )


def is_rearrangement(step: Step) -> bool:
    return step.op in kinds.REARRANGEMENTS


def is_constant(value: Value, view: View) -> bool:
    origin = view.origins[value]
    return not origin.inputs and not origin.learned


def varying_operand(step: Step, view: View) -> Value | None:
    """The one input that comes from records or weights, if all the others are constants."""
    varying = [value for value in step.inputs if not is_constant(value, view)]
    return varying[0] if len(varying) == 1 else None


def other_operand(step: Step, value: Value) -> Value:
    return step.inputs[1] if step.inputs[0] is value else step.inputs[0]


def makers(value: Value, view: View, further: Further = lambda step: ()) -> list[Step]:
    """The steps that made these elements: behind slices, joins, and whatever ``further`` sees
    through. A slice of a concatenation leads only to the parts that it takes.
    """
    found: dict[Step, None] = {}
    pending: list[tuple[Value, Columns]] = [(value, None)]
    seen = set(pending)
    for current, columns in pending:
        step = current.step
        sources = _moved(current, columns, view) or [
            (source, _same_columns(step, source, current, columns)) for source in further(step)
        ]
        if not sources:
            found[step] = None
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return list(found)


def _moved(value: Value, columns: Columns, view: View) -> list[tuple[Value, Columns]]:
    step = value.step
    if step.op == "ConcatV2" and columns and _on_last_axis(step.inputs[-1], value):
        return _parts(step.inputs[:-1], columns)
    if step.op in _JOINS:
        parts = step.inputs[:-1] if step.op == "ConcatV2" else step.inputs
        return [(part, _same_columns(step, part, value, columns)) for part in parts]
    if step.op == "TensorListSetItem":
        return [(step.inputs[2], None)]
    if step.op == "Split" or (step.inputs and step.op in kinds.REARRANGEMENTS | _PICKS):
        source = step.inputs[step.op == "Split"]
        taken = _taken(value, source)
        if taken is None:
            return [(source, _same_columns(step, source, value, columns))]
        if columns and len(value.dims) == len(source.dims):
            taken = [column for at, column in enumerate(taken) if at in columns]
        return [(source, frozenset(taken))]
    return []


def _same_columns(step: Step, source: Value, output: Value, columns: Columns) -> Columns:
    if columns is None or not source.dims or source.dims[-1:] != output.dims[-1:]:
        return None
    axes = axis_map(step, list(step.inputs).index(source), output)
    in_place = step.op in kinds.RESHAPES or (
        axes is not None and axes.get(len(output.dims) - 1) == len(source.dims) - 1
    )
    return columns if in_place else None


def _on_last_axis(axis: Value, tensor: Value) -> bool:
    return axis.scalar in (-1, len(tensor.dims) - 1)


def _parts(parts: Sequence[Value], columns: frozenset[int]) -> list[tuple[Value, Columns]]:
    widths = known(part.dims[-1] if part.dims else None for part in parts)
    if widths is None:
        return [(part, None) for part in parts]
    taken: list[tuple[Value, Columns]] = []
    start = 0
    for part, width in zip(parts, widths, strict=True):
        if own := frozenset(c - start for c in columns if start <= c < start + width):
            taken.append((part, own))
        start += width
    return taken


def _taken(value: Value, source: Value) -> Sequence[int] | None:
    """The places along the source's last axis that a slice takes; None if it takes them all."""
    step, width = value.step, source.dims[-1] if source.dims else None
    if width is None or value.shape is None:
        return None
    places = range(width)
    if step.op in ("Split", "SplitV") and value.dims[-1] != width:
        widths = known(output.dims[-1] for output in step.outputs[: value.index + 1])
        return places[sum(widths[:-1]) : sum(widths)] if widths else None
    if step.op == "Unpack" and step.node.attr("axis", 0) in (-1, len(value.dims)):
        return [value.index]
    if step.op == "Slice" and (begin := known(step.inputs[1].spec.const)) and value.dims[-1]:
        return places[begin[-1] :][: value.dims[-1]] if value.dims[-1] != width else None
    if step.op != "StridedSlice":
        return None
    index = slice_index(step.node, *(bound.spec for bound in step.inputs[1:])) or ()
    parts = [part for part in index if part is not None]
    if not parts or parts[-1] is ... or (... not in parts and len(parts) < len(source.dims)):
        return None
    if len(source.dims) - 1 not in sliced_axes(step):
        return [parts[-1] % width]
    return None if parts[-1] == slice(None, None, 1) else places[parts[-1]]
