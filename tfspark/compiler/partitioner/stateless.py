"""Turns TensorFlow's stateful random ops into stateless ones, whose rows can be drawn apart.

Each gets its key from one small stateful draw, which is the same on all workers.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.bodies import Body
from tfspark.compiler.partitioner.inlining import inline
from tfspark.graph.graph_defs import reachable_nodes
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.random_seeds import numbered_functions
from tfspark.graph.symbolic.nodes import Node

_STATELESS = {
    "RandomShuffle": "StatelessShuffle",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_SCOPE, _WAS_STATEFUL, _PHILOX = "stateless_draws", "_tfspark_was_stateful", 1


def may_have_own_stream(node: Node) -> bool:
    """Whether a worker may draw other numbers than one process, which no seed repeats anyway."""
    return node.type in _STATELESS or _WAS_STATEFUL in node.attrs


def is_key(node: Node | tf.NodeDef) -> bool:
    return f"{_SCOPE}/" in node.name


def make_draws_stateless(graph_def: tf.GraphDef) -> None:
    """Edit the graph, so that it draws the same numbers whether or not it is then partitioned."""
    if not any(node.op in _STATELESS and not is_key(node) for node in reachable_nodes(graph_def)):
        return
    # Two calls of one function would otherwise share their ops' seeds.
    inline(graph_def, [node.name for node in graph_def.node], {})
    for number, function in [(-1, None), *numbered_functions(graph_def)]:
        body, editor = Body(graph_def, function), GraphEditor(_SCOPE)
        draws = [node for node in body if node.op in _STATELESS and not is_key(node)]
        for index, node in enumerate(draws):
            seeds = node.attr["seed"].i, node.attr["seed2"].i
            if function is not None and not any(seeds):  # the partitioner may copy the function
                seeds = number + 1, index + 1
            first = editor.tensor(node.input[0], body.input_types(node)[0])
            # A constant belongs to a TF 1 loop only if it waits for something there.
            with editor.building(), tf.control_dependencies([tf.identity(first)]):
                added = [body.output(t.op.node_def, t.value_index) for t in _key(node.name, *seeds)]
            _replace(node, added)
        if draws:
            body.add(editor, None)


def _key(name: str, seed: int, seed2: int) -> list[tf.Tensor]:
    """A key, a counter and an algorithm. The stateful op has the name, since that may seed it."""
    low, high = tf.constant(0, tf.int64), tf.constant(tf.int64.max, tf.int64)
    words = tf.raw_ops.RandomUniformInt(
        shape=[3], minval=low, maxval=high, seed=seed, seed2=seed2, name=f"of/{name}"
    )
    return [*tf.split(tf.cast(words, tf.uint64), [1, 2]), tf.constant(_PHILOX)]


def _replace(node: tf.NodeDef, key: list[str]) -> None:
    renamed = {} if node.op == "RandomShuffle" else {"T": "Tshape", "Tout": "dtype"}
    types = {renamed.get(n, n): node.attr[n].type for n in ("T", "Tout", "dtype") if n in node.attr}
    node.op, node.input[1:1] = _STATELESS[node.op], key
    node.ClearField("attr")
    node.attr[_WAS_STATEFUL].b = True
    for name, dtype in types.items():
        node.attr[name].type = dtype
