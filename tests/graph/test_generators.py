"""``tf.random.Generator``, whose state is a variable."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests.frontends.keras.twins import assert_same_variables, locally, on_spark, twins
from tests.harness import classification, optimizer_of, values
from tfspark import SGD, MaxEpoch, TFDataset

pytestmark = pytest.mark.usefixtures("sc")


def trained(noise):
    """Each of two workers has one record, and ``drawn`` gathers that record's noise."""

    def noisy(x):
        drawn = tf.get_variable("drawn", initializer=tf.zeros([2]))
        return -2 * tf.reduce_mean(x @ drawn[:, None] * noise(tf.random.Generator.from_seed(7), x))

    dataset = TFDataset.from_ndarrays((np.eye(2, dtype="f4"),), 2, shuffle=False)
    optimizer = optimizer_of(noisy, dataset, SGD(1.0), num_workers=2)
    optimizer.optimize(MaxEpoch(1))
    optimizer.optimize(MaxEpoch(2))
    return values(optimizer.sess), tf.random.Generator.from_seed(7)


def test_a_draw_for_each_record_is_that_of_one_process():
    found, generator = trained(lambda generator, x: generator.normal([tf.shape(x)[0], 1]))
    expected = generator.normal([2]) + generator.normal([2])
    np.testing.assert_allclose(found["drawn"], expected, atol=1e-5)
    np.testing.assert_array_equal(found["random_generator/StateVar"], generator.state)


def test_one_draw_for_the_whole_batch_is_that_of_one_process():
    found, generator = trained(lambda generator, x: generator.normal([]))
    expected = float(generator.normal([]) + generator.normal([]))
    np.testing.assert_allclose(found["drawn"], [expected] * 2, atol=1e-5)
    np.testing.assert_array_equal(found["random_generator/StateVar"], generator.state)


def test_an_augmentation_layer_of_tf_keras_trains_as_in_fit():
    def make():
        layers = tf_keras.layers
        body = [layers.Reshape((2, 2, 1)), layers.RandomRotation(0.3, seed=3), layers.Flatten()]
        model = tf_keras.Sequential([tf_keras.Input((4,)), *body, layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    (ours, theirs), data = twins(make, tf_keras), classification(32)
    on_spark(ours, data, workers=1)
    locally(theirs, data)
    assert_same_variables(ours.weights, theirs.weights)
