"""Chooses how the workers run one op, given where its inputs live."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfspark.compiler.partitioner.axis_labels import SHAPE, Labels, labels_of
from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, is_zeros, owner
from tfspark.graph import op_types, per_record
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known

_SIZE_READERS = frozenset({"Rank", "Shape", "ShapeN", "Size", "TensorListElementShape"})
# These ops carry sizes from a loop or a branch to its gradient, or take them as a hint.
_CARRIERS = frozenset(
    [
        "EmptyTensorList",
        "Merge",
        "OptionalFromValue",
        "OptionalGetValue",
        "TensorListPopBack",
        "TensorListPushBack",
        "TensorListReserve",
    ]
)
_GENERATORS = frozenset({"BroadcastTo", "Fill", "Tile"})
# A replicated input of these ops is split again, since repeating them is most of a model's work.
_HEAVY = op_types.MATMULS | {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Einsum"}


class Propagation:
    #: Up to this many random numbers for each record, every worker draws the whole batch's.
    #: A seeded draw then equals that of one process.
    small_draw = 1024

    def __init__(self, batch: SymbolicBatch) -> None:
        self._batch = batch
        self._names = {node.name for node in batch.graph.nodes}
        self._is_local: dict[str, bool] = {}  # by the scope of each ``per_record`` call

    def per_record_plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """Inside a ``per_record`` call on split inputs, each worker just runs the ops."""
        if (found := per_record.scope_of(owner(op).name)) is None:
            return None
        scope, name = found
        if name == per_record.ENTER:
            has_exit = any(each.startswith(scope + per_record.EXIT) for each in self._names)
            self._is_local[scope] = has_exit and all(each == Split(0) for each in inputs)
        if not self._is_local.get(scope):
            return None
        is_exit = re.fullmatch(rf"{per_record.EXIT}(_\d+)?", name)
        outputs: list[Placement] = [Split(0) if is_exit else REPLICATED] * len(op.outputs)
        return Plan([Use.LOCAL] * len(inputs), outputs, False, op_types.is_random(op.type))

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        if plan := self.per_record_plan(op, inputs):
            return plan
        if op.node in self._batch.feeds.inputs:
            return Plan((), [Split(0)])
        if op.type == "IdentityN" or (op.type in op_types.IDENTITIES and len(inputs) == 1):
            return Plan([Use.LOCAL] * len(inputs), inputs)
        if op.type in _SIZE_READERS:
            plan = self._sizes_of(op, inputs)
        elif op.type == "TensorListLength":
            plan = Plan([Use.LOCAL], [REPLICATED])
        elif any(isinstance(each, Split) for each in inputs):
            plan = self._split(op, inputs)
        elif any(isinstance(each, Partial) for each in inputs):
            plan = _linear(op, inputs)
        elif SIZE in inputs:
            plan = self._from_sizes(op, inputs)
        else:
            plan = self._split(op, inputs) if op.type in _HEAVY else None
        return plan or whole(op)

    def _sizes_of(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """An op that reads shapes needs no collective, unless a size is unknown."""
        for value, placement, output in zip(op.inputs, inputs, op.outputs, strict=False):
            const, is_split = output.spec.const, isinstance(placement, Split)
            if is_split and (const is None or (op.type != "Rank" and not self._has_rows(value))):
                return None
            if not is_split and max(self._batch.degrees(output), default=0) > 1:
                return None
        return Plan([Use.LOCAL] * len(inputs), list(map(self._size_or_not, op.outputs)))

    def _has_rows(self, value: Value) -> bool:
        return self._batch.is_built_in or bool(self._batch.batch_axes(value))

    def _size_or_not(self, value: Value) -> Placement:
        return SIZE if any(self._batch.degrees(value)) else REPLICATED

    def _from_sizes(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        local, batch = [Use.LOCAL] * len(inputs), self._batch
        pairs = zip(op.inputs, inputs, strict=True)
        if any(each is REPLICATED and any(batch.degrees(value)) for value, each in pairs):
            return None  # these sizes are the whole batch's, and would mix with the worker's
        if op.type in _CARRIERS:
            return Plan(local, [SIZE if v.spec.items else self._size_or_not(v) for v in op.outputs])
        if batch.is_proportional(op, [each is SIZE for each in inputs]):
            return Plan(local, list(map(self._size_or_not, op.outputs)))
        return self._generator(op, inputs)

    def _generator(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """An op that fills a shape, with no record to take its values from."""
        is_random = op_types.is_random(op.type)
        if not (is_random or op.type in _GENERATORS):
            return None
        (output,), shape = op.outputs, int(op.type in ("BroadcastTo", "Tile"))
        axes = self._batch.batch_axes(output)
        if len(axes) != 1 or [each is SIZE for each in inputs] != [
            n == shape for n in range(len(inputs))
        ]:
            return None
        if any(map(self._batch.batch_axes, op.inputs)):
            return None
        if op.type == "Tile" and op.inputs[0].dims[axes[0]] != 1:
            return None
        is_small = (element_count(output.shape) or math.inf) <= self.small_draw * self._batch.rows
        if is_random and is_small:
            return None
        split = Split(axes[0], (output.dims[axes[0]] or 0) // self._batch.rows)
        return Plan([Use.LOCAL] * len(inputs), [split], draws_per_record=is_random)

    def _split(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        if op.type in op_types.RESHAPES:
            return self._reshape(op, inputs)
        if op.type.startswith("FusedBatchNorm"):
            return self._fused_batch_norm(op, inputs)
        if (labels := labels_of(op)) is None:
            return None
        splits = [(n, each) for n, each in enumerate(inputs) if isinstance(each, Split)]
        # A tensor of zeros fits any order of the records, so the others choose.
        splits.sort(key=lambda pair: is_zeros(op.inputs[pair[0]]))
        for number, value in enumerate(op.inputs if not splits else ()):
            if len(axes := self._batch.batch_axes(value)) == 1:
                splits.append(
                    (number, Split(axes[0], (value.dims[axes[0]] or 0) // self._batch.rows))
                )
        for number, split in splits:
            axes_of = labels.inputs[number] if number < len(labels.inputs) else ()
            label = (
                axes_of[split.axis] if axes_of is not SHAPE and split.axis < len(axes_of) else None
            )
            if label is not None and (plan := self._along(op, inputs, labels, label, split.stride)):
                return plan
        return None

    def _along(
        self, op: OpResult, inputs: Sequence[Placement], labels: Labels, label: Any, stride: int
    ) -> Plan | None:
        """The plan that splits every operand along the axis with this label."""
        block = stride * self._batch.rows
        if any(offset is None or offset % block for own, offset in labels.offsets if own == label):
            return None
        uses: list[Use | Split] = []
        for number, (value, placement) in enumerate(zip(op.inputs, inputs, strict=True)):
            axes = labels.inputs[number] if number < len(labels.inputs) else ()
            is_empty_list = value.spec.items is not None and not value.spec.items.written
            if axes is SHAPE:
                if not self._is_local_shape(value, placement):
                    return None
                uses.append(Use.LOCAL)
            elif is_empty_list:
                uses.append(Use.LOCAL)
            elif label not in axes or value.dims[axes.index(label)] == 1:
                uses.append(Use.WHOLE)
            elif placement == (split := Split(axes.index(label), stride)):
                uses.append(Use.LOCAL)
            elif not self._fits(value, split, is_only_axis=False):
                return None
            else:
                is_alike = isinstance(placement, Split) and placement.axis == split.axis
                uses.append(Use.LOCAL if is_alike and is_zeros(value) else split)
        outputs: list[Placement] = []
        for value, axes in zip(op.outputs, labels.outputs, strict=True):
            if label in axes and self._fits(value, split := Split(axes.index(label), stride)):
                outputs.append(split)
            elif (
                label in axes
                or labels.reduces is None
                or self._batch.batch_axes(value)
                or (labels.reduces == "Mean" and not is_float(value))
            ):
                return None
            else:
                outputs.append(Partial("Sum" if labels.reduces == "Mean" else labels.reduces))
        is_mean = labels.reduces == "Mean" and isinstance(outputs[0], Partial)
        return Plan(uses, outputs, is_mean, op_types.is_random(op.type))

    def _is_local_shape(self, value: Value, placement: Placement) -> bool:
        """A replicated size that is not known may be the whole batch's."""
        is_fixed = known(value.spec.const) is not None and not any(self._batch.degrees(value))
        return placement is SIZE or (placement is REPLICATED and is_fixed)

    def _fits(self, value: Value, split: Split, is_only_axis: bool = True) -> bool:
        """Whether the axis holds whole batches in that order, and no other axis grows with it."""
        batch, size = self._batch, value.dims[split.axis]
        if not size or value.spec.dtype is None or size % (split.stride * batch.rows):
            return False
        # An open size only stands in for the real one, so a stride made of it is not a constant.
        if batch.has_open_sizes and split.stride not in (1, size // batch.rows):
            return False
        return batch.is_built_in or not is_only_axis or batch.batch_axes(value) == [split.axis]

    def _reshape(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        split, (source, *arguments), (output,) = inputs[0], op.inputs, op.outputs
        if not isinstance(split, Split) or not all(
            map(self._is_local_shape, arguments, inputs[1:])
        ):
            return None
        inner = element_count(source.dims[split.axis + 1 :])
        for axis in range(len(output.dims)):
            after = element_count(output.dims[axis + 1 :])
            if inner and after and split.stride * inner % after == 0:
                found = Split(axis, split.stride * inner // after)
            elif source.dims[: axis + 1] == output.dims[: axis + 1] and axis == split.axis:
                found = split
            else:
                continue
            if self._fits(output, found):
                return Plan([Use.LOCAL] * len(inputs), [found])
        return None

    def _fused_batch_norm(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """In training mode it mixes records, and ``batch_norm`` has replaced it if it could."""
        is_gradient, split = "Grad" in op.type, inputs["Grad" in op.type]
        if op.node.attr("is_training", True) or not isinstance(split, Split) or split.axis:
            return None
        uses = [
            (Use.LOCAL if each == split else split) if number <= is_gradient else Use.WHOLE
            for number, each in enumerate(inputs)
        ]
        others = Partial() if is_gradient else REPLICATED
        return Plan(uses, [split, *[others] * (len(op.outputs) - 1)])


def whole(op: OpResult) -> Plan:
    """The plan that is always right: every worker computes what one process does."""
    return Plan([Use.WHOLE] * len(op.inputs), [REPLICATED] * len(op.outputs))


def summands(op: OpResult) -> range:
    """The inputs that the op adds up or lays side by side, if it does."""
    if op.type in ("Add", "AddN", "AddV2", "Merge", "Pack", "Sub"):
        return range(len(op.inputs))
    return range(len(op.inputs) - 1 if op.type == "ConcatV2" else 0)


def factors(op: OpResult) -> range:
    """The inputs in each of which the op is linear, while the others stay fixed."""
    if op.type == "Cast":
        return range(is_float(op.outputs[0]))
    if op.type == "StridedSliceGrad":
        return range(4, 5)
    if op.type in ("Div", "Mean") and not is_float(op.outputs[0]):
        return range(0)
    return range(_LINEAR_INPUTS.get(op.type, 0))


_LINEAR_INPUTS: Mapping[str, int] = {
    **dict.fromkeys(op_types.IDENTITIES | op_types.RESHAPES | op_types.DIVISIONS, 1),
    **dict.fromkeys(op_types.AVERAGES | {"EnsureShape", "Neg", "Pad", "Transpose"}, 1),
    **dict.fromkeys(("Cumsum", "GatherV2", "ReverseV2"), 1),
    **dict.fromkeys(("BiasAddGrad", "Slice", "StridedSlice", "UnsortedSegmentSum", "Unpack"), 1),
    **dict.fromkeys(op_types.MATMULS | {"Einsum", "Mul"}, 2),
}


def _linear(op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
    """A linear op passes partial sums on, which saves an all-reduce or joins it with others."""
    if op.type in ("OnesLike", "ZerosLike"):
        return Plan([Use.LOCAL], [REPLICATED])
    if op.type == "Cast" and op.inputs[0].spec.dtype == "float16":
        return None  # loss scaling needs the sum to overflow where that of one process does
    partial = [n for n, each in enumerate(inputs) if isinstance(each, Partial)]
    if any(inputs[n] != Partial() for n in partial) or not op.outputs:
        return None
    sizes = [element_count(value.shape) or 0 for value in (op.outputs[0], op.inputs[partial[0]])]
    uses = [Use.LOCAL if n in partial else Use.WHOLE for n in range(len(inputs))]
    if set(partial) <= set(summands(op)):
        for number in set(summands(op)).difference(partial):
            if is_zeros(op.inputs[number]) and inputs[number] is REPLICATED:
                continue
            if not is_float(op.inputs[number]):
                return None
            uses[number] = Use.SHARE
    elif len(partial) > 1 or partial[0] not in factors(op):
        return None
    if sizes[0] > sizes[1] and op.type not in ("ConcatV2", "Pack", "Pad", "StridedSliceGrad"):
        return None  # the smaller tensor is the one to send
    return Plan(uses, [Partial()] * len(op.outputs))
