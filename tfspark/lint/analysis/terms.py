"""Splits a loss into the terms that it adds up."""

from collections.abc import Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import Value, element_count
from tfspark.lint.analysis.flow import leaves
from tfspark.lint.analysis.origins import Origins

_LINEAR = (kinds.REARRANGEMENTS | kinds.AVERAGES | {"Neg"}) - {"Cast", "Merge", "StopGradient"}
_SUMS = kinds.ADDITIONS | {"AddN", "Pack", "Sub"}


def data_terms(losses: list[Value], origins: Origins, scalars_only: bool = False) -> list[Value]:
    """Returns the terms that depend on both records and weights, which leaves out weight decay.

    With ``scalars_only`` a sum is split only once its parts have been reduced.
    """

    def split(value: Value) -> Sequence[Value]:
        parts = _parts(value, origins)
        if scalars_only and any(element_count(part.shape) != 1 for part in parts):
            return parts if value.op.type in kinds.AVERAGES and parts[0].op.type == "Pack" else ()
        return parts

    return [term for term in leaves(losses, split) if origins[term].is_prediction]


def _parts(value: Value, origins: Origins) -> Sequence[Value]:
    op = value.op
    if op.type in _LINEAR:
        return op.inputs[:1]
    if op.type in _SUMS:
        return op.inputs
    if op.type == "Mul" or op.type in kinds.DIVISIONS:
        learned = [source for source in op.inputs if origins[source].learned]
        fixed = all(source in learned or not origins[source].inputs for source in op.inputs)
        if len(learned) == 1 and fixed and (op.type == "Mul" or learned[0] is op.inputs[0]):
            return learned
    return ()
