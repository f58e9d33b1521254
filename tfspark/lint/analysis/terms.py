"""Splits a loss into the terms that it adds up."""

from __future__ import annotations

from collections.abc import Sequence

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Value, element_count

_LINEAR = (kinds.REARRANGEMENTS | kinds.AVERAGES | {"Neg"}) - {"Cast", "Merge", "StopGradient"}
_SUMS = kinds.ADDITIONS | {"AddN", "Pack", "Sub"}


def data_terms(view: View, scalars_only: bool = False) -> list[Value]:
    """The terms that depend on both records and weights, so not weight decay.

    With ``scalars_only`` a sum is split only once its parts have been reduced.
    """
    terms = []
    pending = list(view.trace.results)
    seen = set(pending)
    for value in pending:
        parts = _parts(value, view)
        if scalars_only and any(element_count(part.shape) != 1 for part in parts):
            parts = parts if value.op in kinds.AVERAGES and parts[0].op == "Pack" else ()
        if not parts and view.origins[value].is_prediction:
            terms.append(value)
        pending += [part for part in dict.fromkeys(parts) if part not in seen]
        seen.update(parts)
    return terms


def _parts(value: Value, view: View) -> Sequence[Value]:
    step = value.step
    if step.op in _LINEAR:
        return step.inputs[:1]
    if step.op in _SUMS:
        return step.inputs
    if step.op == "Mul" or step.op in kinds.DIVISIONS:
        learned = [source for source in step.inputs if view.origins[source].learned]
        fixed = all(source in learned or not view.origins[source].inputs for source in step.inputs)
        if len(learned) == 1 and fixed and (step.op == "Mul" or learned[0] is step.inputs[0]):
            return learned
    return ()
