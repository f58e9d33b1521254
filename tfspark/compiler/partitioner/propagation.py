"""Chooses how the workers run an op on plain tensors, given where its inputs live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.stateless import may_have_own_stream
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, is_zeros
from tfspark.graph import op_types
from tfspark.graph.symbolic.axis_labels import SHAPE, Labels, labels_of, reshape_scales
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known

SIZE_READERS = frozenset({"Rank", "Shape", "ShapeN", "Size", "TensorListElementShape"})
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
HEAVY = op_types.MATMULS | {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Einsum"}
# So is the input of a loop, and the ids of an embedding.
_RESUMING = HEAVY | {"GatherV2", "ResourceGather", "TensorArrayScatterV3", "TensorListFromTensor"}


class Propagation:
    def __init__(self, batch: SymbolicBatch) -> None:
        self._batch = batch

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        if op.type in SIZE_READERS:
            plan = self._sizes_of(op, inputs)
        elif op.type in ("TensorArraySizeV3", "TensorListLength"):
            plan = self._length_of(op, inputs[-1])
        elif any(isinstance(each, Split) for each in inputs):
            plan = self.split(op, inputs)
        elif any(isinstance(each, Partial) for each in inputs):
            plan = _linear(op, inputs)
        elif SIZE in inputs:
            plan = self._from_sizes(op, inputs)
        else:
            plan = self.split(op, inputs) if op.type in _RESUMING else None
        return plan or whole(op)

    def _sizes_of(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """An op that reads shapes needs no collective, unless a size is unknown."""
        for value, placement, output in zip(op.inputs, inputs, op.outputs, strict=False):
            const, is_split = output.spec.const, isinstance(placement, Split)
            if is_split and (const is None or (op.type != "Rank" and not self._has_rows(value))):
                return None
            is_paired = max(self._batch.degrees(output), default=0) > 1
            if not is_split and (is_paired or self._batch.has_selection(output)):
                return None
        return Plan([Use.LOCAL] * len(inputs), list(map(self._size_or_not, op.outputs)))

    def _length_of(self, op: OpResult, placement: Placement) -> Plan | None:
        """A list's length grows with the batch only if a loop runs over the records."""
        is_fixed = not any(self._batch.degrees(op.outputs[0]))
        is_own = isinstance(placement, Split) and not placement.axis
        uses = [Use.LOCAL] * len(op.inputs)
        return Plan(uses, [SIZE if is_own else REPLICATED]) if is_fixed or is_own else None

    def _has_rows(self, value: Value) -> bool:
        return self._batch.is_built_in or bool(self._batch.batch_axes(value))

    def _size_or_not(self, value: Value) -> Placement:
        return SIZE if any(self._batch.degrees(value)) else REPLICATED

    def _from_sizes(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        local, batch = [Use.LOCAL] * len(inputs), self._batch
        pairs = zip(op.inputs, inputs, strict=True)
        if any(each is REPLICATED and any(batch.degrees(value)) for value, each in pairs):
            return None  # these sizes are the whole batch's, and would mix with the worker's
        options = (value for value in op.inputs if not (value.spec.items and is_zeros(value)))
        if op.type == "Merge" and len({tuple(batch.degrees(value)) for value in options}) > 1:
            return None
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
        split = self._batch.by_record(output)
        if not split or [own is SIZE for own in inputs] != [n == shape for n in range(len(inputs))]:
            return None
        if any(map(self._batch.batch_axes, op.inputs)):
            return None
        if op.type == "Tile" and op.inputs[0].dims[split.axis] != 1:
            return None
        # A worker cannot tell where the elements of a selection lie in one process's draw.
        may_differ = may_have_own_stream(op.node) and not self._batch.is_distinct(split.stride)
        if is_random and not (self._batch.is_regular(split) or may_differ):
            return None
        return Plan([Use.LOCAL] * len(inputs), [split], draws_per_record=is_random)

    def split(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The plan that keeps split inputs split, or else cuts a replicated one."""
        if op.type in op_types.RESHAPES:
            return self._reshape(op, inputs)
        if op.type.startswith("FusedBatchNorm") and (plan := self._fused_batch_norm(op, inputs)):
            return plan
        if op.type == "ConcatV2" and (plan := self._joined(op, inputs)):
            return plan
        if (labels := labels_of(op)) is None:
            return None
        splits = [(n, each) for n, each in enumerate(inputs) if isinstance(each, Split)]
        # A tensor of zeros fits any order of the records, so the others choose.
        splits.sort(key=lambda pair: is_zeros(op.inputs[pair[0]]))
        if not splits:
            found = enumerate(map(self._batch.by_record, op.inputs))
            splits = [(number, each) for number, each in found if each]
        for number, split in splits:
            axes_of = labels.inputs[number] if number < len(labels.inputs) else ()
            label = (
                axes_of[split.axis] if axes_of is not SHAPE and split.axis < len(axes_of) else None
            )
            if label is not None and (plan := self._along(op, inputs, labels, label, split)):
                return plan
        return None

    def _joined(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """Parts with unlike strides, as in the gradient of a table that two inputs share."""
        (output,), parts = op.outputs, inputs[:-1]
        split, axis = self._batch.by_record(output), op.inputs[-1].scalar
        if split is None or axis is None or axis % len(output.dims) != split.axis:
            return None
        is_split = all(isinstance(each, Split) and each.axis == split.axis for each in parts)
        others = {own for v, own in zip(op.inputs, parts, strict=False) if not is_zeros(v)}
        if not is_split or len(others) < 2:
            return None
        sizes = (value.dims[split.axis] for value in op.inputs[:-1])
        key = tuple(zip(parts, sizes, strict=True))
        return Plan([Use.LOCAL] * len(inputs), [replace(split, parts=key)])

    def _along(
        self, op: OpResult, inputs: Sequence[Placement], labels: Labels, label: Any, like: Split
    ) -> Plan | None:
        """The plan that splits every operand along the axis with this label, as ``like`` is."""
        block = like.stride * self._batch.rows
        if label in labels.mixed:
            return None
        if any(offset is None or offset % block for own, offset in labels.offsets if own == label):
            return None
        uses: list[Use | Split] = []
        for number, (value, placement) in enumerate(zip(op.inputs, inputs, strict=True)):
            axes = labels.inputs[number] if number < len(labels.inputs) else ()
            is_empty_list = value.spec.items is not None and not value.spec.items.written
            if axes is SHAPE:
                # Where an op cuts or pads other axes need not be known.
                is_offset = labels.offsets and placement is REPLICATED
                is_fixed = is_offset and not any(self._batch.degrees(value))
                if not (is_fixed or self._is_local_shape(value, placement)):
                    return None
                uses.append(Use.LOCAL)
            elif is_empty_list:
                uses.append(Use.LOCAL)
            elif label not in axes or value.dims[axes.index(label)] == 1:
                uses.append(Use.WHOLE)
            elif placement == (split := replace(like, axis=axes.index(label))) or (
                is_zeros(value) and self._is_alike(value, placement, split)
            ):
                uses.append(Use.LOCAL)
            elif self.can_cut(value, split):
                uses.append(split)
            else:
                return None
        outputs: list[Placement] = []
        for value, axes in zip(op.outputs, labels.outputs, strict=True):
            if label in axes and self.fits(value, split := replace(like, axis=axes.index(label))):
                outputs.append(split)
            elif (
                label in axes
                or labels.reduces is None
                or self._batch.is_distinct(like.stride)
                or self._batch.batch_axes(value)
                or (labels.reduces == "Mean" and not is_float(value))
            ):
                return None
            else:
                outputs.append(Partial("Sum" if labels.reduces == "Mean" else labels.reduces))
        is_mean = labels.reduces == "Mean" and isinstance(outputs[0], Partial)
        return Plan(uses, outputs, is_mean, op_types.is_random(op.type))

    def _is_alike(self, value: Value, placement: Placement, split: Split) -> bool:
        is_same_axis = isinstance(placement, Split) and placement.axis == split.axis
        return is_same_axis and self.fits(value, split, is_only_axis=False)

    def can_cut(self, value: Value, split: Split) -> bool:
        """Whether a worker can take its part of the whole tensor."""
        is_regular = self._batch.is_regular(split) and not self._batch.has_selection(value)
        return is_regular and self.fits(value, split, is_only_axis=False)

    def _is_local_shape(self, value: Value, placement: Placement) -> bool:
        """A replicated size that is not known may be the whole batch's."""
        is_fixed = known(value.spec.const) is not None and not any(self._batch.degrees(value))
        return placement is SIZE or (placement is REPLICATED and is_fixed)

    def fits(self, value: Value, split: Split, is_only_axis: bool = True) -> bool:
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
        is_bare = op.type == "Squeeze" and not op.node.attr("squeeze_dims")
        if is_bare and self._batch.has_selection(source):
            return None  # a worker may have just one element
        scales = reshape_scales(op, split.axis)
        for axis in range(len(output.dims)):
            if axis in scales and (stride := split.stride * scales[axis]).denominator == 1:
                found = replace(split, axis=axis, stride=int(stride))
            elif source.dims[: axis + 1] == output.dims[: axis + 1] and axis == split.axis:
                found = split
            else:
                continue
            is_same_kind = self._batch.is_selected(found.stride) == self._batch.is_selected(
                split.stride
            )
            if is_same_kind and self.fits(output, found):
                return Plan([Use.LOCAL] * len(inputs), [found])
        return None

    def _fused_batch_norm(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """In training mode it mixes records, unless they are its channels, as in layer norm."""
        is_gradient, split = "Grad" in op.type, inputs["Grad" in op.type]
        if isinstance(split, Split) and split.axis == op.node.attr("data_format", "NHWC").index(
            "C"
        ):
            return self._by_channel(op, inputs, split)
        if op.node.attr("is_training", True) or not isinstance(split, Split) or split.axis:
            return None
        uses = [
            (Use.LOCAL if each == split else split) if number <= is_gradient else Use.WHOLE
            for number, each in enumerate(inputs)
        ]
        others = Partial() if is_gradient else REPLICATED
        return Plan(uses, [split, *[others] * (len(op.outputs) - 1)])

    def _by_channel(self, op: OpResult, inputs: Sequence[Placement], split: Split) -> Plan | None:
        def along(value: Value) -> Split | None:
            axes = {len(op.outputs[0].dims): split.axis, 1: 0}
            own = replace(split, axis=axes[len(value.dims)]) if len(value.dims) in axes else None
            return own if own and self.fits(value, own) else None

        uses = [along(value) or Use.WHOLE for value in op.inputs]
        if not self._batch.is_regular(split) and uses[:3] != list(inputs[:3]):
            return None
        return Plan(uses, [along(value) or REPLICATED for value in op.outputs])


def whole(op: OpResult) -> Plan:
    """The plan that is always right: every worker computes what one process does."""
    return Plan([Use.WHOLE] * len(op.inputs), [REPLICATED] * len(op.outputs))


def summands(op: OpResult) -> range:
    """The inputs that the op adds up, lays side by side or chooses among, if it does."""
    if op.type in ("Select", "SelectV2"):
        return range(1, 3)
    if op.type in ("Add", "AddN", "AddV2", "Merge", "Pack", "Sub"):
        return range(len(op.inputs))
    return range(len(op.inputs) - 1 if op.type == "ConcatV2" else 0)


def factors(op: OpResult) -> range:
    """The inputs in each of which the op is linear, while the others stay fixed."""
    if op.type == "Cast":
        return range(is_float(op.outputs[0]))
    if op.type == "StridedSliceGrad":
        return range(4, 5)
    if op.type in ("ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"):
        return range(1, 2)
    if op.type in ("Div", "Mean") and not is_float(op.outputs[0]):
        return range(0)
    return range(_LINEAR_INPUTS.get(op.type, 0))


_LINEAR_INPUTS: Mapping[str, int] = {
    **dict.fromkeys(op_types.IDENTITIES | op_types.RESHAPES | op_types.DIVISIONS, 1),
    **dict.fromkeys(op_types.AVERAGES | {"EnsureShape", "Neg", "Pad", "Transpose"}, 1),
    **dict.fromkeys(("BroadcastTo", "Cumsum", "GatherV2", "ReluGrad", "ReverseV2", "Tile"), 1),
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
    if op.type in _GENERATORS and any(each is SIZE for each in inputs):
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
