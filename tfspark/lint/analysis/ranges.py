"""Finds the values that a tensor of ids or labels takes."""

from typing import NamedTuple

import numpy as np

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.fold import slice_index
from tfspark.graph.symbolic.values import Value, known
from tfspark.lint.analysis.flow import clip_limits
from tfspark.lint.analysis.rule_context import RuleContext


class Range(NamedTuple):
    """The least and the greatest element, of a tensor whose elements are whole numbers."""

    low: int
    high: int
    is_observed: bool  # the data has both values; otherwise they are the bounds that ops allow


def integer_range(value: Value, ctx: RuleContext) -> Range | None:
    """Returns a tensor's range, or None if it is unknown or the elements are not whole numbers."""
    observed = _observed(value, ctx)
    elements = _bounds(value) if observed is None else observed
    if elements is None or not elements.size or elements.dtype.kind not in "biuf":
        return None
    if elements.dtype.kind == "f" and not (
        np.isfinite(elements).all() and (elements % 1 == 0).all()
    ):
        return None
    return Range(int(elements.min()), int(elements.max()), observed is not None)


def _observed(value: Value, ctx: RuleContext) -> np.ndarray | None:
    """Returns the elements that the fed data gives a tensor, in an array of any shape."""
    op = value.op
    if op.node in ctx.feeds.data:
        return ctx.feeds.data[op.node]
    if op.type == "Range":  # it must follow neither the batch size nor an open size
        bounds = known(bound.scalar for bound in op.inputs)
        unfilled = ctx.unfilled.same_value(value, ctx)
        is_fixed = unfilled and None not in unfilled.dims and not ctx.batch_axes(value)
        return np.arange(*bounds) if bounds and is_fixed and ctx.distinct else None
    if op.type == "SelectV2" and op.inputs[0].op.type == "Less":
        ids, limit = op.inputs[0].op.inputs  # Keras wraps negative indices around
        elements = _observed(ids, ctx) if ids is op.inputs[2] and limit.scalar == 0 else None
        return elements if elements is not None and (elements >= 0).all() else None
    shift = _shift(value)
    if not op.inputs or (shift is None and op.type not in kinds.REARRANGEMENTS | {"StridedSlice"}):
        return None
    source = op.inputs[0]
    elements = None if op.type == "Merge" else _observed(source, ctx)
    if elements is None or elements.dtype.kind not in "biuf":
        return None
    if op.type == "StridedSlice":
        index = slice_index(op.node, *(bound.spec for bound in op.inputs[1:]))
        is_as_fed = elements.ndim == len(source.dims) and elements.shape[1:] == source.dims[1:]
        takes_all_rows = index and index[0] in (slice(None, None, 1), ...) and elements.ndim > 1
        return elements[index] if is_as_fed and takes_all_rows and not op.failures else None
    if op.type == "Cast" and value.dtype.startswith(("bool", "int", "uint")):
        return elements.astype(value.spec.dtype)
    if op.type in ("Reshape", "Transpose"):
        return elements.ravel()
    return elements if shift is None else elements.astype(float) + shift


def _bounds(value: Value) -> np.ndarray | None:
    """Returns the two bounds that a clip, a remainder, a hash or an argmax sets."""
    op = value.op
    limits = [operand.scalar for operand in op.inputs[1:]]
    if clip := clip_limits(op):
        limits = clip
    elif op.type == "FloorMod" and limits[0]:
        limits = [0, limits[0] - 1]
    elif op.type.startswith("StringToHashBucket"):
        limits = [0, op.node.attr("num_buckets") - 1]
    elif op.type in kinds.ARG_EXTREMES and limits[0] is not None and op.inputs[0].dims:
        width = op.inputs[0].dims[limits[0] % len(op.inputs[0].dims)]
        limits = [0, width and width - 1]
    else:
        shift = 0 if op.type in kinds.REARRANGEMENTS and op.inputs else _shift(value)
        inner = None if shift is None else _bounds(op.inputs[0])
        return None if inner is None or shift is None else inner + shift
    return None if None in limits else np.array(limits)


def _shift(value: Value) -> float | None:
    """Returns the constant that an op adds to its first operand, or None for another op."""
    op = value.op
    if op.type not in kinds.ADDITIONS | {"Sub"} or op.inputs[1].scalar is None:
        return None
    return -op.inputs[1].scalar if op.type == "Sub" else op.inputs[1].scalar
