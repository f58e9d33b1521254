"""Changes to a Keras model between ``from_keras`` and ``optimize``, and unadapted layers."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

from tests.frontends.keras.twins import BATCH, assert_same_variables, locally, mlp, twins
from tests.harness import assert_short, classification
from tfspark import MaxEpoch, TFDataset, TFOptimizer, TFPredictor, TFSparkWarning, TrainingError
from tfspark.train.optimizer import run_of

pytestmark = pytest.mark.usefixtures("without_spark")
X, Y = classification(32)
X = X * 5 + 20
WORDS = np.array(list("abca" * 8), object)


def optimizer_of(model, arrays=(X, Y)):
    dataset = TFDataset.from_ndarrays(arrays, BATCH, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, progress=False)


def compiled(package, *body):
    model = package.Sequential([*body, package.layers.Dense(3, "softmax")])
    model.compile(package.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


def normalised(package=keras):
    return compiled(package, package.Input((4,)), package.layers.Normalization(name="scale"))


def looked_up():
    lookup = layers.StringLookup(max_tokens=5)
    return compiled(keras, keras.Input((), dtype="string"), lookup, layers.Embedding(5, 2))


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
def test_adapt_and_compile_take_effect_and_the_counters_go_on(tmp_path):
    ours, theirs = twins(normalised)
    optimizer = optimizer_of(ours)
    for model in (ours, theirs):
        model.layers[0].adapt(X)
    optimizer.optimize(MaxEpoch(1))
    locally(theirs, (X, Y), epochs=1)
    assert_same_variables(ours.weights, theirs.weights)

    for model in (ours, theirs):
        model.layers[0].adapt(X[:8])
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", None, ["acc"])
    (epoch,) = optimizer.optimize(MaxEpoch(2)).epochs
    assert epoch["acc"] == pytest.approx(locally(theirs, (X, Y), epochs=1)["acc"][0])
    assert_same_variables(ours.weights, theirs.weights)

    ours.layers[0].adapt(X[8:])
    optimizer.export_saved_model(tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    (found,) = loaded.signatures["serving_default"](tf.constant(X)).values()
    np.testing.assert_allclose(found, ours(X), atol=1e-5)


def test_a_lookup_layer_is_refused_until_it_is_adapted():
    ours, theirs = twins(looked_up)
    optimizer = optimizer_of(ours, (WORDS, Y))
    for call in (optimizer.optimize, lambda: TFPredictor.from_keras(ours).predict(WORDS)):
        with pytest.raises(TrainingError, match=r"never adapted.*dataset\.adapt\(") as error:
            call()
        assert_short(error)
    for model in (ours, theirs):
        model.layers[0].adapt(WORDS)
    optimizer.optimize()
    locally(theirs, (tf.constant(WORDS), Y), epochs=1)
    assert_same_variables(ours.trainable_weights, theirs.trainable_weights)


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_normalization_that_was_never_adapted_gets_a_warning(package):
    model = normalised(package)
    optimizer, predictor = optimizer_of(model), TFPredictor.from_keras(model)
    for call in (lambda: optimizer.optimize(MaxEpoch(0)), lambda: predictor.predict(X)):
        with pytest.warns(TFSparkWarning, match="'scale' was never adapted") as caught:
            call()
        assert caught[0].filename == __file__


def set_rate(model):
    model.layers[1].rate = 0.25


def freeze(model):
    model.layers[0].trainable = False


def set_momentum(model):
    model.optimizer.beta_1 = 0.5


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_the_model_is_built_again_only_when_it_has_changed(package):
    own = package.layers
    model = compiled(package, package.Input((4,)), own.Dense(2), own.Dropout(0.5))
    optimizer = optimizer_of(model)
    trainer = run_of(optimizer).trainer
    model.set_weights([2 * each for each in model.get_weights()])
    model.optimizer.learning_rate = 0.01
    optimizer.optimize(MaxEpoch(0))
    assert run_of(optimizer).trainer is trainer
    for change in (set_rate, freeze, set_momentum):
        change(model)
        if package is tf_keras and change is freeze:
            with pytest.raises(TrainingError, match=r"trainable flag of 'dense.*compile the model"):
                optimizer.optimize(MaxEpoch(0))
            model.compile(model.optimizer, model.loss)
        optimizer.optimize(MaxEpoch(0))
        assert run_of(optimizer).trainer is not trainer, change
        trainer = run_of(optimizer).trainer


def test_an_unchanged_graph_mode_model_is_not_built_again():
    with tf.Graph().as_default():
        optimizer = optimizer_of(mlp("sgd", tf_keras, metrics=["accuracy"]))
        trainer = run_of(optimizer).trainer
        optimizer.optimize(MaxEpoch(0))
    assert run_of(optimizer).trainer is trainer


def test_a_model_in_a_graph_of_its_own_leaves_the_process_in_eager_mode():
    with tf.Graph().as_default():
        history = optimizer_of(mlp("sgd", tf_keras, metrics=["accuracy"])).optimize(MaxEpoch(1))
    assert "accuracy" in history.epochs[0]
    assert tf.executing_eagerly()
    assert "tfspark.compat" not in sys.modules
