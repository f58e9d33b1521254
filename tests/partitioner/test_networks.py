"""Whole networks under a loss that mixes records: right, and still split."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from tf_keras.src.layers.rnn import legacy_cells as cells

from tests.harness import weight
from tests.partitioner.random_losses import HEADS, records
from tests.partitioner.threads import Trial

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(7, 8, 8, 2)).astype(np.float32)
SEQUENCES = RANDOM.normal(size=(7, 5, 3)).astype(np.float32)
Y = records(7)[1]
rmse = HEADS["rmse"]


def seeded(build):
    def with_seed(*inputs):
        with tf.variable_scope("net", initializer=lambda shape, **_: start(shape)):
            return build(*inputs)

    return with_seed


def start(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32) / 2


def convnet(images, y, is_training=True, fused=True):
    initial = {"weights_initializer": None, "biases_initializer": None}
    with slim.arg_scope([slim.conv2d, slim.separable_conv2d, slim.fully_connected], **initial):
        net = slim.batch_norm(slim.conv2d(images, 4, 3), is_training=is_training, fused=fused)
        net = slim.separable_conv2d(slim.max_pool2d(net, 2), None, 3, 1, rate=2)
        net = tf.image.resize_bilinear(net, [6, 6])
        return rmse(slim.fully_connected(tf.reduce_mean(net, [1, 2]), 4, None), y)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_uses_the_whole_batch_and_needs_no_gather(fused, is_training):
    build = seeded(lambda images, y: convnet(images, y, is_training, fused))
    assert Trial(build, [IMAGES, Y]).check((7, 3), (4, 4)).gathered == []


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_under_a_fed_flag(version, is_training):
    with control_flow(version):
        flag = lambda: {tf.placeholder(tf.bool, []): is_training}  # noqa: E731
        trial = Trial(seeded(convnet), [IMAGES, Y], flag).check()
    assert trial.gathered == []


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("flag", [True, False])
def test_a_fed_flag_around_other_branches_and_a_loop(version, flag):
    def build(x, y, is_on):
        w = weight("w", 4, 4)

        def centred():
            z = tf.cond(tf.logical_not(is_on), lambda: x * y, lambda: tf.tanh(x @ w))
            return tf.cond(w[0, 0] > 0, lambda: z * 2, lambda: z * 3) - tf.reduce_mean(z, 0)

        def looped():
            return tf.while_loop(lambda n, _: n < 2, lambda n, z: (n + 1, z @ w), (0, x))[1]

        return rmse(tf.cond(is_on, centred, looped) @ w, y)

    with control_flow(version):
        Trial(build, records(7), lambda: {tf.placeholder(tf.bool, []): flag}).check()


class control_flow:
    def __init__(self, version):
        self.version = version

    def __enter__(self):
        (tf.disable_control_flow_v2 if self.version == 1 else tf.enable_control_flow_v2)()

    def __exit__(self, *_):
        tf.enable_control_flow_v2()


def recurrent(x, y):
    outputs, _ = tf.nn.dynamic_rnn(cells.GRUCell(4), x, dtype=tf.float32)
    return rmse(outputs[:, -1], y)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("open_axes", [(), (1,)])
def test_a_recurrent_network(version, open_axes):
    with control_flow(version):
        trial = Trial(seeded(recurrent), [SEQUENCES, Y[:, :1]], open_axes=open_axes).check()
    if version == 2:
        assert trial.gathered == []


def test_strings_and_masks_are_gathered():
    def build(words, x):
        _, groups = tf.unique(words)
        seen = tf.cast(tf.reverse(x > 0, [0]), tf.float32)
        return tf.reduce_sum(tf.gather(weight("w", 7, 4), groups) * x * seen)

    words = np.array([b"b", b"", b"b", "é".encode(), b"", b"c\0", b"c"], object)
    assert len(Trial(build, [words, Y]).check((7, 3), (2, 3)).gathered) == 2


def test_a_bare_squeeze_needs_two_rows_on_each_worker():
    trial = Trial(lambda x, y: rmse(tf.squeeze(x @ weight("w", 4, 1)), y[:, 0]), records(7))
    assert trial.check((7, 3), (5, 3)).partition.min_rows == 2


def draws(shape):
    """Each worker's sum of its draws. The records are ones, so only the draws differ."""

    def build(x):
        return tf.reduce_sum(x * shape(x) * weight("w", 1))

    return [loss for loss, _ in Trial(build, [np.ones((6, 1), np.float32)]).by_worker(6, 3)]


@pytest.mark.parametrize(
    "draw", [tf.random.uniform, lambda s: tf.random.stateless_normal(s, [1, 2])]
)
def test_a_draw_is_shared_unless_it_is_per_record(draw):
    assert len(set(draws(lambda x: draw([])))) == 1
    assert len(set(draws(lambda x: draw([tf.shape(x)[0], 3])))) == 3
    assert len(set(draws(lambda x: draw([tf.shape(x)[0], 3000])))) == 3


def test_a_small_seeded_draw_is_that_of_one_process():
    def build(x, y):
        return rmse(x @ weight("w", 4, 4) + tf.random.stateless_normal(tf.shape(x), [3, 4]), y)

    Trial(build, records(7)).check()
