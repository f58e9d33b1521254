"""Steps whose order matters, with sharded updates and overlap, against one process."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests.frontends.keras.custom_models import MODELS, records
from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import (
    assert_same,
    classification,
    cross_entropy,
    in_one_process,
    in_order,
    weight,
)
from tests.worker.team import Job, train_graph, train_keras
from tfspark import TrainingError, ZooOptimizer
from tfspark.compiler.passes import bucket, elementwise_updates

ARRAYS = classification(17)
JOB, BATCHES = Job.of(ARRAYS), in_order(17, 8)
Descent = tf.train.GradientDescentOptimizer


@pytest.fixture(autouse=True)
def every_weight_counts_as_large(monkeypatch):
    monkeypatch.setattr(bucket, "_LEAST_BYTES", 16)
    monkeypatch.setattr(elementwise_updates, "_LEAST_EACH", 2)
    monkeypatch.setattr(elementwise_updates, "_LEAST_TOTAL", 2)


@pytest.mark.parametrize("name", MODELS)
def test_a_keras_step_of_its_own(name):
    make, kind = MODELS[name]
    ours, theirs = twins(make, tf_keras if name.startswith("tf-keras") else keras)
    arrays = records(kind, 18)
    train_keras(ours, Job.of(arrays, workers=2, epochs=1))
    theirs.run_eagerly = True
    batches = tf.compat.v2.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0])
    theirs.fit(batches.batch(8), shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights)


def network(features, labels, **options):
    hidden = tf.tanh(features @ weight("body", 4, 5, **options))
    tf.add_to_collection("inputs", features)
    tf.add_to_collection("inputs", labels)
    return cross_entropy(labels, hidden @ weight("head", 5, 3, **options))


def rate_from_the_loss(loss, wrap):
    return wrap(Descent(0.1 * loss)).minimize(loss)


def one_update_after_another(loss, wrap):
    body, head = tf.trainable_variables()
    features, labels = tf.get_collection("inputs")
    with tf.control_dependencies([wrap(Descent(0.3)).minimize(loss, var_list=[head])]):
        again = cross_entropy(labels, tf.tanh(features @ body.read_value()) @ head.read_value())
        return wrap(tf.train.MomentumOptimizer(0.1, 0.5)).minimize(again, var_list=[body])


def sum_over_the_batch_after_the_update(loss, wrap):
    body, _, seen = tf.global_variables()
    with tf.control_dependencies([wrap(Descent(0.3)).minimize(loss)]):
        hidden = tf.get_collection("inputs")[0] @ body.read_value()
        return seen.assign_add(tf.reduce_mean(hidden, 0))


def update_op_that_reads_the_weights(loss, wrap):
    body, _, seen = tf.global_variables()
    hidden = tf.get_collection("inputs")[0] @ body
    with tf.control_dependencies([seen.assign(tf.reduce_max(hidden, 0) + body[0])]):
        return wrap(Descent(0.3)).minimize(loss)


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize(
    "minimize",
    [
        rate_from_the_loss,
        one_update_after_another,
        sum_over_the_batch_after_the_update,
        update_op_that_reads_the_weights,
    ],
)
def test_a_train_op(minimize, use_resource):
    def model(*inputs):
        loss = network(*inputs, use_resource=use_resource)
        return loss + 0 * weight("seen", 5, trainable=False, use_resource=use_resource)[0]

    found, _ = train_graph(
        lambda fed: model(*fed.inputs), JOB, minimize=lambda loss: minimize(loss, ZooOptimizer)
    )
    expected = in_one_process(model, ARRAYS, BATCHES, lambda loss: minimize(loss, lambda own: own))
    assert_same(found, expected)


def test_a_step_that_is_not_finite_takes_back_what_its_forward_pass_changed():
    class Centred(keras.layers.Layer):
        def build(self, shape):
            self.mean = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

        def call(self, x):
            self.mean.assign((self.mean + tf.reduce_mean(x, 0)) / 2)
            return x - self.mean

    def make():
        model = keras.Sequential([keras.Input((4,)), Centred(), keras.layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.AdamW(weight_decay=1.0), "sparse_categorical_crossentropy")
        return model

    (ours, theirs), x = twins(make), ARRAYS[0].copy()
    x[9] = np.nan
    with pytest.raises(TrainingError, match="at step 2"):
        train_keras(ours, Job.of((x, ARRAYS[1])))
    theirs.train_on_batch(x[:8], ARRAYS[1][:8])
    assert_same_variables(ours.weights, theirs.weights, 1e-6)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables, 1e-6)


def test_an_optimizer_inside_a_branch_of_tensorflow_1_is_refused():
    def minimize(loss):
        return tf.cond(loss > 0, lambda: ZooOptimizer(Descent(0.1)).minimize(loss), tf.no_op)

    tf.disable_control_flow_v2()
    try:
        with pytest.raises(TrainingError, match=r"call the optimizer outside tf\.cond"):
            train_graph(lambda fed: network(*fed.inputs), JOB, minimize=minimize)
    finally:
        tf.enable_control_flow_v2()


@pytest.mark.parametrize("workers", [1, 3])
def test_a_single_record_that_the_model_refuses_counts_once(workers):
    def make(axis):
        def squeezed(x):
            return tf.ensure_shape(tf.squeeze(x[:, None], axis)[:, :3], [None, 3])

        layers = [keras.layers.Dense(4), keras.layers.Lambda(squeezed, (3,))]
        model = keras.Sequential([keras.Input((4,)), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("sgd", loss, metrics=["accuracy"])
        return model

    axes = iter([None, 1])
    ours, theirs = twins(lambda: make(next(axes)))
    plan = train_keras(ours, JOB._replace(workers=workers))
    theirs.fit(*ARRAYS, 8, 2, shuffle=False, verbose=0)
    assert plan.step.min_rows == 2
    assert_same_variables(ours.weights, theirs.weights, 1e-6)
    assert_same_variables(ours.metrics_variables, theirs.metrics_variables)


def test_reads_of_a_scalar_before_and_after_its_write_stay_apart():
    def make_loss(fed):
        tf.Variable(0.5, trainable=False, name="scale", use_resource=True)
        return network(*fed.inputs, use_resource=True)

    def minimize(loss, wrap):
        scale = tf.global_variables()[0]
        before = scale.read_value() * scale.read_value()
        with tf.control_dependencies([before, loss]):
            written = scale.assign(before + 0.1, read_value=False)
        with tf.control_dependencies([written]):
            rate = scale.read_value() * scale.read_value() + before
        return wrap(Descent(rate)).minimize(loss)

    weights, _ = train_graph(make_loss, JOB, minimize=lambda loss: minimize(loss, ZooOptimizer))
    with tf.Graph().as_default():
        inputs = [tf.placeholder(each.dtype, [None, *each.shape[1:]]) for each in ARRAYS]
        step = minimize(make_loss(SimpleNamespace(inputs=inputs)), lambda optimizer: optimizer)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for rows in [slice(0, 8), slice(8, 16), slice(16, 17)] * 2:
                session.run(
                    step, {fed: each[rows] for fed, each in zip(inputs, ARRAYS, strict=True)}
                )
            assert_same(
                weights, session.run({each.op.name: each for each in tf.global_variables()})
            )
