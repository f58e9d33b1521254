"""A tensor is normalised by its own sums or maxima, but they line up with the wrong axis.

Without `keepdims`, the row sums of a square matrix broadcast along its rows, so each element is
divided by the sum of the row whose index is its column. Only a square shape lets this run.

Bad:
    weights = scores / tf.reduce_sum(scores, axis=1)  # scores [T, T]

Good:
    weights = scores / tf.reduce_sum(scores, axis=1, keepdims=True)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.formatting import named, place
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_NORMALISING = kinds.DIVISIONS | {"Sub"}


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(_NORMALISING):
        whole, totals = op.inputs
        reduction = _misaligned_reduction(whole, totals) if ctx.origins[whole].inputs else None
        if reduction and not _scales_both_sides(reduction, ctx):
            yield Problem(
                op,
                f"the result of the reduction {place(reduction)} lines up with the reduced axis",
                "pass keepdims=True to the reduction, and add no axis by hand",
                named(op.inputs),
            )


def _misaligned_reduction(whole: Value, totals: Value) -> OpResult | None:
    """Returns the reduction of ``whole`` one of whose kept axes now meets a reduced one."""
    for axis, size in enumerate(totals.dims):
        meets = axis + len(whole.dims) - len(totals.dims)
        if size in (1, None) or meets < 0:
            continue
        *_, (source, _) = flow.along_axis(totals, axis)
        reduction = source.op
        if reduction.type not in kinds.REDUCTIONS or meets not in (reduced_axes(reduction) or ()):
            continue
        if whole.op in flow.with_same_shape(reduction.inputs[0]):
            return reduction
    return None


def _scales_both_sides(reduction: OpResult, ctx: RuleContext) -> bool:
    """Returns whether the totals meet rows and columns, as degrees do in a graph's Laplacian."""
    shape = reduction.inputs[0].shape
    uses = ctx.uses(reduction.outputs[0], lambda op: op.outputs[0].shape != shape)
    return len({used.shape for op, used in uses if op.type in kinds.BROADCASTS}) > 1
