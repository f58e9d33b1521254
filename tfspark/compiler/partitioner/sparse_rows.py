"""Follows a sparse tensor with a row for each record, while each worker runs the graph unchanged.

Its values are ragged, like any selection from the worker's records. Its indices are ragged too,
but they number the worker's own rows, so only the ops that are known here may read them. The same
holds for the results of ``tf.unique``, which ``embedding_lookup_sparse`` uses.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from enum import Enum, auto

from tfspark.compiler.partitioner.placements import (
    RAGGED,
    REPLICATED,
    SIZE,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.propagation import whole
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.graph import op_types
from tfspark.graph.symbolic.sparse import SEGMENT_IDS, column_taken
from tfspark.graph.symbolic.values import OpResult, Value


class _Role(Enum):
    ELEMENTS = auto()  # something for each of the values, which says nothing of other records
    INDICES = auto()  # pairs of a row and a column
    ROWS = auto()  # the first of each pair
    DISTINCT = auto()  # something for each distinct value in the worker's records
    POSITIONS = auto()  # for each of the values, its position among the distinct ones
    OTHER = auto()  # which no op may read


_Operand = _Role | Placement
_Outputs = Sequence[_Role | Split]


class SparseRows:
    """``selections`` are the results of ``tf.where`` on the worker's rows."""

    def __init__(self, batch: SymbolicBatch, selections: Set[Value]) -> None:
        self._batch, self._selections = batch, selections
        self._roles: dict[Value, _Role] = {}
        self._uniques: dict[Value, OpResult] = {}  # what DISTINCT and POSITIONS refer to

    def is_read_by(self, op: OpResult) -> bool:
        """Whether the op has an input that the general rules do not hold for."""
        return any(value in self._roles for value in op.inputs)

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """The plan for an op with a ragged input, or None to leave it to the general rules."""
        outputs = self._outputs(op, list(map(self._operand, op.inputs, inputs)))
        if outputs is None:
            return whole(op) if self.is_read_by(op) else None
        uniques = [self._uniques[value] for value in op.inputs if value in self._uniques]
        for value, role in zip(op.outputs, outputs, strict=True):
            if isinstance(role, _Role) and role is not _Role.ELEMENTS:
                self._roles[value] = role
            if role in (_Role.DISTINCT, _Role.POSITIONS):
                self._uniques[value] = uniques[0] if uniques else op
        uses = [Use.WHOLE if each is REPLICATED else Use.LOCAL for each in inputs]
        return Plan(uses, [role if isinstance(role, Split) else RAGGED for role in outputs])

    def _operand(self, value: Value, placement: Placement) -> _Operand:
        if value in self._selections:
            return _Role.INDICES if len(value.dims) == 2 else _Role.OTHER
        return self._roles.get(value, _Role.ELEMENTS) if placement is RAGGED else placement

    def _outputs(self, op: OpResult, operands: list[_Operand]) -> _Outputs | None:
        kind, first = op.type, op.inputs[0]
        if len({self._uniques[value] for value in op.inputs if value in self._uniques}) > 1:
            return None
        if first in self._roles and kind in (*op_types.IDENTITIES, "Cast") and len(operands) == 1:
            return [self._roles[first]]
        has_rows = op.outputs and op.outputs[0].dims[:1] == (self._batch.rows,)
        by_record = [Split(0)] if has_rows else None
        is_gather = kind == "ResourceGather" or (kind == "GatherV2" and op.inputs[2].scalar == 0)
        if is_gather and not op.node.attr("batch_dims", 0):
            if operands[:2] == [REPLICATED, _Role.DISTINCT]:
                return [_Role.DISTINCT]
            return [_Role.ELEMENTS] if operands[:2] == [_Role.DISTINCT, _Role.POSITIONS] else None
        if kind in SEGMENT_IDS and operands[-1] is _Role.ROWS:
            data = [_Role.ELEMENTS], [REPLICATED, _Role.ELEMENTS], [_Role.DISTINCT, _Role.POSITIONS]
            return by_record if operands[:-1] in data else None
        if operands[0] is _Role.INDICES:
            return self._of_indices(op, operands[1:], by_record)
        if kind == "Pack" and operands == [_Role.ROWS, _Role.ELEMENTS]:
            return [_Role.INDICES] if op.node.attr("axis", 0) in (1, -1) else None
        if operands[0] is _Role.ELEMENTS and first.dims == (None,):
            if kind == "Unique":
                return [_Role.DISTINCT, _Role.POSITIONS]
            if kind == "Reshape" and op.outputs[0].dims == (None, 1):
                return [_Role.ELEMENTS]
        return None

    def _of_indices(
        self, op: OpResult, others: list[_Operand], by_record: _Outputs | None
    ) -> _Outputs | None:
        if (column := column_taken(op)) in (0, 1):
            return [_Role.ELEMENTS if column else _Role.ROWS]
        if op.type == "SparseToDense" and others == [SIZE, _Role.ELEMENTS, REPLICATED]:
            return by_record if self._is_shape(op.inputs[1]) else None
        if others != [_Role.ELEMENTS, SIZE, REPLICATED] or not self._is_shape(op.inputs[2]):
            return None
        if op.type == "SparseFillEmptyRows":
            return [_Role.INDICES, _Role.ELEMENTS, Split(0), _Role.OTHER]
        is_product = op.type == "SparseTensorDenseMatMul" and not op.node.attr("adjoint_a", False)
        return by_record if is_product else None

    def _is_shape(self, value: Value) -> bool:
        """Whether it is the shape of a matrix with a row for each record."""
        rows = (value.spec.const or [None])[0]
        return rows == self._batch.rows and self._batch.degrees(value) == [1, 0]
