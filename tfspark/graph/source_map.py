"""Maps an op, or a TensorFlow error that names one, to the user's line that created it."""

from __future__ import annotations

import re
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from tfspark.graph.traversal import bodies, nested_ops
from tfspark.tracebacks import frames_of, user_line

#: The training step has copies of the model's nodes, with this in front of their names.
STEP_SCOPE = "tfspark_step/"

_NODE = re.compile(r"(?:\{\{function_node (\S+?)\}\})?\{\{node (\S+?)\}\}|operation ?'([^']+)'")
_GRADIENT = re.compile(r"^gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?(?:/|$)")


def line_of_failed_op(graph: tf.Graph, message: str) -> str:
    """Return ``where`` for the op of ``graph`` that the error message names, or ''."""
    return next(filter(None, map(where, failed_ops(graph, message))), "")


def failed_ops(graph: tf.Graph, message: str) -> Iterator[tf.Operation]:
    """Yield the ops of ``graph``, or of its functions, that the error message names."""
    for function, node, operation in _NODE.findall(message.replace(STEP_SCOPE, "")):
        forward = _GRADIENT.match(node)
        name = forward[1] if forward else node or operation
        op = _in_function(graph, function, name) if function else _find(graph, name)
        if op is not None:
            yield op


def line_of_node(graph: tf.Graph, name: str) -> str:
    """Return ``where`` for a node of a copy of ``graph``, or for the op whose gradient it is."""
    forward = _GRADIENT.match(name := name.removeprefix(STEP_SCOPE))
    op = _find(graph, forward[1] if forward else name)
    return "" if op is None else where(op)


def _in_function(graph: tf.Graph, function: str, name: str) -> tf.Operation | None:
    """Find the op in that function's body or, failing that, the op that calls the function.

    Differentiating a function creates further functions, whose names contain the original's.
    """
    for op in nested_ops(graph):
        for body in bodies(op):
            if re.match(rf"{re.escape(body.name)}(_|$)", function):
                inner = (
                    each for each in body.get_operations() if f"/{each.name}".endswith(f"/{name}")
                )
                return next(inner, op)
        if op.type.endswith("PartitionedCall"):
            stem = re.sub(r"^__inference|\d+$", "", op.get_attr("f").name)
            if stem in function:
                return op
    return None


def _find(graph: tf.Graph, name: str) -> tf.Operation | None:
    """Find the op by name. For an op that was inlined from a function, find the caller."""
    while name:
        try:
            return graph.get_operation_by_name(name)
        except (KeyError, ValueError):
            name = name.rpartition("/")[0]
    return None


def where(op: tf.Operation) -> str:
    """Return a suffix for an error message that shows the user's line that created ``op``."""
    line = user_line(frames_of(op))
    return f"\n  --> {line}" if line else ""
