"""Chooses the rule for each op in turn, for the partitioner and for the proof of means."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfspark.compiler.partitioner.draws import has_own_stream
from tfspark.compiler.partitioner.own_statistics import OwnStatistics
from tfspark.compiler.partitioner.placements import (
    OFFSETS,
    OWN,
    REPLICATED,
    Partial,
    Placement,
    Plan,
    Positions,
    Split,
    SumsById,
    Use,
)
from tfspark.compiler.partitioner.positions import PositionRules
from tfspark.compiler.partitioner.propagation import Propagation, whole
from tfspark.compiler.partitioner.ragged import ragged_plan, row_lengths_plan
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, owner
from tfspark.compiler.partitioner.walk import ENTRY, is_ragged_op
from tfspark.graph import op_types, per_record
from tfspark.graph.symbolic.values import OpResult


class Rules:
    """Takes the ops of one run in order. ``own_statistics`` get each worker's own rows alone."""

    def __init__(self, batch: SymbolicBatch, own_statistics: set[OpResult]) -> None:
        self._batch, self._dense = batch, Propagation(batch)
        self._positions = PositionRules(batch, self._dense)
        self._own = OwnStatistics(batch, self._dense, own_statistics)
        self._is_local: dict[str, bool] = {}  # by the scope of each ``per_record`` call

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        local = [Use.LOCAL] * len(inputs)
        if plan := self._per_record(op, inputs):
            return plan
        if op.node in self._batch.feeds.inputs:
            return Plan((), [Split(0)])
        if op.type in (ENTRY, "IdentityN") or (op.type in op_types.IDENTITIES and len(inputs) == 1):
            return Plan(local, inputs)
        if op.type == "StackPushV2":
            return Plan(local, inputs[1:])
        if op.type == "TensorArrayGradV3":
            return Plan(local, [REPLICATED, inputs[1]])
        if op.type == "Assert":  # each worker checks its own records
            is_local = inputs[0] in (Partial("All"), OFFSETS)
            return Plan([Use.LOCAL if is_local else Use.WHOLE, *local[1:]], ())
        plan = self._own.plan(op, inputs)
        if plan is None and OFFSETS in inputs:
            plan = row_lengths_plan(self._batch, op)
        if plan is None and is_ragged_op(op):
            plan = ragged_plan(self._batch, op, inputs, self._general)
        return plan or self._general(op, inputs)

    def _general(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        if OFFSETS in inputs or OWN in inputs:
            return whole(op)
        if plan := self._positions.plan(op, inputs):
            return plan
        is_plain = not any(isinstance(each, Positions | SumsById) for each in inputs)
        return self._dense.plan(op, inputs) if is_plain else whole(op)

    def _per_record(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """Inside a ``per_record`` call on split inputs, each worker just runs the ops."""
        if (found := per_record.scope_of(owner(op).name)) is None:
            return None
        scope, name = found
        if name == per_record.ENTER:
            self._is_local[scope] = all(each == Split(0) for each in inputs) and self._fits(scope)
        if not self._is_local.get(scope):
            return None
        is_exit = re.fullmatch(rf"{per_record.EXIT}(_\d+)?", name)
        outputs: list[Placement] = [Split(0) if is_exit else REPLICATED] * len(op.outputs)
        return Plan([Use.LOCAL] * len(inputs), outputs, False, op_types.is_random(op.type))

    def _fits(self, scope: str) -> bool:
        """Whether the call has results of a fixed size, and no draw that must be one process's."""
        ops = [op for op in self._batch.run.ops if owner(op).name.startswith(scope)]
        has_exit = any(op.node.name.startswith(scope + per_record.EXIT) for op in ops)
        return has_exit and all(
            has_own_stream(op.type) for op in ops if op_types.is_random(op.type)
        )
