"""Distributed predictions and evaluations against ``session.run`` and NumPy."""

import os
from itertools import chain

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from tests.harness import classification, dataset_of, logits_of, to_rdd, weight
from tfspark import (
    AUC,
    SGD,
    DataError,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    TFSparkWarning,
    Top1Accuracy,
)
from tfspark.spark.scoring import model_broadcast

X, Y = DATA = classification(23)
LOPSIDED = [0, 9, 0, 1, 13]


def session_of(graph):
    session = tf.Session(graph=graph)
    session.run([tf.global_variables_initializer(), tf.tables_initializer()])
    return session


@pytest.fixture
def model(sc, graph):
    features, labels = dataset_of(sc, DATA, 4, LOPSIDED).tensors
    logits = logits_of(features, use_resource=False)
    session = session_of(graph)
    return session, logits, labels, session.run(logits, {features: X})


def test_one_prediction_a_record_in_order_and_with_its_structure(model):
    session, logits, labels, expected = model
    best = tf.argmax(logits, 1, output_type=tf.int32)
    outputs = {"scores": [logits, -logits], "right": tf.equal(best, labels)}
    found = TFPredictor(session, outputs).predict().collect()
    np.testing.assert_allclose([row["scores"][1] for row in found], -expected, atol=1e-6)
    assert [row["right"] for row in found] == list(expected.argmax(1) == Y)
    assert TFPredictor.from_outputs(session, [best]).predict().collect() == list(expected.argmax(1))


def test_labels_need_not_be_present(sc, model):
    session, logits, _, expected = model
    predictor = TFPredictor(session, logits)
    unlabelled = [list(X), X.tolist(), [[x] for x in X], [(x, None) for x in X]]
    records = sc.parallelize(unlabelled, 4).flatMap(iter)
    np.testing.assert_allclose(predictor.predict(records).collect(), [*expected] * 4, atol=1e-6)
    np.testing.assert_allclose(predictor.predict(X).collect(), expected, atol=1e-6)


def test_it_is_lazy_and_a_worker_loads_the_model_once(sc, model):
    session, logits, _, _ = model
    failing = TFPredictor(session, logits).predict(sc.parallelize([X[0], "text"], 1))
    with pytest.raises(Exception, match="record 1 of partition 0"):
        failing.collect()

    def loaded(predictions):
        list(predictions)
        token, made = list(model_broadcast._loaded.items())[-1]
        return [(os.getpid(), token, id(made))]

    predictions = TFPredictor(session, logits).predict(to_rdd(sc, DATA, 20))
    seen = set(predictions.mapPartitions(loaded).collect())
    assert len(seen) == len({pid for pid, _, _ in seen}) < 20


@pytest.mark.parametrize("way", ["arrow_udf", "mapInArrow"])
def test_a_dataframe_keeps_its_columns_and_gains_one(spark, model, way, monkeypatch, request):
    if way == "mapInArrow":
        monkeypatch.delattr(F, "arrow_udf", raising=False)
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "5")
    request.addfinalizer(lambda: spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch"))
    session, logits, _, expected = model
    rows = [(n, Vectors.dense(x), {"note": str(n)}) for n, x in enumerate(X.tolist())]
    parts = spark.sparkContext.parallelize([[], rows[:14], [], rows[14:]], 4).flatMap(iter)
    frame = spark.createDataFrame(parts, spark.createDataFrame(rows, ["id", "a b", "m"]).schema)
    names = tf.gather(["ant", "bee", "émeu"], tf.argmax(logits, 1))
    predictor = TFPredictor(session, {"name": names, "grid": tf.stack([logits, logits], 1)})
    found = predictor.predict(frame, "A B").collect()
    assert [tuple(row)[:3] for row in found] == rows
    np.testing.assert_allclose([row.prediction.grid[1] for row in found], expected, atol=1e-6)
    assert [row.prediction.name[0] for row in found] == ["abé"[n] for n in expected.argmax(1)]
    with pytest.raises(ValueError, match="has a column 'id' already"):
        predictor.predict(frame, "a b", output_col="id")
    with pytest.raises(DataError, match="has no column 'input0'"):
        predictor.predict(frame)


def test_a_dataset_from_a_dataframe_gives_that_dataframe_through_its_val_transform(spark, graph):
    frame = spark.createDataFrame([(n, float(n)) for n in range(7)], "id long, x double")
    dataset = TFDataset.from_dataframe(
        frame, "x", transform=lambda x: x + 100, val_transform=lambda x: x + 1, batch_per_thread=3
    )
    predictor = TFPredictor(tf.Session(), dataset.feature_tensors * 2)
    assert [tuple(row) for row in predictor.predict().collect()] == [
        (n, n, 2 * n + 2) for n in range(7)
    ]


@pytest.mark.parametrize("kind", ["hard-coded", "built-in size", "bare squeeze"])
def test_padding_never_reaches_a_prediction(sc, graph, kind):
    dataset = TFDataset.from_rdd(
        to_rdd(sc, [X], LOPSIDED),
        shapes=[[4]],
        types=[tf.float32],
        batch_per_thread=4,
        hard_code_batch_size=kind == "hard-coded",
    )
    (x,) = dataset.tensors
    outputs = tf.squeeze(x[:, None]) if kind == "bare squeeze" else tf.reshape(x, [4, 4])
    np.testing.assert_array_equal(TFPredictor(tf.Session(), outputs).predict().collect(), X)


def test_ragged_inputs_tables_and_inference_mode(sc, graph):
    sentences = [["a", "b"], [], ["c", "a", "zzz"]]
    dataset = TFDataset.from_rdd(
        sc.parallelize([[words] for words in sentences], 2), ["words"], [[None]], [tf.string]
    )
    pairs = tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [1.0, 10.0, 100.0])
    looked_up = tf.ragged.map_flat_values(
        tf.lookup.StaticHashTable(pairs, 0.5).lookup, dataset.ragged("words")
    )
    training = tf.placeholder_with_default(True, [])
    totals = tf.reduce_sum(looked_up, 1) + tf.cond(training, lambda: weight("w"), lambda: 0.0)
    constants = {training: (True, False)}
    optimizer = TFOptimizer(tf.reduce_mean(totals), SGD(), tensor_with_value=constants)
    assert TFPredictor(optimizer.sess, totals).predict().collect() == [11, 0, 101.5]


