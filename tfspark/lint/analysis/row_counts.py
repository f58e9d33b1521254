"""Decides whether placeholders that each lead with ``None`` must have the same number of rows.

A graph does not say. The checker first takes them for one batch. If an op then fails, the graph may
show that one of them is meant to have its own row count.
"""

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.rule_context import RuleContext


def meant_to_differ(failure: Failure) -> list[Node]:
    """Returns the inputs that the graph shows to have their own row count, if it shows any."""
    ctx, op = failure.ctx, failure.op
    shared = [node for node in ctx.feeds.inputs if ctx.feeds.batch_axis(node) is not None]
    sliced = (value for value in failure.tensors if _is_one_of_several_slices(value, ctx))
    suspects = [_grouped_rows(op), _fed_weights(op, ctx), _fed_classes(failure), *sliced]
    for own_side, other in separate_sides(failure):
        is_flat = ctx.origins[own_side].is_label and _has_a_row_for_each_step(other, ctx)
        is_shared = is_flat or _is_one_for_each_column(own_side, other, op, ctx)
        is_shared |= _is_one_record(own_side, other, op, ctx)
        if is_shared or _has_stacked_rows(other, ctx):
            suspects.append(own_side)
    found = (_batch_inputs(value, ctx) for value in suspects if value is not None)
    return next((own for own in found if 0 < len(own) < len(shared)), [])


def separate_sides(failure: Failure) -> list[tuple[Value, Value]]:
    """Returns both orders of a failing op's two operands, if they come from different inputs."""
    if len(failure.tensors) != 2:
        return []
    first, second = failure.tensors
    inputs = [failure.ctx.origins[value].inputs for value in (first, second)]
    return [(first, second), (second, first)] if all(inputs) and not inputs[0] & inputs[1] else []


def _batch_inputs(value: Value, ctx: RuleContext) -> list[Node]:
    return [node for node in ctx.origins.inputs(value) if ctx.feeds.batch_axis(node) is not None]


def _grouped_rows(op: OpResult) -> Value | None:
    """Returns the tensor whose rows an op groups or splits, leaving each row whole."""
    if op.type == "Split" and op.inputs[0].scalar == 0:
        return op.inputs[1]
    target = op.inputs[1].spec.const if op.type == "Reshape" else None
    if not target or not op.inputs[0].dims:
        return None
    record = op.inputs[0].dims[1:]
    if record == (1,) and len(target) == 2:
        record = ()  # one score for each candidate
    # A constant first size with no -1 would be a batch size that is written into the graph.
    groups = -1 in target[:2] or op.inputs[1].op.type != "Const"
    is_flatten = target[0] != -1 and not target[2:] and bool(op.inputs[0].dims[1:])
    is_grouped = groups and not is_flatten and len(target) > 1 and target[2:] == record
    return op.inputs[0] if is_grouped else None


def _fed_weights(op: OpResult, ctx: RuleContext) -> Value | None:
    """Returns the fed matrix by which an op multiplies each record's features."""
    if op.type != "MatMul" or op.node.attr("transpose_a") or op.node.attr("transpose_b"):
        return None
    records, matrix = op.inputs
    is_fed = flow.root(matrix).op.node in ctx.feeds.inputs and 0 in ctx.batch_axes(records)
    return matrix if is_fed and _has_other_labels(matrix, ctx) else None


def _fed_classes(failure: Failure) -> Value | None:
    """Returns the candidates that each record is scored against, where a loss takes the scores."""
    ctx, scores = failure.ctx, failure.loss and failure.loss.given_logits
    for op in flow.with_same_shape(scores) if scores and len(ctx.batch_axes(scores)) > 1 else ():
        inputs = [ctx.origins[value].inputs for value in op.inputs]
        if op.type == "MatMul" and all(inputs) and not inputs[0] & inputs[1]:
            return op.inputs[1]
    return None


