"""Each worker updates a shard of the weights, and the result is that of one process."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfspark
from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import (
    assert_same,
    classification,
    cross_entropy,
    in_one_process,
    in_order,
    weight,
)
from tests.partitioner.threads import ThreadCommunicator
from tests.worker.team import Job, train_graph, train_keras
from tfspark import SGD, Adam, TrainingError, ZooOptimizer
from tfspark.compiler.passes import elementwise_updates
from tfspark.optim.clipping import Clipping
from tfspark.worker.replica import Replica

ARRAYS = classification(17)  # the last batch has one record, so two workers have none
JOB, BATCHES = Job.of(ARRAYS), in_order(17, 8)
SHAPES = {"first": (4, 37), "second": (37, 61), "third": (61, 3)}  # 2,588 numbers: three pages
ELEMENTS = 2588 + 3


@pytest.fixture(autouse=True)
def small_weights_are_sharded(monkeypatch):
    monkeypatch.setattr(elementwise_updates, "_LEAST_EACH", 100)
    monkeypatch.setattr(elementwise_updates, "_LEAST_TOTAL", 100)


@pytest.fixture(params=["one host", "several hosts"])
def hosts(request, monkeypatch):
    monkeypatch.setattr(ThreadCommunicator, "is_one_host", request.param == "one host")


def mlp(features, labels, dtype=np.float32, **options):
    hidden = tf.cast(features, dtype)
    for name, shape in SHAPES.items():
        hidden = tf.tanh(hidden) @ weight(name, *shape, dtype=dtype, **options) / 4
    return cross_entropy(labels, hidden + weight("bias", 3, dtype=dtype))


def on_workers(model, method=None, job=JOB, minimize=None):
    """Returns the variables, and the names of the sharded weights."""
    found, step = train_graph(lambda inputs: model(*inputs.inputs), job, method, minimize)
    return found, step.sharded


@pytest.mark.parametrize(
    "method",
    [
        Adam(0.01, epsilon=1e-4),
        tfspark.AdamW(0.01, epsilon=1e-4, weightdecay=0.1),
        tfspark.Adamax(0.01, epsilon=1e-4),
        tfspark.Adagrad(0.01, weightdecay=0.1),
        tfspark.Adadelta(),
        tfspark.RMSprop(0.01, epsilon=1e-4),
        tfspark.Ftrl(0.1, l1_regularization_strength=1e-3),
        SGD(0.1),
        SGD(0.1, momentum=0.9, learningrates=np.linspace(0, 2, ELEMENTS)),
    ],
    ids=lambda method: type(method).__name__,
)
def test_every_optim_method(method):
    found, sharded = on_workers(mlp, method)
    assert sharded == set(SHAPES)
    assert_same(found, on_workers(mlp, method, JOB._replace(workers=1))[0])


@pytest.mark.parametrize(
    ("workers", "options"),
    [(2, {}), (5, {}), (3, {"use_resource": False}), (3, {"dtype": np.float64})],
)
def test_a_train_op(hosts, workers, options):
    def model(*inputs):
        return mlp(*inputs, **options)

    def adam():
        return tf.train.AdamOptimizer(0.01, epsilon=1e-4)

    job = JOB._replace(workers=workers)
    found, sharded = on_workers(model, None, job, lambda loss: ZooOptimizer(adam()).minimize(loss))
    assert sharded == set(SHAPES)
    assert_same(found, in_one_process(model, ARRAYS, BATCHES, lambda loss: adam().minimize(loss)))


def test_a_loss_that_mixes_records():
    def model(*inputs):
        return tf.sqrt(mlp(*inputs))

    found, sharded = on_workers(model, SGD(0.1))
    assert sharded == set(SHAPES)
    minimize = tf.train.GradientDescentOptimizer(0.1).minimize
    assert_same(found, in_one_process(model, ARRAYS, BATCHES, minimize))


@pytest.mark.parametrize("clipping", [Clipping(norm=0.05), Clipping((0.001, 0.002), 0.05)])
def test_clipping_sees_the_whole_gradient(hosts, clipping):
    def minimize(loss):
        weights = tf.trainable_variables()
        gradients = tf.gradients(loss, weights)
        if clipping.bounds:
            gradients = [tf.clip_by_value(each, *clipping.bounds) for each in gradients]
        pairs = zip(tf.clip_by_global_norm(gradients, clipping.norm)[0], weights, strict=True)
        return tf.train.GradientDescentOptimizer(1.0).apply_gradients(pairs)

    found, _ = on_workers(mlp, SGD(1.0), JOB._replace(clipping=clipping))
    assert_same(found, in_one_process(mlp, ARRAYS, BATCHES, minimize))


def test_a_gradient_that_is_infinite_in_one_shard_stops_every_worker(hosts):
    def model(*inputs):
        loss, last = mlp(*inputs), tf.trainable_variables()[2][-1, -1]
        return loss + tf.sqrt(last - tf.stop_gradient(last))

    with pytest.raises(TrainingError, match="a gradient is not finite at step 1"):
        on_workers(model, Adam())


def test_a_worker_holds_only_its_share_of_the_state(monkeypatch):
    held, gather = [], Replica.gather_state

    def measure(replica):
        slots = [f"wide/.optimizer/Adam/{slot}" for slot in Adam().initial_state()]
        held.append(sum(each.size for each in replica.read(slots).values()))
        return gather(replica)

    def model(features, labels):
        return cross_entropy(labels, (features @ weight("wide", 4, 2048))[:, :3])

    monkeypatch.setattr(Replica, "gather_state", measure)
    on_workers(model, Adam(), JOB._replace(workers=2))
    assert set(held) == {2 * 4 * 2048 // 2}


class Centred(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient - keras.ops.mean(gradient), variable, learning_rate)


@pytest.mark.parametrize(
    ("name", "options", "sharded"),
    [
        ("Adam", {"epsilon": 1e-3, "use_ema": True}, 2),
        ("AdamW", {"epsilon": 1e-3, "amsgrad": True, "clipvalue": 0.01}, 2),
        ("Nadam", {"epsilon": 1e-3}, 2),
        ("RMSprop", {"momentum": 0.5, "centered": True, "epsilon": 1e-4}, 2),
        ("SGD", {"momentum": 0.9, "nesterov": True}, 2),
        ("Adagrad", {}, 2),
        ("Lamb", {"epsilon": 1e-3}, 0),
        ("Adafactor", {}, 0),
        ("SGD", {"clipnorm": 0.01}, 0),
        ("SGD", {"global_clipnorm": 0.01}, 0),
        ("SGD", {"gradient_accumulation_steps": 2}, 0),
        ("Centred", {}, 0),
    ],
)
def test_a_keras_optimizer_is_sharded_only_if_it_is_elementwise(name, options, sharded):
    def make():
        dense = keras.layers.Dense
        constrained = dense(37, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.3))
        model = keras.Sequential([keras.Input((4,)), constrained, dense(61, "tanh"), dense(3)])
        kind = Centred if name == "Centred" else getattr(keras.optimizers, name)
        rate = keras.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(kind(rate, **options), loss)
        return model

    ours, theirs = twins(make)
    assert len(train_keras(ours, JOB).sharded) == sharded
    for rows in BATCHES:
        theirs.train_on_batch(*(array[rows] for array in ARRAYS))
    assert_same_variables(ours.weights, theirs.weights, 5e-6)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables, 5e-6)


def test_an_average_that_the_forward_pass_reads_stays_whole():
    def model(*inputs):
        loss, second = mlp(*inputs), tf.trainable_variables()[1]
        average = weight("average", *SHAPES["second"], trainable=False)
        return loss + tf.reduce_mean(tf.square(second - average))

    def minimize(loss, wrap=lambda optimizer: optimizer):
        _, second, _, _, average = tf.global_variables()
        step = wrap(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)
        with tf.control_dependencies([step]):
            return average.assign((average.read_value() + second.read_value()) / 2)

    found, sharded = on_workers(model, minimize=lambda loss: minimize(loss, ZooOptimizer))
    assert sharded == {"first", "third"}
    assert_same(found, in_one_process(model, ARRAYS, BATCHES, minimize))