def test_ragged_inputs_named_in_another_order_keep_their_own_lengths(sc, graph):
    records = [([1.0], [10.0, 20.0, 30.0]), ([2.0, 3.0], [40.0])]
    dataset = TFDataset.from_rdd(sc.parallelize(records, 1), ["a", "b"], [[None], [None]])
    a, b = dataset.tensors
    mean = tf.reduce_mean(dataset.ragged("b"), 1)
    for inputs in ([b], [b, a]):
        assert TFPredictor(tf.Session(), mean, inputs=inputs).predict().collect() == [20, 40]


def test_outputs_in_training_mode_get_a_warning(sc, model):
    session, logits, _, _ = model
    with pytest.warns(TFSparkWarning, match="dropout is in training mode"):
        TFPredictor(session, tf.nn.dropout(logits, rate=0.5)).predict()


def test_evaluation_is_that_of_one_pass(sc, model):
    session, logits, labels, expected = model
    first, second = (tf.cast(tf.equal(labels, n), tf.float32) for n in (0, 1))
    means = [tf.reduce_sum(logits[:, 0] * mask) / tf.reduce_sum(mask) for mask in (first, second)]
    predictor = TFPredictor(session, logits)
    found = predictor.evaluate(val_method=Top1Accuracy(), metrics={"loss": means[0] + means[1]})
    assert found == pytest.approx(
        {
            "Top1Accuracy": (expected.argmax(1) == Y).mean(),
            "loss": expected[Y == 0, 0].mean() + expected[Y == 1, 0].mean(),
        },
        abs=1e-6,
    )
    area = (expected[Y == 0, 0, None] > expected[Y != 0, 0]).mean()
    found = TFPredictor(session, logits[:, 0]).evaluate(val_method=AUC(), labels=first)
    assert found == pytest.approx({"AUC": area})
    with pytest.raises(DataError, match="no records to evaluate"):
        predictor.evaluate(sc.parallelize([]), Top1Accuracy())


def test_a_keras_model_with_named_inputs_and_outputs(sc, spark):
    inputs = {"grid": keras.Input((2, 2)), "shift": keras.Input(())}
    hidden = keras.layers.Dropout(0.5)(keras.layers.Flatten()(inputs["grid"]))
    model = keras.Model(inputs, {"a": keras.layers.Dense(2)(hidden), "b": inputs["shift"] + 1})
    expected = model.predict({"grid": X.reshape(-1, 2, 2), "shift": X[:, 0]}, verbose=0)
    predictor = TFPredictor.from_keras(model)

    records = sc.parallelize([{"shift": x[0], "grid": x.reshape(2, 2), "other": 1} for x in X], 3)
    frame = spark.createDataFrame([(x, x[0]) for x in X.tolist()], "flat array<double>, s double")
    rows = [row.prediction for row in predictor.predict(frame, ["flat", "s"]).collect()]
    for found in (predictor.predict(records).collect(), rows):
        for key, values in expected.items():
            np.testing.assert_allclose([row[key] for row in found], values, atol=1e-6)


def test_an_id_out_of_range_names_its_column_and_layer(spark):
    layer = keras.layers.Embedding(3, 1, name="towns")
    predictor = TFPredictor.from_keras(keras.Sequential([keras.Input((), dtype="int64"), layer]))
    with pytest.raises(Exception, match="an id from 'town' has no row in 'towns/embeddings'"):
        predictor.predict(spark.range(4, numPartitions=1).toDF("town"), "town").collect()


def test_weights_are_broadcast_in_bounded_chunks(monkeypatch):
    monkeypatch.setattr(model_broadcast, "_CHUNK_BYTES", 40)
    arrays = {"big": X, "scalar": np.array(3), "none": X[:0], "text": np.array([b"a", b""], object)}
    groups = list(model_broadcast.chunk_arrays(arrays))
    assert max(sum(chunk[2].nbytes for chunk in group) for group in groups) < 80
    joined = {name: np.empty_like(array) for name, array in arrays.items()}
    for name, start, elements in chain(*groups):
        joined[name].flat[start : start + len(elements)] = elements
    np.testing.assert_equal(joined, arrays)
