"""``KerasModel.fit`` takes what Keras's ``fit`` takes, with the same result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.sql import SparkSession

from tfspark import KerasModel

pytestmark = pytest.mark.usefixtures("without_spark")

X = np.random.default_rng(0).normal(size=(18, 3)).astype("float32")
Y = X[:, :1] ** 2
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))


def linear():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    # The largest error of a batch, so that the validation loss depends on the batches.
    model.compile(keras.optimizers.SGD(0.02), lambda y, p: tf.reduce_max(tf.square(y - p)))
    return model


class Batches(keras.utils.PyDataset):
    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise

    def __len__(self):
        return 4

    def __getitem__(self, number):
        rows = slice(5 * number, 5 * number + 5)
        return X[rows] + self.noise * np.random.rand(), Y[rows]


ARGUMENTS = {
    "arrays": {
        **{"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 2, "validation_data": (X, Y)},
        **{"validation_batch_size": 7, "validation_steps": 2, "validation_freq": 2},
    },
    "records repeat": {
        **{"x": PAIRS.repeat().batch(4), "steps_per_epoch": 6, "validation_freq": [1, 4]},
        **{"validation_data": PAIRS.repeat().batch(7), "validation_steps": 3},
    },
    "batches repeat": {
        "x": PAIRS.batch(4).repeat(),
        "steps_per_epoch": 7,
        "validation_data": (X, Y),
    },
    "PyDataset": {"x": Batches(), "validation_data": Batches()},
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_history_and_the_weights_are_those_of_keras(name):
    ours, theirs = linear(), linear()
    wrapped, arguments = KerasModel(ours), {**ARGUMENTS[name], "shuffle": False, "verbose": 0}
    for epochs in (4, 1) if name == "arrays" else (4,):  # a second call begins at the first record
        expected = theirs.fit(epochs=epochs, **arguments).history
        found = wrapped.fit(epochs=epochs, distributed=True, num_workers=2, **arguments).history
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-4, err_msg=key)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-5)


@pytest.mark.parametrize("repeats", [False, True])
def test_validation_steps_of_a_shuffled_pipeline_see_other_records_each_time(repeats):
    model, held = linear(), PAIRS.shuffle(18)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    options = {
        "validation_data": (held.repeat() if repeats else held).batch(4),
        "validation_steps": 1,
    }
    history = KerasModel(model).fit(X, Y, epochs=3, distributed=True, seed=0, verbose=0, **options)
    assert len(set(history.history["val_loss"])) == 3


def test_a_spark_dataframe_with_weights(sc):
    ours, theirs = linear(), linear()
    weights = np.linspace(0, 2, len(X), dtype="float32")
    rows = list(zip(X.tolist(), Y.tolist(), weights.tolist(), strict=True))
    frame = SparkSession(sc).createDataFrame(rows, ["x", "y", "w"])
    options = {"batch_size": 6, "shuffle": False, "verbose": 0}
    for model in (ours, theirs):
        model.compile("sgd", "mse")
    theirs.fit(X, Y, sample_weight=weights, **options)
    KerasModel(ours).fit(frame, feature_cols="x", labels_cols="y", sample_weight="w", **options)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-5)
    with pytest.raises(ValueError, match="name its columns in feature_cols"):
        KerasModel(ours).fit(frame)


def test_a_pipeline_is_scored_and_a_random_pydataset_is_refused():
    model, pipeline = linear(), PAIRS.map(lambda x, y: (2 * x, y)).batch(4)
    found = KerasModel(model).predict(pipeline, distributed=True)
    np.testing.assert_allclose(found, model(2 * X), atol=1e-5)
    with pytest.raises(ValueError, match="x gave other records when it was read again"):
        KerasModel(model).fit(Batches(noise=0.1), distributed=True)
