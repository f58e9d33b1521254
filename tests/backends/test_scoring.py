"""Scores and figures that no layout of a DataFrame changes, on both kinds of session."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfspark import KerasEstimator, TFDataset, TFPredictor

RANDOM = np.random.default_rng(0)
TOKENS = [RANDOM.integers(1, 9, length).tolist() for length in (3, 9, 4, 20, 4, 3, 12, 4, 3)]


@pytest.fixture(scope="module")
def scorers(spark):
    """A fitted stage, a model with a score for each token, and each record's scores alone."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int64")
    each = keras.layers.Softmax(1)(keras.layers.Embedding(9, 2, "he_normal")(tokens))
    pooled = keras.Model(tokens, keras.layers.GlobalMaxPooling1D()(each))
    pooled.compile(keras.optimizers.SGD(0.0), "mse")
    rows = [(row, [0.0, 0.0]) for row in TOKENS]
    frame = spark.createDataFrame(rows, "features array<long>, label array<float>")
    stage = KerasEstimator(pooled, numWorkers=1, progress=False).fit(frame)
    model = keras.Model(tokens, each)
    return stage, TFPredictor.from_keras(model), [model(np.array([row]))[0] for row in TOKENS]


@settings(max_examples=3)
@given(
    order=st.permutations(range(len(TOKENS))),
    partitions=st.integers(1, 3),
    rows=st.sampled_from([256, 2]),
)
def test_no_partitioning_order_or_batch_size_changes_a_score(
    spark, scorers, order, partitions, rows
):
    stage, predictor, alone = scorers
    frame = spark.createDataFrame([(n, TOKENS[n]) for n in order], "id int, features array<long>")
    frame = stage.setPredictionBatchSize(rows).transform(frame.coalesce(partitions))
    found = predictor.predict(frame, "features", batch_per_thread=rows, output_col="each").collect()
    assert [row.id for row in found] == order
    for row in found:
        np.testing.assert_allclose(row.each, alone[row.id], atol=1e-6)
        np.testing.assert_allclose(row.prediction, np.max(alone[row.id], 0), atol=1e-6)


def test_a_loss_that_mixes_records_is_that_of_keras(spark):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(loss=lambda y, p: keras.ops.sqrt(keras.ops.mean(keras.ops.square(y - p))))
    frame = spark.range(0, 150, 1, 4).where("id not between 37 and 74")  # one partition is empty
    x = np.float32([*range(37), *range(75, 150)])[:, None]
    found = TFPredictor.from_keras(model).evaluate(
        frame.selectExpr("float(id) AS x", "0f AS y"), feature_cols="x", labels_cols="y"
    )
    assert found["loss"] == pytest.approx(model.evaluate(x, 0 * x, verbose=0), rel=1e-5)


def test_a_random_indicator_puts_each_row_on_one_side(spark):
    """Each side reports its mean id, and the two must add up to the sum of all the ids."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    frame = spark.range(0, 200, 1, 2).selectExpr(
        "named_struct('x', 1f) AS s",
        "float(id) AS label",
        "java_method('java.lang.Math', 'random') < 0.5 AND rand() < 0.8 AS held",
    )
    options = {"featuresCol": "s.x", "numWorkers": 1, "progress": False}
    fitted = KerasEstimator(model, validationIndicatorCol="held", **options).fit(frame)
    (epoch,) = fitted.history.epochs
    total = epoch["loss"] * epoch["records"] + epoch["val_loss"] * (200 - epoch["records"])
    assert total == pytest.approx(sum(range(200)), abs=0.1)


def test_arrays_go_through_the_transform(spark):
    x = np.float32([[1, 2], [3, 4]])
    dataset = TFDataset.from_ndarrays((x, x), transform=lambda record: (2 * record[0], record[1]))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    model.compile(loss="mae")
    predictor = TFPredictor.from_keras(model, dataset)
    found = [getattr(row, "prediction", row) for row in predictor.predict(x).collect()]
    np.testing.assert_array_equal(found, 2 * x)
    assert predictor.evaluate((x, 2 * x)) == {"loss": 0}
