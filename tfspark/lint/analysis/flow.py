"""Follows a tensor's elements back through the ops that move them but hardly change them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import source_axis
from tfspark.graph.symbolic.fold import slice_index
from tfspark.graph.symbolic.values import OpResult, T, Value, known, nearest_first, upstream

Columns = frozenset[int] | None  # indices along the last axis; None means all
Further = Callable[[OpResult], Sequence[Value]]

_PICKS = {"Gather", "GatherNd", "GatherV2", "ReverseV2", "Slice", "SplitV", "StridedSlice", "Tile"}
_PICKS |= {"ResourceGather", "TensorListGetItem", "TensorListStack", "Unpack"}
_KEEP_PLACES = kinds.ELEMENTWISE | kinds.REARRANGEMENTS | {"StridedSlice"}
_UNCHANGED = kinds.REARRANGEMENTS | {"ReadVariableOp"}
_JOINS = {"ConcatV2", "Merge", "Pack"}


def root(value: Value) -> Value:
    """Returns the value as it was before any reshape, cast or transpose."""
    return value.behind(_UNCHANGED)


def with_same_rows(value: Value) -> Iterator[OpResult]:
    """Yields the ops upstream of a value while the first axis keeps its size, nearest first."""
    rows = value.dims[:1]
    return upstream(
        [value.op] if rows else [], lambda op: (v for v in op.inputs if v.dims[:1] == rows)
    )


def along_axis(value: Value, axis: int, also: Collection[str] = ()) -> Iterator[tuple[Value, int]]:
    """Yields a value and its axis, then the same axis upstream, as far as ops keep each place.

    Of an elementwise op it follows the first operand that has the axis at full size. ``also``
    names more types of op to look behind.
    """
    while True:
        yield value, axis
        op = value.op
        if op.type not in _KEEP_PLACES and op.type not in also:
            return
        for position, source in enumerate(op.inputs[: None if op.type in kinds.BROADCASTS else 1]):
            at = source_axis(op, position, value, axis)
            if at is not None and source.dims[at] == value.dims[axis]:
                value, axis = source, at
                break
        else:
            return


def with_same_shape(value: Value) -> Iterator[OpResult]:
    """Yields the ops upstream of a value through elementwise ops that keep its shape."""

    def same_shape(op: OpResult) -> list[Value]:
        own = op.outputs[0].shape if op.type in kinds.ELEMENTWISE else None
        return [source for source in op.inputs if own and source.shape == own]

    return upstream([value.op], same_shape)


def size_at(value: Value, from_end: int) -> int | None:
    """Returns the size that broadcasting sees on an axis, which is counted from the end."""
    return value.dims[from_end] if -from_end <= len(value.dims) else 1


def clip_limits(op: OpResult) -> list[Any] | None:
    """Returns a clip's limits. ``tf.clip_by_value`` makes ``maximum(minimum(x, high), low)``."""
    if op.type == "Maximum" and op.inputs[0].op.type == "Minimum":
        return known([op.inputs[1].scalar, op.inputs[0].op.inputs[1].scalar])
    return known(value.scalar for value in op.inputs[1:]) if op.type == "ClipByValue" else None


def leaves(starts: Iterable[T], follow: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Yields the places at which a walk can go no further, nearest first."""
    return (item for item in nearest_first(starts, follow) if not follow(item))


def other_operand(op: OpResult, value: Value) -> Value:
    return op.inputs[1] if op.inputs[0] is value else op.inputs[0]


def producers(value: Value, further: Further = lambda op: ()) -> list[OpResult]:
    """Returns the ops that computed a value's elements, looking behind slices and joins.

    ``further`` names more inputs to follow. A slice of a concat leads only to the parts it takes.
    """

    def sources(part: tuple[Value, Columns]) -> list[tuple[Value, Columns]]:
        op = part[0].op
        return _moved(*part) or [(s, _same_columns(op, s, *part)) for s in further(op)]

    whole: tuple[Value, Columns] = (value, None)
    return list(dict.fromkeys(end.op for end, _ in leaves([whole], sources)))


def _moved(value: Value, columns: Columns) -> list[tuple[Value, Columns]]:
    op = value.op
    if op.type == "ConcatV2" and columns and op.inputs[-1].scalar in (-1, len(value.dims) - 1):
        return _parts(op.inputs[:-1], columns)
    if op.type in _JOINS:
        parts = op.inputs[:-1] if op.type == "ConcatV2" else op.inputs
        return [(part, _same_columns(op, part, value, columns)) for part in parts]
    if op.type == "TensorListSetItem":
        return [(op.inputs[2], None)]
    if op.type == "Split" or (op.inputs and op.type in kinds.REARRANGEMENTS | _PICKS):
        source = op.inputs[op.type == "Split"]
        taken = _taken(value, source)
        if taken is None:
            return [(source, _same_columns(op, source, value, columns))]
        if columns and len(value.dims) == len(source.dims):
            taken = [column for at, column in enumerate(taken) if at in columns]
        return [(source, frozenset(taken))]
    return []


def _same_columns(op: OpResult, source: Value, output: Value, columns: Columns) -> Columns:
    if columns is None or not source.dims or source.dims[-1:] != output.dims[-1:]:
        return None
    at = source_axis(op, op.inputs.index(source), output, len(output.dims) - 1)
    return columns if at == len(source.dims) - 1 else None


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
    """Returns the indices of the source's last axis that a slice takes, or None for all."""
    op, width = value.op, source.dims[-1] if source.dims else None
    if width is None or value.shape is None:
        return None
    places = range(width)
    if op.type in ("Split", "SplitV") and value.dims[-1] != width:
        widths = known(output.dims[-1] for output in op.outputs[: value.index + 1])
        return places[sum(widths[:-1]) : sum(widths)] if widths else None
    if op.type == "Unpack" and op.node.attr("axis", 0) in (-1, len(value.dims)):
        return [value.index]
    if op.type == "Slice" and (begin := known(op.inputs[1].spec.const)) and value.dims[-1]:
        return places[begin[-1] :][: value.dims[-1]] if value.dims[-1] != width else None
    if op.type != "StridedSlice":
        return None
    index = slice_index(op.node, *(bound.spec for bound in op.inputs[1:])) or ()
    parts = [part for part in index if part is not None]
    if not parts or parts[-1] is ... or (... not in parts and len(parts) < len(source.dims)):
        return None
    if not isinstance(parts[-1], slice):
        return [parts[-1] % width]
    return None if parts[-1] == slice(None, None, 1) else places[parts[-1]]
