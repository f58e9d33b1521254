"""``evaluate`` gives the figures of one process, whatever the partitions are."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import in_order, to_rdd
from tfspark import MAE, TFPredictor, TrainingError

pytestmark = pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
X = np.float32(np.random.default_rng(0).normal(size=(23, 2)) * np.arange(23)[:, None])


def by_batch(function, rows):
    return sum(function(X[batch]) * len(batch) for batch in in_order(len(X), rows, 1)) / len(X)


def spread(rows=None):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [rows, 2])
        return TFPredictor(tf.Session(), x, x), {"spread": tf.math.reduce_std(x)}


@settings(max_examples=5)
@given(
    cuts=st.lists(st.integers(0, 23), min_size=1, max_size=3), rows=st.sampled_from([5, 1, 16, 23])
)
def test_a_figure_that_mixes_records_is_computed_on_consecutive_batches(sc, cuts, rows):
    predictor, metrics = spread()
    records = to_rdd(sc, [X], np.diff([0, *sorted(cuts), 23]).tolist())
    found = predictor.evaluate(records, metrics=metrics, batch_per_thread=rows)
    assert found["spread"] == pytest.approx(by_batch(np.std, rows), rel=1e-5)


def test_without_a_batch_size_the_records_are_one_batch(sc):
    predictor, metrics = spread()
    found = predictor.evaluate(to_rdd(sc, [X], 3), metrics=metrics)
    assert found["spread"] == pytest.approx(X.std(), rel=1e-5)
    with pytest.raises(TrainingError, match="too many for one batch; pass batch_per_thread"):
        predictor.evaluate(np.zeros((5000, 2), np.float32), metrics=metrics)


def test_a_short_batch_is_not_filled_for_such_a_figure(sc):
    predictor, metrics = spread(rows=4)
    found = predictor.evaluate(to_rdd(sc, [X[:20]], 3), metrics=metrics)
    assert found["spread"] == pytest.approx(X[:20].reshape(5, -1).std(1).mean(), rel=1e-5)
    with pytest.raises(TrainingError, match="takes only 4 rows, which the last 3 records"):
        predictor.evaluate(X, metrics=metrics)


def test_batch_norm_in_training_mode_gets_whole_batches(sc, graph):
    x, session = tf.placeholder(tf.float32, [None, 2]), tf.Session()
    size = tf.reduce_mean(tf.abs(slim.batch_norm(x)))
    session.run(tf.global_variables_initializer())
    with pytest.warns(UserWarning, match="batch norm is in training mode"):
        found = TFPredictor(session, x, x).evaluate(
            to_rdd(sc, [X], 3), metrics={"size": size}, batch_per_thread=6
        )
    expected = by_batch(lambda batch: session.run(size, {x: batch}), 6)
    assert found["size"] == pytest.approx(expected, rel=1e-5)


def test_padding_reaches_no_metric(sc):
    tokens = np.array([np.arange(1, 2 + n % 4) for n in range(9)], object)
    layers = [keras.layers.Embedding(6, 1), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
    model.compile(loss="mae")
    expected = np.mean([abs(model(row[None])[0, 0]) for row in tokens])
    found = TFPredictor.from_keras(model).evaluate((tokens, np.zeros(9, np.float32)), MAE())
    assert found == pytest.approx({"loss": expected, "MAE": expected}, rel=1e-5)
