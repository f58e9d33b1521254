"""Judges a graph whose inputs leave sizes open besides the batch, such as a sequence's length.

Such a size is the user's to choose, so an op is at fault only if two tensors that both grow with
it never fit together.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.sizes import OPEN_SIZE
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known, upstream
from tfspark.lint.analysis.batch_sweep import BatchSweep, Failure
from tfspark.lint.analysis.rule_context import RuleContext

# These sizes cover every remainder of six halvings, and the sizes that deeper nets need.
_USUAL = (256, 512, 1024, 513, *range(OPEN_SIZE + 1, OPEN_SIZE + 64))
_TINY = range(1, 17)


def open_size_failures(sweep: BatchSweep) -> Iterator[Failure]:
    """Yields the failures when all open sizes are equal, which for two inputs is only a guess."""
    feeds, working = sweep.feeds, sweep.working
    if working.run.certain or not any(map(feeds.open_axes, feeds.inputs)):
        return
    ctx = sweep.at(working.rows, OPEN_SIZE)
    for op in ctx.run.certain:
        failure = Failure(op, ctx, sweep, "warning")
        pairs = _same_values(failure, sweep.at(ctx.rows, 2 * OPEN_SIZE))
        if sum(small.spec != large.spec for small, large in pairs) < 2:
            continue  # one side is fixed, so some size may suit it
        sources = list(upstream(value.op for value in failure.operands))
        if any(_names_a_size(source, ctx) for source in sources):
            continue
        open_axes = [n for node in {s.node for s in sources} if (n := feeds.open_axes(node))]
        if len(open_axes) > 1 and not _labels_outgrow_predictions(failure):
            continue
        ways = _ways_to_pass(failure, (*_crossings(pairs), *_USUAL, *_TINY))
        by_luck = next(ways, None)
        if by_luck is False or False in ways:
            continue
        example = f"shown with {OPEN_SIZE} for each open size"
        if len(open_axes) > 1:
            yield replace(failure, when=f"fails if the inputs are of one size; {example}")
        elif by_luck or open_axes != [1]:
            yield replace(failure, when=f"fails at every usual size; {example}")
        else:
            yield replace(failure, severity="error", when=f"fails at every size; {example}")


def _names_a_size(op: OpResult, ctx: RuleContext) -> bool:
    """Returns whether a reshape flattens open sizes to a constant, which some sizes will fit."""
    if op.type != "Reshape" or (unfilled := ctx.unfilled.same_op(op, ctx)) is None:
        return False
    source, result = unfilled.inputs[0].dims, unfilled.outputs[0].dims
    record = known(result[1:])
    return None in source and bool(record) and source[1 - len(result) :] != result[1:]


def _same_values(failure: Failure, ctx: RuleContext) -> list[tuple[Value, Value]]:
    pairs = ((value, ctx.same_value(value, failure.ctx)) for value in failure.operands)
    return [(value, other) for value, other in pairs if other is not None]


def _ways_to_pass(failure: Failure, sizes: Iterable[int]) -> Iterator[bool]:
    """Yields, for each size at which the op passes, whether an axis merely shrank to 0 or 1."""
    for size in dict.fromkeys(sizes):
        ctx = failure.sweep.uncached(failure.ctx.rows, size)
        same = ctx.same_op(failure.op, failure.ctx)
        if same is None or not same.failures:
            yield size == 1 or any(
                after is not None and after <= 1 and after != before
                for usual, now in _same_values(failure, ctx)
                for before, after in zip(usual.dims, now.dims, strict=False)
            )


def _crossings(pairs: list[tuple[Value, Value]]) -> list[int]:
    """Returns the open sizes at which two axes that grow at different rates become equal."""
    lines = {
        (a, b)
        for small, large in pairs
        for a, b in zip(
            small.spec.const or small.dims, large.spec.const or large.dims, strict=False
        )
        if a is not None and b is not None
    }
    sizes: set[int] = set()
    for (a1, a2), (b1, b2) in product(lines, repeat=2):
        if closing := (a1 - b1) - (a2 - b2):
            at = round(OPEN_SIZE * (1 + (a1 - b1) / closing))
            sizes.update(size for size in (at - 1, at, at + 1) if size > 0)
    return sorted(sizes)


def _labels_outgrow_predictions(failure: Failure) -> bool:
    """Returns whether a sequence is one step short, or logits are coarser than their labels.

    Other differences in size between two inputs may be by design, as in super-resolution.
    """
    if len(failure.operands) != 2 or not (failure.loss or failure.op.type in kinds.BROADCASTS):
        return False
    if (pair := failure.ctx.origins.prediction_and_label(failure.operands)) is None:
        return False
    predicted, wanted = pair
    classes = failure.loss is not None and len(predicted.dims) > len(wanted.dims)
    have = element_count(predicted.dims[:-1] if classes else predicted.dims)
    want = element_count(wanted.shape)
    if not have or not want:
        return False
    off_by_one = any(abs(have / want - 1 - ops / OPEN_SIZE) < 1e-4 for ops in (-1, 1))
    return off_by_one or (failure.loss is not None and want >= 2 * have)
