"""Finds which axis of an op's input a reshape keeps, and which ones a reduction removes."""

import math
from collections.abc import Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map
from tfspark.graph.symbolic.values import OpResult, Value, known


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
