import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import weight
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.onednn import (
    mark_small_feature_maps,
    pad_small_feature_maps,
    separate_bias_gradients,
)


def test_a_filters_gradient_waits_for_its_bias_also_under_a_gradient_penalty():
    with tf.Graph().as_default() as graph:
        variables = [weight("kernel", 2, 2, 1, 3), weight("bias", 3)]
        maps = tf.nn.conv2d(np.ones((2, 3, 3, 1), np.float32), variables[0], 1, "SAME")
        first = tf.gradients(tf.tanh(tf.nn.bias_add(maps, variables[1])), variables)
        fetches = [each.name for each in (*first, *tf.gradients(tf.global_norm(first), variables))]
        start = tf.global_variables_initializer().name

    def run(graph_def):
        with tf.Graph().as_default(), tf.Session() as session:
            tf.import_graph_def(graph_def, name="")
            session.run(start)
            return session.run(fetches)

    separate_bias_gradients(NodeIndex(edited := graph.as_graph_def()))
    (filter_gradient,) = (node for node in edited.node if node.name == first[0].op.name)
    assert filter_gradient.input[-1] == f"^{first[1].op.name}"
    for found, expected in zip(run(edited), run(graph.as_graph_def()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def filter_paddings_after_the_edit(graph, gradients, feeds):
    """Also checks that the edit changes none of the gradients."""
    mark_small_feature_maps(edited := graph.as_graph_def(), graph)
    pad_small_feature_maps(NodeIndex(edited))
    with tf.Session(graph=graph) as session:
        expected = session.run(gradients, feeds)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(edited, name="")
        found = session.run([each.name for each in gradients], feeds)
    for own, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, right, rtol=1e-4, atol=1e-5)
    return [node.attr["padding"].s for node in edited.node if node.op == "Conv2DBackpropFilter"]


def test_only_maps_with_fewer_rows_than_the_filter_are_padded_and_no_gradient_changes():
    random, gradients, feeds = np.random.default_rng(0), [], {}
    sizes, windows = [(1, 1), (2, 2), (2, 7), (3, 2), (5, 5)], [(3, 3), (4, 1), (5, 2)]
    cases = list(itertools.product(sizes, windows, [(1, 1), (2, 2), (1, 3)]))
    with tf.Graph().as_default() as graph:
        for size, window, strides in cases:
            maps = tf.placeholder(tf.float32, [None, *size, 2])
            feeds[maps.name] = random.normal(size=(3, *size, 2))
            kernel = tf.constant(random.normal(size=(*window, 2, 3)), tf.float32)
            gradients += tf.gradients(tf.sin(tf.nn.conv2d(maps, kernel, strides, "SAME")), kernel)
    expected = [b"VALID" if size[0] < window[0] else b"SAME" for size, window, _ in cases]
    assert filter_paddings_after_the_edit(graph, gradients, feeds) == expected


@pytest.mark.parametrize(
    ("shape", "dilations"), [([None, None, None, 1], 1), (None, 1), ([None, 2, 2, 1], 2)]
)
def test_a_map_of_unknown_size_or_under_a_dilated_filter_is_left_alone(shape, dilations):
    with tf.Graph().as_default() as graph:
        maps, kernel = tf.placeholder(tf.float32, shape), tf.ones([3, 3, 1, 1])
        outputs = tf.nn.conv2d(maps, kernel, 1, "SAME", dilations=dilations)
        (gradient,) = tf.gradients(outputs, kernel)
    assert gradient.op.type == "Conv2DBackpropFilter"
    mark_small_feature_maps(edited := graph.as_graph_def(), graph)
    assert edited == graph.as_graph_def()


@pytest.mark.parametrize("control_flow", ["v1"], indirect=True)
def test_a_map_is_padded_inside_a_loop_of_tensorflow_1(control_flow):
    def body(count, total):
        gradient = tf.nn.conv2d_backprop_filter(maps, [3, 3, 1, 1], maps * count, [1] * 4, "SAME")
        return count + 1, total + gradient

    with tf.Graph().as_default() as graph:
        maps = tf.placeholder(tf.float32, [2, 2, 2, 1])
        _, total = tf.while_loop(lambda count, _: count < 3, body, [0.0, tf.zeros([3, 3, 1, 1])])
    feeds = {maps.name: np.arange(8).reshape(2, 2, 2, 1)}
    assert filter_paddings_after_the_edit(graph, [total], feeds) == [b"VALID"]
