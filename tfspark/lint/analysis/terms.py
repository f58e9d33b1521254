"""Splits a loss into the terms that it adds up."""

from collections.abc import Sequence

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import Value, element_count
from tfspark.lint.analysis.rule_context import RuleContext

_LINEAR = (kinds.REARRANGEMENTS | kinds.AVERAGES | {"Neg"}) - {"Cast", "Merge", "StopGradient"}
_SUMS = kinds.ADDITIONS | {"AddN", "Pack", "Sub"}


def data_terms(ctx: RuleContext, scalars_only: bool = False) -> list[Value]:
    """Returns the terms that depend on both records and weights, which leaves out weight decay.

    With ``scalars_only`` a sum is split only once its parts have been reduced.
    """
    terms = []
    pending = list(ctx.run.results)
    seen = set(pending)
    for value in pending:
        parts = _parts(value, ctx)
        if scalars_only and any(element_count(part.shape) != 1 for part in parts):
            parts = parts if value.op.type in kinds.AVERAGES and parts[0].op.type == "Pack" else ()
        if not parts and ctx.origins[value].is_prediction:
            terms.append(value)
        pending += [part for part in dict.fromkeys(parts) if part not in seen]
        seen.update(parts)
    return terms


def _parts(value: Value, ctx: RuleContext) -> Sequence[Value]:
    op = value.op
    if op.type in _LINEAR:
        return op.inputs[:1]
    if op.type in _SUMS:
        return op.inputs
    if op.type == "Mul" or op.type in kinds.DIVISIONS:
        learned = [source for source in op.inputs if ctx.origins[source].learned]
        fixed = all(source in learned or not ctx.origins[source].inputs for source in op.inputs)
        if len(learned) == 1 and fixed and (op.type == "Mul" or learned[0] is op.inputs[0]):
            return learned
    return ()
