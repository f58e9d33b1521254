"""Says which layer and which columns are behind an id or a label that is out of range."""

from __future__ import annotations

import re
from collections.abc import Mapping

import tensorflow.compat.v1 as tf

from tfspark.graph.op_types import VARIABLES
from tfspark.graph.source_map import failed_ops
from tfspark.graph.traversal import bodies, nested_ops, value_ancestors

_OUT_OF_RANGE = re.compile(r"is not in \[|outside the valid range|out of range")
_MOST_COLUMNS_SHOWN = 5


def explain(graph: tf.Graph, message: str, columns: Mapping[str, str]) -> str:
    """Return a suffix for TensorFlow's ``message``, or '' if it is about no id or label.

    ``columns`` has the name of the column that feeds each placeholder, by the placeholder's name.
    """
    op = next(failed_ops(graph, message), None)
    if op is None or not _OUT_OF_RANGE.search(message):
        return ""
    if op.graph is not graph:  # only the op that calls a function sees the graph's inputs
        callers = (each for each in graph.get_operations() if _contains(each, op))
        op = next(callers, op)
    is_gather, is_loss = "Gather" in op.type, "CrossEntropy" in op.type
    ids = op.inputs[1:2] if is_gather or is_loss else op.inputs
    found = {columns[each.name] for each in _sources(ids) if each.name in columns}
    if not found or len(found) > _MOST_COLUMNS_SHOWN:
        origin = "the records"
    else:
        origin = " or ".join(map(repr, sorted(found)))
    if is_loss:
        return f"; a label from {origin} is no class of the model. Number the classes from 0"
    tables = [each.name for each in _sources(op.inputs[:1]) if each.type in VARIABLES]
    if is_gather and len(tables) == 1:
        return (
            f"; an id from {origin} has no row in {tables[0]!r}. Enlarge that table, or map the "
            "ids with a lookup or a Hashing layer"
        )
    return f"; check the ids in {origin}"


def _contains(caller: tf.Operation, op: tf.Operation) -> bool:
    return any(op in nested_ops(body) for body in bodies(caller))


def _sources(tensors: list[tf.Tensor]) -> set[tf.Operation]:
    return set().union(*map(value_ancestors, tensors))
