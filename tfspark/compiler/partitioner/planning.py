"""Decides how the workers run every op of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from tfspark.compiler.partitioner.control_flow import regions
from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.propagation import Propagation, whole
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, owner
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value


class Planning:
    """The plan of each op, and the placement of each tensor.

    A later op may show that an earlier choice was bad, so the graph is planned until nothing
    changes. A region that would need a collective inside is computed whole. So is an op whose
    output is needed whole and either cannot be gathered, or holds no data from the records.
    """

    def __init__(self, batch: SymbolicBatch) -> None:
        self.batch, self._propagation = batch, Propagation(batch)
        self.regions, inside = regions(batch.graph.nodes)
        self._outside = {
            value
            for node, values in batch.run.outputs.items()
            for value in (() if node in inside else values)
        }
        #: The nodes and regions that every worker computes as one process would.
        self.whole = {self.regions.get(node, node) for node in batch.hidden_nodes()}
        self.whole.update(self._unit(op) for op in batch.run.ops if op.type == "Unknown")
        if batch.is_built_in:  # its constants fit only the whole batch
            others = (node for node in batch.graph.nodes if node not in batch.feeds.inputs)
            self.whole.update(self.regions.get(node, node) for node in others)
        # Partial tensors to all-reduce where they are made, once for all the ops that use them.
        self._reduced: set[Value] = set()
        decisions = -1
        while decisions < (decisions := len(self.whole) + len(self._reduced)):
            self._plan_ops()

    def made_as(self, value: Value) -> Placement:
        """The placement in which the tensor's op leaves it."""
        return self._placements.get(value, REPLICATED)

    def placement(self, value: Value) -> Placement:
        """The placement in which other ops find the tensor."""
        made = self.made_as(value)
        return REPLICATED if value in self._reduced and isinstance(made, Partial) else made

    def rescales_size(self, op: OpResult) -> bool:
        """Whether the op reads a replicated tensor's shape, which is not the worker's own."""
        is_replicated = all(self.placement(value) is REPLICATED for value in op.inputs)
        return is_replicated and SIZE in self.plans[op].outputs

    def _unit(self, op: OpResult) -> Node:
        return self.regions.get(node := owner(op), node)

    def _plan_ops(self) -> None:
        self.plans: dict[OpResult, Plan] = {}
        self._placements: dict[Value, Placement] = {}
        # For a split tensor that holds no data from the records, the ops that filled it.
        self._fills: dict[Value, frozenset[OpResult]] = {}
        units: dict[object, set[Node]] = {}  # the regions that have each branch or loop
        for op in self.batch.run.ops:
            inputs, unit = list(map(self.placement, op.inputs)), self._unit(op)
            plan = whole(op) if unit in self.whole else self._propagation.plan(op, inputs)
            self.plans[op] = plan
            self._placements.update(zip(op.outputs, plan.outputs, strict=False))
            self._note_fills(op, plan, inputs)
            is_rewritten = plan.is_mean or plan.draws_per_record or self.rescales_size(op)
            for value, placement, use in zip(op.inputs, inputs, plan.uses, strict=True):
                if use is not Use.LOCAL and not self._replicate(value):
                    is_rewritten |= placement is not REPLICATED or use is not Use.WHOLE
            if owner(op) in self.regions:
                self.whole.update([unit] * is_rewritten)
                for part in (op.node, *op.scope):
                    units.setdefault(part, set()).add(unit)
        for node, conditions in self.batch.run.conditions.items():
            for value in conditions:
                if self.placement(value) is not REPLICATED and not self._replicate(value):
                    self.whole.update(units.get(node, ()))

    def _note_fills(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> None:
        split = [v for v, own in zip(op.inputs, inputs, strict=True) if isinstance(own, Split)]
        if plan.draws_per_record or not all(value in self._fills for value in split):
            return
        if split or SIZE in inputs:
            fills = frozenset(fill for value in split for fill in self._fills[value])
            for value, placement in zip(op.outputs, plan.outputs, strict=False):
                if isinstance(placement, Split):
                    self._fills[value] = fills or frozenset([op])

    def _replicate(self, value: Value) -> bool:
        """Have the next pass make the tensor replicated, unless it is better to gather it."""
        placement = self.placement(value)
        if isinstance(placement, Partial) and value in self._outside:
            self._reduced.add(value)
        elif placement is not REPLICATED and (value.spec.dtype == "variant" or value.spec.items):
            self.whole.add(self._unit(value.op))
        elif value in self._fills:
            self.whole.update(map(self._unit, self._fills[value]))
        else:
            return False
        return True
