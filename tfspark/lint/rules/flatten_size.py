"""A reshape with a leading -1 names a size that is not the size of one record.

The -1 takes up the difference, so the number of rows no longer matches the batch. Either the
reshape fails, or the first op that brings those rows together with the labels does.

Bad:
    flat = tf.reshape(maps, [-1, 4 * 4 * 64])  # maps [N, 7, 7, 64]

Good:
    flat = tf.reshape(maps, [-1, 7 * 7 * 64])
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, element_count, known
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite


def explain(failure: Failure) -> Problem | None:
    ctx = failure.ctx
    if failure.op.type == "Reshape" and not failure.loss:
        return _problem(failure.op, ctx)
    for operand in failure.operands:
        for op in flow.with_same_rows(operand) if operand.dims[:1] != (ctx.rows,) else ():
            if op.type == "Reshape" and (problem := _problem(op, ctx)):
                return problem
    return None


def check(ctx: RuleContext) -> Iterator[Problem]:
    """Reports feature maps that are cut into more rows, where labels of no known shape hide it."""
    for _, scores, labels in ctx.scoring(
        kinds.CROSS_ENTROPIES | kinds.DIFFERENCES | kinds.PRODUCTS
    ):
        if labels.dims[:1] not in ((), (None,)) or labels.shape == ():
            continue
        for source in flow.with_same_rows(scores) if scores.dims[:1] != (ctx.rows,) else ():
            maps = source.inputs[0].dims if source.type == "Reshape" else ()
            width = source.outputs[0].dims[-1] if len(maps) == 4 else None
            # Cutting the channels is how a detector gives each anchor its own row.
            if width and (maps[3] or 0) % width and (problem := _problem(source, ctx)):
                yield problem


def check_refused(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(["Reshape"]):
        keeps_rows = op.outputs[0].dims[:1] == (ctx.rows,)
        if not keeps_rows and (problem := _problem(op, ctx)):
            notes = ["TensorFlow refused a later op, and nothing after that was checked"]
            yield replace(problem, severity="error", notes=notes, rewrites=())


def _problem(reshape: OpResult, ctx: RuleContext) -> Problem | None:
    source, target = reshape.inputs[0], reshape.inputs[1].spec.const
    record, wanted = known(source.dims[1:]), known(target[1:]) if target else None
    if not target or not record or not wanted or min(wanted) < 1 or source.dims[0] != ctx.rows:
        return None
    have, want = math.prod(record), math.prod(wanted)
    from_batch = target[0] == ctx.rows and ctx.distinct
    if have == want or not (target[0] == -1 or from_batch):
        return None
    shorter = min(len(record), len(wanted))
    if record[-shorter:] == wanted[-shorter:]:
        return None  # the reshape folds time steps into the batch, or groups records
    outer = element_count(tuple(wanted[:-1])) or 1
    sizes = [-1, have] if have % outer else [-1, *wanted[:-1], have // outer]
    product = " * ".join(str(size) for size in record if size > 1) or "1"
    return Problem(
        reshape,
        f"the reshape makes rows of {want} elements, but a record has {have}",
        f"make the rows {have} long and size the next layer to match, or change the layer before",
        {"input": source},
        rewrites=[Rewrite(f"tf.reshape(input, {sizes})")],
        # With more axes it is not certain which size is wrong.
        edits=fixes.set_reshape_size(reshape, 1, product) if len(wanted) == 1 else [],
    )
