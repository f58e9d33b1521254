"""Finds grids, which have the batch on two axes, and how each is used afterwards."""

from __future__ import annotations

from dataclasses import dataclass, field

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.axes import axis_map
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.view import View
from tfspark.lint.infer.values import Step, Value

# These make the same of a grid whether it was meant or not.
_INDIFFERENT = kinds.ELEMENTWISE | kinds.AVERAGES | kinds.RESHAPES | {"EuclideanNorm", "L2Loss"}
# These have a grid's shape only because something else has it.
_FEATURELESS = {"Fill", "OnesLike", "RandomStandardNormal", "RandomUniform", "ZerosLike"}


@dataclass(eq=False)
class Grid:
    step: Step  # the first to have both batch axes
    searched: bool = False  # by a minimum, a softmax, a diagonal or the like
    partners: set[Grid] = field(default_factory=set)  # itself, and the grids it is combined with
    users: list[Step] = field(default_factory=list)


def is_grid(value: Value, view: View) -> bool:
    if len(view.batch_axes(value)) > 1:
        return True
    # With a batch size written into the graph, a mask such as tf.eye is a plain constant.
    return not view.distinct and value.dims.count(view.rows) > 1 and flow.is_constant(value, view)


def find_grids(view: View) -> list[Grid]:
    grids = []
    made_from: dict[Value, set[Grid]] = {}
    for step in view.steps:
        taken = [value for value in data_inputs(step) if value in made_from]
        sources: set[Grid] = set().union(*(made_from[value] for value in taken))
        for grid in sources:
            grid.searched |= _searches(step, taken[0], view)
            grid.partners |= sources
            grid.users.append(step)
        results = [output for output in step.outputs if is_grid(output, view)]
        if results and not sources and not _takes_its_shape(step, view):
            grids.append(Grid(step))
            sources = {grids[-1]}
        made_from.update(dict.fromkeys(results if sources else (), sources))
    return grids


def _takes_its_shape(step: Step, view: View) -> bool:
    shaped = step.op in kinds.ELEMENTWISE and any(is_grid(value, view) for value in step.inputs)
    uniform = len(set(step.outputs[0].spec.const or ())) == 1
    return shaped or uniform or step.op in _FEATURELESS


def _searches(step: Step, grid: Value, view: View) -> bool:
    if step.outputs[0].shape is None:
        return True  # for all that is known
    if step.op in _INDIFFERENT:
        return False
    batch = view.batch_axes(grid).keys()
    if step.op in kinds.SOFTMAXES | {"TopKV2"}:
        return len(grid.dims) - 1 in batch
    if step.op in kinds.MATMULS:
        return all(view.origins[value].inputs for value in step.inputs)  # else it is a layer
    kept = axis_map(step, list(step.inputs).index(grid), step.outputs[0])
    return step.op == "Transpose" or kept is None or not batch <= set(kept.values())
