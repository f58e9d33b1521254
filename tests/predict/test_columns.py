"""Which column feeds which input, in training, evaluation, scoring, export and Spark ML."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import SparkSession

from tests.harness import assert_short
from tfspark import (
    MAE,
    SGD,
    KerasEstimator,
    KerasModel,
    TFDataset,
    TFNet,
    TFOptimizer,
    TFPredictor,
)
from tfspark.spark.scoring import udf

pytestmark = pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
NAMES = ["spend", "age", "visits"]  # not in the order of the alphabet
WEIGHTS = np.array([[1.0], [10.0], [100.0]], np.float32)
X = np.random.default_rng(0).integers(1, 10, (8, 3)).astype(np.float32)
Y = X @ WEIGHTS


@pytest.fixture(scope="module")
def frame(sc):
    rows = np.column_stack([X, Y]).tolist()
    return SparkSession.builder.getOrCreate().createDataFrame(rows, [*NAMES, "y"]).coalesce(1)


def linear(form, package=keras, names=NAMES):
    """A model that gives Y, and that training leaves as it is."""
    inputs = [package.Input((1,), name=name) for name in names]
    joined = package.layers.Concatenate()(inputs)
    if form == "wide":
        inputs = joined = package.Input((3,))
    elif form == "dict":
        inputs = dict(zip(NAMES, inputs, strict=True))
    model = package.Model(inputs, package.layers.Dense(1, use_bias=False, name="y")(joined))
    model.set_weights([WEIGHTS])
    model.compile(package.optimizers.SGD(0.0), "mae")
    return model


def scores(scored):
    return np.reshape([row.prediction for row in scored.collect()], (-1, 1))


def training_loss(model, dataset):
    optimizer = TFOptimizer.from_keras(model, dataset, num_workers=1, progress=False)
    return optimizer.optimize().epochs[0]["loss"]


@pytest.fixture(scope="module")
def scorers(frame, tmp_path_factory):
    """Every way to score, each as a function from a list of columns to a scored DataFrame."""
    dataset, folder = TFDataset.from_dataframe(frame, NAMES, "y"), tmp_path_factory.mktemp("saved")
    unnamed = TFDataset.from_ndarrays((list(X.T), Y))
    TFOptimizer.from_keras(linear("dict"), dataset).export_saved_model(folder / "model")
    options = {"featuresCols": NAMES, "labelCol": "y", "numWorkers": 1, "progress": False}
    stage = KerasEstimator(linear("wide"), **options).fit(frame)
    with tf.Graph().as_default():
        inputs = [tf.placeholder(tf.float32, [None], name) for name in NAMES]
        graph = TFPredictor(tf.Session(), tf.stack(inputs, 1) @ WEIGHTS, inputs)
    predictors = [
        TFPredictor.from_keras(linear("dict")),
        TFPredictor.from_keras(linear("list", tf_keras)),
        TFPredictor.from_keras(linear("list"), unnamed),
        TFPredictor.from_keras(linear("wide"), dataset),
        graph,
    ]
    net = TFNet.from_saved_model(folder / "model")
    return [
        *(lambda columns, each=each: each.predict(frame, columns) for each in predictors),
        lambda columns: net.predict(frame, feature_cols=columns),
        lambda columns: stage.transform(frame, {stage.featuresCols: columns}),
    ]


@settings(max_examples=4)
@given(columns=st.permutations(NAMES))
def test_no_order_of_the_columns_changes_any_score(frame, scorers, columns):
    for number, score in enumerate(scorers):
        np.testing.assert_array_equal(scores(score(columns)), Y, str(number))
    found = KerasModel(linear("list")).evaluate(frame, feature_cols=columns, labels_cols="y")
    assert found == {"loss": 0}


def test_one_renamed_column_needs_its_input_named(frame):
    renamed, columns = frame.withColumnRenamed("spend", "cost"), ["visits", "age", "cost"]
    model = linear("dict")
    with pytest.raises(ValueError, match="cannot tell which of the columns"):
        TFPredictor.from_keras(model).predict(renamed, columns)
    with pytest.raises(ValueError, match="cannot tell which of the columns"):
        training_loss(model, TFDataset.from_dataframe(renamed, columns, "y"))
    by_input = {"visits": "visits", "spend": "cost", "age": "age"}
    np.testing.assert_array_equal(
        scores(TFPredictor.from_keras(model).predict(renamed, by_input)), Y
    )


def test_placeholders_of_ones_own_bind_by_name_in_training(frame, graph):
    dataset = TFDataset.from_dataframe(frame, sorted(NAMES), "y")
    *features, y = inputs = [tf.placeholder(tf.float64, [None], name) for name in [*NAMES, "y"]]
    outputs = tf.stack(features, 1) @ tf.Variable(WEIGHTS.astype(np.float64))
    loss = tf.reduce_mean(tf.abs(outputs[:, 0] - y))
    optimizer = TFOptimizer(loss, SGD(0.0), dataset=dataset, inputs=inputs, num_workers=1)
    assert optimizer.optimize().epochs[0]["loss"] == 0


def test_names_that_tfspark_made_up_do_not_bind(sc):
    model = linear("list", tf_keras, ["input_1", "input_2", "input_3"])
    assert KerasModel(model).evaluate(list(X.T), Y, distributed=True) == {"loss": 0}


def test_a_flat_record_whose_label_comes_first(sc):
    rdd = sc.parallelize(np.column_stack([Y, X]).tolist(), 1)
    dataset = TFDataset.from_rdd(rdd, ["y", *NAMES], [[1]] * 4, [tf.float32] * 4)
    assert TFPredictor.from_keras(linear("list")).evaluate(dataset) == {"loss": 0}


def test_label_columns_alone_replace_the_labels(frame):
    predictor = TFPredictor.from_keras(linear("wide"), TFDataset.from_dataframe(frame, NAMES, "y"))
    found = predictor.evaluate(frame.selectExpr(*NAMES, "y + 2 AS z"), labels_cols="z")
    assert found == {"loss": 2}


def test_an_export_keeps_the_order_of_its_inputs(frame, tmp_path):
    dataset = TFDataset.from_dataframe(frame, NAMES, "y")
    TFOptimizer.from_keras(linear("list"), dataset).export_saved_model(tmp_path / "ours")
    net = TFNet.from_saved_model(tmp_path / "ours")
    np.testing.assert_array_equal(net.forward(list(X.T)), Y)
    others = frame.toDF("p", "q", "r", "y")
    np.testing.assert_array_equal(scores(net.predict(others, feature_cols=list("pqr"))), Y)

    specs = {name: tf.TensorSpec((None, 1), name=name) for name in NAMES}  # Keras 3.8 needs them
    linear("dict").export(tmp_path / "theirs", verbose=False, input_signature=[specs])
    with pytest.raises(ValueError, match="cannot tell which of the columns"):
        TFNet.from_saved_model(tmp_path / "theirs").predict(others, feature_cols=list("pqr"))


def test_an_input_that_the_outputs_do_not_need_keeps_its_position(sc, graph, tmp_path):
    a, b, c, y = TFDataset.from_ndarrays([*X.T, Y[:, 0]]).tensors
    optimizer = TFOptimizer(tf.reduce_mean(tf.abs(a * tf.Variable(1.0, dtype=a.dtype) - y)), SGD())
    optimizer.export_saved_model(tmp_path / "model", [a, b, c, y], a - c)
    copied = TFNet.from_session(optimizer.sess, [a, b, c, y], a - c)
    for net in (TFNet.from_saved_model(tmp_path / "model"), copied):
        np.testing.assert_array_equal(net.forward(list(X.T)), X[:, 0] - X[:, 2])
        np.testing.assert_array_equal(net.predict(list(X.T)).collect(), X[:, 0] - X[:, 2])


def identity(shape, dtype="float32"):
    given = keras.Input(shape, dtype=dtype)
    return TFPredictor.from_keras(keras.Model(given, keras.layers.Identity()(given)))


@pytest.mark.parametrize(
    ("row", "shape", "dtype", "expected"),
    [
        (([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]), (3, 2), "float32", [[1, 4], [2, 5], [3, 6]]),
        (([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]), (2, 3), "float32", [[1, 2, 3], [4, 5, 6]]),
        (([1.0, 2.0], [[3.0, 4.0], [5.0, 6.0]]), (None, 3), "float32", [[1, 3, 4], [2, 5, 6]]),
        (([1.0, 2.0], 3), (3, 1), "float32", [[1], [2], [3]]),
        ((2**24 + 1, 2**53 + 1), (2,), "int64", [2**24 + 1, 2**53 + 1]),
        (("02139", "10001"), (2,), "string", ["02139", "10001"]),
    ],
    ids=["signals", "steps", "channels", "vector", "ids", "strings"],
)
def test_joined_columns(spark, row, shape, dtype, expected):
    frame = spark.createDataFrame([row], ["a", "b"]).coalesce(1)
    assert identity(shape, dtype).predict(frame, ["a", "b"]).first().prediction == expected


def test_joins_that_are_ambiguous_or_impossible(spark):
    frame = spark.createDataFrame(
        [([1.0, 2.0], [3.0, 4.0], [1.0], "x"), ([1.0, 2.0], [3.0, 4.0], [], "y")], list("abcd")
    ).coalesce(1)
    with pytest.raises(ValueError, match="both as rows and as channels"):
        identity((2, 2)).predict(frame, ["a", "b"])
    with pytest.raises(ValueError, match="'c' has no fixed length") as error:
        identity((None,)).predict(frame, ["a", "c"])
    assert_short(error)
    with pytest.raises(ValueError, match=r"'d' is string, but the model's input .* is float32"):
        identity((3,)).predict(frame, ["a", "d"])


def test_a_list_with_a_value_for_each_input(sc):
    rdd = sc.parallelize(list(zip(X.tolist(), Y[:, 0].tolist(), strict=True)), 1)
    assert training_loss(linear("list"), TFDataset.from_rdd(rdd)) == 0
    np.testing.assert_array_equal(TFPredictor.from_keras(linear("list")).predict(rdd).collect(), Y)


@pytest.mark.parametrize("loss", ["mse", "sparse_categorical_crossentropy"])
def test_a_flat_label_for_an_image_shaped_output(spark, loss):
    random = np.random.default_rng(0)
    images = random.random((4, 2, 3, 2)).astype(np.float32)
    labels = images[..., ::-1] if loss == "mse" else random.integers(0, 2, (4, 2, 3))
    model = keras.Sequential([keras.Input((2, 3, 2)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", loss)
    rows = zip(*(each.reshape(4, -1).tolist() for each in (images, labels)), strict=True)
    frame = spark.createDataFrame(list(rows), ["x", "y"]).coalesce(1)
    found = KerasModel(model).evaluate(frame, feature_cols="x", labels_cols="y")
    assert found["loss"] == pytest.approx(model.evaluate(images, labels, verbose=0))


def test_zip_codes_in_the_estimator(spark):
    frame = spark.createDataFrame([("02139", 1.0), ("10001", 0.0)] * 4, ["zip", "label"])
    code = keras.Input((1,), dtype="string")
    found = keras.layers.StringLookup(vocabulary=["02139", "10001"], output_mode="one_hot")(code)
    model = keras.Model(code, keras.layers.Dense(1, None, False, "zeros")(found))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    fitted = KerasEstimator(model, featuresCol="zip", progress=False).fit(frame)
    assert [row.prediction for row in fitted.transform(frame).collect()] == [1, 0] * 4


def test_unlabelled_rows_go_through_the_training_transform(frame):
    def predictor(transform):
        declared = {"features": ("float32", [3]), "labels": ("float32", [])}
        dataset = TFDataset.from_dataframe(frame, NAMES, "y", transform=transform, **declared)
        return TFPredictor.from_keras(linear("wide"), dataset)

    doubling = predictor(lambda record: (np.multiply(record[0], 2), record[1]))
    np.testing.assert_array_equal(scores(doubling.predict(frame.drop("y"))), 2 * Y)
    np.testing.assert_array_equal(doubling.predict(X).collect(), 2 * Y)
    with pytest.raises(Exception, match="have no labels, so the transform got None"):
        predictor(lambda record: (record[0], record[1] - 1)).predict(frame.drop("y")).collect()


@pytest.mark.parametrize("form", ["list", "wide"])
def test_a_stream_is_scored(spark, frame, tmp_path, form):
    frame.write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "rows"))
    predictor = TFPredictor.from_keras(linear(form))
    writer = predictor.predict(stream, NAMES).writeStream.format("memory").queryName(form)
    writer.trigger(availableNow=True).start().awaitTermination()
    np.testing.assert_array_equal(scores(spark.table(form)), Y)
    with pytest.raises(TypeError, match="is a stream"):
        predictor.evaluate(stream, feature_cols=NAMES, labels_cols="y")


def test_evaluation_does_not_choose_between_two_splits(sc, graph):
    dataset = TFDataset.from_ndarrays((X, Y), val_tensors=(X, Y + 2))
    predictor = TFPredictor(tf.Session(), dataset.tensors[0] @ WEIGHTS)
    for data in (None, dataset):
        with pytest.raises(ValueError, match=r"both training and validation.*dataset\.val_rdd"):
            predictor.evaluate(data, MAE())
    assert predictor.evaluate(dataset.rdd, MAE()) == {"MAE": 0}
    assert predictor.evaluate(dataset.val_rdd, MAE()) == {"MAE": 2}


@pytest.mark.parametrize("way", ["arrow_udf", "mapInArrow"])
def test_wide_predictions_return_in_bounded_batches(spark, graph, monkeypatch, way):
    """One Arrow batch of these 300 rows would have 24 MB of predictions."""
    if way == "mapInArrow":
        monkeypatch.delattr(udf.F, "arrow_udf", raising=False)
    made, predict = spark.sparkContext.accumulator(0), udf.ColumnPredictor.__call__

    class Measured(udf.ColumnPredictor):
        def __call__(self, structs):
            for array in predict(self, structs):
                assert array.nbytes < 6 << 20
                made.add(len(array))
                yield array

    monkeypatch.setattr(udf, "ColumnPredictor", Measured)
    x = tf.placeholder(tf.float32, [None], "id")
    predictor = TFPredictor(tf.Session(), tf.tile(x[:, None], [1, 20_000]), x)
    scored = predictor.predict(spark.range(300, numPartitions=1), batch_per_thread=16)
    assert scored.where("prediction[19999] = id").count() == made.value == 300


@pytest.mark.parametrize("source", ["spark", "pandas"])
def test_pandas_columns_reach_a_transform_in_the_datasets_order(frame, source):
    table = frame.toPandas()
    options = {"features": ("float32", [3]), "labels": ("float32", [])}
    options["transform"] = lambda record: (np.multiply(record[0], 2), record[1])
    if source == "spark":
        dataset = TFDataset.from_dataframe(frame, NAMES, "y", **options)
    else:
        dataset = TFDataset.from_ndarrays((table[NAMES], table.y), **options)
    predictor = TFPredictor.from_keras(linear("wide"), dataset)
    np.testing.assert_array_equal(predictor.predict(table[sorted(table)]).collect(), 2 * Y)
    with pytest.raises(ValueError, match="reads the column 'age', which the DataFrame lacks"):
        predictor.predict(table.rename(columns={"age": "years"}))
