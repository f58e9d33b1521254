"""Within a record, several outputs are compared with one target, or one output with several.

Broadcasting stretches the axis of size 1. Every output then learns the same number, or the one
output learns the targets' mean. The rule allows outputs that are then weighted or searched, as in a
quantile loss or a mixture, and a grid for which both sides were given a new axis.

Bad:
    loss = tf.reduce_mean(tf.square(dense(x, units=4) - y))  # y [N, 1]

Good:
    loss = tf.reduce_mean(tf.square(dense(x, units=1) - y))
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import source_axis
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import size_text
from tfspark.lint.analysis.pairwise import is_expanded
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_NOISE = {"RandomStandardNormal", "StatelessRandomNormalV2"}


def check(ctx: RuleContext) -> Iterator[Problem]:
    # The weight of a logarithm is a label, and no reward, if its complement weighs another.
    terms = [term for term in ctx.log_likelihoods if _is_complement(term.labels)]
    return _stretched([*ctx.of_type(kinds.DIFFERENCES), *(term.op for term in terms)], ctx)


def check_metric(ctx: RuleContext) -> Iterator[Problem]:
    return _stretched(ctx.of_type(kinds.DIFFERENCES | {"Equal"}), ctx)


def _is_complement(value: Value) -> bool:
    return value.op.type == "Sub" and value.op.inputs[0].scalar == 1


def _stretched(ops: list[OpResult], ctx: RuleContext) -> Iterator[Problem]:
    for op in ops:
        pair, result = ctx.origins.prediction_and_label(op.inputs), op.outputs[0]
        if pair is None or len(ctx.batch_axes(result)) != 1 or not _is_plain_target(*pair, ctx):
            continue
        rank = len(result.dims)
        stretched = {  # for each axis, whether it is the target that has size 1
            axis: flow.size_at(pair[1], axis - rank) == 1
            for axis, size in enumerate(result.dims)
            if size not in (1, None) and axis not in ctx.batch_axes(result)
            if any(flow.size_at(value, axis - rank) == 1 for value in pair)
        }
        plain = [axis for axis in stretched if _is_only_averaged(result, axis, ctx)]
        is_asked_for = len(plain) < len(stretched) or all(is_expanded(v, ctx) for v in pair)
        if plain and not (is_asked_for and len(set(stretched.values())) == 2):
            many, one = ("outputs", "target") if stretched[plain[0]] else ("targets", "output")
            size = size_text(result.dims[plain[0]], ctx)
            yield Problem(
                op,
                f"broadcasting compares {size} {many} with one {one}",
                "give the predictions and the targets one shape: check the last layer's units, "
                "whether it returns every time step, and where axes were added",
                dict(zip(("predictions", "targets"), pair, strict=True)),
            )


def _is_plain_target(predicted: Value, wanted: Value, ctx: RuleContext) -> bool:
    """Returns False for joined heads, a part of the input, top-k ids, and several random draws."""
    if not all(0 in ctx.batch_axes(value) for value in (predicted, wanted)):
        return False
    if flow.root(predicted).op.type in ("ConcatV2", "Pack"):
        return False
    if ctx.origins[predicted].inputs & ctx.origins[wanted].inputs and not (
        flow.root(wanted).op.node in ctx.feeds.inputs and wanted.dims[-1] != 1
    ):
        return False
    is_ids = flow.root(predicted).dtype.startswith("int")
    is_statistic = flow.root(wanted).op.type in kinds.AVERAGES
    if predicted.shape == wanted.shape or is_ids or is_statistic:
        return False
    return not any(op.type in _NOISE for op in upstream([predicted.op]))


def _is_only_averaged(error: Value, axis: int, ctx: RuleContext) -> bool:
    """Returns whether every place along an axis is treated alike, until a sum or a mean ends it."""
    axes = {error: axis}
    for op in ctx.ops:
        taken = [at for at, value in enumerate(op.inputs) if value in axes]
        if not taken or op.type in kinds.SHAPE_READERS:
            continue
        output, own = op.outputs[0], axes[op.inputs[taken[0]]]
        kept = [
            at for at in range(len(output.dims)) if source_axis(op, taken[0], output, at) == own
        ]
        if not kept and op.type in kinds.AVERAGES | {"L2Loss"}:
            continue
        if not kept or op.type not in kinds.ELEMENTWISE | kinds.RESHAPES | kinds.AVERAGES:
            return False
        others = [value for value in op.inputs if value not in axes and op.type in kinds.BROADCASTS]
        if op.type not in kinds.ADDITIONS and any(
            _varies(value, kept[0] - len(output.dims)) for value in others
        ):
            return False
        axes[output] = kept[0]
    return True


def _varies(value: Value, from_end: int) -> bool:
    is_uniform = value.op.type in ("Fill", "OnesLike", "ZerosLike")
    return flow.size_at(value, from_end) != 1 and not is_uniform
