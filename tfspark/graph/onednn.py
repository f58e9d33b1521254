"""Edits a graph so that its convolutions' gradients avoid oneDNN's slow kernels."""

import tensorflow.compat.v1 as tf

from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.node_index import NodeIndex

_PADDINGS = "_tfspark_paddings"


def separate_bias_gradients(graph: NodeIndex) -> None:
    """Make each convolution's filter gradient wait for the gradient of its bias.

    TensorFlow then runs two kernels, as it does under ``Optimizer.minimize``. The fused kernel
    takes a third longer than both.
    """
    by_input: dict[str, str] = {}
    for node in graph.graph_def.node:  # an edge from an earlier node cannot close a cycle
        if node.op == "BiasAddGrad":
            by_input[node.input[0]] = node.name
        elif node.op == "Conv2DBackpropFilter" and node.input[2] in by_input:
            node.input.append(f"^{by_input[node.input[2]]}")


def mark_small_feature_maps(graph_def: tf.GraphDef, graph: tf.Graph) -> None:
    """Mark each filter gradient whose feature map has fewer rows than the filter.

    On processors without AVX-512, oneDNN takes about 70 times as long if it must pad such a map
    itself. The last blocks of a ResNet on small images have them. ``graph`` knows the shapes.
    The partitioner must see the unpadded op, so the padding comes later.
    """
    for node in graph_def.node:
        if node.op == "Conv2DBackpropFilter" and (
            paddings := _paddings(graph.get_operation_by_name(node.name))
        ):
            node.attr[_PADDINGS].list.i[:] = paddings


def pad_small_feature_maps(graph: NodeIndex) -> None:
    """Give each marked filter gradient an input that is padded already."""
    editor = GraphEditor("tfspark_padded")
    for node in (node for node in graph.graph_def.node if _PADDINGS in node.attr):
        top, bottom, left, right = node.attr[_PADDINGS].list.i
        with editor.building():
            maps = tf.identity(editor.tensor(node.input[0], tf.as_dtype(node.attr["T"].type)))
            with tf.control_dependencies([maps]):  # puts the constant in the map's loop or branch
                node.input[0] = tf.pad(maps, [[0, 0], [top, bottom], [left, right], [0, 0]]).name
        node.attr["padding"].s = b"VALID"
    graph.extend(editor.nodes())


def _paddings(op: tf.Operation) -> list[int]:
    """The zeros that SAME adds on the four sides, if the map is known to be too small."""
    layout = op.get_attr("padding"), op.get_attr("data_format"), max(op.get_attr("dilations"))
    sizes, window = op.inputs[0].shape[1:3], op.outputs[0].shape[:2]
    if layout != (b"SAME", b"NHWC", 1) or not sizes.concatenate(window).is_fully_defined():
        return []
    paddings = []
    for size, extent, stride in zip(
        sizes.as_list(), window.as_list(), op.get_attr("strides")[1:3], strict=True
    ):
        total = max((size - 1) // stride * stride + extent - size, 0)
        paddings += [total // 2, total - total // 2]
    return paddings if sizes[0] < window[0] else []
