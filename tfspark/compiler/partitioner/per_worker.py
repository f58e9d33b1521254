"""The rules that hold only while each worker runs the user's graph unchanged.

There, batch norm has each worker's own statistics, and a tensor may hold as many rows as the
worker's records select, as with ``tf.boolean_mask`` or a ragged tensor's values.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfspark.compiler.partitioner.axis_labels import labels_of
from tfspark.compiler.partitioner.placements import (
    RAGGED,
    REPLICATED,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.propagation import Propagation, whole
from tfspark.compiler.partitioner.sparse_rows import SparseRows
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float
from tfspark.graph import op_types
from tfspark.graph.symbolic.values import OpResult, Value, upstream

# The name scopes of TensorFlow's ragged ops, whose row offsets are right for the worker's rows.
# Slicing is not among them, because it can reorder the rows.
_RAGGED_LIBRARY = re.compile(r"(^|/)(Ragged(?!GetItem)|RowPartition)[A-Z]\w*/")


class PerWorkerPropagation(Propagation):
    small_draw = 0

    def __init__(self, batch: SymbolicBatch) -> None:
        super().__init__(batch)
        #: The ops that compute batch norm's statistics.
        self.statistics = _statistics(batch.run.ops)
        self._row_numbers: set[Value] = set()  # results of tf.where, which index the worker's rows
        self._sparse = SparseRows(batch, self._row_numbers)

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        if marked := self.per_record_plan(op, inputs):
            return marked
        local, first = [Use.LOCAL] * len(inputs), inputs[0] if inputs else None
        if op in self.statistics and isinstance(first, Split):
            own: list[Placement] = [] if op.type == "Mean" else [first]
            return Plan(local, [*own, *[REPLICATED] * (len(op.outputs) - len(own))])
        if op.type in ("RngReadAndSkip", "RngSkip"):
            return Plan(local, [REPLICATED] * len(op.outputs))
        if op.type == "Where" and isinstance(first, Split) and not first.axis:
            self._row_numbers.update(op.outputs)
            return Plan(local, [RAGGED])
        is_library = _RAGGED_LIBRARY.search(op.node.name) is not None
        if RAGGED in inputs:
            may_be_sparse = not is_library or self._sparse.is_read_by(op)
            if may_be_sparse and (sparse := self._sparse.plan(op, inputs)):
                return sparse
            return (
                self._in_library(op, inputs) if is_library else self._ragged(op, inputs)
            ) or whole(op)
        plan = super().plan(op, inputs)
        is_mixing = any(
            use is not Use.LOCAL and own is not REPLICATED
            for use, own in zip(plan.uses, inputs, strict=True)
        )
        return (is_library and is_mixing and self._in_library(op, inputs)) or plan

    def _in_library(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        """Offsets and values stay ragged, until a result has one row for each record."""
        local, rows = [Use.LOCAL] * len(inputs), (self._batch.rows,)
        if not any(map(is_float, op.outputs)):
            is_lengths = "RowLengths" in op.node.name and op.outputs[0].shape == rows
            return Plan(local, [Split(0) if is_lengths else RAGGED] * len(op.outputs))
        if "Segment" in op.type or op.type == "RaggedTensorToTensor":
            dims = op.outputs[0].dims
            # A size that is left open is that of the longest row, which a worker may not have.
            is_padded = op.type == "RaggedTensorToTensor" and None in dims
            return Plan(local, [Split(0)]) if dims[:1] == rows and not is_padded else None
        if op.type in ("Fill", "Reshape") and op.outputs[0].dims[:1] == (None,):
            return Plan(local, [RAGGED])
        return self._ragged(op, inputs) if RAGGED in inputs else None

    def _ragged(self, op: OpResult, inputs: Sequence[Placement]) -> Plan | None:
        local = [Use.LOCAL] * len(inputs)
        if op.type in op_types.SHAPE_READERS:
            return Plan(local, [RAGGED] * len(op.outputs))
        if not self._row_numbers.isdisjoint(op.inputs):
            if op.type == "Squeeze":
                self._row_numbers.update(op.outputs)
                return Plan(local, [RAGGED])
            is_on_rows = op.type == "GatherNd" or (
                op.type == "GatherV2" and op.inputs[2].scalar == 0
            )
            is_selection = is_on_rows and isinstance(inputs[0], Split) and not inputs[0].axis
            return Plan(local, [RAGGED]) if is_selection else None
        labels, uses = labels_of(op), list[Use | Split]()
        if labels is None or labels.offsets:
            return None
        axes_of = [*labels.inputs, *[()] * len(inputs)]
        label = next(iter(axes_of[inputs.index(RAGGED)]), None)
        for value, placement, axes in zip(op.inputs, inputs, axes_of, strict=False):
            if placement is RAGGED and (label is None or list(axes[:1]) != [label]):
                return None
            if placement is not RAGGED and label in axes and value.dims[axes.index(label)] != 1:
                return None
            uses.append(Use.LOCAL if placement is RAGGED else Use.WHOLE)
        if all(list(axes[:1]) == [label] for axes in labels.outputs):
            return Plan(uses, [RAGGED] * len(op.outputs))
        if labels.reduces in op_types.AVERAGES and label not in labels.outputs[0]:
            return Plan(uses, [Partial()], is_mean=labels.reduces == "Mean")
        return None


class TrustingPropagation(PerWorkerPropagation):
    """Takes every op to keep records apart. It shows what a loss would then be a mean over."""

    def plan(self, op: OpResult, inputs: Sequence[Placement]) -> Plan:
        plan = super().plan(op, inputs)
        pairs = zip(plan.uses, inputs, strict=True)
        moved = (own for use, own in pairs if use is not Use.LOCAL)
        if any(own is RAGGED or isinstance(own, Split) for own in moved):
            return Plan([Use.LOCAL] * len(inputs), [RAGGED] * len(op.outputs))
        return plan


def _statistics(ops: Sequence[OpResult]) -> set[OpResult]:
    """Fused batch norms, and each mean and variance of one tensor that both update variables."""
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
