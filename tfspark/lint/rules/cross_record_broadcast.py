"""A broadcast pairs every record with every other, as [N, 1] against [N] does.

The result is [N, N], and its mean scores each prediction against all the labels, so the model
learns their average. `tf.gather` without `batch_dims` does the same, and so does `tf.matmul` in
place of a row-by-row product. A grid that is plainly meant is let be: one that compares a tensor
with itself, that has its axes added on both sides, or that is then masked, ranked or searched.

Bad:
    loss = tf.reduce_mean(tf.square(prediction - target))  # [N, 1] - [N]

Good:
    loss = tf.reduce_mean(tf.square(tf.squeeze(prediction, axis=1) - target))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import sliced_axes
from tfspark.lint.analysis.grids import Grid, find_grids, is_grid
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import named, shape
from tfspark.lint.infer.values import Step, Value, upstream
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem

CODE = "cross-record-broadcast"

_LINEAR = kinds.ADDITIONS | kinds.IDENTITIES | {"Neg", "Sub"}


def check(view: View) -> Iterator[Problem]:
    grids = find_grids(view)
    pairs = {grid: pair for grid in grids if (pair := _crossed(grid.step, view))}
    suspects = {grid for grid, pair in pairs.items() if not _plainly_meant(pair, view)}
    meant = set(grids) - suspects
    for grid in grids:
        if grid.searched or (grid.partners - {grid}) & meant:
            continue
        if grid in suspects:
            elsewhere = bool(meant) or _feeds_kernel(grid)
            yield from _broadcast(grid.step, pairs[grid], elsewhere, view)
        elif len(grids) == 1:
            yield from _gathered_or_multiplied(grid, view)


def _broadcast(
    step: Step, pair: tuple[Value, Value], signs_of_intent: bool, view: View
) -> Iterator[Problem]:
    expanded = any(_is_expanded(value, view) for value in pair)
    if (expanded and signs_of_intent) or _only_averaged(step, view):
        return
    certain = not (expanded or signs_of_intent) and _prediction_and_label(pair, view)
    yield Problem(
        step,
        _message("broadcasting", step, view),
        _fix(pair, view),
        named(pair),
        "error" if certain else "warning",
        cause=(CODE, frozenset(view.origins[value].inputs for value in pair)),
    )


def _gathered_or_multiplied(grid: Grid, view: View) -> Iterator[Problem]:
    """An op that makes a grid, where one value for each record was meant."""
    step, pair = grid.step, grid.step.inputs[:2]
    if len(pair) < 2 or any(len(view.batch_axes(value)) != 1 for value in pair):
        return
    meets = [
        (user, view.origins[value])
        for user in grid.users
        for value in user.inputs
        if view.batch_axes(value) and not is_grid(value, view)
    ]
    # A ranking loss sets the grid against each record's own score.
    contrasted = any(origin.learned for _, origin in meets) or _feeds_kernel(grid)
    of_labels = _prediction_and_label(pair, view) and not contrasted
    scoring = {loss.step for loss in view.cross_entropies}
    scored = view.origins[step.outputs[0]].learned and any(
        origin.is_label and (user.op in kinds.DIFFERENCES or user in scoring)
        for user, origin in meets
    )
    if step.op == "GatherV2" and of_labels:
        fix = "take each record's own index: tf.gather(left, right, batch_dims=1)"
        yield Problem(step, _message("gather", step, view), fix, named(pair))
    elif step.op == "MatMul" and (of_labels or scored):
        sides = (
            name if 0 in view.batch_axes(value) else f"tf.transpose({name})"
            for name, value in named(pair).items()
        )
        fix = f"multiply row by row: tf.reduce_sum({' * '.join(sides)}, axis=1)"
        yield Problem(step, _message("matmul", step, view), fix, named(pair))


def _message(what: str, step: Step, view: View) -> str:
    return f"{what} pairs each record with every other, giving {shape(step.outputs[0], view)}"


def _crossed(step: Step, view: View) -> tuple[Value, Value] | None:
    """Two operands, each with a batch axis where the other has none."""
    if step.op not in kinds.BROADCASTS:
        return None
    for pair in combinations(step.inputs, 2):
        places = [{axis - len(v.dims) for axis in view.batch_axes(v)} for v in pair]
        if all(places) and places[0].isdisjoint(places[1]):
            (at,), (other_at,) = places
            if _is_unit(pair[1], at) and _is_unit(pair[0], other_at):
                return pair
    return None


def _is_unit(value: Value, axis: int) -> bool:
    return -axis > len(value.dims) or value.dims[axis] == 1


def _prediction_and_label(pair: Sequence[Value], view: View) -> bool:
    predicted, wanted = sorted((view.origins[value] for value in pair), key=lambda o: o.is_label)
    return predicted.is_prediction and wanted.is_label


def _plainly_meant(pair: tuple[Value, Value], view: View) -> bool:
    first, second = (view.origins[value] for value in pair)
    if not (first.inputs or second.inputs) or (first.is_label and first == second):
        return True
    if set(flow.makers(pair[0], view)) == set(flow.makers(pair[1], view)):
        return True
    expanded = [_is_expanded(value, view) for value in pair]
    if all(expanded) and len(pair[0].dims) == len(pair[1].dims):
        return True
    return any(expanded) and not _prediction_and_label(pair, view)


def _is_expanded(value: Value, view: View) -> bool:
    """Whether the user moved this operand's batch axis away from the other's on purpose."""

    def same_shape(step: Step) -> list[Value]:
        own = step.outputs[0].shape if step.op in kinds.ELEMENTWISE else None
        return [source for source in step.inputs if own and source.shape == own]

    for step in upstream([value.step], same_shape):
        if step.op == "StridedSlice" and None in sliced_axes(step):
            return True
        if step.op in ("ExpandDims", "Reshape", "Transpose") and view.batch_axes(step.inputs[0]):
            before, after = step.inputs[0].dims, step.outputs[0].dims
            if after.count(1) > before.count(1) or (step.op == "Transpose" and 1 in after):
                return True
    return False


def _only_averaged(step: Step, view: View) -> bool:
    """The mean of a grid of sums is the sum of the two means, which is right."""

    def linear(user: Step) -> bool:
        scaled = user.op == "Mul" and any(value.shape == () for value in user.inputs)
        return user.op in _LINEAR or scaled

    uses = view.uses(step.outputs[0], linear)
    return step.op in _LINEAR and all(
        user.op == "Mean" and user.outputs[0].shape == () for user, _ in uses
    )


def _feeds_kernel(grid: Grid) -> bool:
    """``exp(-distance)`` summed over one side is a kernel density, or a softmax."""
    one_plus = {
        value
        for user in grid.users
        if user.op == "Log1p"
        or (user.op in kinds.ADDITIONS and 1 in (v.scalar for v in user.inputs))
        for value in user.inputs
    }
    return any(user.op == "Exp" and user.outputs[0] not in one_plus for user in grid.users)


def _fix(pair: tuple[Value, Value], view: View) -> str:
    (name, longer), (_, shorter) = sorted(named(pair).items(), key=lambda item: -len(item[1].dims))
    extra = len(longer.dims) - len(shorter.dims)
    at, other_at = min(view.batch_axes(longer)), min(view.batch_axes(shorter))
    spare = [axis for axis in fixes.unit_axes(longer) if axis > at][:extra]
    if extra and len(spare) == extra and at == other_at:
        return f"line the batch axes up: use {fixes.squeeze(name, spare)}"
    order = fixes.moved_axis(longer, at, other_at + extra)
    return f"line the batch axes up: use tf.transpose({name}, {order})"
