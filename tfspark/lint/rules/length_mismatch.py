"""Two tensors agree on the batch but not on a length or a resolution.

A sequence was shifted on one side only, or a stride or VALID padding shrank the predictions. Where
the inputs leave the length open, this is an error only if no length works.

Bad:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens)

Good:
    loss = sequence_loss(logits=model(tokens[:, :-1]), labels=tokens[:, 1:])
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import named
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem, Rewrite


def explain(failure: Failure) -> Problem | None:
    loss, ctx = failure.loss, failure.ctx
    if len(failure.operands) != 2 or not (loss or failure.op.type in kinds.BROADCASTS):
        return None
    operands = given = loss.operands if loss else named(failure.operands)
    if all(value.dims[:1] != (ctx.rows,) for value in operands.values()):
        operands = {name: _unflattened(value) for name, value in operands.items()}
    (first_name, first), (second_name, second) = operands.items()
    if loss is None and len(first.dims) != len(second.dims):
        return None
    if first.dims[:1] != (ctx.rows,) or second.dims[:1] != (ctx.rows,):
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
    op = loss.op if loss else failure.op
    if [axis for axis, _, _ in axes] == [1, 2]:
        name, advice = first_name, "bring both tensors to one resolution"
        code = f"tf.image.resize({first_name}, tf.shape({second_name})[1:3])"
    else:
        name, advice = longer, f"drop the extra time steps of {longer}, at its start or at its end"
        code = f"{longer}[{':, ' * axis}{abs(a - b)}:]"
    reader = op if operands[name] is given[name] else given[name].op
    return Problem(
        op,
        f"axis {axis} has size {a} in {first_name} but {b} in {second_name}",
        advice,
        operands,
        rewrites=[Rewrite(code, operands[name], reader)],
    )


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in filter(_is_mask_without_maxlen, ctx.of_type(["Less"])):
        for user, mask in ctx.uses(op.outputs[0], kinds.POINTWISE):
            if user.type != "Mul":
                continue
            masked = flow.other_operand(user, mask)
            dims = (ctx.unfilled.same_value(masked, ctx) or masked).dims
            if len(dims) == len(mask.dims) and dims[-1] not in (1, None):
                yield Problem(
                    op,
                    f"the mask has {dims[-1]} steps only if some record of the batch is that long",
                    f"pass maxlen={dims[-1]} to tf.sequence_mask",
                    {"mask": mask, "steps": masked},
                )


def _is_mask_without_maxlen(op: OpResult) -> bool:
    """Recognises ``tf.sequence_mask(lengths)``: ``range(maximum(0, max(lengths))) < lengths``."""
    if op.inputs[0].op.type != "Range" or op.inputs[0].dims != (None,):
        return False
    limit = upstream(
        [op.inputs[0].op.inputs[1].op], lambda s: s.inputs if s.type == "Maximum" else ()
    )
    lengths = flow.root(op.inputs[1])
    return any(s.type == "Max" and flow.root(s.inputs[0]) is lengths for s in limit)


def _unflattened(value: Value) -> Value:
    source = flow.root(value)
    return source if len(source.dims) > len(value.dims) else value
