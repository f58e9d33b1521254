"""Finds the rows of a sum over each row of a sparse tensor, which TensorFlow leaves unknown."""

from collections.abc import Sequence

from tfspark.graph.op_types import IDENTITIES
from tfspark.graph.symbolic.fold import slice_index
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Spec, Value

#: The ops that reduce sorted segments, and which of their inputs has the segments' ids.
SEGMENT_IDS = {
    **dict.fromkeys(("SegmentMax", "SegmentMean", "SegmentMin", "SegmentSum"), 1),
    **dict.fromkeys(("SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum"), 2),
}


def with_segment_count(node: Node, inputs: Sequence[Value], outputs: list[Spec]) -> list[Spec]:
    """After ``fill_empty_rows``, as in Keras's ``Dense``, there is a segment for every row."""
    if node.type not in SEGMENT_IDS or not outputs or not outputs[0].shape:
        return outputs
    op = inputs[SEGMENT_IDS[node.type]].behind(IDENTITIES | {"Cast"}).op
    if column_taken(op) != 0:
        return outputs
    indices = op.inputs[0].behind(IDENTITIES | {"Cast"})
    if indices.op.type != "SparseFillEmptyRows" or indices.index:
        return outputs
    rows = (indices.op.inputs[2].spec.const or [None])[0]
    return [outputs[0]._replace(shape=(rows, *outputs[0].shape[1:]))]


def column_taken(op: OpResult) -> int | None:
    """``k`` if the op is ``matrix[:, k]``."""
    if op.type != "StridedSlice" or len(op.inputs[0].dims) != 2:
        return None
    index = slice_index(op.node, *(value.spec for value in op.inputs[1:4]))
    if index is None or len(index) != 2 or index[0] != slice(None, None, 1):
        return None
    return index[1] if isinstance(index[1], int) else None
