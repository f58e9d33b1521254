"""Constraints under tfspark's optim methods, on several workers and in Keras models."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests import harness
from tests.frontends.keras.twins import assert_same_variables, locally, on_spark, twins
from tests.harness import assert_same, classification, cross_entropy, in_order, logits_of
from tfspark import SGD, Adam

pytestmark = pytest.mark.usefixtures("without_spark")

ARRAYS = classification(40)


def test_a_constraint_takes_the_training_value_of_a_placeholder():
    def model(x, y, bound=0.3):
        return cross_entropy(y, logits_of(x, constraint=lambda w: tf.clip_by_norm(w, bound)))

    fed = {}

    def with_placeholder(x, y):
        bound = tf.placeholder(tf.float32, [])
        fed[bound] = 0.3, 9.0
        return model(x, y, bound)

    dataset = harness.in_memory(ARRAYS, 16)
    found = harness.on_spark(with_placeholder, dataset, 2, tensor_with_value=fed)
    assert_same(found, harness.in_one_process(model, ARRAYS, in_order(40, 16)))


def constrained_model(package, optimizer):
    layers, constraints = package.layers, package.constraints
    mask = package.Variable(np.float32([1, 0, 1]), trainable=False) if package is keras else 1.0

    class Masked(constraints.Constraint):
        def __call__(self, w):
            return w * mask * np.linspace(0.9, 1, 150, dtype=np.float32).reshape(50, 3)

    frozen = layers.Dense(50, kernel_constraint=constraints.NonNeg(), trainable=False)
    model = package.Sequential(
        [
            package.Input((2,), dtype="int32"),
            layers.Embedding(20_000, 4, embeddings_constraint=constraints.UnitNorm(axis=1)),
            layers.Flatten(),
            layers.Dense(5, "tanh", kernel_constraint=constraints.MaxNorm(0.5)),
            frozen,
            layers.Dense(3, "softmax", kernel_constraint=Masked(), bias_constraint="non_neg"),
        ]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize(
    ("package", "method", "make_theirs"),
    [
        (keras, Adam(0.05, epsilon=1e-7), lambda: keras.optimizers.Adam(0.05)),
        (tf_keras, SGD(0.5), lambda: tf_keras.optimizers.SGD(0.5)),
    ],
    ids=["keras", "tf_keras"],
)
def test_keras_constraints_match_fit(package, method, make_theirs):
    ids = np.random.default_rng(0).permutation(80).reshape(40, 2).astype(np.int32)
    ours, theirs = twins(lambda: constrained_model(package, make_theirs()), package)
    on_spark(ours, (ids, ARRAYS[1]), optimizer=method)
    locally(theirs, (ids, ARRAYS[1]))
    assert_same_variables(ours.weights, theirs.weights)


def test_constraints_of_tf_keras_in_graph_mode(graph):
    def make():
        dense = tf_keras.layers.Dense(3, "softmax", kernel_constraint="non_neg", input_shape=(4,))
        model = tf_keras.Sequential([dense])
        model.compile(tf_keras.optimizers.legacy.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    ours, theirs = make(), make()
    theirs.set_weights(ours.get_weights())
    on_spark(ours, ARRAYS, optimizer=SGD(0.5))
    locally(theirs, ARRAYS)
    assert_same(dict(enumerate(ours.get_weights())), dict(enumerate(theirs.get_weights())))
