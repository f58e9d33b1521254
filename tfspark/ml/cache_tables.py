"""Renames a tokenizer's cache in a stage that tfspark 0.1 saved, where it is a table like any."""

from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.compiler.inference_graph import InferenceGraph, table_weights
from tfspark.graph.graph_defs import node_name
from tfspark.graph.op_types import CACHE_TABLE


def with_named_caches(net: InferenceGraph) -> InferenceGraph:
    """The graph is a Keras model's, so any table that can be written is a cache."""
    graph_def = tf.GraphDef.FromString(net.graph_def)
    names = {
        node.name: f"{node.name}/{CACHE_TABLE}"
        for node in graph_def.node
        if node.op == "MutableHashTableV2" and CACHE_TABLE not in node.name
    }
    if not names:
        return net

    def renamed(source: str) -> str:
        name = node_name(source)
        return source.replace(name, names.get(name, name), 1)

    for node in graph_def.node:
        node.name, node.input[:] = renamed(node.name), list(map(renamed, node.input))
        node.attr.pop("_class", None)  # the names of the ops to share a device with
    weights = dict(net.weights)
    for old, new in names.items():
        weights.update(zip(table_weights(new), map(weights.pop, table_weights(old)), strict=True))
    tables = tuple(map(renamed, net.tables))
    return replace(net, graph_def=graph_def.SerializeToString(), tables=tables, weights=weights)
