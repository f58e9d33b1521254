"""A worker's convolutions get the padded filter gradient, and the result is one process's."""

import tensorflow.compat.v1 as tf

from tests.harness import (
    RATE,
    assert_same,
    classification,
    cross_entropy,
    in_one_process,
    in_order,
    weight,
)
from tests.worker.team import Job, train_graph
from tfspark import SGD
from tfspark.compiler.passes import lower

ARRAYS = classification(17)


def test_every_filter_gradient_of_a_worker_is_padded(monkeypatch):
    def model(features, labels):
        maps = tf.nn.conv2d(tf.reshape(features, [-1, 2, 2, 1]), weight("w", 3, 3, 1, 3), 2, "SAME")
        return cross_entropy(labels, maps[:, 0, 0])

    pad, graphs = lower.pad_small_feature_maps, []
    monkeypatch.setattr(lower, "pad_small_feature_maps", lambda g: graphs.append(g) or pad(g))
    found, _ = train_graph(lambda batch: model(*batch.inputs), Job.of(ARRAYS), SGD(RATE))
    assert_same(found, in_one_process(model, ARRAYS, in_order(17, 8)))
    gradients = [
        node for each in graphs for node in each.graph_def.node if node.op == "Conv2DBackpropFilter"
    ]
    assert {node.attr["padding"].s for node in gradients} == {b"VALID"}
