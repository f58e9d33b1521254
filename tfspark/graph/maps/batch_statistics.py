"""Finds whether a map combines the records of a batch, whatever those records hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfspark.graph import op_types
from tfspark.graph.symbolic.axis_labels import SHAPE, labels_of
from tfspark.graph.symbolic.interpreter import Interpreter
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value

PRIME = 1009  # a batch size that no other axis is likely to be a multiple of
_CONTRACTIONS = op_types.REDUCTIONS | op_types.MATMULS | {"Einsum"}
_POSITIONS = ("int32", "int64")


def combines_records(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], rows: int) -> bool:
    """Whether the axis rules show an op across the batch, between these inputs and outputs."""
    run, fed = Interpreter(read_live(outputs)).run(rows, {}), {tensor.op for tensor in inputs}
    data, combined = {op.outputs[0] for op in run.ops if op.node.live in fed}, set[Value]()
    for op in run.ops:
        if data.intersection(sources := list(_sources(op))):
            data.update(op.outputs)
            crosses = (_crosses(op, n, rows) for n, each in enumerate(op.inputs) if each in data)
            if combined.intersection(sources) or any(crosses):
                combined.update(op.outputs)
    return bool(combined.intersection(run.results))


def _sources(op: OpResult) -> Iterator[Value]:
    """What an op's values are made from, without the sizes and positions that only lay them out.

    Ragged and sparse tensors keep their records apart by such integers, which span the batch.
    """
    if op.type in op_types.SHAPE_READERS:
        return
    labels = labels_of(op)
    for position, value in enumerate(op.inputs):
        if labels is None:
            is_reshaped = position == 0 and op.type in op_types.RESHAPES
            is_layout = value.spec.dtype in _POSITIONS and not is_reshaped
        else:
            is_layout = SHAPE in labels.inputs[position : position + 1]
        if not is_layout:
            yield value
    yield from (condition for condition, _ in op.guards)


def _crosses(op: OpResult, position: int, rows: int) -> bool:
    """A loop or a list may take the records one by one, so its first axis says nothing."""
    labels = labels_of(op)
    is_looped = any(isinstance(part, Node) and part.type in op_types.LOOPS for part in op.scope)
    if labels is None or position >= len(labels.inputs) or is_looped or "TensorList" in op.type:
        return False
    axes = zip(labels.inputs[position], op.inputs[position].dims, strict=False)
    return any(
        label in labels.mixed or (op.type in _CONTRACTIONS and label not in labels.outputs[0])
        for axis, (label, size) in enumerate(axes)
        if ((size or rows) % rows if axis == 0 else (size or 1) % PRIME) == 0
    )
