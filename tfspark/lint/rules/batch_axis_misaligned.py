"""The batch axis of one tensor is lined up with some other axis of another.

Broadcasting lines axes up from the right, so [N] meets the last axis of [N, D]. That fails, unless
N happens to equal D, and then it is wrong without failing.

Bad:
    centred = x - tf.reduce_mean(x, axis=1)

Good:
    centred = x - tf.reduce_mean(x, axis=1, keepdims=True)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import named
from tfspark.lint.analysis.losses import CrossEntropy
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.analysis.working_size import working_size
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite

_LINE_UP = "put the batch on the same axis of both tensors"


def explain(failure: Failure) -> Problem | None:
    op, ctx = failure.op, failure.ctx
    if failure.loss:
        problem = _transposed_loss(failure.loss, ctx)
    else:
        problem = _broadcast(op, ctx) or _per_class_weights(op, ctx) or _product(op, ctx)
    return problem or _other_axis_as_batch(failure)


def _transposed_loss(loss: CrossEntropy, ctx: RuleContext) -> Problem | None:
    logits, labels = (list(ctx.batch_axes(value)) for value in loss.operands.values())
    if len(logits) != 1 or len(labels) != 1 or logits == labels:
        return None
    order = fixes.moved_axis(loss.given_logits, logits[0], labels[0])
    message = f"the batch is axis {logits[0]} of the logits but axis {labels[0]} of the labels"
    moved = Rewrite(f"tf.transpose(logits, {order})", loss.given_logits)
    return Problem(loss.op, message, _LINE_UP, loss.operands, rewrites=[moved])


def _other_axis_as_batch(failure: Failure) -> Problem | None:
    """Explains an op that would pass if N equalled a record's first axis, which is usually time."""
    found = working_size(failure)
    if found is None or found.source.node not in failure.ctx.feeds.inputs:
        return None
    if failure.sweep.passes(failure, 2 * found.rows):
        return None
    return Problem(
        failure.op,
        f"an axis of size {found.rows} of input {found.source.node.name!r} is taken for the batch",
        "check time_major on the layers and the loss, or swap the first two axes of that input",
        failure.by_name,
        cause=("axes of", found.source.node),
    )


def check(ctx: RuleContext) -> Iterator[Problem]:
    # Only a batch size that equals another size lets these run.
    for op in () if ctx.distinct else ctx.ops:
        if problem := _broadcast(op, ctx) or _product(op, ctx):
            yield problem


def _clash(op: OpResult, ctx: RuleContext) -> tuple[Value, Value, int] | None:
    """Returns an operand with one batch axis, the other operand, and the size that axis meets."""
    if op.type not in kinds.BROADCASTS or len(op.inputs) != 2:
        return None
    for own, other in (sorted(op.inputs, key=lambda value: len(value.dims))[::s] for s in (1, -1)):
        if len(ctx.batch_axes(own)) == 1:
            at = next(iter(ctx.batch_axes(own))) + len(other.dims) - len(own.dims)
            size = other.dims[at] if at >= 0 else None
            if size is not None and size != 1 and at not in ctx.batch_axes(other):
                return own, other, size
    return None


def _broadcast(op: OpResult, ctx: RuleContext) -> Problem | None:
    clash = _clash(op, ctx)
    if clash is None or len(ctx.batch_axes(clash[1])) != 1:
        return None
    own, other, size = clash
    operands = named(op.inputs)
    own_name, other_name = ("left", "right") if own is op.inputs[0] else ("right", "left")
    (at,), (other_at,) = ctx.batch_axes(own), ctx.batch_axes(other)
    missing = len(other.dims) - len(own.dims)
    advice, edits = _LINE_UP, []
    if missing == 0:
        name, code = own_name, f"tf.transpose({own_name}, {fixes.moved_axis(own, at, other_at)})"
    else:
        name, short, long = (own_name, own, other) if missing > 0 else (other_name, other, own)
        index = _index_to_match(short, long)
        code, edits = f"{name}[{index}]", fixes.subscript_operand(op, short, index)
        if short.op.type in kinds.REDUCTIONS:
            advice += ", as keepdims=True does in a reduction"
    message = f"the batch axis of one operand lines up with an axis of size {size} of the other"
    rewrites = [Rewrite(code, operands[name])]
    return Problem(op, message, advice, operands, rewrites=rewrites, edits=edits)


def _index_to_match(short: Value, long: Value) -> str:
    """Returns the subscript that gives the lower-ranked operand the other's axes."""
    rest, parts = list(short.dims), []
    for at, size in enumerate(long.dims):
        if rest and (rest[0] in (size, 1) or len(rest) == len(long.dims) - at):
            rest.pop(0)
            parts.append(":")
        else:
            parts.append("None")
    return ", ".join(parts)


def _per_class_weights(op: OpResult, ctx: RuleContext) -> Problem | None:
    clash = _clash(op, ctx)
    if clash is None or clash[1].dims != (clash[2],):
        return None
    own, _, size = clash
    name = "right" if own is op.inputs[0] else "left"
    class_counts = {loss.logits.dims[-1:] for loss in ctx.cross_entropies}
    class_counts |= {s.outputs[0].dims[-1:] for s in ctx.of_type(kinds.SOFTMAXES)}
    operands = named(op.inputs)
    sparse = [loss for loss in ctx.cross_entropies if loss.kind == "sparse"]
    labels = {"labels": sparse[0].given_labels} if sparse else {}
    if size in own.dims:
        advice, code = "line the vector up with the axis of its own size", f"{name}[:, None]"
    elif (size,) in class_counts:
        advice, code = "look up each record's weight by its class", f"tf.gather({name}, labels)"
    else:
        return None
    message = f"a vector of {size} values, not one for each record, lines up with the batch axis"
    rewrites = [Rewrite(code, operands[name], names=operands | labels)]
    return Problem(op, message, advice, operands, rewrites=rewrites)


def _product(op: OpResult, ctx: RuleContext) -> Problem | None:
    """Explains a matmul that multiplies a layer's weights along the batch axis."""
    if op.type not in kinds.MATMULS:
        return None
    for position, (data, weights) in enumerate((op.inputs, op.inputs[::-1])):
        batch, rank = ctx.batch_axes(data), len(data.dims)
        if flow.root(weights).op.type not in kinds.VARIABLES or len(batch) != 1 or rank != 2:
            continue
        kept = axis_map(op, position, op.outputs[0]) or {}
        if batch.keys().isdisjoint(kept.values()) and data.dims[next(iter(batch))] == ctx.rows:
            features = data.dims[1 - next(iter(batch))]
            flips = ", transpose_a=True" * (1 in batch)
            flips += ", transpose_b=True" * (weights.dims[:1] != (features,))
            return Problem(
                op,
                "matmul sums over the batch axis, not over the features",
                "multiply each record's features by the weights",
                {"records": data, "weights": weights},
                rewrites=[Rewrite(f"tf.matmul(records, weights{flips})")],
            )
    return None
