"""A recurrent layer, a convolution or a running sum runs along the records, as if over time.

`time_major=True` on batch-major data does this, and so does a new first axis in place of a time
axis, `tf.cumsum` with its default axis, or `x[1:] - x[:-1]` on a batch of sequences. Each record's
output then depends on the records that happen to come before it.

Bad:
    outputs, _ = tf.nn.dynamic_rnn(cell, x, time_major=True, dtype=tf.float32)  # x [N, T, D]

Good:
    outputs, _ = tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value, element_count
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_READS = {"TensorListGetItem": 0, "TensorArrayReadV3": 2}  # the index of the input that is the list
_CELLS = kinds.MATMULS | {"Sigmoid", "Tanh"}
_FIX = "put the records on the layer's batch axis: check time_major, transposes and expand_dims"


def check(ctx: RuleContext) -> Iterator[Problem]:
    reads: dict[Node, list[OpResult]] = {}
    for op in ctx.of_type({*_READS, "Conv2D", "Cumprod", "Cumsum"}):
        if op.type in _READS and _has_records_on(op.inputs[_READS[op.type]], 0, ctx):
            reads.setdefault(op.node, []).append(op)
        elif op.type == "Conv2D" and _slides_over_records(op, ctx):
            message = "the convolution slides along the records of the batch"
            yield Problem(op, message, _FIX, {"input": flow.root(op.inputs[0])})
        elif op.type in ("Cumprod", "Cumsum") and _accumulates_records(op, ctx):
            message = f"{op.type.lower()} runs along the records of the batch, not within each"
            yield Problem(op, message, "name the axis; the default is 0", {"input": op.inputs[0]})
    for op in ctx.of_type(kinds.ADDITIONS | kinds.DIFFERENCES | {"ConcatV2"}):
        if source := _meets_its_neighbours(op, ctx):
            message = "each record is combined with another of the batch, as if they were its steps"
            advice = "slice, roll, pad or reverse along an axis of the record, not the first"
            yield Problem(op, message, advice, {"input": source})
    for first, *later in reads.values():
        if later and _carries_state(first, later[0], ctx):
            message = "the loop carries its state from each record of the batch to the next"
            sequence = first.inputs[_READS[first.type]]
            cause = ("axes of", ctx.origins.inputs(sequence)[0])
            yield Problem(first, message, _FIX, {"sequence": sequence}, cause=cause)


def _has_records_on(value: Value, axis: int, ctx: RuleContext) -> bool:
    """Returns whether ``axis`` is the value's only batch axis."""
    only = list(ctx.batch_axes(value)) == [axis]
    return only and value.dims[axis] == ctx.rows and bool(ctx.origins[value].per_record)


def _accumulates_records(op: OpResult, ctx: RuleContext) -> bool:
    """Returns False for one number a record, as in discounted returns or a Cox likelihood."""
    source, axis = op.inputs[0], op.inputs[1].scalar
    if axis is None or not source.dims or element_count(source.shape) in (None, ctx.rows):
        return False
    # The Lovász loss and others accumulate over records that they have sorted.
    is_sorted = any(other.type == "TopKV2" for other in flow.with_same_rows(source))
    return _has_records_on(source, axis % len(source.dims), ctx) and not is_sorted


def _meets_its_neighbours(op: OpResult, ctx: RuleContext) -> Value | None:
    """Returns the sequences or images that an op combines with their own rows in another order.

    Records of fewer axes may be the steps of one episode. Mixup scales its two sides first.
    """
    operands = op.inputs[:-1] if op.type == "ConcatV2" else op.inputs
    if len(operands) != 2 or (op.type == "ConcatV2" and op.inputs[-1].scalar == 0):
        return None
    first, second = (_before_shift(value, ctx) for value in operands)
    is_sequence = len(first.dims) > 2 and _has_records_on(first, 0, ctx)
    return first if first is second and is_sequence and operands[0] is not operands[1] else None


def _before_shift(value: Value, ctx: RuleContext) -> Value:
    """Returns a tensor as it was before it was moved along the batch axis alone."""
    while value.dims and (op := value.op).type in ("Pad", "ReverseV2", "Roll", "StridedSlice"):
        source = op.inputs[0]
        if op.type in ("Pad", "StridedSlice"):
            is_shift = source.dims[1:] == value.dims[1:] and source.dims[:1] != value.dims[:1]
        else:
            is_shift = op.inputs[-1].spec.const == (0,)
        if not is_shift or (value.dims[0] or 0) < max(ctx.rows - 2, ctx.rows // 2 + 1):
            break
        value = source
    return value


def _slides_over_records(op: OpResult, ctx: RuleContext) -> bool:
    source, kernel = op.inputs
    first = 1 if op.node.attr("data_format", "NHWC") == "NHWC" else 2
    return any(
        _has_records_on(source, first + axis, ctx) and extent not in (1, None)
        for axis, extent in enumerate(kernel.dims[:2])
    )


def _carries_state(first: OpResult, second: OpResult, ctx: RuleContext) -> bool:
    """Returns whether record 1 reaches a layer in the second turn; a running total does not."""

    def is_later_layer(op: OpResult) -> bool:
        return op.type in _CELLS and op.scope[: len(second.scope)] == second.scope

    return any(ctx.uses(first.outputs[0], lambda op: not is_later_layer(op)))