def _is_one_for_each_column(vector: Value, table: Value, op: OpResult, ctx: RuleContext) -> bool:
    """Returns whether a float vector scales or shifts the columns, as class weights do."""
    source, *others = (ctx.feeds.inputs[n] for n in ctx.origins.inputs(vector))
    is_fed_vector = not others and len(source.shape or ()) == len(vector.dims) == 1
    is_float = source.dtype in ("float32", "float64") and ctx.origins[vector].is_label
    if not (is_fed_vector and is_float and len(table.dims) > 1):
        return False
    if ctx.origins[table].learned and (
        op.type in kinds.DIFFERENCES or not _has_other_labels(vector, ctx)
    ):
        return False  # what meets a prediction is a label
    is_mean = op.type in kinds.DIVISIONS and table.op.type == "Sum"  # the vector holds lengths
    return op.type in kinds.BROADCASTS and not is_mean


def _is_one_record(table: Value, batch: Value, op: OpResult, ctx: RuleContext) -> bool:
    """Returns whether a fed table shifts every record, as a mean image does."""
    is_fed = table.op.node in ctx.feeds.inputs and table.dtype.startswith("float")
    # With fewer axes it may as well be a vector for each record that lacks its time axis.
    fits = len(table.dims) > 2 and table.dims[1:] == batch.dims[2:]
    is_label = op.type in kinds.DIFFERENCES and ctx.origins[batch].learned
    shifts = op.type in kinds.ADDITIONS | {"Sub"} and not is_label
    return is_fed and fits and shifts and _has_other_labels(table, ctx)


def _has_other_labels(value: Value, ctx: RuleContext) -> bool:
    """Returns whether predictions meet labels that come from other inputs than a value's."""
    scored = ctx.scoring(kinds.CROSS_ENTROPIES | kinds.DIFFERENCES | kinds.PRODUCTS)
    return any(ctx.origins[labels].inputs & ~ctx.origins[value].inputs for *_, labels in scored)


def _has_a_row_for_each_step(value: Value, ctx: RuleContext) -> bool:
    """Returns whether the user flattened a sequence's logits, or the states of a model of ids."""
    for op in flow.with_same_rows(value):
        if op.type != "Reshape" or (steps := op.inputs[0]).dims[:1] != (ctx.rows,):
            continue
        width, origin = op.outputs[0].dims[1:], ctx.origins[steps]
        if not origin.learned or len(steps.dims) > 3 or op.outputs[0].dims[0] == ctx.rows:
            continue
        is_logits = any(flow.root(loss.logits) is flow.root(steps) for loss in ctx.cross_entropies)
        parts = steps.op.inputs[:-1] if steps.op.type == "ConcatV2" else [steps]
        has_ids = any("int" in str(ctx.feeds.inputs[n].dtype) for n in _batch_inputs(steps, ctx))
        return is_logits or (parts[0].dims[-1:] == width and (has_ids or len(parts) > 1))
    return False


def _has_stacked_rows(value: Value, ctx: RuleContext) -> bool:
    """Returns whether a tensor's rows were stacked in a way that is plainly meant."""
    for op in flow.with_same_rows(value):
        if op.type == "ConcatV2" and op.inputs[-1].scalar == 0:
            # Towers of equal depth belong side by side. Real and generated records are stacked.
            depths = {ctx.origins[part].weights.bit_count() for part in op.inputs[:-1]}
            return len(depths) > 1 or depths == {0}
    return False


def _is_one_of_several_slices(value: Value, ctx: RuleContext) -> bool:
    """Returns whether rows are paired with others of their tensor, as in x[:-1] and x[1:]."""

    def cuts_rows(op: OpResult) -> bool:
        rows = (op.inputs[0].dims[:1], op.outputs[0].dims[:1])
        return (
            op.type == "StridedSlice" and rows[0] != rows[1] and 0 in ctx.batch_axes(op.inputs[0])
        )

    cuts = (op for op in flow.with_same_rows(value) if op.inputs and cuts_rows(op))
    return any(sum(map(cuts_rows, ctx.consumers(op.inputs[0]))) > 1 for op in cuts)
