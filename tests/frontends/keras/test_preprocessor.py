"""Models whose ``fit``, ``evaluate`` and ``predict`` preprocess each batch, as KerasHub's do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from pyspark.sql import SparkSession

from tests.frontends.keras.twins import BATCH, assert_same_history, assert_same_variables, twins
from tests.harness import assert_short, classification
from tfspark import (
    KerasEstimator,
    MaxEpoch,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    TrainingError,
)

pytestmark = pytest.mark.usefixtures("without_spark")
WORDS = ["good", "bad", "film", "plot", "dull"]
RANDOM = np.random.default_rng(0)
TEXTS = np.array([" ".join(RANDOM.choice(WORDS, 3)) for _ in range(40)], object)
STARS = np.array([1 + ("good" in text) for text in TEXTS], np.int32)


class Pipeline(keras.Model):
    """KerasHub's protocol: the three methods map ``preprocess_samples`` over the batches."""

    def preprocess_samples(self, x, y=None, sample_weight=None):
        raise NotImplementedError

    def fit(self, *arrays, validation_data, **options):
        held = self._batches(validation_data)
        return super().fit(self._batches(arrays), validation_data=held, shuffle=False, **options)

    def evaluate(self, x, y=None, **options):
        return super().evaluate(x if y is None else self._batches((x, y)), **options)

    def predict(self, x):
        return super().predict(self._batches((x,)), verbose=0)

    def _batches(self, arrays):
        return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH).map(self.preprocess_samples)


class Reviews(Pipeline):
    """Its preprocessor changes the features' type and structure, the labels and the weights."""

    def __init__(self):
        inputs = {name: keras.Input((4,), dtype="int64", name=name) for name in ("ids", "mask")}
        hidden = layers.Embedding(8, 3)(inputs["ids"]) + layers.Embedding(2, 3)(inputs["mask"])
        super().__init__(inputs, layers.Dense(2, "softmax")(layers.Flatten()(hidden)))
        self.preprocessor = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4)
        self.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", None, ["acc"])

    def preprocess_samples(self, x, y=None, sample_weight=None):
        ids = tf.ensure_shape(self.preprocessor(x), [None, 4])
        x = {"ids": ids, "mask": tf.cast(ids > 0, tf.int64)}
        return x if y is None else (x, y - 1, tf.cast(y, tf.float32))


@pytest.fixture(scope="module")
def fitted():
    (_, model), data = twins(Reviews), (TEXTS, STARS)
    history = model.fit(*data, validation_data=data, epochs=2, verbose=0).history
    return model, history, model.predict(TEXTS)


def test_training_and_export(fitted, tmp_path):
    (ours, _), (theirs, history, expected) = twins(Reviews), fitted
    data = TEXTS, STARS
    dataset = TFDataset.from_ndarrays(data, BATCH, val_tensors=data, shuffle=False)
    optimizer = TFOptimizer.from_keras(ours, dataset, num_workers=2, progress=False)
    assert_same_history(optimizer.optimize(MaxEpoch(2)), history)
    assert_same_variables(ours.weights, theirs.weights)

    optimizer.export_saved_model(tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    (found,) = loaded.signatures["serving_default"](tf.constant(TEXTS)).values()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_scoring_and_evaluation_take_raw_records(sc, fitted):
    model, _, expected = fitted
    predictor = TFPredictor.from_keras(model)
    found = predictor.predict(sc.parallelize(list(TEXTS), 2)).collect()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    scores = model.evaluate(TEXTS, STARS, return_dict=True, verbose=0)
    assert predictor.evaluate((TEXTS, STARS)) == pytest.approx(scores, abs=1e-5)


def test_the_spark_ml_stage(sc, fitted):
    (model, _), rows = twins(Reviews), list(zip(TEXTS, STARS.tolist(), strict=True))
    frame = SparkSession.builder.getOrCreate().createDataFrame(rows, ["features", "label"])
    stage = KerasEstimator(model, epochs=2, batchSize=BATCH, shuffle=False, progress=False)
    found = [row.probability for row in stage.fit(frame).transform(frame).collect()]
    np.testing.assert_allclose(found, fitted[2], atol=1e-4)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict", "make_train_function"])
def test_any_other_override_is_refused(method):
    def override(self, *arguments, **options):
        return getattr(keras.Sequential, method)(self, *arguments, **options)

    model = type("Custom", (keras.Sequential,), {method: override})([layers.Dense(1)])
    model.compile("sgd", "mse")
    data = classification(16)
    with pytest.raises(TrainingError, match=f"Custom overrides {method}") as error:
        if method == "predict":
            TFPredictor.from_keras(model).predict(data[0])
        else:
            TFOptimizer.from_keras(model, TFDataset.from_ndarrays(data, BATCH, val_tensors=data))
    assert_short(error)
