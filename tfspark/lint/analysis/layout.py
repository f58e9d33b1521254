"""Which axes of each tensor run over the batch's records, and in what order."""

from __future__ import annotations

from collections.abc import Container
from fractions import Fraction
from typing import NamedTuple

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.axes import axis_map
from tfspark.lint.graph.nodes import Node
from tfspark.lint.infer.values import Step, Trace, Value, element_count


class Rows(NamedTuple):
    """Place i along an axis belongs to record ``i // stride % N``.

    Flattening [N, T] gives stride T, and flattening [T, N] gives stride 1. A stride that does not
    fit its axis means that a reshape has spread each record over other axes. None is unknown.
    """

    stride: Fraction | None = None
    reshape: Step | None = None  # the one that scrambled the records, or last set the stride

    def fits(self, size: int | None, rows: int) -> bool:
        if self.stride is None or size is None:
            return True
        return self.stride.denominator == 1 and size % (self.stride * rows) == 0


Layout = dict[int, Rows]  # only the batch axes


def batch_axes(trace: Trace, inputs: Container[Node], distinct: bool) -> dict[Value, Layout]:
    """``distinct`` says that no size in the graph is a multiple of the batch size by chance."""
    layouts: dict[Value, Layout] = {}
    if trace.rows == 1:
        return layouts
    for step in trace.steps:
        for output in step.outputs:
            if not output.dims:
                continue
            if step.node in inputs:
                layout = {0: Rows(Fraction(1))}
            elif step.op in kinds.RESHAPES:
                layout = _reshaped(step, layouts.get(step.inputs[0], {}), trace.rows, distinct)
            else:
                layout = _carried(step, output, layouts, trace.rows)
            if distinct:
                for axis, size in enumerate(output.dims):
                    if size and size % trace.rows**2 == 0:
                        layout[axis] = Rows()  # every pair of records
                    elif size and size % trace.rows == 0:
                        layout.setdefault(axis, Rows())
            if layout:
                layouts[output] = layout
    return layouts


def _carried(step: Step, output: Value, layouts: dict[Value, Layout], rows: int) -> Layout:
    found: dict[int, list[Rows]] = {}
    for position, source in enumerate(step.inputs):
        if source not in layouts:
            continue
        axes = axis_map(step, position, output)
        for out, axis in (_matched_by_size(source, output) if axes is None else axes).items():
            if axis not in layouts[source]:
                continue
            size = output.dims[out]
            same = size == source.dims[axis]
            whole = step.op in ("ConcatV2", "Split", "Tile") and bool(size and size % rows == 0)
            repeated = whole and (step.op != "ConcatV2" or layouts[source][axis].fits(size, rows))
            # An op unknown to axis_map may reorder records, which matters once they interleave.
            trusted = axes is not None or size == rows
            found.setdefault(out, []).append(
                layouts[source][axis] if (same or repeated) and trusted else Rows()
            )
    layout = {}
    for out, options in found.items():
        ordered = [option for option in options if option.stride is not None]
        agreed = len({option.stride for option in ordered}) == 1
        layout[out] = ordered[0] if agreed else Rows()
    return layout


def _matched_by_size(source: Value, output: Value) -> dict[int, int]:
    return {
        output.dims.index(size): axis
        for axis, size in enumerate(source.dims)
        if size is not None and source.dims.count(size) == output.dims.count(size) == 1
    }


def _reshaped(step: Step, before: Layout, rows: int, distinct: bool) -> Layout:
    old, new = step.inputs[0].dims, step.outputs[0].dims
    if [size for size in old if size != 1] == [size for size in new if size != 1]:
        places = ([a for a, size in enumerate(dims) if size != 1] for dims in (old, new))
        return {out: before[axis] for axis, out in zip(*places, strict=True) if axis in before}
    layout: Layout = {}
    for axis, order in before.items():
        if old[: axis + 1] == new[: axis + 1] and order.fits(old[axis], rows):
            layout[axis] = order
            continue
        inner = element_count(old[axis + 1 :])
        if order.stride is None or not inner or not element_count(new):
            continue
        blamed = step if order.fits(old[axis], rows) else order.reshape
        options = {
            out: Rows(order.stride * inner / (element_count(new[out + 1 :]) or 1), blamed)
            for out, size in enumerate(new)
            if size and size % rows == 0
        }
        fitting = [out for out, option in options.items() if option.fits(new[out], rows)]
        permuted = sorted(map(str, old)) == sorted(map(str, new))
        if not fitting and len(options) == 1 and (distinct or permuted):
            fitting = list(options)
        for out in fitting[:1]:
            layout[out] = Rows() if out in layout else options[out]
    return layout
