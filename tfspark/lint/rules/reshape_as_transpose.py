"""A reshape is used to move an axis within each record, which only a transpose can do.

A reshape keeps the elements in order. Reshaping [C, H, W] to [H, W, C] puts neighbouring pixels
where the channels belong, and reshaping [T, H * D] to [H, T, D] mixes time steps across heads.

Bad:
    images = tf.reshape(planes, [-1, 32, 32, 3])  # planes [N, 3, 32, 32]

Good:
    images = tf.transpose(planes, [0, 2, 3, 1])
"""

import math
import operator
from collections.abc import Iterator
from itertools import accumulate

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import Value, known
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(["Reshape"]):
        source, result = op.inputs[0], op.outputs[0]
        before, after = (known(value.dims[1:]) for value in (source, result))
        if not (before and after and list(ctx.batch_axes(source)) == [0]):
            continue
        keeps_rows = source.dims[:1] == result.dims[:1]
        if not (_moves_an_axis if keeps_rows else _takes_rows_across)(before, after):
            continue
        # Axes that came from a reshape mean nothing yet.
        if source.behind(kinds.POINTWISE).op.type == "Reshape" or _is_reshaped_again(result, ctx):
            continue
        order = fixes.permutation(before, after)
        code = f"tf.transpose(input, {[0, *(1 + axis for axis in order or ())]})"
        yield Problem(
            op,
            "a reshape cannot move an axis, so it mixes the elements within each record",
            "move axes with a transpose, and reshape only to split or merge neighbouring axes",
            {"input": source, "result": result},
            rewrites=[Rewrite(code)] if order else [],
        )


def _moves_an_axis(before: list[int], after: list[int]) -> bool:
    """Returns whether a size stands on both sides, though no split or merge can keep it there."""
    before, after = ([size for size in sizes if size > 1] for sizes in (before, after))
    old, new = ({*accumulate(sizes[::-1], operator.mul)} for sizes in (before, after))
    if old <= new or new <= old:
        return False
    kept = [size for size in before if before.count(size) == after.count(size) == 1]
    if len(after) < len(before) and before[-1] % after[-1] == 0:
        # The channels are cut into boxes or capsules, which may number as many as the channels did.
        kept = [size for size in kept if size != before[-1]]
    return sorted(before) == sorted(after) or any(
        math.prod(before[before.index(size) :]) != math.prod(after[after.index(size) :])
        for size in kept
    )


def _takes_rows_across(before: list[int], after: list[int]) -> bool:
    """Returns whether rows are as wide as an inner axis, as in [N, C, H, W] to [N * H * W, C]."""
    sizes = [size for size in before if size > 1]
    if len(after) != 1 or len(sizes) < 2 or sizes[:-1].count(width := after[0]) != 1:
        return False
    return bool(sizes[-1] % width) and width not in accumulate(sizes[::-1], operator.mul)


def _is_reshaped_again(result: Value, ctx: RuleContext) -> bool:
    uses = ctx.uses(result, kinds.POINTWISE | kinds.ADDITIONS)
    # A dense layer on three axes also begins with a reshape, but that keeps the last axis.
    return all(
        op.type == "Reshape" and op.outputs[0].dims[-1:] != result.dims[-1:] for op, _ in uses
    )
