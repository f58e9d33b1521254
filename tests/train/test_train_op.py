"""``from_train_op`` on two workers against the same train op in one session."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

from tests.harness import (
    assert_same,
    classification,
    classifier,
    cross_entropy,
    in_memory,
    in_order,
    values,
    weight,
)
from tfspark import MaxEpoch, TFOptimizer, ZooOptimizer

pytestmark = pytest.mark.usefixtures("without_spark")

DATA = classification(41)
IDS = np.abs(DATA[0] * 3).astype(np.int32), DATA[1]


def scheduled_adam(wrap, features, labels):
    step = tf.train.get_or_create_global_step()
    optimizer = wrap(tf.train.AdamOptimizer(tf.train.exponential_decay(0.1, step, 2, 0.5)))
    loss = classifier(features, labels)
    gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    clipped, _ = tf.clip_by_global_norm(gradients, 0.3)
    return loss, optimizer.apply_gradients(zip(clipped, variables, strict=True), step)


def sparse_momentum(wrap, ids, labels):
    """Rows that a batch does not touch keep their momentum, which a dense gradient would spend."""
    rows = tf.gather(weight("table", 20, 3, use_resource=False), ids)
    loss = cross_entropy(labels, tf.reduce_mean(rows, 1))
    return loss, wrap(tf.train.MomentumOptimizer(0.5, 0.9)).minimize(loss)


def running_mean(features):
    mean = weight("mean", 4, trainable=False)
    return mean.assign(0.5 * mean + 0.5 * tf.reduce_mean(features, 0))


def after_updates(wrap, features, labels):
    loss = classifier(features, labels)
    with tf.control_dependencies([running_mean(features)]):
        return loss, wrap(tf.train.RMSPropOptimizer(0.05)).minimize(loss)


def by_slim(wrap, features, labels):
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, running_mean(features))
    loss = classifier(features, labels)
    return loss, slim.learning.create_train_op(loss, wrap(tf.train.AdagradOptimizer(0.2)))


def two_optimizers(wrap, features, labels):
    loss, rate = classifier(features, labels), tf.placeholder(tf.float32, [], "rate")
    body, head = wrap(tf.train.GradientDescentOptimizer(rate)), wrap(tf.train.FtrlOptimizer(0.1))
    pairs = body.compute_gradients(loss, tf.trainable_variables("body"))
    others = head.compute_gradients(loss, tf.trainable_variables("head"))
    with tf.control_dependencies([gradient for gradient, _ in pairs + others]):
        return loss, tf.group(body.apply_gradients(pairs), head.apply_gradients(others))


def rate_feed(graph):
    return {op.outputs[0]: 0.3 for op in graph.get_operations() if op.name == "rate"}


@pytest.mark.parametrize(
    "model", [scheduled_adam, sparse_momentum, after_updates, by_slim, two_optimizers]
)
def test_weights_and_optimizer_state_are_those_of_one_process(model):
    arrays = IDS if model is sparse_momentum else DATA
    with tf.Graph().as_default() as graph, tf.Session() as session:
        inputs = [tf.placeholder(array.dtype, [None, *array.shape[1:]]) for array in arrays]
        _, train_op = model(lambda optimizer: optimizer, *inputs)
        session.run(tf.global_variables_initializer())
        for rows in in_order(41, 8):
            feed = {tensor: array[rows] for tensor, array in zip(inputs, arrays, strict=True)}
            session.run(train_op, feed | rate_feed(graph))
        expected = values(session)

    with tf.Graph().as_default() as graph:
        loss, train_op = model(ZooOptimizer, *in_memory(arrays, 8).tensors)
        constants = {tensor: (value, value) for tensor, value in rate_feed(graph).items()}
        optimizer = TFOptimizer.from_train_op(
            train_op, loss, tensor_with_value=constants, num_workers=2, progress=False
        )
    optimizer.optimize(MaxEpoch(1))
    optimizer.optimize(MaxEpoch(2))
    assert_same(values(optimizer.sess), expected)


def test_a_train_op_needs_a_zoo_optimizer(graph):
    loss = classifier(*in_memory(DATA, 8).tensors)
    with pytest.raises(ValueError, match="does not come from a ZooOptimizer"):
        TFOptimizer.from_train_op(tf.train.AdamOptimizer().minimize(loss), loss)
    with pytest.raises(TypeError, match=r"wraps a tf\.compat\.v1\.train\.Optimizer"):
        ZooOptimizer("adam")


def test_gradient_noise_is_the_same_on_every_worker():
    def trained(workers):
        with tf.Graph().as_default():
            loss = classifier(*in_memory(DATA, 8, seed=1).tensors)
            own = ZooOptimizer(tf.train.GradientDescentOptimizer(0.1))
            noisy = [(g + tf.random.normal(v.shape), v) for g, v in own.compute_gradients(loss)]
            step = own.apply_gradients(noisy)
            optimizer = TFOptimizer.from_train_op(step, loss, num_workers=workers)
        optimizer.optimize()
        return values(optimizer.sess)

    assert_same(trained(2), trained(1))
