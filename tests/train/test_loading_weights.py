"""Training that starts from saved weights, with optimizer state that is new in whole or in part."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.frontends.keras.twins import BATCH, assert_same_variables, locally, mlp, twins
from tests.harness import (
    assert_same,
    classification,
    classifier,
    cross_entropy,
    dataset_of,
    in_one_process,
    in_order,
    logits_of,
    optimizer_of,
    values,
)
from tfspark import (
    SGD,
    Adam,
    Adamax,
    EarlyStopping,
    KerasModel,
    MaxEpoch,
    MaxIteration,
    SeveralIteration,
    TFSparkWarning,
    TriggerOr,
)
from tfspark.graph.variable_store import SessionStore

ARRAYS = classification(40)
BATCHES = in_order(40, 16, 5)
VERSION_1 = Path(__file__).parent / "checkpoint-v1"  # eight steps of Adam(0.01)


@pytest.fixture(scope="module")
def dataset(sc):
    return dataset_of(sc, ARRAYS, 16)


def after_eight_steps_of_adam(steps, later):
    """The run that wrote ``VERSION_1``, and then the train op ``later(loss, adam)``."""
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = [tf.placeholder(array.dtype, [None, *array.shape[1:]]) for array in ARRAYS]
        loss = classifier(*inputs)
        weights = {variable.op.name: variable for variable in tf.global_variables()}
        adam = tf.train.AdamOptimizer(0.01)
        ops = [adam.minimize(loss)] * 8 + [later(loss, adam)] * (steps - 8)
        session.run(tf.global_variables_initializer())
        for op, rows in zip(ops, BATCHES, strict=False):
            session.run(op, {t: array[rows] for t, array in zip(inputs, ARRAYS, strict=True)})
        return session.run(weights)


def test_new_state_counts_from_one_while_old_state_goes_on(dataset, tmp_path):
    class FreshAdam(Adam):
        """State is saved under its method's name, so the checkpoint has none for this one."""

    def optimizer():
        methods = {"body/": Adam(0.01), "head/": FreshAdam(0.01)}
        return optimizer_of(classifier, dataset, methods, model_dir=tmp_path)

    def later(loss, adam):
        pairs = adam.compute_gradients(loss)
        with tf.control_dependencies([gradient for gradient, _ in pairs]):
            fresh = tf.train.AdamOptimizer(0.01).apply_gradients(pairs[2:])
            return adam.apply_gradients(pairs[:2]), fresh

    first, second = optimizer(), optimizer()
    with pytest.warns(TFSparkWarning, match="starts afresh"):
        first.load_checkpoint(VERSION_1)
    first.optimize(MaxIteration(10), SeveralIteration(2))
    assert_same(values(first.sess), after_eight_steps_of_adam(10, later))
    second.load_checkpoint(tmp_path)
    second.optimize(MaxIteration(13))
    assert_same(values(second.sess), after_eight_steps_of_adam(13, later))


@pytest.mark.filterwarnings("ignore:the checkpoint was made with another optim method")
def test_the_first_step_of_new_momentum_and_of_new_adamax(dataset):
    def later(loss, adam):
        """Momentum starts at the gradient, and Adamax's first step is its rate times a sign."""
        pairs = adam.compute_gradients(loss)
        changes = [(v, g if "body" in v.name else tf.sign(g)) for g, v in pairs]
        with tf.control_dependencies([change for _, change in changes]):
            return [variable.assign_sub(0.1 * change) for variable, change in changes]

    methods = {"body/": SGD(0.1, momentum=0.9), "head/": Adamax(0.1)}
    optimizer = optimizer_of(classifier, dataset, methods)
    optimizer.load_checkpoint(VERSION_1)
    optimizer.optimize(MaxIteration(9))
    assert_same(values(optimizer.sess), after_eight_steps_of_adam(9, later))


