"""The rules for integers that index a worker's own rows, and for the ops that read them.

``tf.where``, ``tf.unique`` and a range over the batch give each worker numbers that hold only for
its own part of a tensor. They select from that part, and add into it, as sparse layers and their
gradients do. Any other use makes every worker compute them for the whole batch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Positions,
    Split,
    SumsById,
    Use,
    keeps_split,
    split_of,
)
from tfspark.compiler.partitioner.propagation import Propagation, factors, summands
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_zeros
from tfspark.graph import op_types
from tfspark.graph.symbolic.sparse import SEGMENT_IDS, column_taken
from tfspark.graph.symbolic.values import OpResult, Value

# These ops move or repeat the elements of their first input.
_MOVES = op_types.RESHAPES | {"BroadcastTo", "Cast", "EnsureShape", "Tile", "Transpose"}
_MOVES |= {"StridedSlice"}
_GRADIENT = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")


class PositionRules:
    """Each method returns None if it has no rule for the op."""

    def __init__(self, batch: SymbolicBatch, dense: Propagation) -> None:
        self._batch, self._dense = batch, dense

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        if not op.outputs:
            return None
        if op.type in op_types.SHAPE_READERS:
            return self._as_split(op, inputs)
        plan = self._numbering(op, inputs) or self._indexing(op, inputs)
        if plan is None and any(isinstance(each, SumsById) for each in inputs):
            return self._of_sums(op, inputs)
        if plan is None and any(isinstance(each, Positions) for each in inputs):
            return self._of_positions(op, inputs)
        return plan

    def _as_split(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The plan that the op would have if its inputs were plain data."""
        plan = self._dense.plan(op, [split_of(each) or each for each in inputs])
        return plan if keeps_split(plan, inputs) else None

    def _rows(self, value: Value) -> Split | None:
        """The split of a new tensor whose first axis grows with the batch."""
        split = self._batch.by_record(value)
        is_rows = self._batch.is_built_in and value.dims[:1] == (self._batch.rows,)
        return Split(0) if is_rows else split if split and not split.axis else None

    def _numbering(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The ops that make positions."""
        local, rows = [Use.LOCAL] * len(inputs), self._rows(op.outputs[0])
        match op.type, list(inputs), rows:
            case "Where", [Split() as mask], Split():
                column = mask.axis if len(op.inputs[0].dims) > 1 else None
                return Plan(local, [Positions(rows, replace(mask, axis=0), column)])
            case "Unique", [Split() as ids], Split():
                return Plan(local, [rows, Positions(ids, rows)])
            case "Range", [_, limit, _], Split() if limit is SIZE and op.inputs[0].scalar == 0:
                step = op.inputs[2].scalar
                if inputs[2] is REPLICATED and op.inputs[1].scalar == op.outputs[0].dims[0] * step:
                    return Plan(local, [Positions(rows, Split(0, rows.stride * step))])
            case "SparseFillEmptyRows", [
                Positions(column=0) as at,
                values,
                shape,
                default,
            ], Split():
                is_local = values == at.split and default is REPLICATED
                if is_local and self._is_shape(op.inputs[2], at, shape):
                    back = Positions(at.split, rows)
                    return Plan(local, [replace(at, split=rows), rows, at.target, back])
            case "SparseReshape", [Positions(column=0) as at, *shapes], _:
                if all(map(self._is_shape, op.inputs[1:], [at] * 2, shapes)):
                    return Plan(local, [at, shapes[1]])
        return None

    def _indexing(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The ops that read or add at positions."""
        kind, output = op.type, op.outputs[0]
        if kind in ("GatherV2", "GatherNd") and isinstance(at := inputs[1], Positions):
            return self._gather(op, inputs, at)
        if kind.startswith("UnsortedSegment") or kind == "ScatterNd":
            data = int(kind == "ScatterNd")
            if isinstance(inputs[data], SumsById) and inputs[1 - data] == split_of(inputs[data]):
                is_table = inputs[2] is REPLICATED and not self._batch.batch_axes(output)
                is_sum = is_table and kind in ("ScatterNd", "UnsortedSegmentSum")
                return Plan([Use.LOCAL] * 3, [Partial()]) if is_sum else None
            if isinstance(at := inputs[1 - data], Positions) and (at.column is None or data):
                return self._scatter(op, inputs, at, data)
        if kind.startswith("TensorScatter") and isinstance(at := inputs[1], Positions):
            target = replace(at.target, axis=at.column or 0)
            is_one_index = at.column is not None or op.inputs[1].dims[-1:] == (1,)
            plan = self._with_data(op, inputs, {0: target, 2: at.split}, [target])
            return plan if is_one_index else None
        if kind.startswith("CropAndResize") and isinstance(at := inputs[2], Positions):
            is_gradient = kind == "CropAndResizeGradImage"
            if kind == "CropAndResize" or (is_gradient and inputs[3] is SIZE):
                source, result = (at.split, at.target) if is_gradient else (at.target, at.split)
                return self._with_data(op, inputs, {0: source, 1: at.split}, [result])
        if kind in SEGMENT_IDS and isinstance(at := inputs[-1], Positions) and at.column is None:
            if self._rows(output) != at.target:
                return None
            if len(inputs) == 2:
                return self._with_data(op, inputs, {0: at.split}, [at.target])
            if isinstance(ids := inputs[1], Positions) and ids == Positions(at.split, ids.target):
                return self._with_data(op, inputs, {0: ids.target}, [at.target])
            if inputs[0] is REPLICATED:
                return self._with_data(op, inputs, {1: at.split}, [at.target])
        if kind.startswith("SparseSegment") and "Grad" in kind:
            return self._segment_gradient(op, inputs)
        if inputs and isinstance(at := inputs[0], Positions) and at.column == 0:
            return self._of_sparse_tensor(op, inputs, at)
        return None

    def _with_data(
        self,
        op: OpResult,
        inputs: Sequence[Placement],
        splits: dict[int, Split],
        outputs: Sequence[Placement],
    ) -> Plan | None:
        """A plan that takes the numbered inputs in these splits, and the others as they are."""
        uses: list[Use | Split] = []
        for number, own in enumerate(inputs):
            if (split := splits.get(number)) is None:
                is_local = own is SIZE or isinstance(own, Positions)
                uses.append(Use.LOCAL if is_local else Use.WHOLE)
            elif own == split:
                uses.append(Use.LOCAL)
            elif own is REPLICATED and self._dense.can_cut(op.inputs[number], split):
                uses.append(split)
            else:
                return None
        return Plan(uses, outputs)

    def _gather(self, op: OpResult, inputs: Sequence[Placement], at: Positions) -> Plan | None:
        if op.node.attr("batch_dims", 0):
            return None
        if op.type == "GatherNd":
            if at.column is None and op.inputs[1].dims[-1:] != (1,):
                return None
            target, result = replace(at.target, axis=at.column or 0), at.split
        elif at.column is None and op.inputs[2].scalar is not None and op.inputs[0].dims:
            axis = op.inputs[2].scalar % len(op.inputs[0].dims)
            target, result = (
                replace(at.target, axis=axis),
                replace(at.split, axis=at.split.axis + axis),
            )
        else:
            return None
        source = inputs[0]
        if isinstance(source, Positions) and source.split == target and op.type == "GatherV2":
            return Plan([Use.LOCAL] * len(inputs), [replace(source, split=result)])
        return self._with_data(op, inputs, {0: target}, [result])

    def _scatter(
        self, op: OpResult, inputs: Sequence[Placement], at: Positions, data: int
    ) -> Plan | None:
        target = replace(at.target, axis=at.column or 0)
        is_one_index = op.type != "ScatterNd" or at.column is not None or op.inputs[0].dims[-1] == 1
        is_sized = inputs[2] is SIZE or self._batch.is_built_in
        if not (is_one_index and is_sized and self._dense.fits(op.outputs[0], target)):
            return None
        if not self._batch.is_distinct(target.stride):
            return self._with_data(op, inputs, {data: at.split}, [target])
        if op.type not in ("ScatterNd", "UnsortedSegmentSum"):
            return None
        plain = [at.split if each == SumsById(at.split) else each for each in inputs]
        if self._batch.is_distinct(at.split.stride) and plain == list(inputs):
            return None  # a value for each distinct id would count once for each worker
        return self._with_data(op, plain, {data: at.split}, [SumsById(target)])

    def _segment_gradient(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        _, ids, at, size = inputs
        if not isinstance(at, Positions) or at.column is not None:
            return None
        if isinstance(ids, Positions):  # into the data that the segments were taken from
            is_distinct = self._batch.is_distinct(ids.target.stride)
            if ids != Positions(at.split, ids.target) or size is not SIZE or op.outputs[1:]:
                return None
            result = SumsById(ids.target) if is_distinct else ids.target
            return self._with_data(op, inputs, {0: at.target}, [result])
        if size is not REPLICATED:
            return None
        outputs: list[Placement] = [Partial()]
        if op.type in op_types.SPARSE_ROW_GRADIENTS:
            if (rows := self._rows(op.outputs[0])) is None:
                return None
            outputs = [SumsById(rows), rows]
        return self._with_data(op, inputs, {0: at.target, 1: at.split}, outputs)

    def _of_sparse_tensor(
        self, op: OpResult, inputs: Sequence[Placement], at: Positions
    ) -> Plan | None:
        if op.type == "SparseToDense" and self._is_shape(op.inputs[1], at, inputs[1]):
            values = {2: at.split} if op.inputs[2].dims else {}
            return self._with_data(op, inputs, values, [at.target])
        if op.type == "SparseTensorDenseMatMul" and self._is_shape(op.inputs[2], at, inputs[2]):
            if not op.node.attr("adjoint_a", False):
                return self._with_data(op, inputs, {1: at.split}, [at.target])
            dense = replace(at.target, axis=int(op.node.attr("adjoint_b", False)))
            return self._with_data(op, inputs, {1: at.split, 3: dense}, [Partial()])
        return None

    def _is_shape(self, value: Value, at: Positions, placement: Placement) -> bool:
        """Whether it is the dense shape of a sparse tensor whose rows are those of ``at``."""
        rows, *others = value.spec.const or [None]
        is_fixed = (
            None not in others and -1 not in others and not any(map(self._batch.degree, others))
        )
        is_local = placement is SIZE or self._batch.is_built_in
        return is_local and is_fixed and rows == at.target.stride * self._batch.rows

    def _of_positions(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The ops that pass positions on, or take the other columns out."""
        found = [(n, each) for n, each in enumerate(inputs) if isinstance(each, Positions)]
        plan = self._as_split(op, inputs)
        if len(found) > 1 or plan is None or not isinstance(split := plan.outputs[0], Split):
            return None
        (number, at), kind = found[0], op.type
        others = [value for n, value in enumerate(op.inputs) if n != number]
        result: Placement | None = None
        if at.column is not None:
            if (taken := column_taken(op)) is not None and taken >= 0:
                result = Positions(split, at.target) if taken == at.column else split
            elif kind in ("Cast", "EnsureShape"):
                result = at
        elif (kind in _MOVES and not number) or (kind == "Maximum" and is_zeros(others[0])):
            result = Positions(split, at.target)
        elif (kind == "Pack" and not others) or (kind == "Mul" and _is_ones(others[0])):
            result = Positions(split, at.target)  # as in tf.meshgrid
        elif kind == "SelectV2" and "/pfor/" in op.node.name and is_zeros(op.inputs[2]):
            result = Positions(split, at.target)  # tf.vectorized_map takes row 0 of a single row
        elif kind == "GreaterEqual" and not number and is_zeros(others[0]):
            result = split
        elif kind == "Pack" and op.node.attr("axis", 0) in (-1, len(op.inputs[0].dims)):
            result = Positions(split, at.target, number)
        elif kind == "ConcatV2" and all(value.dims[-1:] == (1,) for value in op.inputs[:-1]):
            is_last = op.inputs[-1].scalar in (-1, len(op.inputs[0].dims) - 1)
            result = Positions(split, at.target, number) if is_last else None
        elif kind == "Mul" and inputs[1 - number] is REPLICATED and (others[0].scalar or 0) > 0:
            result = Positions(
                split, replace(at.target, stride=at.target.stride * others[0].scalar)
            )
        elif kind in op_types.ADDITIONS and _GRADIENT.search(op.node.name):
            # A gather's gradient flattens its indices, which the gather has checked.
            result = Positions(split, at.target)
        is_integer = (op.outputs[0].spec.dtype or "").startswith("int")
        if result is None or not (is_integer or result is split):
            return None
        return replace(plan, outputs=[result])

    def _of_sums(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """An op that is linear in them passes sums by id on."""
        sums = {n for n, each in enumerate(inputs) if isinstance(each, SumsById)}
        added = {n for n in summands(op) if not is_zeros(op.inputs[n])}
        is_linear = added == sums or (len(sums) == 1 and sums <= set(factors(op)))
        has_positions = any(isinstance(each, Positions) for each in inputs)
        plan = self._as_split(op, inputs) if is_linear and not has_positions else None
        if plan is None or not all(isinstance(each, Split) for each in plan.outputs):
            return None
        return replace(plan, outputs=[SumsById(each) for each in plan.outputs])  # type: ignore[arg-type]


def _is_ones(value: Value) -> bool:
    return value.op.type == "Fill" and value.op.inputs[1].scalar == 1
