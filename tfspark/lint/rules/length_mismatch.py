"""Two tensors agree on the batch but not on a length or a resolution.

A sequence was shifted on one side only, or a stride or VALID padding shrank the predictions. Where
the inputs leave the length open, this is an error only if no length works.

Bad:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens)

Good:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens[:, 1:])
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import named
from tfspark.lint.infer.values import Step, Value, upstream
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


def check(view: View) -> Iterator[Problem]:
    for step in filter(_is_mask_without_maxlen, view.steps):
        for user, mask in view.uses(step.outputs[0], lambda s: s.op in kinds.POINTWISE):
            if user.op != "Mul":
                continue
            masked = flow.other_operand(user, mask)
            dims = (view.unfilled.counterpart(masked, view) or masked).dims
            if len(dims) == len(mask.dims) and dims[-1] not in (1, None):
                yield Problem(
                    step,
                    f"the mask has {dims[-1]} steps only if some record of the batch is that long",
                    f"pass maxlen={dims[-1]} to tf.sequence_mask",
                    {"mask": mask, "steps": masked},
                )


def _is_mask_without_maxlen(step: Step) -> bool:
    """``tf.sequence_mask(lengths)`` is ``range(maximum(0, max(lengths))) < lengths``."""
    if step.op != "Less" or step.inputs[0].op != "Range" or step.inputs[0].dims != (None,):
        return False
    limit = upstream(
        [step.inputs[0].step.inputs[1].step], lambda s: s.inputs if s.op == "Maximum" else ()
    )
    lengths = flow.root(step.inputs[1])
    return any(s.op == "Max" and flow.root(s.inputs[0]) is lengths for s in limit)


def _unflattened(value: Value) -> Value:
    source = flow.root(value)
    return source if len(source.dims) > len(value.dims) else value
