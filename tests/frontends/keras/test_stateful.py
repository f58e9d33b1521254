"""Models in which one batch affects the next."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from pyspark.sql import SparkSession

from tests.frontends.keras.twins import BATCH, assert_trains_as_fit
from tests.harness import assert_short
from tfspark import (
    DataError,
    KerasEstimator,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    TFSparkWarning,
    TrainingError,
)

pytestmark = pytest.mark.usefixtures("without_spark")
RANDOM = np.random.default_rng(0)
X, Y = DATA = tuple(RANDOM.normal(size=(48, *shape)).astype("f4") for shape in [(3, 1), (1,)])


def recurrent(package=keras):
    rnn = package.layers.SimpleRNN(4, stateful=True, name="memory")
    model = package.Sequential([package.Input((3, 1), BATCH), rnn, package.layers.Dense(1)])
    model.compile(package.optimizers.SGD(0.1), "mse")
    return model


class RunningSum(layers.Layer):
    """State that no ``stateful`` attribute announces."""

    def build(self, shape):
        self.total = self.add_weight((), "zeros", trainable=False, name="total")

    def call(self, x):
        self.total.assign_add(keras.ops.mean(x))
        return x + self.total


def running(layer=RunningSum):
    model = keras.Sequential([keras.Input((3, 1)), layer(), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def optimizer_of(model, arrays=DATA, **options):
    return TFOptimizer.from_keras(model, TFDataset.from_ndarrays(arrays, BATCH), **options)


def test_state_carries_through_training_and_validation_on_the_one_worker_that_is_chosen():
    ours, theirs = assert_trains_as_fit(recurrent, DATA, (X[:32], Y[:32]), workers=None)
    np.testing.assert_allclose(ours.layers[0].states[0], theirs.layers[0].states[0], atol=1e-4)


def test_an_export_carries_state_from_call_to_call(tmp_path):
    model = recurrent()
    optimizer_of(model).export_saved_model(tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    serve = loaded.signatures["serving_default"]
    found = [serve(tf.constant(batch))["output_0"] for batch in np.split(X, 3)]
    np.testing.assert_allclose(np.concatenate(found), model.predict(X, BATCH, verbose=0), atol=1e-5)


@pytest.mark.parametrize("make", [recurrent, lambda: recurrent(tf_keras), running])
def test_scoring_and_evaluation_are_refused(make):
    predictor = TFPredictor.from_keras(make())
    for call in (lambda: predictor.predict(X), lambda: predictor.evaluate(DATA)):
        with pytest.raises(TrainingError, match=r"is stateful.*on the driver") as error:
            call()
        assert_short(error)


def test_the_spark_ml_stage_is_refused_before_it_trains(sc, monkeypatch):
    monkeypatch.setattr(TFOptimizer, "optimize", lambda *_: pytest.fail("it trained"))
    rows = list(zip(X.tolist(), Y[:, 0].tolist(), strict=True))
    frame = SparkSession.builder.getOrCreate().createDataFrame(rows, ["features", "label"])
    with pytest.raises(TrainingError, match="is stateful"):
        KerasEstimator(recurrent(), batchSize=BATCH).fit(frame)


def test_several_workers_give_the_same_and_a_short_last_batch_is_refused():
    with pytest.warns(TFSparkWarning, match="one worker trains it"):
        assert_trains_as_fit(lambda: recurrent(tf_keras), DATA, DATA, tf_keras, workers=2)
    with pytest.raises(DataError, match="the last training batch, whose 8 records are fewer"):
        optimizer_of(recurrent(), (X[:40], Y[:40])).optimize()


class Annealed(layers.Layer):
    """Counts its calls in an integer."""

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, x, training=False):
        if training:
            self.calls.assign_add(1)
        return x / keras.ops.cast(1 + self.calls, x.dtype)


class Peak(layers.Layer):
    """Changes its state only outside training."""

    def build(self, shape):
        self.peak = self.add_weight((), "ones", trainable=False)

    def call(self, x, training=False):
        if not training:
            self.peak.assign(0.5 * self.peak + keras.ops.max(x))
        return x / self.peak


class Masked(layers.Layer):
    """Zeroes a part of its kernel in every call, as PixelCNN's convolutions do."""

    decay = 1.0

    def build(self, shape):
        self.kernel = self.add_weight((3, 3), "random_normal")

    def call(self, x):
        self.kernel.assign(self.kernel * np.tri(3, dtype="f4") * self.decay)
        return self.kernel @ x


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
@pytest.mark.parametrize("layer", [RunningSum, Annealed, Peak, Masked])
def test_a_layer_of_ones_own_carries_its_state_on_several_workers(layer):
    # The last batch of each split has one record, so two workers have none.
    assert_trains_as_fit(lambda: running(layer), (X[:33], Y[:33]), (X[15:], Y[15:]), workers=3)


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
def test_a_write_that_is_the_same_for_every_batch_is_scored(monkeypatch):
    model = running(Masked)
    predictor = TFPredictor.from_keras(model)
    found, figures = predictor.predict(X, batch_per_thread=5).collect(), predictor.evaluate(DATA)
    np.testing.assert_allclose(found, model.predict(X, verbose=0), atol=1e-6)
    assert figures["loss"] == pytest.approx(model.evaluate(X, Y, verbose=0), abs=1e-5)
    monkeypatch.setattr(Masked, "decay", 0.9)
    with pytest.raises(TrainingError, match="is stateful"):
        predictor.predict(X)


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_batch_norm_and_dropout_are_not_taken_for_state(package):
    own = package.layers
    body = [own.BatchNormalization(), own.Dropout(0.5), own.Flatten(), own.Dense(1)]
    model = package.Sequential([package.Input((3, 1)), *body])
    model.compile("sgd", "mse")
    optimizer_of(model, num_workers=2)
    found = TFPredictor.from_keras(model).predict(X).collect()
    np.testing.assert_allclose(found, model(X), atol=1e-5)