def test_a_layer_that_is_unfrozen_between_fits_gets_a_new_adam(sc):
    ours, theirs = twins(mlp)
    wrapped = KerasModel(ours, optimizer=Adam(0.05, epsilon=1e-7))
    for model in (ours, theirs):
        model.layers[0].trainable = False
    wrapped.fit(*ARRAYS, BATCH, distributed=True, shuffle=False, verbose=0)
    theirs.compile(keras.optimizers.Adam(0.05), theirs.loss)
    locally(theirs, ARRAYS, epochs=1)
    for model in (ours, theirs):
        model.layers[0].trainable, model.layers[1].trainable = True, False
    wrapped.fit(*ARRAYS, BATCH, distributed=True, shuffle=False, verbose=0)
    theirs.compile(keras.optimizers.Adam(0.05), theirs.loss)
    locally(theirs, ARRAYS, epochs=1)
    assert_same_variables(ours.weights, theirs.weights)


def test_a_checkpoint_need_not_have_a_variable_that_only_a_constraint_reads(dataset):
    def bounded(x, y):
        bound = tf.get_variable("bound", initializer=0.25, trainable=False)
        return cross_entropy(y, logits_of(x, constraint=lambda w: tf.minimum(w, bound)))

    optimizer = optimizer_of(bounded, dataset, Adam(0.01))
    optimizer.load_checkpoint(VERSION_1)
    optimizer.optimize(MaxIteration(9))
    expected = after_eight_steps_of_adam(9, lambda loss, adam: adam.minimize(loss))
    expected = {name: np.minimum(value, 0.25) for name, value in expected.items()}
    assert_same(values(optimizer.sess), {"bound": 0.25, **expected})


def test_early_stopping_counts_anew_after_a_checkpoint_without_best_weights(dataset):
    """As a new Keras callback does. The run's best epoch was one before the checkpoint."""
    optimizer = optimizer_of(classifier, dataset, SGD(30.0))
    optimizer.load_checkpoint(VERSION_1)
    end = TriggerOr(MaxEpoch(6), EarlyStopping("loss", 9, restore_best_weights=True))
    losses = [epoch["loss"] for epoch in optimizer.optimize(end).epochs]
    plain = optimizer_of(classifier, dataset, SGD(30.0))
    plain.load_checkpoint(VERSION_1)
    plain.optimize(MaxEpoch(3 + int(np.argmin(losses))))
    assert np.argmin(losses) < 3
    assert_same(values(optimizer.sess), values(plain.sess), 0)


def by_init_from_checkpoint(path):
    tf.train.init_from_checkpoint(path, {"body/": "body/"})


def by_warm_start(path):
    tf.train.warm_start(path, "body")


def test_init_from_checkpoint_on_reference_variables(dataset):
    def model(x, y):
        loss = cross_entropy(y, logits_of(x, use_resource=False))
        by_init_from_checkpoint(str(VERSION_1))
        return loss

    optimizer = optimizer_of(model, dataset)
    optimizer.optimize(MaxEpoch(2))
    assert_same(values(optimizer.sess), in_one_process(model, ARRAYS, in_order(40, 16)))


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("partitioner", [None, tf.fixed_size_partitioner(2)])
@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("start", [by_init_from_checkpoint, by_warm_start])
def test_every_warm_started_variable_takes_new_values(start, use_resource, partitioner, imported):
    with tf.Graph().as_default() as graph:
        tf.get_variable("body/w", [4, 5], use_resource=use_resource, partitioner=partitioner)
        start(str(VERSION_1))
        meta_graph = tf.train.export_meta_graph()
    with (tf.Graph() if imported else graph).as_default(), tf.Session() as session:
        if imported:
            tf.train.import_meta_graph(meta_graph)
        new = {v.op.name: np.full(v.shape, n, "f4") for n, v in enumerate(tf.global_variables())}
        SessionStore(session).write(new)
        assert_same(values(session), new, 0)
