"""Keeps the metrics right when a graph that refuses one record is fed two copies of it."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import COPIES
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor


def count_copies_once(program: Program, increments: Iterable[tuple[str, str]]) -> Program:
    """Divide by ``COPIES`` what a step adds to its metrics, given as (adding node, tensor)."""
    graph, editor = program.graph, GraphEditor("tfspark_copies")
    graph.add(node_name(COPIES), "Placeholder", dtype=tf.int32, shape=tf.AttrValue(shape={}))
    for name, increment in increments:
        with editor.building():
            added = editor.tensor(increment, graph.dtype(increment))
            once = tf.raw_ops.Div(x=added, y=tf.cast(editor.tensor(COPIES, tf.int32), added.dtype))
        graph[name].input[:] = [
            once.name if each == increment else each for each in graph[name].input
        ]
    graph.extend(editor.nodes())
    return program
