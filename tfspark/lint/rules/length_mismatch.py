"""Two tensors agree on the batch but not on a length or a resolution.

A sequence was shifted on one side only, or a stride or VALID padding shrank the predictions. Where
the inputs leave the length open, this is an error only if no length works.

Bad:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens)

Good:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens[:, 1:])
"""

from __future__ import annotations

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.wording import named
from tfspark.lint.infer.values import Value
from tfspark.lint.rules.problem import Problem

CODE = "length-mismatch"


def explain(failure: Failure, survey: Survey) -> Problem | None:
    loss, view = failure.loss, failure.view
    if len(failure.operands) != 2 or not (loss or failure.step.op in kinds.BROADCASTS):
        return None
    operands = loss.operands if loss else named(failure.operands)
    if all(value.dims[:1] != (view.rows,) for value in operands.values()):
        operands = {name: _unflattened(value) for name, value in operands.items()}
    (first_name, first), (second_name, second) = operands.items()
    if loss is None and len(first.dims) != len(second.dims):
        return None
    if first.dims[:1] != (view.rows,) or second.dims[:1] != (view.rows,):
        return None
    lengths = first.dims[:-1] if loss else first.dims
    axes = [
        (axis, a, b)
        for axis, (a, b) in enumerate(zip(lengths, second.dims, strict=False))
        if a and b and a != b and (loss or 1 not in (a, b))
    ]
    if not axes:
        return None
    axis, a, b = axes[0]
    longer = first_name if a > b else second_name
    if [axis for axis, _, _ in axes] == [1, 2]:
        fix = f"use tf.image.resize({first_name}, tf.shape({second_name})[1:3])"
    else:
        lead = ":, " * axis
        fix = f"drop the steps that have no partner: {longer}[{lead}{abs(a - b)}:] for the first, "
        fix += f"or {longer}[{lead}:-{abs(a - b)}] for the last"
    return Problem(
        loss.step if loss else failure.step,
        f"axis {axis} has size {a} in {first_name} but {b} in {second_name}",
        fix,
        operands,
    )


def _unflattened(value: Value) -> Value:
    source = flow.root(value)
    return source if len(source.dims) > len(value.dims) else value
