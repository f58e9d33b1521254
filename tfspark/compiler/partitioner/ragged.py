"""The rule for TensorFlow's ragged ops, which work on a worker's rows as on the whole batch's.

Their row splits and the like stay ``OFFSETS``, until a result has a row for each record or value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfspark.compiler.partitioner.placements import (
    OFFSETS,
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
    keeps_split,
    split_of,
)
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, is_zeros
from tfspark.graph.symbolic.fold import slice_index
from tfspark.graph.symbolic.sizes import NEAR
from tfspark.graph.symbolic.values import OpResult, Value, known

Rule = Callable[[OpResult, Sequence[Placement]], Plan]


def ragged_plan(
    batch: SymbolicBatch, op: OpResult, inputs: Sequence[Placement], general: Rule
) -> Plan | None:
    """The plan for an op in a ragged op's name scope, or None to leave it to the general rules."""
    if not op.outputs or not any(split_of(each) or each in (OFFSETS, SIZE) for each in inputs):
        return None
    output = op.outputs[0]
    if OFFSETS not in inputs:
        plan = general(op, inputs)
        is_local = all(
            use is Use.LOCAL or own is REPLICATED
            for use, own in zip(plan.uses, inputs, strict=True)
        ) and not isinstance(plan.outputs[0], Partial)
        if is_local or (is_float(output) and keeps_split(plan, inputs)):
            return plan
    pairs = list(zip(op.inputs, inputs, strict=True))
    if any(_is_whole_batch(batch, value, own) for value, own in pairs):
        return None
    uses = [Use.LOCAL if split_of(own) or own in (OFFSETS, SIZE) else Use.WHOLE for own in inputs]
    has_rows = output.dims[:1] == (batch.rows,)
    if "Gather" in op.type:
        data = len(inputs) - 2 if op.type == "RaggedGather" else 0
        if any(isinstance(each, Split) for each in inputs[data + 1 :]):
            return None  # the data chooses among the records
        split = batch.by_record(op.outputs[-1])
        if isinstance(inputs[data], Split) and split and not split.axis:
            return Plan(uses, [*[OFFSETS] * (len(op.outputs) - 1), split])
    elif "Segment" in op.type and isinstance(inputs[0], Split):
        split = Split(0) if has_rows else batch.by_record(output) if SIZE in inputs else None
        return Plan(uses, [split]) if split and inputs[1] is OFFSETS else None
    elif op.type == "RaggedTensorToTensor" and isinstance(inputs[1], Split):
        # A size that is left open is that of the longest row, which a worker may not have.
        return Plan(uses, [Split(0)]) if has_rows and None not in output.dims else None
    elif (
        op.type == "GreaterEqual" and is_zeros(op.inputs[1]) and (split := batch.by_record(output))
    ):
        return Plan(uses, [split])  # a gradient drops the values whose segment is negative
    if any(map(is_float, op.outputs)) or op.type.startswith("Reverse"):
        return None
    return Plan(uses, [_placement(batch, value) for value in op.outputs])


def row_lengths_plan(batch: SymbolicBatch, op: OpResult) -> Plan | None:
    """``splits[1:] - splits[:-1]`` is data again. TensorFlow computes it outside any name scope."""
    local = [Use.LOCAL] * len(op.inputs)
    if _slice_of_splits(batch, op) in (slice(1, None, 1), slice(None, -1, 1)):
        return Plan(local, [OFFSETS])
    slices = [_slice_of_splits(batch, value.op) for value in op.inputs]
    if op.type == "Sub" and slices == [slice(1, None, 1), slice(None, -1, 1)]:
        return Plan(local, [Split(0)]) if len({v.op.inputs[0] for v in op.inputs}) == 1 else None
    return None


def _slice_of_splits(batch: SymbolicBatch, op: OpResult) -> object:
    if op.type != "StridedSlice" or op.inputs[0].shape != (batch.rows + 1,):
        return None
    return (slice_index(op.node, *(value.spec for value in op.inputs[1:])) or [None])[0]


def _is_whole_batch(batch: SymbolicBatch, value: Value, placement: Placement) -> bool:
    numbers = (*value.dims, *(value.spec.const or ()))
    return placement is REPLICATED and any(_grows(batch, number) for number in numbers)


def _grows(batch: SymbolicBatch, number: object) -> bool:
    """Whether it is close to a multiple of the batch size, as the length of row splits is."""
    near = range(-NEAR, NEAR + 1) if type(number) is int and number > NEAR else ()
    return any(batch.degree(number + offset) for offset in near)  # type: ignore[operator]


def _placement(batch: SymbolicBatch, value: Value) -> Placement:
    numbers = known(value.spec.const)
    if numbers is None or any(_grows(batch, n) and not batch.degree(n) for n in numbers):
        return OFFSETS
    return SIZE if any(batch.degrees(value)) else REPLICATED
