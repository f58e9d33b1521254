"""Large variables whose gradients come as rows, such as embedding tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Set

import tensorflow.compat.v1 as tf

from tfspark.graph.op_types import is_write
from tfspark.graph.variable_specs import VariableSpec
from tfspark.graph.variables import VariableHandle

# Below this many elements, all-reducing a whole table is cheaper than exchanging rows of it.
_LARGE = 1 << 16


def is_large(handle: VariableHandle | VariableSpec) -> bool:
    return math.prod(handle.shape) >= _LARGE


def is_updated_whole(variable: tf.Operation, update: Set[tf.Operation]) -> bool:
    """Whether one of the ops of ``update`` writes every row."""
    writes = (op for op in variable.outputs[0].consumers() if op in update and is_write(op.type))
    return any("Scatter" not in op.type and "SparseApply" not in op.type for op in writes)


def without_copy_on_read(
    updates: Sequence[tf.Operation], tables: Iterable[VariableHandle]
) -> list[tf.Operation]:
    """Return ops that wait for ``updates``, and then let the tables be read without a copy.

    Once rows of a resource variable have been written, TensorFlow copies all of it for each read,
    and Keras 3 reads a table before it gathers rows. The next write of rows switches that on again,
    and copies the table only if a tensor still shares its memory.
    """
    with tf.control_dependencies([tf.group(*updates)]):
        large = (table for table in tables if table.is_resource and is_large(table))
        return [tf.raw_ops.DisableCopyOnRead(resource=table.source) for table in large]
