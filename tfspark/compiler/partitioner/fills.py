"""Follows the split tensors that hold no data from the records, and so need no collective."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
)
from tfspark.compiler.partitioner.propagation import HEAVY
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.compiler.partitioner.walk import passed_on
from tfspark.graph import op_types
from tfspark.graph.symbolic.values import OpResult, Value


class Fills:
    """Any worker can make the whole of such a tensor from its ``origins``, the ops that fill it."""

    def __init__(self, batch: SymbolicBatch) -> None:
        self._batch = batch
        self.origins: dict[Value, frozenset[OpResult]] = {}
        self._uniform: set[Value] = set()  # those that are the same for every record

    def follow(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> Plan:
        """Take the ops in order. A sum over uniform rows, such as a count, gets a better plan."""
        if op.outputs and passed_on(op.outputs[0]):
            for value in op.outputs:
                if (source := passed_on(value)) in self.origins:
                    self.origins[value] = self.origins[source]
                    self._uniform.update([value] * (source in self._uniform))
            return plan
        is_origin = op.type in ("OnesLike", "ZerosLike")
        pairs = zip(op.inputs, inputs, strict=True)
        data = [v for v, own in pairs if own not in (REPLICATED, SIZE) and not is_origin]
        if op.type in HEAVY or not (data or is_origin or SIZE in inputs):
            return plan
        if not all(value in self.origins for value in data):
            return plan
        is_cut = any(isinstance(use, Split) for use in plan.uses)
        is_uniform = self._uniform.issuperset(data) and not (is_cut or plan.draws_per_record)
        if is_uniform and data and op.type in op_types.AVERAGES and plan.outputs[0] == Partial():
            return replace(plan, outputs=[REPLICATED], is_mean=False, scales=not plan.is_mean)
        origins = frozenset(fill for value in data for fill in self.origins[value])
        for value, own in zip(op.outputs, plan.outputs, strict=False):
            if isinstance(own, Split) and self._batch.is_regular(own):
                self.origins[value] = origins or frozenset([op])
                self._uniform.update([value] * is_uniform)
        return plan
