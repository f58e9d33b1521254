"""Makes fused batch norm take the whole batch's statistics, with one all-reduce in each pass.

The kernels for inference take any statistics, and keep records apart, so they do the large work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor

_SCOPE = "synchronized_batch_norm"
#: The ops under this name take a worker's own rows, and other ops get their average by rows.
OWN_ROWS = f"{_SCOPE}/own_rows/"


def synchronize_batch_norms(graph_def: tf.GraphDef) -> None:
    """Replace each fused batch norm in training mode, and its gradient, under the same name."""
    editor = GraphEditor(_SCOPE)
    kinds = {node.name: node.op for node in graph_def.node}
    has_frames = "Enter" in kinds.values()
    for node in graph_def.node:
        is_training = node.op.startswith("FusedBatchNorm") and node.attr["is_training"].b
        if not is_training or _is_layer_norm(node, kinds):
            continue
        layout, is_gradient = node.attr["data_format"].s.decode(), "Grad" in node.op
        names = [name for name in node.input if not name.startswith("^")]
        dtype = tf.as_dtype(node.attr["T"].type)
        with editor.building(), contextlib.ExitStack() as stack:
            # The statistics and the weights are float32, whatever the activations are.
            wide = [editor.tensor(name, dtype, len(layout)) for name in names[: 1 + is_gradient]]
            vectors = [editor.tensor(name, tf.float32, 1) for name in names[len(wide) : 5]]
            if has_frames:  # a constant belongs to a TF 1 loop only if it waits for something there
                stack.enter_context(tf.control_dependencies([tf.identity(wide[0])]))
            outputs = (_backward if is_gradient else _forward)(node, layout, *wide, *vectors)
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
    with tf.name_scope(OWN_ROWS):
        own = _kernel(node, layout, x, scale, offset, *[tf.zeros([0])] * 2, is_training=True)
        count = _count(x, scale, tf.float64)
        # In doubles, a difference of squares keeps the variance's digits, however large the mean.
        mean, unbiased = (tf.cast(each, tf.float64) for each in own[1:3])
        squares = tf.math.multiply_no_nan(unbiased, 1 - 1 / count) + tf.square(mean)
        moments = tf.stack([mean, squares])
    mean, squares = tf.unstack(moments, 2)
    variance = tf.cast(tf.maximum(squares - tf.square(mean), 0), tf.float32)
    mean, count = tf.cast(mean, tf.float32), _count(x, scale, tf.float32)
    statistics = [mean, variance * (count / tf.maximum(count - 1, 1))]
    if (factor := node.attr["exponential_avg_factor"].f) != 1:
        statistics = [
            old + factor * (new - old) for old, new in zip(moving, statistics, strict=True)
        ]
    return [_kernel(node, layout, x, scale, offset, mean, variance)[0], *statistics, mean, variance]


def _backward(
    node: tf.NodeDef, layout: str, dy: tf.Tensor, x: tf.Tensor, *vectors: tf.Tensor
) -> list[tf.Tensor]:
    """The gradient for fixed statistics, less what reaches ``x`` through them."""
    (scale, mean, variance), epsilon, none = vectors, node.attr["epsilon"].f, tf.zeros([0])
    last = layout.replace("C", "") + "C"  # the only layout that this kernel takes everywhere
    direct, d_scale, d_offset, *_ = tf.raw_ops.FusedBatchNormGradV3(
        y_backprop=_in_layout(dy, layout, last),
        x=_in_layout(x, layout, last),
        scale=scale,
        reserve_space_1=mean,
        reserve_space_2=variance,
        reserve_space_3=none,
        epsilon=epsilon,
        data_format=last,
        is_training=False,
    )
    factor = scale * tf.rsqrt(variance + epsilon) / _count(x, scale, tf.float32)
    indirect = _kernel(node, layout, x, d_scale * factor, d_offset * factor, mean, variance)[0]
    return [_in_layout(direct, last, layout) - indirect, d_scale, d_offset, none, none]


def _kernel(
    node: tf.NodeDef, layout: str, *inputs: tf.Tensor, is_training: bool = False
) -> Sequence[tf.Tensor]:
    named = dict(zip(("x", "scale", "offset", "mean", "variance"), inputs, strict=True))
    return tf.raw_ops.FusedBatchNormV3(
        **named, epsilon=node.attr["epsilon"].f, data_format=layout, is_training=is_training
    )


def _count(x: tf.Tensor, scale: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The number of values in each channel."""
    return tf.cast(tf.size(x, out_type=tf.int64) // tf.size(scale, out_type=tf.int64), dtype)


def _in_layout(x: tf.Tensor, old: str, new: str) -> tf.Tensor:
    return x if old == new else tf.transpose(x, list(map(old.index, new)))
