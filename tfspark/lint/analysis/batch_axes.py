"""Finds which axes of each tensor run over the batch's records, and in what order."""

from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import NamedTuple

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map, reduced_axes, reshape_scales, source_axis
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, SymbolicRun, Value, element_count


class RowOrder(NamedTuple):
    """The order of the records along an axis: index i belongs to record ``i // stride % N``.

    Flattening [N, T] gives stride T, and flattening [T, N] gives stride 1. A stride that does not
    fit its axis means that a reshape has spread each record over other axes. None is unknown.
    """

    stride: Fraction | None = None
    reshape: OpResult | None = None  # the reshape that last set the stride
    shuffle: Hashable = None  # equal for records that were permuted alike; None if they were not

    @property
    def is_known(self) -> bool:
        return self.stride is not None or self.shuffle is not None

    def fits(self, size: int | None, rows: int) -> bool:
        if self.stride is None or size is None:
            return True
        return self.stride.denominator == 1 and size % (self.stride * rows) == 0


BatchAxes = dict[int, RowOrder]  # holds only the batch axes

MIXED = "mixed"  # the ``shuffle`` of an axis that combines several orders, as mixup does
_SHUFFLES = {"GatherV2", "RandomShuffle", "ReverseV2", "Roll", "StridedSlice"}


def batch_axes(
    run: SymbolicRun, input_axis: Callable[[Node], int | None], distinct: bool
) -> dict[Value, BatchAxes]:
    """Returns each tensor's batch axes. With ``distinct``, only they are multiples of N."""
    axes_of: dict[Value, BatchAxes] = {}
    if run.rows == 1:
        return axes_of
    for op in run.ops:
        for output in op.outputs:
            if not output.dims:
                continue
            if not op.inputs:
                fed = input_axis(op.node)
                batch = {} if fed is None else {fed: RowOrder(Fraction(1))}
            elif op.type in kinds.RESHAPES:
                batch = _reshaped(op, axes_of.get(op.inputs[0], {}), run.rows, distinct)
            else:
                batch = _carried(op, output, axes_of, run.rows)
                if op.type in _SHUFFLES:
                    batch |= _shuffled(op, axes_of.get(op.inputs[0], {}), batch, run.rows)
            if distinct:
                for axis, size in enumerate(output.dims):
                    if size and size % run.rows**2 == 0:
                        batch[axis] = RowOrder()  # the axis holds every pair of records
                    elif size and size % run.rows == 0:
                        batch.setdefault(axis, RowOrder())
            if batch:
                axes_of[output] = batch
    return axes_of


def _carried(op: OpResult, output: Value, axes_of: dict[Value, BatchAxes], rows: int) -> BatchAxes:
    found: dict[int, list[RowOrder]] = {}
    for position, source in enumerate(op.inputs):
        if source not in axes_of:
            continue
        axes = axis_map(op, position, output)
        for out, axis in (_matched_by_size(source, output) if axes is None else axes).items():
            if axis not in axes_of[source]:
                continue
            size = output.dims[out]
            same = size == source.dims[axis]
            whole = op.type in ("ConcatV2", "Split", "Tile") and bool(size and size % rows == 0)
            repeated = whole and (op.type != "ConcatV2" or axes_of[source][axis].fits(size, rows))
            # An op unknown to axis_map may reorder records, which matters once they interleave.
            trusted = axes is not None or size == rows
            found.setdefault(out, []).append(
                axes_of[source][axis] if (same or repeated) and trusted else RowOrder()
            )
    batch = {}
    for out, options in found.items():
        ordered = [option for option in options if option.stride is not None]
        agreed = len({option.stride for option in ordered}) == 1
        batch[out] = ordered[0] if agreed else RowOrder()
        shuffles = {option.shuffle for option in options if option.is_known}
        if shuffles - {None}:
            batch[out] = batch[out]._replace(shuffle=MIXED if len(shuffles) > 1 else shuffles.pop())
    return batch


def _shuffled(op: OpResult, before: BatchAxes, after: BatchAxes, rows: int) -> BatchAxes:
    """Returns the first axis of an op's output, if the op permutes the records along it."""
    if op.outputs[0].dims[:1] != (rows,):
        return {}
    shuffle: Hashable = None
    if op.type == "RandomShuffle":
        seeds = (op.node.attr("seed", 0), op.node.attr("seed2", 0))
        shuffle = seeds if any(seeds) else op
    elif 0 not in before:
        return {}
    elif op.type == "ReverseV2":
        shuffle = "reversed" if 0 in (reduced_axes(op) or ()) else None
    elif op.type == "Roll":
        shuffle = ("rolled", op.inputs[1].scalar) if op.inputs[2].scalar == 0 else None
    elif op.type == "StridedSlice":
        keeps_first = source_axis(op, 0, op.outputs[0], 0) == 0
        is_backwards = keeps_first and (op.inputs[3].spec.const or (1,))[0] == -1
        shuffle = "reversed" if is_backwards and not op.node.attr("ellipsis_mask", 0) & 1 else None
    elif op.inputs[2].scalar == 0 and 0 in after:  # the gather takes its order from its indices
        ranking = op.inputs[1].op
        is_sorted = ranking.type == "TopKV2" and op.inputs[1].index == 1
        shuffle = ranking if is_sorted else after[0].shuffle or (before[0].shuffle and MIXED)
    if shuffle is None:
        return {}
    twice = 0 in before and before[0].shuffle is not None
    return {0: RowOrder(Fraction(1), shuffle=MIXED if twice else shuffle)}


def _matched_by_size(source: Value, output: Value) -> dict[int, int]:
    return {
        output.dims.index(size): axis
        for axis, size in enumerate(source.dims)
        if size is not None and source.dims.count(size) == output.dims.count(size) == 1
    }


def _reshaped(op: OpResult, before: BatchAxes, rows: int, distinct: bool) -> BatchAxes:
    old, new = op.inputs[0].dims, op.outputs[0].dims
    if [size for size in old if size != 1] == [size for size in new if size != 1]:
        places = ([a for a, size in enumerate(dims) if size != 1] for dims in (old, new))
        return {out: before[axis] for axis, out in zip(*places, strict=True) if axis in before}
    batch: BatchAxes = {}
    for axis, order in before.items():
        if old[: axis + 1] == new[: axis + 1] and order.fits(old[axis], rows):
            batch[axis] = order
            continue
        if order.stride is None or not element_count(new):
            continue
        blamed = op if order.fits(old[axis], rows) else order.reshape
        options = {
            out: RowOrder(order.stride * scale, blamed, order.shuffle)
            for out, scale in reshape_scales(op, axis).items()
            if (size := new[out]) and size % rows == 0
        }
        fitting = [out for out, option in options.items() if option.fits(new[out], rows)]
        permuted = sorted(map(str, old)) == sorted(map(str, new))
        if not fitting and len(options) == 1 and (distinct or permuted):
            fitting = list(options)
        for out in fitting[:1]:
            batch[out] = RowOrder() if out in batch else options[out]
    return batch
