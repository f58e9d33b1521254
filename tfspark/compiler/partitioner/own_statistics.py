"""The rule by which batch norm takes each worker's own rows for the batch, in both passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tfspark.compiler.partitioner.placements import (
    OWN,
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
    keeps_split,
)
from tfspark.compiler.partitioner.propagation import Propagation, whole
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.compiler.partitioner.walk import origin
from tfspark.graph import op_types
from tfspark.graph.symbolic.values import OpResult, Value, upstream


class OwnStatistics:
    """A mean and a variance are ``OWN``, and so is what is computed from them and the weights.

    Their gradients are partial sums like any other. But where one is spread over the rows again,
    a worker spreads its own term, and divides it by its own number of rows.
    """

    def __init__(self, batch: SymbolicBatch, dense: Propagation, ops: set[OpResult]) -> None:
        """``ops`` compute the statistics."""
        self._batch, self._dense = batch, dense
        # A worker may have no element of a selection, so its statistics stay the whole batch's.
        self._ops = {op for op in ops if not batch.has_selection(op.inputs[0])}
        self._shapes = {op.inputs[0].shape for op in self._ops}
        self._gradients: set[Value] = set()  # the partial sums that a statistic is a factor of
        self._spread: set[Value] = set()

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        if not (self._ops and op.inputs and op.outputs):
            return None
        if op.type.startswith("FusedBatchNorm") and op.node.attr("is_training", True):
            return None if self._batch.has_selection(op.inputs[0]) else self._fused(op, inputs)
        first, output = origin(op.inputs[0]), op.outputs[0]
        if op in self._ops:
            plan = self._dense.split(op, inputs)
            return Plan(plan.uses, [OWN]) if plan and plan.is_mean else plan
        if first in self._spread and op.type in op_types.DIVISIONS:
            return Plan([Use.LOCAL, Use.SHARE], inputs[:1])
        is_spread = op.type in ("BroadcastTo", "Tile") and output.shape in self._shapes
        split = self._batch.by_record(output) if is_spread and inputs[1] is SIZE else None
        if split and first in self._gradients:
            self._spread.add(output)
            return Plan([Use.LOCAL] * 2, [split])
        if op.type == "Sum" and inputs[0] is REPLICATED and first.shape in self._shapes:
            return self._dense.split(op, inputs)  # the gradient of a loss that mixes records
        if OWN not in inputs and self._gradients.isdisjoint(map(origin, op.inputs)):
            return None
        plan = self._with_own(op, inputs)
        pairs = zip(op.outputs, plan.outputs, strict=False)
        self._gradients.update(value for value, own in pairs if own == Partial())
        return plan

    def _with_own(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        plain = [REPLICATED if each is OWN else each for each in inputs]
        if op.type == "Cast" and inputs[0] == Partial():
            return Plan([Use.LOCAL], inputs)  # even from float16, whose sums are otherwise whole
        has_rows = any(map(self._batch.batch_axes, op.inputs))
        plan = (has_rows and self._dense.split(op, plain)) or self._dense.plan(op, plain)
        if OWN not in inputs or op.type in op_types.SHAPE_READERS:
            return plan
        if op_types.is_write(op.type) or not keeps_split(plan, inputs):
            return whole(op)
        uses = zip(plan.uses, inputs, strict=True)
        return replace(
            plan,
            uses=[Use.LOCAL if own is OWN and use is Use.WHOLE else use for use, own in uses],
            outputs=[OWN if each is REPLICATED else each for each in plan.outputs],
        )

    def _fused(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        is_gradient = "Grad" in op.type
        source = inputs[is_gradient]
        split = source if isinstance(source, Split) else self._batch.by_record(op.inputs[0])
        if split is None or split.axis or (is_gradient and inputs[3] is not OWN):
            return None
        uses: list[Use | Split] = [Use.LOCAL if each is OWN else Use.WHOLE for each in inputs]
        for number in range(1 + is_gradient):
            uses[number] = Use.LOCAL if inputs[number] == split else split
        others = Partial() if is_gradient else OWN
        return Plan(uses, [split, *[others] * (len(op.outputs) - 1)])


def statistics(ops: Sequence[OpResult]) -> set[OpResult]:
    """Fused batch norms, and each mean and variance of one tensor that both update variables.

    Keras's ``synchronized=True`` takes sums instead, so it is not among them.
    """
    found = {op for op in ops if op.type.startswith("FusedBatchNorm") and "Grad" not in op.type}
    found = {op for op in found if op.node.attr("is_training", True)}
    writes = (op for op in ops if op_types.is_write(op.type))
    stored = upstream(writes, lambda op: () if op.type == "Mean" or op in found else op.inputs)
    means = {op.inputs[0]: op for op in stored if op.type == "Mean"}
    for squares, variance in means.items():
        if squares.op.type in ("Square", "SquaredDifference"):
            centred = squares.op.inputs[0]
            source = centred.op.inputs[0] if centred.op.type == "Sub" else centred
            if others := {means[each] for each in (centred, source) if each in means}:
                found |= {variance, *others}
    return found
