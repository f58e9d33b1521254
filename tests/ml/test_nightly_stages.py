"""An estimator that builds its model or starts from yesterday's, and stages from other people."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.sql import SparkSession

from tests.frontends.keras.twins import BATCH, locally
from tests.harness import classification
from tfspark import KerasEstimator, KerasTransformer, TFSparkError
from tfspark.spark.coordinator import Coordinator

X, Y = DATA = classification(32)
QUIET = {"batchSize": BATCH, "shuffle": False, "progress": False, "numWorkers": 2}


@pytest.fixture
def frame(sc):
    rows = list(zip(X.tolist(), Y.tolist(), strict=True))
    return SparkSession(sc).createDataFrame(rows, ["features", "label"]).coalesce(2)


def build(width, *others):
    keras.utils.set_random_seed(1)
    layers = [*others, keras.layers.Dense(width, "tanh"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


def assert_as_fit(transformer, width, epochs=1):
    locally(expected := build(width), DATA, epochs=epochs)
    for found, weight in zip(transformer.getWeights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(found, weight, atol=1e-4)


def test_a_grid_searches_the_width_and_a_loaded_stage_keeps_the_model_that_was_built(
    frame, tmp_path
):
    estimator = KerasEstimator(build, modelParams={"width": 2}, **QUIET)
    grid = ParamGridBuilder().addGrid(estimator.modelParams, [{"width": 3}, {"width": 5}]).build()
    for fitted, width in zip(estimator.fit(frame, grid), (3, 5), strict=True):
        assert_as_fit(fitted, width)
    estimator.save(str(tmp_path / "stage"))
    loaded = KerasEstimator.load(str(tmp_path / "stage"))
    assert_as_fit(loaded.fit(frame), 2)
    with pytest.raises(ValueError, match="modelParams needs a function"):
        loaded.setModelParams({"width": 3}).fit(frame)


def test_two_fits_with_a_warm_start_equal_two_epochs(frame, tmp_path):
    model = build(4)
    before = model.get_weights()
    KerasEstimator(model, modelDir=str(tmp_path), **QUIET).fit(frame)
    assert_as_fit(KerasEstimator(model, warmStartFrom=str(tmp_path), **QUIET).fit(frame), 4, 2)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_loaded_stage_writes_no_file_unless_it_is_trusted(sc, frame, tmp_path):
    mark, path = tmp_path / "mark", str(tmp_path / "stage")

    class Writes(keras.layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            with tf.control_dependencies([tf.io.write_file(str(mark), "x")]):
                return tf.identity(x)

    KerasEstimator(build(2, Writes()), **QUIET).fit(frame).save(path)
    mark.unlink()
    with pytest.raises(TFSparkError, match=r"'WriteFile'.*trustSavedStages"):
        KerasTransformer.load(path)
    assert not mark.exists()
    sc._conf.set("spark.tfspark.trustSavedStages", "true")
    try:
        assert KerasTransformer.load(path).transform(frame).collect()
    finally:
        sc._conf._jconf.remove("spark.tfspark.trustSavedStages")
    assert mark.exists()


def test_fits_of_one_model_run_side_by_side_each_with_its_own_learning_rate(frame, monkeypatch):
    both, launch = threading.Barrier(2), Coordinator.run

    def launch_together(self):
        both.wait(60)
        return launch(self)

    monkeypatch.setattr(Coordinator, "run", launch_together)
    model = build(4)
    before, estimator = model.get_weights(), KerasEstimator(model, **QUIET).setNumWorkers(1)
    grid = [{estimator.learningRate: 0.0}, {}]
    with ThreadPoolExecutor(2) as pool:
        still, trained = pool.map(partial(estimator.fit, frame), grid)
    np.testing.assert_equal(still.getWeights(), before)
    assert_as_fit(trained, 4)
    np.testing.assert_equal(model.get_weights(), before)
    assert model.optimizer.learning_rate.numpy() == np.float32(0.05)
