"""Finds the user's line for an op that one of TensorFlow's error messages names."""

from __future__ import annotations

import re

import tensorflow.compat.v1 as tf

from tfspark.program.model import where

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}|operation ?'([^']+)'")
_GRADIENT = re.compile(r"^gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?(?:/|$)")


def blame(graph: tf.Graph, message: str) -> str:
    """A further line for an error message, or nothing if no op of ``graph`` is named."""
    for groups in _NODE.findall(message):
        name = "".join(groups)
        forward = _GRADIENT.match(name)
        op = _find(graph, forward[1] if forward else name)
        if op is not None and (line := where(op)):
            return line
    return ""


def _find(graph: tf.Graph, name: str) -> tf.Operation | None:
    """The op of that name. One inside a function is known by the op that calls the function."""
    while name:
        try:
            return graph.get_operation_by_name(name)
        except (KeyError, ValueError):
            name = name.rpartition("/")[0]
    return None
