"""`tf.squeeze` without an axis also removes the batch axis when a batch has one record.

The graph then fails on just that batch: the last of an epoch, or a worker's share of it.
`TFOptimizer` repeats the lone row and only warns.

Bad:
    labels = tf.squeeze(y)  # [N, 1] becomes [N], but [1, 1] becomes []

Good:
    labels = tf.squeeze(y, axis=1)
"""

from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem


def explain(failure: Failure) -> Problem | None:
    ctx, general = failure.ctx, failure.sweep.general
    if ctx.rows != 1:
        return None

    def lost_an_axis(value: Value) -> bool:
        usual = general.same_value(value, ctx)
        return usual is not None and len(usual.dims) != len(value.dims)

    suspects = sorted(failure.operands, key=lambda value: not lost_an_axis(value))
    for suspect in suspects:
        for op in upstream([suspect.op]):
            if not (fixes.is_bare_squeeze(op) and lost_an_axis(op.outputs[0])):
                continue
            usual = general.same_value(op.inputs[0], ctx) or op.inputs[0]
            return _problem(op, fixes.unit_axes(usual))
    return None


def _problem(op: OpResult, axes: list[int]) -> Problem:
    rewrites, edits = fixes.squeeze_only(op, axes, "input")
    advice = "remove the squeeze: the batch axis is the only one that it can take"
    return Problem(
        op,
        "tf.squeeze also removes the batch axis when a batch has one record",
        "name the axes that are to go" if axes else advice,
        {"input": op.inputs[0], "result": op.outputs[0]},
        rewrites=rewrites,
        edits=edits,
    )
