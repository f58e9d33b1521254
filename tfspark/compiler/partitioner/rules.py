"""Chooses the rule for each op in turn, for the partitioner and for the proof of means."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfspark.compiler.partitioner.batch_norm import OWN_ROWS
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
from tfspark.compiler.partitioner.record_loops import RecordLoop, record_loop
from tfspark.compiler.partitioner.stateless import is_key, may_have_own_stream
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, owner
from tfspark.compiler.partitioner.walk import ENTRY, is_ragged_op
from tfspark.graph import op_types, per_record
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult


class Rules:
    """Takes the ops of one run in order. ``own_statistics`` get each worker's own rows alone."""

    def __init__(self, batch: SymbolicBatch, own_statistics: set[OpResult]) -> None:
        self._batch, self._dense = batch, Propagation(batch)
        self._positions = PositionRules(batch, self._dense)
        self._own = OwnStatistics(batch, self._dense, own_statistics)
        self._is_local: dict[str, bool] = {}  # by the scope of each ``per_record`` call
        self._loops: dict[Node, RecordLoop | None] = {}

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        local = [Use.LOCAL] * len(inputs)
        if plan := self._per_record(op, inputs) or self._in_record_loop(op, inputs):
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
        if op.node.name.startswith(OWN_ROWS):
            return self._on_own_rows(op, inputs)
        plan = self._own.plan(op, inputs)
        if plan is None and OFFSETS in inputs:
            plan = row_lengths_plan(self._batch, op)
        if plan is None and is_ragged_op(op):
            plan = ragged_plan(self._batch, op, inputs, self._general)
        return plan or self._general(op, inputs)

    def runs_as_it_is(self, op: OpResult) -> bool:
        """Whether it is part of a call or a loop that is known to keep records apart."""
        scope = per_record.scope_of(owner(op).name)
        return bool(self._loops.get(owner(op)) or (scope and self._is_local.get(scope[0])))

    def _general(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        if OFFSETS in inputs or OWN in inputs:
            return whole(op)
        if plan := self._positions.plan(op, inputs):
            return plan
        is_plain = not any(isinstance(each, Positions | SumsById) for each in inputs)
        return self._dense.plan(op, inputs) if is_plain else whole(op)

    def _on_own_rows(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        """Whole records weigh alike, so averaging by rows combines the workers' statistics."""
        rows = [each for each in inputs if each not in (REPLICATED, OWN)]
        is_rows = (isinstance(e, Split) and not e.axis and self._batch.is_regular(e) for e in rows)
        if not all(is_rows) or not (rows or OWN in inputs):
            return whole(op)
        return Plan([Use.LOCAL] * len(inputs), [OWN] * len(op.outputs))

    def _per_record(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """Inside a ``per_record`` call on split inputs, each worker just runs the ops."""
        if (found := per_record.scope_of(owner(op).name)) is None:
            return None
        scope, name = found
        if name == per_record.ENTER:
            ops = [each for each in self._batch.run.ops if owner(each).name.startswith(scope)]
            has_exit = any(each.node.name.startswith(scope + per_record.EXIT) for each in ops)
            is_split = all(each == Split(0) for each in inputs)
            self._is_local[scope] = is_split and has_exit and _may_draw_apart(ops)
        if not self._is_local.get(scope):
            return None
        is_exit = re.fullmatch(rf"{per_record.EXIT}(_\d+)?", name)
        outputs: list[Placement] = [Split(0) if is_exit else REPLICATED] * len(op.outputs)
        return _as_it_is(op, outputs)

    def _in_record_loop(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        node, unseen = owner(op), [REPLICATED] * len(op.outputs)
        if op.type == ENTRY and op.node is node and node.type in op_types.LOOPS:
            loop = record_loop(self._batch, op, inputs)
            ops = [each for each in self._batch.run.ops if owner(each) is node] if loop else []
            is_pure = not any(op_types.is_write(each.type) for each in ops)
            self._loops[node] = loop if is_pure and _may_draw_apart(ops) else None
        if (loop := self._loops.get(node)) is None:
            return None
        if op.type == ENTRY and op.node is node:
            return Plan(loop.uses, unseen)
        results = self._batch.run.outputs[node]
        if op.outputs and op.outputs[0] in results:
            return _as_it_is(op, [loop.results[results.index(op.outputs[0])]])
        return _as_it_is(op, unseen)


def _as_it_is(op: OpResult, outputs: Sequence[Placement]) -> Plan:
    """No other op sees what lies between a call's inputs and its results."""
    draws = op_types.is_random(op.type) and not is_key(op.node)
    return Plan([Use.LOCAL] * len(op.inputs), outputs, draws_per_record=draws)


def _may_draw_apart(ops: Sequence[OpResult]) -> bool:
    """Whether no draw among them must give the numbers of one process."""
    return all(may_have_own_stream(op.node) for op in ops if op_types.is_random(op.type))
