"""Turns the outputs of dataset iterators and input queues into placeholders."""

from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.graph.symbolic.live import tensor_attrs
from tfspark.graph.symbolic.nodes import Edge, Graph, Node
from tfspark.graph.symbolic.schedule import needed_by

# These ops give batches. Each has the attribute that lists its outputs' types.
BATCH_SOURCES = {
    "IteratorGetNext": "output_types",
    "IteratorGetNextSync": "output_types",
    "QueueDequeueManyV2": "component_types",
    "QueueDequeueUpToV2": "component_types",
}


def reads_a_dataset(graph: Graph) -> bool:
    return any(node.type in BATCH_SOURCES for node in graph.nodes)


def with_datasets_as_inputs(graph: Graph) -> Graph:
    """Rewires the nodes to read a placeholder in place of each batch, and returns the new graph."""
    if not reads_a_dataset(graph):
        return graph
    standing_in: dict[Edge, Edge] = {}
    for node in graph.nodes:
        for at, edge in enumerate(node.inputs):
            if edge[0].type in BATCH_SOURCES:
                if edge not in standing_in:
                    standing_in[edge] = (_placeholder(*edge), 0)
                node.inputs[at] = standing_in[edge]
    return replace(graph, nodes=needed_by(node for node, _ in (*graph.results, *graph.metrics)))


def _placeholder(source: Node, index: int) -> Node:
    dtype = tf.as_dtype(source.attrs[BATCH_SOURCES[source.type]].list.type[index])
    stored = source.attrs["output_shapes"].list.shape if "output_shapes" in source.attrs else ()
    shape = tf.TensorShape(stored[index] if stored else source.declared_shape(index))
    node = Node(f"{source.name}:{index}", "Placeholder", tensor_attrs(dtype, shape))
    node.frames = source.frames
    return node
