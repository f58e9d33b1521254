"""Keras's text and category layers inside a model, on three workers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.frontends.keras.twins import BATCH, IS_KERAS_3_8, assert_same_variables, locally, twins
from tfspark import MaxEpoch, TFDataset, TFOptimizer
from tfspark.train.optimizer import run_of

pytestmark = pytest.mark.usefixtures("without_spark")

RANDOM = np.random.default_rng(0)
TEXTS = np.array([" ".join(RANDOM.choice(list("abcd"), 1 + n % 5)) for n in range(35)], object)
LABELS = RANDOM.normal(size=(35, 2)).astype("float32")


# Without a fixed length, the padding, and so the average, depends on the whole batch.
@pytest.mark.parametrize(
    ("package", "options", "reduction", "is_gathered"),
    [
        (keras, {"output_sequence_length": 3}, "sum_over_batch_size", False),
        (keras, {}, "sum_over_batch_size", True),
        (keras, {"output_mode": "tf_idf"}, "sum", False),
        (tf_keras, {"output_mode": "multi_hot"}, "sum_over_batch_size", False),
    ],
)
def test_text_vectorization_trains_as_in_fit(package, options, reduction, is_gathered):
    def make():
        layers, vectorizer = package.layers, package.layers.TextVectorization(**options)
        vectorizer.adapt(TEXTS)
        pooled = [layers.Embedding(6, 3), layers.GlobalAveragePooling1D()]
        middle = [] if "output_mode" in options else pooled
        text = package.Input((), dtype="string")
        model = package.Sequential([text, vectorizer, *middle, layers.Dense(2)])
        model.compile("sgd", package.losses.MeanSquaredError(reduction=reduction))
        return model

    ours, theirs = twins(make, package)
    dataset = TFDataset.from_ndarrays((TEXTS, LABELS), BATCH, shuffle=False)
    optimizer = TFOptimizer.from_keras(ours, dataset, num_workers=3, progress=False)
    optimizer.optimize(MaxEpoch(2))
    locally(theirs, (tf.constant(TEXTS), LABELS))
    assert_same_variables(ours.trainable_weights, theirs.trainable_weights)
    if package is keras and IS_KERAS_3_8:
        is_gathered = True  # it pads a fixed length too by the batch's dynamic shape
    assert run_of(optimizer).trainer.train_step.step_spec.gathers_rows == is_gathered
