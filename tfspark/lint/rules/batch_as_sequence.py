"""A recurrent layer or a convolution slides along the records, as if they were steps in time.

`time_major=True` on batch-major data does this, and so does a new first axis in place of a time
axis. Each record's output then depends on the records that happen to come before it.

Bad:
    outputs, _ = tf.nn.dynamic_rnn(cell, x, time_major=True, dtype=tf.float32)  # x [N, T, D]

Good:
    outputs, _ = tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.view import View
from tfspark.lint.graph.nodes import Node
from tfspark.lint.infer.values import Step, Value
from tfspark.lint.rules.problem import Problem

CODE = "batch-as-sequence"

_READS = {"TensorListGetItem": 0, "TensorArrayReadV3": 2}  # and which input is the list
_FIX = "put the records on the layer's batch axis: check time_major, transposes and expand_dims"


def check(view: View) -> Iterator[Problem]:
    reads: dict[Node, list[Step]] = {}
    for step in view.steps:
        if step.op in _READS and _has_records_on(step.inputs[_READS[step.op]], 0, view):
            reads.setdefault(step.node, []).append(step)
        elif step.op == "Conv2D" and _slides_over_records(step, view):
            message = "the convolution slides along the records of the batch"
            yield Problem(step, message, _FIX, {"input": flow.root(step.inputs[0])})
    for first, *later in reads.values():
        if later and _carries_state(first, later[0], view):
            message = "the loop carries its state from each record of the batch to the next"
            sequence = first.inputs[_READS[first.op]]
            cause = ("axes of", view.origins.inputs(view.origins[sequence].inputs)[0])
            yield Problem(first, message, _FIX, {"sequence": sequence}, cause=cause)


def _has_records_on(value: Value, axis: int, view: View) -> bool:
    """And on no other axis, which rules out a grid."""
    only = list(view.batch_axes(value)) == [axis]
    return only and value.dims[axis] == view.rows and bool(view.origins[value].per_record)


def _slides_over_records(step: Step, view: View) -> bool:
    source, kernel = step.inputs
    first = 1 if step.node.attr("data_format", "NHWC") == "NHWC" else 2
    return any(
        _has_records_on(source, first + axis, view) and extent not in (1, None)
        for axis, extent in enumerate(kernel.dims[:2])
    )


def _carries_state(first: Step, second: Step, view: View) -> bool:
    """Whether the first record reaches a layer in the second turn, as a running total does not."""

    def is_later_layer(step: Step) -> bool:
        return step.op in kinds.MATMULS and step.scope[: len(second.scope)] == second.scope

    return any(view.uses(first.outputs[0], lambda step: not is_later_layer(step)))
