"""Finds pairwise tensors, which have the batch on two axes ([N, N]), and how each is used."""

from __future__ import annotations

from dataclasses import dataclass, field

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.rule_context import RuleContext

# These ops treat a pairwise tensor alike whether the user meant it or not.
_INDIFFERENT = kinds.ELEMENTWISE | kinds.AVERAGES | kinds.RESHAPES | {"EuclideanNorm", "L2Loss"}
# These ops give a pairwise shape only because another tensor has it.
_FEATURELESS = {"Fill", "OnesLike", "RandomStandardNormal", "RandomUniform", "ZerosLike"}


@dataclass(eq=False)
class Pairwise:
    op: OpResult  # the first op whose output has both batch axes
    searched: bool = False  # a minimum, a softmax, a diagonal or the like reads it
    partners: set[Pairwise] = field(default_factory=set)  # the tensors that it is combined with
    users: list[OpResult] = field(default_factory=list)


def is_pairwise(value: Value, ctx: RuleContext) -> bool:
    if len(ctx.batch_axes(value)) > 1:
        return True
    # With a batch size written into the graph, a mask such as tf.eye is a plain constant.
    return not ctx.distinct and value.dims.count(ctx.rows) > 1 and ctx.origins[value].is_constant


def is_expanded(value: Value, ctx: RuleContext) -> bool:
    """Returns whether the user added an axis to this operand on purpose."""
    for op in flow.with_same_shape(value):
        if op.type == "StridedSlice" and op.node.attr("new_axis_mask", 0):
            return True
        if op.type in ("ExpandDims", "Reshape", "Transpose") and ctx.batch_axes(op.inputs[0]):
            before, after = op.inputs[0].dims, op.outputs[0].dims
            if after.count(1) > before.count(1) or (op.type == "Transpose" and 1 in after):
                return True
    return False


def find_pairwise(ctx: RuleContext) -> list[Pairwise]:
    all_pairwise = []
    made_from: dict[Value, set[Pairwise]] = {}
    for op in ctx.ops:
        taken = [value for value in data_inputs(op) if value in made_from]
        sources: set[Pairwise] = set().union(*(made_from[value] for value in taken))
        for tensor in sources:
            tensor.searched |= _searches(op, taken[0], ctx)
            tensor.partners |= sources
            tensor.users.append(op)
        results = [output for output in op.outputs if is_pairwise(output, ctx)]
        if results and not sources and not _takes_its_shape(op, ctx):
            all_pairwise.append(Pairwise(op))
            sources = {all_pairwise[-1]}
        made_from.update(dict.fromkeys(results if sources else (), sources))
    return all_pairwise


def _takes_its_shape(op: OpResult, ctx: RuleContext) -> bool:
    shaped = op.type in kinds.ELEMENTWISE and any(is_pairwise(value, ctx) for value in op.inputs)
    uniform = len(set(op.outputs[0].spec.const or ())) == 1
    return shaped or uniform or op.type in _FEATURELESS


def _searches(op: OpResult, tensor: Value, ctx: RuleContext) -> bool:
    if op.outputs[0].shape is None:
        return True  # an op of unknown shape may search it
    if op.type in _INDIFFERENT:
        return False
    batch = ctx.batch_axes(tensor).keys()
    if op.type in kinds.SOFTMAXES | {"TopKV2"}:
        return len(tensor.dims) - 1 in batch
    if op.type in kinds.MATMULS:
        return all(ctx.origins[value].inputs for value in op.inputs)  # or it is a layer
    kept = axis_map(op, list(op.inputs).index(tensor), op.outputs[0])
    return op.type == "Transpose" or kept is None or not batch <= set(kept.values())
