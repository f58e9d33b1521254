"""Maps the axes of an op's inputs to the axes of its output."""

import math
from collections.abc import Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, known

AxisMap = dict[int, int]  # output axis -> input axis

_ALIGNED = kinds.POINTWISE | kinds.BROADCASTS | kinds.SOFTMAXES
_ALIGNED |= {"AddN", "BroadcastTo", "ConcatV2", "Cumsum", "Merge", "MirrorPad", "OnesLike", "Pad"}
_ALIGNED |= {"PadV2", "ReverseV2", "Roll", "Slice", "Split", "SplitV", "Tile", "TopKV2"}
_ALIGNED |= {"ZerosLike"}
# These inputs of list ops hold elements. A list has its elements' stacked shape, so the ends align.
_LIST_DATA = {
    "TensorArrayGatherV3": (2,),
    "TensorArrayReadV3": (2,),
    "TensorArrayScatterV3": (2, 3),
    "TensorArrayWriteV3": (2, 3),
    "TensorListFromTensor": (0,),
    "TensorListGetItem": (0,),
    "TensorListSetItem": (0, 2),
    "TensorListStack": (0,),
}
# These ops work on each record by itself, and keep the records on the first axis.
_PER_RECORD = ("AvgPool", "Conv", "Depthwise", "FusedBatchNorm", "LRN", "MaxPool", "Resize")


def axis_map(op: OpResult, position: int, output: Value) -> AxisMap | None:
    """Returns the map for the input at ``position``, or None for an op that is not known here."""
    rank, out_rank = len(op.inputs[position].dims), len(output.dims)
    axes: list[int | None] = list(range(rank))
    op_type, first = op.type, position == 0
    if op_type == "Select" or op_type in kinds.CROSS_ENTROPIES or (op_type == "OneHot" and first):
        if op_type == "OneHot" and op.node.attr("axis", -1) != -1:
            axes.insert(op.node.attr("axis"), None)
    elif op_type in _ALIGNED or position in _LIST_DATA.get(op_type, ()):
        return {out: at for out in range(out_rank) if (at := out + rank - out_rank) >= 0}
    elif op_type in _LIST_DATA:
        return {}
    elif op_type.startswith(_PER_RECORD):
        data = 2 if "BackpropInput" in op_type else 0
        axes = [0] if position == data and output.index == 0 else []
    elif op_type == "Transpose" and (order := known(op.inputs[1].spec.const)):
        axes = [axis % rank for axis in order] if first and rank else []
    elif op_type in kinds.REDUCTIONS and (gone := reduced_axes(op)) is not None:
        keep = op.node.attr("keep_dims")
        axes = [None if a in gone else a for a in range(rank) if first and (keep or a not in gone)]
    elif op_type in ("Pack", "Unpack") and max(rank, out_rank):
        at = op.node.attr("axis", 0) % max(rank, out_rank)
        axes[at : at + (op_type == "Unpack")] = [None] if op_type == "Pack" else []
    elif op_type == "StridedSlice":
        axes = sliced_axes(op) if first else []
    elif op_type in kinds.MATMULS and rank >= 2:
        flipped = any(op.node.attr(name) for name in _FLIPS[position])
        own = rank - 1 if flipped == first else rank - 2
        axes = [None] * (out_rank - rank) + axes[:-2] + ([own, None] if first else [None, own])
    elif op_type in ("Gather", "GatherV2", "ResourceGather"):
        return _gathered(op, position, out_rank)
    elif op_type == "Einsum":
        return _einsum(op, position, out_rank)
    else:
        return None
    return {out: axis for out, axis in enumerate(axes[:out_rank]) if axis is not None}


_FLIPS = (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))


def source_axis(op: OpResult, position: int, output: Value, axis: int) -> int | None:
    """Returns the axis of an input that becomes this axis of the output, also in a reshape."""
    if op.type not in kinds.RESHAPES:
        return (axis_map(op, position, output) or {}).get(axis)
    old, new = op.inputs[0].dims, output.dims

    def extent(dims: Sequence[int | None], at: int) -> tuple[int | None, int, int]:
        return dims[at], math.prod(filter(None, dims[at + 1 :])), dims[at + 1 :].count(None)

    return next((at for at in range(len(old)) if extent(old, at) == extent(new, axis)), None)


def reduced_axes(op: OpResult) -> set[int] | None:
    axes, rank = known(op.inputs[1].spec.const), len(op.inputs[0].dims)
    return None if axes is None or not rank else {axis % rank for axis in axes}


def sliced_axes(op: OpResult) -> list[int | None]:
    """Returns the input axis for each output axis of a StridedSlice, and None for a new axis."""
    rank, parts = len(op.inputs[0].dims), (op.inputs[1].dims or (0,))[0] or 0
    ellipsis, new, shrunk = (
        op.node.attr(f"{name}_mask", 0) for name in ("ellipsis", "new_axis", "shrink_axis")
    )
    axes: list[int | None] = []
    at = 0
    for part in range(parts):
        if ellipsis >> part & 1:
            width = rank - (parts - 1 - new.bit_count())
            axes += range(at, at + width)
            at += width
        elif new >> part & 1:
            axes.append(None)
        else:
            axes += [] if shrunk >> part & 1 else [at]
            at += 1
    return axes + list(range(at, rank))


def _gathered(op: OpResult, position: int, out_rank: int) -> AxisMap:
    rank = len(op.inputs[0].dims)
    axis = op.inputs[2].scalar if op.type == "GatherV2" else 0
    if axis is None or not rank or position > 1:
        return {}
    axis %= rank
    shared, after = max(op.node.attr("batch_dims", 0), 0), rank - axis - 1
    if position == 0:
        trailing = {out_rank - back: rank - back for back in range(1, after + 1)}
        return {a: a for a in range(axis)} | trailing
    picked = range(shared, len(op.inputs[1].dims))
    return {a: a for a in range(shared)} | {axis + a - shared: a for a in picked}


def _einsum(op: OpResult, position: int, out_rank: int) -> AxisMap:
    def letters(term: str, rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        spread = range(rank - len(before) - len(after), 0, -1) if dots else ()
        return [*before, *map(str, spread), *after]

    terms, _, result = op.node.attr("equation").partition("->")
    own = letters(terms.split(",")[position], len(op.inputs[position].dims))
    return {out: own.index(c) for out, c in enumerate(letters(result, out_rank)) if c in own}
