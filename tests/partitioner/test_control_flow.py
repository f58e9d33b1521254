"""Loops, branches and calls that keep records apart stay split, with their gradients."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tf_keras.src.layers.rnn import legacy_cell_wrappers as wrappers
from tf_keras.src.layers.rnn import legacy_cells as cells

from tests.harness import weight
from tests.partitioner.random_losses import HEADS, records
from tests.partitioner.threads import Trial, control_flow, seeded
from tests.worker.team import Job, train_graph
from tfspark import SGD

SEQUENCES = np.random.default_rng(0).normal(size=(7, 5, 3)).astype(np.float32)
LENGTHS = np.array([3, 1, 1, 5, 2, 2, 4], np.int32)
Y = records(7)[1]
VERSIONS = pytest.mark.parametrize("version", [1, 2])


def stacked(x, lengths):
    cell = cells.MultiRNNCell([cells.BasicLSTMCell(3), cells.GRUCell(4)])
    return tf.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)[1][1]


def both_ways(x, lengths):
    pair = cells.GRUCell(2), cells.BasicRNNCell(2)
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(*pair, x, lengths, dtype=tf.float32)
    return tf.reduce_mean(tf.concat(outputs, 2), 1)


RECURRENT = {
    "last output": lambda x, _: tf.nn.dynamic_rnn(cells.GRUCell(4), x, dtype=tf.float32)[0][:, -1],
    "stacked": stacked,
    "both ways": both_ways,
}


@VERSIONS
@pytest.mark.parametrize(
    ("name", "head", "open_axes"),
    [("last output", "rmse", [1]), ("stacked", "in-batch softmax", []), ("both ways", "mean", [1])],
)
def test_a_recurrent_network(version, name, head, open_axes):
    build = seeded(lambda x, lengths, y: HEADS[head](RECURRENT[name](x, lengths), y))
    with control_flow(version):
        trial = Trial(build, [SEQUENCES, LENGTHS, Y], open_axes=open_axes).check()
    assert trial.partition.repeated == 0
    assert all(len(shape) < 3 for shape in trial.gathered)


@VERSIONS
def test_dropout_inside_a_recurrent_cell_is_the_same_on_any_number_of_workers(version):
    def build(x, y):
        cell = wrappers.DropoutWrapper(cells.GRUCell(4), 0.7, 0.7)
        return HEADS["mean"](tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[1], y)

    with control_flow(version):
        trial = Trial(seeded(build), [SEQUENCES, Y])
    assert trial.partition.collectives == []
    for found, expected in zip(trial.totals(7, 3), trial.totals(7, 1), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def repeat(step, *state):
    body = lambda turn, *state: (turn + 1, *step(turn, *state))  # noqa: E731
    return tf.while_loop(lambda turn, *_: turn < 3, body, (0, *state))[1:]


def summed_in_a_loop(x, y, w):
    def step(turn, z, loss):
        z = tf.tanh(z @ w)
        return z, loss + tf.reduce_mean(tf.square(z - y))

    return repeat(step, x, 0.0)[1]


def with_noise(turn, z, w):
    return [tf.tanh(z @ w) + tf.random.stateless_normal(tf.shape(z), [turn, 1])]


def by_weight(w, first, second):
    return tf.cond(w[0, 0] * w[0, 0] > 0, first, second)


def call(function):
    return tf.function(function, autograph=False)


mean = HEADS["mean"]
KEEP_APART = {
    "mean in a loop": summed_in_a_loop,
    "noise in a loop": lambda x, y, w: mean(repeat(lambda n, z: with_noise(n, z, w), x)[0], y),
    "nested loops": lambda x, y, w: mean(
        repeat(lambda _, z: repeat(lambda n, z: with_noise(n, z, w), z), x)[0], y
    ),
    "branch": lambda x, y, w: mean(by_weight(w, lambda: tf.tanh(x @ w), lambda: x + y), y),
    "mean in a branch": lambda x, y, w: by_weight(w, lambda: mean(x @ w, y), lambda: mean(x, y)),
    "branch in a loop": lambda x, y, w: mean(
        repeat(lambda n, z: [tf.cond(n > 0, lambda: tf.tanh(z @ w), lambda: z * y)], x)[0], y
    ),
    "map over steps": lambda x, y, w: mean(
        tf.reduce_sum(tf.map_fn(lambda z: tf.tanh(z @ w), tf.stack([x, y])), 0), y
    ),
    "nested calls": lambda x, y, w: call(lambda z: mean(call(lambda a: a @ w)(z), y))(x),
}


@VERSIONS
@pytest.mark.parametrize("name", KEEP_APART)
def test_control_flow_that_keeps_records_apart_needs_no_collective(version, name):
    def build(x, y):
        return KEEP_APART[name](x @ weight("in", 4, 4), y, weight("w", 4, 4) + 0)

    with control_flow(version):
        assert Trial(build, records(7)).check().partition.collectives == []


def with_own_loop(row, w):
    _, row = tf.while_loop(
        lambda n, _: n < 2 * row[0], lambda n, z: (n + 1, tf.tanh(z * w[0])), (0.0, row)
    )
    return tf.cond(row[1] > 0, lambda: tf.nn.softmax(row), lambda: row / tf.norm(row))


def centred(x):
    return tf.map_fn(lambda row: row - tf.reduce_mean(x, 0), x)


@pytest.mark.parametrize(
    "mapped",
    [
        lambda x, y, w: tf.map_fn(lambda row: with_own_loop(row, w), x),
        lambda x, y, w: tf.map_fn(lambda pair: pair[0] * pair[1] * w[1], (x, y), tf.float32),
    ],
)
def test_a_map_over_the_records_needs_no_collective(mapped):
    def build(x, y):
        return mean(mapped(x @ weight("in", 4, 4), y, weight("w", 4, 4)), y)

    assert Trial(build, records(7)).check((7, 3), (2, 3)).partition.collectives == []


def test_a_map_over_the_records_draws_other_numbers_on_each_worker():
    def build(x):
        return tf.reduce_sum(tf.map_fn(lambda row: row * tf.random.normal([]), x) * weight("w", 1))

    trial = Trial(build, [np.ones((6, 1), np.float32)])
    assert trial.partition.collectives == []
    assert len({loss for loss, _ in trial.by_worker(6, 3)}) == 3


def by_position(x, w):
    def step(n, rows):
        return n + 1, rows.write(n, x[0] * tf.cast(n, tf.float32) * w[0])

    count = tf.shape(x)[0]
    return tf.while_loop(lambda n, _: n < count, step, (0, tf.TensorArray(x.dtype, count)))[
        1
    ].stack()


MIX = {
    "branch for a short batch": lambda x, y, w: tf.cond(
        tf.shape(x)[0] < 8, lambda: mean(tf.cumsum(x @ w), y), lambda: mean(x @ w, y)
    ),
    "map that sees the batch": lambda x, y, w: mean(centred(x @ w), y),
    "position in a loop": lambda x, y, w: mean(by_position(x, w), y),
    "centred in a loop": lambda x, y, w: mean(
        repeat(lambda _, z: [tf.tanh(z @ w) - tf.reduce_mean(z, 0)], x)[0], y
    ),
    "until all are small": lambda x, y, w: mean(
        tf.while_loop(lambda z: tf.reduce_max(z) > 0.3, lambda z: z * 0.7, [x]), y
    ),
    "scan over records": lambda x, y, w: mean(tf.scan(lambda a, b: tf.tanh(a * w[0] + b), x), y),
    "sum from one": lambda x, y, w: repeat(lambda _, s: [s + mean(x @ w, y)], 1.0)[0],
    "growing product": lambda x, y, w: repeat(lambda _, s: [(s + 1) * mean(x @ w, y)], 0.0)[0],
}


@VERSIONS
@pytest.mark.parametrize("name", MIX)
def test_control_flow_that_mixes_records(version, name):
    with control_flow(version):
        Trial(
            lambda x, y: MIX[name](x @ weight("in", 4, 4), y, weight("w", 4, 4) + 0), records(7)
        ).check()


def test_a_call_may_hold_a_collective():
    def build(x, y):
        w = weight("w", 4, 4)
        return call(lambda z: HEADS["rmse"](z @ w - tf.reduce_mean(z @ w, 0), y))(x)

    assert Trial(build, records(7)).check().gathered == []


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_graph_with_a_call_trains_split_and_with_the_gradient_of_one_process(is_in_loop):
    def loss_of(x, y):
        w = weight("w", 4, 4)
        layer = call(lambda z: clipped_gradient(tf.where_v2(y > 0, z @ w, z), 0.01))
        return mean(repeat(lambda _, z: [layer(z)], x)[0] if is_in_loop else layer(x), y)

    job = Job.of(arrays := records(8), epochs=1)
    found, plan = train_graph(lambda fed: loss_of(*fed.inputs), job, SGD(0.5))
    assert not plan.step.gathers_rows
    with tf.Graph().as_default(), tf.Session() as session:
        step = tf.train.GradientDescentOptimizer(0.5).minimize(loss_of(*map(tf.constant, arrays)))
        session.run(tf.global_variables_initializer())
        session.run(step)
        np.testing.assert_allclose(found["w"], session.run(tf.global_variables()[0]), atol=1e-6)


def clipped_gradient(x, most):
    return tf.custom_gradient(lambda x: (x + 0, lambda dy: tf.clip_by_value(dy, -most, most)))(x)
