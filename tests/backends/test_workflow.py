"""One suite for a classic session and for Spark Connect: sources, training, scoring and stages."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql.utils import is_remote

from tests.backends.programs import TABLE, X, Y, assert_same_weights, fitted, new_model
from tests.harness import assert_short
from tfspark import (
    ClusterError,
    DataError,
    KerasEstimator,
    KerasModel,
    KerasTransformer,
    MaxEpoch,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    init_nncontext,
)

COLUMNS = ["a", "b"], "label"


@pytest.fixture(scope="module")
def reference():
    return fitted(2, validation_data=(X[:7], Y[:7]))


def test_a_dataframe_with_empty_partitions_trains_validates_and_scores(spark, reference):
    expected, expected_history = reference
    frame = spark.createDataFrame(TABLE)
    nothing = spark.range(0, 2, 1, 2).where("rand(1) > 1").selectExpr(*["float(id)"] * 3)
    dataset = TFDataset.from_dataframe(
        frame.union(nothing),
        *COLUMNS,
        batch_size=16,
        validation_df=spark.createDataFrame(TABLE[:7]),
        shuffle=False,
    )
    model = new_model()
    history = TFOptimizer.from_keras(model, dataset, progress=False).optimize(MaxEpoch(2))
    assert_same_weights(model.get_weights(), expected.get_weights())
    for name, values in expected_history.items():
        np.testing.assert_allclose(history.history[name], values, rtol=1e-4)

    predictor = TFPredictor.from_keras(model)
    scores = [row.prediction for row in predictor.predict(frame, COLUMNS[0]).collect()]
    np.testing.assert_allclose(scores, expected(X), atol=1e-4)
    metrics = predictor.evaluate(frame, feature_cols=COLUMNS[0], labels_cols=COLUMNS[1])
    assert metrics == pytest.approx(expected.evaluate(X, Y, verbose=0, return_dict=True), 1e-4)


def test_arrays_with_a_validation_split(spark):
    expected, _ = fitted(1, validation_split=0.25)
    model = KerasModel(new_model())
    model.fit(X, Y, 16, distributed=True, shuffle=False, validation_split=0.25, verbose=0)
    assert_same_weights(model.get_weights(), expected.get_weights())
    np.testing.assert_allclose(model.predict(X, distributed=True), expected(X), atol=1e-4)
    rows = TFPredictor.from_keras(model.model).predict(X).collect()
    scores = [row.prediction for row in rows] if is_remote() else rows
    np.testing.assert_allclose(scores, expected(X), atol=1e-4)


def test_parquet_files_that_differ_are_adapted_to(spark, tmp_path):
    for folder, part in [("day=1", TABLE[:20]), ("day=2", TABLE[20:].astype({"a": "float64"}))]:
        (tmp_path / "a [table]" / folder).mkdir(parents=True)
        part.to_parquet(tmp_path / "a [table]" / folder / "part.parquet")
    dataset = TFDataset.from_parquet(tmp_path / "a [table]", ["a", "day"], batch_size=16)
    layer = keras.layers.Normalization(axis=None)
    dataset.adapt(layer, "a")
    np.testing.assert_allclose(layer.variance, [X[:, 0].var()], rtol=1e-5)
    lookup = keras.layers.IntegerLookup()
    dataset.adapt(lookup, "day")
    assert lookup.get_vocabulary() == [-1, 2, 1]

    (tmp_path / "a [table]" / "day=2" / "unfinished.parquet").write_text("PAR1, and no more of it")
    with pytest.raises(DataError, match="is not Parquet, or is cut short"):
        TFDataset.from_parquet(tmp_path / "a*" / "day={2,3}", "a", batch_size=16)


def test_vectors_and_tfrecord_files(spark, tmp_path):
    rows = [(Vectors.dense(1, 2),), (Vectors.sparse(2, {1: 5}),)]
    dataset = TFDataset.from_dataframe(spark.createDataFrame(rows, ["v"]), "v", batch_size=2)
    dataset.adapt(layer := keras.layers.Normalization())
    np.testing.assert_allclose(layer.mean, [[0.5, 3.5]])

    wide = spark.createDataFrame([(Vectors.sparse(5000, {n: 3}),) for n in (7, 4999)], ["v"])
    model = keras.Sequential([keras.Input((5000,), sparse=True), keras.layers.Dense(1)])
    scores = [row.prediction for row in TFPredictor.from_keras(model).predict(wide, "v").collect()]
    np.testing.assert_allclose(scores, 3 * model.get_weights()[0][[7, 4999]], atol=1e-6)

    for name in "ab":
        with tf.io.TFRecordWriter(str(tmp_path / name)) as writer:
            writer.write(name)
    dataset = TFDataset.from_tfrecord_file(init_nncontext(), str(tmp_path), batch_size=2)
    assert (len(dataset), dataset.get_num_partitions()) == (2, 2)


def test_a_pipeline_is_fitted_saved_and_loaded(spark, tmp_path, reference):
    frame, path = spark.createDataFrame(TABLE), str(tmp_path / "pipeline")
    estimator = KerasEstimator(new_model(), epochs=2, batchSize=16, shuffle=False, progress=False)
    assembler = VectorAssembler(inputCols=COLUMNS[0], outputCol="features")
    pipeline = Pipeline(stages=[assembler, estimator]).fit(frame)
    pipeline.save(path)
    scores = [row.prediction for row in PipelineModel.load(path).transform(frame).collect()]
    np.testing.assert_allclose(scores, reference[0](X)[:, 0], atol=1e-4)
    pipeline.stages[1].write().overwrite().save(path)
    assert not (tmp_path / "pipeline" / "stages").exists()
    assert_same_weights(KerasTransformer.load(path).getWeights(), reference[0].get_weights())


def test_errors_are_short_and_name_the_record(spark):
    frame = spark.range(0, 9, 1, 3).selectExpr("if(id = 7, null, id) AS x")
    with pytest.raises(DataError, match="training record 7 ") as error:
        len(TFDataset.from_dataframe(frame, "x", batch_size=4))
    assert_short(error)
    failing = spark.range(3).selectExpr("int(raise_error('no good')) AS x")
    with pytest.raises((ClusterError, DataError), match="no good") as error:
        len(TFDataset.from_dataframe(failing, "x", batch_size=4))
    assert_short(error)


@pytest.mark.parametrize("spark", ["connect"], indirect=True)
def test_an_rdd_call_under_connect_names_the_dataframe_call(spark):
    frame = spark.range(3)
    for call in (
        lambda: init_nncontext().parallelize([1]),
        lambda: TFDataset.from_rdd(frame, batch_size=1),
        lambda: TFDataset.from_string_rdd(["a"], batch_size=1),
        lambda: TFDataset.from_dataframe(frame, "id", batch_size=1).rdd,
    ):
        with pytest.raises((ClusterError, TypeError), match=r"TFDataset.from_dataframe"):
            call()
