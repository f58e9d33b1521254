"""Spells fused batch norm out in simple ops, whose sums over the batch can be all-reduced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor


def unfuse_batch_norms(graph_def: tf.GraphDef) -> None:
    """Replace each fused batch norm in training mode, and its gradient, under the same name."""
    editor = GraphEditor("unfused_batch_norm")
    kinds = {node.name: node.op for node in graph_def.node}
    for node in graph_def.node:
        if not (node.op.startswith("FusedBatchNorm") and node.attr["is_training"].b):
            continue
        if _is_layer_norm(node, kinds):
            continue
        layout, is_gradient = node.attr["data_format"].s.decode(), "Grad" in node.op
        names = [name for name in node.input if not name.startswith("^")]
        dtype = tf.as_dtype(node.attr["T"].type)
        with editor.building():
            # The statistics and the weights are float32, whatever the activations are.
            wide = [editor.tensor(name, dtype, len(layout)) for name in names[: 1 + is_gradient]]
            vectors = [editor.tensor(name, tf.float32, 1) for name in names[len(wide) : 5]]
            wide = [tf.cast(tensor, tf.float32) for tensor in wide]
            first, *others = (_backward if is_gradient else _forward)(node, layout, *wide, *vectors)
            outputs = [tf.cast(first, dtype), *others]
            if node.op == "FusedBatchNormV3":
                outputs.append(tf.zeros([0]))
        node.op = "IdentityN"
        node.input[:] = [*map(editor.name, outputs), *node.input[len(names) :]]
        node.ClearField("attr")
        node.attr["T"].list.type[:] = [tensor.dtype.as_datatype_enum for tensor in outputs]
    graph_def.node.extend(editor.nodes())


def _is_layer_norm(node: tf.NodeDef, kinds: Mapping[str, str]) -> bool:
    """tf-keras's has the records as its channels, and so a scale that is filled in for them."""
    scale = node_name(node.input[1 + ("Grad" in node.op)])
    return node.attr["data_format"].s == b"NCHW" and kinds[scale] == "Fill"


def _forward(node: tf.NodeDef, layout: str, x: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    scale, offset, *moving = vectors
    mean, variance = tf.nn.moments(x, _other_axes(layout))
    y = _normalized(node, layout, x, mean, variance) * _wide(layout, scale) + _wide(layout, offset)
    count = _count(layout, x)
    statistics = [mean, variance * count / tf.maximum(count - 1, 1)]
    if (factor := node.attr["exponential_avg_factor"].f) != 1:
        statistics = [
            old + factor * (new - old) for old, new in zip(moving, statistics, strict=True)
        ]
    return [y, *statistics, mean, variance]


def _backward(
    node: tf.NodeDef, layout: str, dy: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor
) -> list[tf.Tensor]:
    scale, mean, variance = vectors
    normalized, count = _normalized(node, layout, x, mean, variance), _count(layout, x)
    d_scale, d_offset = (tf.reduce_sum(each, _other_axes(layout)) for each in (dy * normalized, dy))
    centred = dy - _wide(layout, d_offset / count) - normalized * _wide(layout, d_scale / count)
    dx = centred * _wide(layout, scale * tf.rsqrt(variance + node.attr["epsilon"].f))
    return [dx, d_scale, d_offset, tf.zeros([0]), tf.zeros([0])]


def _normalized(
    node: tf.NodeDef, layout: str, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> tf.Tensor:
    return (x - _wide(layout, mean)) * _wide(layout, tf.rsqrt(variance + node.attr["epsilon"].f))


def _other_axes(layout: str) -> Sequence[int]:
    return [axis for axis, letter in enumerate(layout) if letter != "C"]


def _count(layout: str, x: tf.Tensor) -> tf.Tensor:
    """The number of values in each channel."""
    sizes = tf.gather(tf.shape(x, out_type=tf.int64), _other_axes(layout))
    return tf.cast(tf.reduce_prod(sizes), tf.float32)


def _wide(layout: str, vector: tf.Tensor) -> tf.Tensor:
    return tf.reshape(vector, [-1 if letter == "C" else 1 for letter in layout])
