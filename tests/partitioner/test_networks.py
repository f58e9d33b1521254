"""Whole networks under a loss that mixes records: right, and still split."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

from tests.harness import weight
from tests.partitioner.random_losses import HEADS, MIX, records
from tests.partitioner.threads import Trial, assert_close, control_flow, seeded

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(7, 8, 8, 2)).astype(np.float32)
Y = records(7)[1]
rmse = HEADS["rmse"]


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


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NDHWC"])
def test_fused_batch_norm_has_one_all_reduce_forward_and_is_exact_for_a_large_mean(layout):
    def build(images, y):
        x = tf.reshape(tf.sin(images * weight("w", 2)) + 300, [-1, *[2] * (len(layout) - 1)])
        z = tf.nn.fused_batch_norm(x, weight("scale", 2), weight("b", 2), data_format=layout)[0]
        return tf.reduce_mean(tf.sin(z))

    trial = Trial(build, [IMAGES, Y]).check((7, 3), (3, 3), tolerance=2e-3)
    assert len(trial.awaited) == 3  # the moments, and the gradients of the scale and the offset


def test_fused_batch_norm_in_a_tf_1_loop():
    def build(x, y):
        w = weight("w", 4, 4) + 0
        body = lambda n, z: (n + 1, MIX["fused batch norm"](z @ w, y, w))  # noqa: E731
        return rmse(tf.while_loop(lambda n, _: n < 2, body, (0, x))[1], y)

    with control_flow(1):
        Trial(build, records(7)).check()


def mean_squares(z, y):
    return tf.reduce_mean(tf.square(z - y))


@pytest.mark.parametrize("fused", [True, False])
def test_batch_norm_can_take_each_workers_own_rows(fused):
    def build(images, y):
        net = images
        for channels in 3, 4:
            net = slim.conv2d(net, channels, 3, weights_initializer=None, activation_fn=tf.tanh)
            net = slim.batch_norm(net, scale=True, decay=0.5, fused=fused)
        return mean_squares(tf.reduce_max(net, [1, 2]), y)

    trial = Trial(seeded(build), [IMAGES, Y], sync_batch_norm=False)
    assert trial.awaited == []
    alone = [trial.in_one_process(slice(rank, None, 3)) for rank in range(3)]
    by_rows = [np.average(parts, 0, [3, 2, 2]) for parts in zip(*alone, strict=True)]
    assert_close(trial.totals(7, 3), by_rows)


def test_own_statistics_under_a_loss_that_mixes_records():
    def head(z, y):
        return tf.reduce_mean(tf.square(tf.cumsum(z) - y))

    def layer(x):
        return slim.batch_norm(x @ weight("w", 4, 4), scale=True, fused=False, scope="norm")

    def in_groups(x, y):
        w, gamma = weight("w", 4, 4), tf.Variable(tf.ones(4))
        beta, rows = tf.Variable(tf.zeros(4)), [np.arange(rank, 7, 3) for rank in range(3)]
        parts = [tf.gather(x @ w, own) for own in rows]
        parts = [
            tf.nn.batch_normalization(z, *tf.nn.moments(z, 0), beta, gamma, 1e-3) for z in parts
        ]
        return head(tf.dynamic_stitch(rows, parts), y)

    trial = Trial(lambda x, y: head(layer(x), y), records(7), sync_batch_norm=False)
    assert_close(trial.totals(7, 3)[:4], Trial(in_groups, records(7)).in_one_process(7))


def gram(x):
    return tf.matmul(x, x, transpose_a=True) + tf.eye(2)


LAYERS = {
    "lanczos": lambda x: tf.compat.v2.image.resize(x, [5, 5], "lanczos3"),
    "quantized": lambda x: tf.fake_quant_with_min_max_vars(x, weight("low", 1)[0] - 1, 1.0),
    "spectrum": lambda x: tf.abs(tf.signal.rfft2d(x[..., 0])),
    "short spectra": lambda x: tf.abs(tf.signal.stft(x[:, 0, :, 0], 4, 2)),
    "matrices": lambda x: (
        tf.linalg.diag_part(tf.linalg.cholesky(gram(x))) + tf.linalg.inv(gram(x))[..., 0]
    ),
    "rolled columns": lambda x: tf.gather(tf.roll(x, 1, 1), [0, 3, 3], axis=1),
    "fixed mask": lambda x: tf.boolean_mask(x, np.arange(8) % 3 == 0, axis=1),
    "decay": lambda x: tf.nn.l2_loss(x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_less_usual_layer_needs_no_collective(name):
    trial = Trial(lambda x: tf.reduce_mean(LAYERS[name](x * weight("w", 2))), [IMAGES])
    assert trial.check().partition.collectives == []


def test_keras_synchronized_moments_stay_those_of_the_whole_batch():
    def build(x, y):
        z = x @ weight("w", 4, 4)
        moments = keras.ops.moments(z, [0], synchronized=True)
        for value in moments:
            moving = tf.Variable(tf.zeros(4), trainable=False)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, moving.assign_add(value))
        return mean_squares(tf.nn.batch_normalization(z, *moments, None, None, 1e-3), y)

    Trial(build, records(7), sync_batch_norm=False).check()
