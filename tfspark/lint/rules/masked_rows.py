"""A boolean mask drops records from one tensor, but not from the tensor that it is paired with.

The op fails unless the mask happens to keep every record, or just one.

Bad:
    loss = tf.reduce_mean(tf.square(tf.boolean_mask(prediction, keep) - y))

Good:
    loss = tf.reduce_mean(tf.square(tf.boolean_mask(prediction - y, keep)))
"""

from collections.abc import Iterator
from itertools import permutations

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import source_axis
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import place
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem


def check(ctx: RuleContext) -> Iterator[Problem]:
    if not ctx.of_type(["Where"]):
        return
    for op in ctx.of_type(kinds.BROADCASTS | kinds.CROSS_ENTROPIES):
        for masked, whole in permutations(op.inputs[-2:]):
            same_rank = op.type in kinds.CROSS_ENTROPIES or len(masked.dims) == len(whole.dims)
            if (
                same_rank
                and whole.dims[:1] != (None,)
                and 0 in ctx.batch_axes(whole)
                and (mask := _mask_behind(masked, ctx))
            ):
                yield Problem(
                    op,
                    f"the mask {place(mask)} drops records from only one of these tensors",
                    "mask both tensors, or multiply each record's loss by the mask",
                    {"masked": masked, "whole": whole},
                    cause=mask.node,
                )


check_metric = check


def _mask_behind(value: Value, ctx: RuleContext) -> OpResult | None:
    """Returns the gather that chose a value's rows by a condition on the records."""

    def same_rows(op: OpResult) -> list[Value]:
        """An op that counts, scatters or pads the kept values may give each record a row again."""
        masked = [(at, source) for at, source in enumerate(op.inputs) if source.dims[:1] == (None,)]
        output = op.outputs[0]
        return [s for at, s in masked if output.dims and source_axis(op, at, output, 0) == 0]

    for op in upstream([value.op], same_rows) if value.dims[:1] == (None,) else ():
        if op.type in ("GatherNd", "GatherV2") and 0 in ctx.batch_axes(op.inputs[0]):
            chosen = flow.with_same_rows(op.inputs[1])
            if any(o.type == "Where" and ctx.origins[o.inputs[0]].per_record for o in chosen):
                return op
    return None
