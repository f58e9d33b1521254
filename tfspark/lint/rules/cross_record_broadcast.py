"""A broadcast pairs every record with every other, as [N, 1] against [N] does.

The result is [N, N], and its mean scores each prediction against all the labels, so the model
learns their average. A grid that is plainly meant is let be: one that compares a tensor with
itself, that has its axes added on both sides, or that is then masked, ranked or searched.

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
from tfspark.lint.analysis.axes import axis_map, sliced_axes
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import named, shape
from tfspark.lint.infer.values import Step, Value, upstream
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem

CODE = "cross-record-broadcast"

_ELEMENTWISE = kinds.POINTWISE | kinds.BROADCASTS | {"AddN", "Merge", "Select"}
_INDIFFERENT = _ELEMENTWISE | kinds.AVERAGES | kinds.RESHAPES  # to whether a grid was meant
_LINEAR = kinds.ADDITIONS | kinds.IDENTITIES | {"Neg", "Sub"}


def check(view: View) -> Iterator[Problem]:
    births, searched, partners = _grids(view)
    pairs = {step: pair for step in births if (pair := _crossed(step, view))}
    suspects = {step for step, pair in pairs.items() if not _plainly_meant(pair, view)}
    meant = set(births) - suspects
    for step in (step for step in births if step in suspects):
        pair = pairs[step]
        if step in searched or partners[step] & meant or _only_averaged(step, view):
            continue
        expanded = any(_is_expanded(value, view) for value in pair)
        if expanded and (meant or _feeds_kernel(step, view)):
            continue
        grid = shape(step.outputs[0], view)
        certain = not expanded and _prediction_and_label(pair, view)
        yield Problem(
            step,
            f"broadcasting pairs each record with every other, giving {grid}",
            _fix(pair, view),
            named(pair),
            "error" if certain else "warning",
            cause=(CODE, frozenset(view.origins[value].inputs for value in pair)),
        )


def _is_grid(value: Value, view: View) -> bool:
    if view.distinct:
        return len(view.batch_axes(value)) > 1
    # With a batch size written into the graph, a mask such as tf.eye is a plain constant.
    square = value.dims.count(view.rows) > 1 and flow.is_constant(value, view)
    return square or len(view.batch_axes(value)) > 1


def _grids(view: View) -> tuple[list[Step], set[Step], dict[Step, set[Step]]]:
    """Where grids begin, which of them are used as grids, and which others each is joined to."""
    origins: dict[Value, set[Step]] = {}
    births, searched = [], set()
    partners: dict[Step, set[Step]] = {}
    for step in view.steps:
        grids = [value for value in step.inputs if value in origins]
        sources = set().union(*(origins[value] for value in grids))
        if grids and _treats_as_grid(step, grids[0], view):
            searched |= sources
        for source in sources:
            partners[source] |= sources
        for output in step.outputs:
            if _is_grid(output, view):
                if not grids and step not in partners:
                    births.append(step)
                    partners[step] = set()
                origins[output] = sources or {step}
    return births, searched, partners


def _treats_as_grid(step: Step, grid: Value, view: View) -> bool:
    if step.op in _INDIFFERENT or step.op in kinds.SHAPE_READERS:
        return False
    batch = view.batch_axes(grid).keys()
    if step.op in kinds.SOFTMAXES | {"TopKV2"}:
        return len(grid.dims) - 1 in batch
    if step.op in kinds.MATMULS:
        return all(view.origins[value].inputs for value in step.inputs)  # else it is a layer
    kept = axis_map(step, list(step.inputs).index(grid), step.outputs[0]) if step.outputs else None
    return step.op == "Transpose" or kept is None or not batch <= set(kept.values())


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
        own = step.outputs[0].shape if step.op in _ELEMENTWISE else None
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


def _feeds_kernel(step: Step, view: View) -> bool:
    """``exp(-distance)`` summed over one side is a kernel density."""
    uses = view.uses(step.outputs[0], lambda user: user.op in _INDIFFERENT and user.op != "Exp")
    return any(user.op == "Exp" and _is_grid(value, view) for user, value in uses)


def _fix(pair: tuple[Value, Value], view: View) -> str:
    (name, longer), (_, shorter) = sorted(named(pair).items(), key=lambda item: -len(item[1].dims))
    extra = len(longer.dims) - len(shorter.dims)
    (at,), (other_at,) = view.batch_axes(longer), view.batch_axes(shorter)
    spare = [axis for axis in fixes.unit_axes(longer) if axis > at][:extra]
    if extra and len(spare) == extra and at == other_at:
        return f"line the batch axes up: use {fixes.squeeze(name, spare)}"
    order = list(range(len(longer.dims)))
    order.insert(other_at + extra, order.pop(at))
    return f"line the batch axes up: use tf.transpose({name}, {order})"
