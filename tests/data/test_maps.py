"""``dataset.map``: its arguments and draws, and its part in training, scoring and the export."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.feeding import epochs_of, joined
from tests.harness import assert_short
from tfspark import (
    SGD,
    KerasModel,
    MaxEpoch,
    MaxIteration,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    TFSparkWarning,
    TrainingError,
)
from tfspark.dataset import with_doubles

pytestmark = pytest.mark.usefixtures("without_spark")

X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
Y = X.sum(1, keepdims=True)


def linear(rate=0.1, size=3):
    model = keras.Sequential(
        [keras.Input((size,)), keras.layers.Dense(1, kernel_initializer="ones")]
    )
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def test_the_function_gets_its_arguments_as_from_tf_data(sc, spark):
    frame = spark.createDataFrame([(1, 2.5, "a b"), (3, 4.5, "c")], "n long, x float, text string")
    columns = TFDataset.from_dataframe(frame, ["n", "x"], "text", shuffle=False)
    mapped = columns.map(lambda pair, text: ({"z": pair[0], "a": pair[1]}, tf.strings.split(text)))
    (((features, words),),) = epochs_of(mapped)
    assert {key: part.tolist() for key, part in features.items()} == {"z": [1, 3], "a": [2.5, 4.5]}
    assert words.tolist() == [[b"a", b"b"], [b"c", b""]]
    assert mapped.input_names[1] == "text"
    assert columns.map(lambda pair, text: (pair[::-1], text)).input_names[0] != ["n", "x"]
    named = TFDataset.from_ndarrays({"b": X, "a": Y}, shuffle=False).map(lambda r: r["b"] - r["a"])
    np.testing.assert_allclose(joined(epochs_of(named.map(tf.abs))[0]), abs(X - Y))


@tf.function
def in_a_call(x):
    return tf.cond(x[0] < 100, lambda: tf.random.normal([50]), lambda: tf.zeros([50]))


def test_every_kind_of_draw_follows_the_seed_the_epoch_and_the_record():
    generator, dropout = tf.random.Generator.from_seed(1), keras.layers.GaussianNoise(1.0)

    def draws(x):
        rows = [
            *(in_a_call(x), in_a_call(x), generator.normal([50]), generator.normal([50])),
            *(dropout(x, training=True), dropout(x, training=True), keras.random.normal([50])),
            tf.map_fn(lambda each: each + tf.random.normal([]), x),
            tf.random.shuffle(tf.range(50.0)),
            tf.random.truncated_normal([50]),
            tf.random.gamma([50], 2.0),
            tf.random.poisson([50], 9.0),
            tf.cast(tf.random.categorical(x[None], 50)[0], tf.float32),
            tf.cast(tf.random.uniform([50], 0, 99, tf.int32), tf.float32),
        ]
        return tf.stack(rows)

    def dataset(seed):
        zeros = TFDataset.from_ndarrays(np.zeros((4, 14, 50), "float32"), shuffle=False, seed=seed)
        return zeros.map(lambda x: draws(x[0]), training_only=True)

    first, second = map(joined, epochs_of(dataset(1), [0, 1], workers=1))
    other = joined(epochs_of(dataset(2))[0])
    rows = np.concatenate([first, second, other]).reshape(-1, 50)
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.75
    assert rows.std(1).min() > 0.4
    np.testing.assert_array_equal(joined(epochs_of(dataset(1), [1], workers=3)[0]), second)


def test_equal_seeds_draw_alike_but_a_global_seed_does_not():
    layers = [keras.layers.GaussianNoise(1.0, seed=5) for _ in range(2)]

    def add(*noises):
        return lambda x: x + tf.stack([noise() for noise in noises])

    def none():
        return 0.0

    def plain():
        return tf.random.normal([])

    def seeded():
        return tf.random.normal([], seed=7)

    one, other = (lambda each=each: each(tf.zeros([]), training=True) for each in layers)
    tf.random.set_seed(0)
    try:
        dataset = TFDataset.from_ndarrays(np.zeros((8, 6), "float32"))
        dataset = dataset.map(add(plain, none, seeded, none, one, other), training_only=True)
        dataset = dataset.map(add(none, plain, none, seeded, none, none), training_only=True)
    finally:
        tf.random.set_seed(None)
    found = joined(epochs_of(dataset)[0]).T
    assert (found[0] != found[1]).all()
    np.testing.assert_array_equal(found[[2, 4]], found[[3, 5]])


def test_doubles_reach_a_map_whole_unless_it_takes_only_float32():
    times = TFDataset.from_ndarrays(1.7e9 + np.arange(3.0), shuffle=False)
    hours = times.map(lambda t: t + 1).map(lambda t: t - 1.7e9).map(lambda t: t * tf.ones([]))
    np.testing.assert_array_equal(joined(epochs_of(hours)[0]), np.float32([1, 2, 3]), strict=True)
    kept = with_doubles(times.map(lambda t: t + 1, training_only=True))
    assert joined(epochs_of(kept)[0]).tolist() == [1.7e9 + 1, 1.7e9 + 2, 1.7e9 + 3]
    assert joined(epochs_of(times.map(lambda t: t - 1.7e9))[0]).dtype == np.float32


counter, flip = tf.Variable(0.0), keras.layers.RandomFlip()


@pytest.mark.parametrize(
    ("function", "training_only", "message"),
    [
        (
            lambda x, y: (x + tf.random.normal([3]), y),
            False,
            "(?s)training_only=True.*test_maps.py",
        ),
        (lambda x, y: (flip(x[None, None]), y), False, "the map is random"),
        (lambda x, y: (tf.cast(x, tf.int32), y), True, "must keep the nesting, the types"),
        (lambda x, y: (tf.numpy_function(abs, [x], x.dtype), y), False, "Python.*transform="),
        (lambda x, y: (x + counter.assign_add(1.0), y), False, "changes a variable"),
        (lambda x, y: tf.sparse.from_dense(x), False, "map it to a dense tensor"),
        (lambda x, y: tf.io.parse_tensor("", tf.float32), False, "tf.ensure_shape"),
    ],
)
def test_maps_that_are_refused(function, training_only, message):
    with pytest.raises(ValueError, match=message) as error:
        TFDataset.from_ndarrays((X, Y)).map(function, training_only=training_only)
    assert_short(error)


def test_one_worker_two_workers_and_a_resumed_run_agree(tmp_path):
    def optimizer(workers, rate=0.1, **options):
        dataset = TFDataset.from_ndarrays((X, Y), 5, val_tensors=(X, Y), seed=4)
        dataset = dataset.map(lambda x, y: (x + tf.random.normal([3]), y), training_only=True)
        model = linear(rate)
        made = TFOptimizer.from_keras(
            model, dataset, num_workers=workers, progress=False, **options
        )
        return model, made

    alone, whole = optimizer(1)
    history = whole.optimize(MaxEpoch(2)).history
    assert history["val_loss"][-1] == pytest.approx(alone.evaluate(X, Y, verbose=0), rel=1e-4)
    optimizer(2, model_dir=tmp_path)[1].optimize(MaxIteration(4))
    resumed, rest = optimizer(3)
    rest.load_checkpoint(tmp_path)
    rest.optimize(MaxEpoch(2))
    np.testing.assert_allclose(resumed.get_weights()[0], alone.get_weights()[0], atol=1e-5)


def test_scoring_and_the_export_take_raw_records(sc, spark, tmp_path):
    texts, tags = ["a b", "b", "c a a", "d"], ["no", "yes", "yes", "no"]
    frame = spark.createDataFrame(list(zip(tags, texts, strict=True)), ["tag", "text"])
    words = keras.layers.TextVectorization(vocabulary=["a", "b", "c"])
    classes = keras.layers.StringLookup(vocabulary=["no", "yes"], num_oov_indices=0)
    offset = tf.Variable(1, dtype=tf.int64)
    dataset = TFDataset.from_dataframe(frame, "text", "tag", batch_size=4)
    dataset = dataset.map(tf.function(lambda text, tag: (words(text) * offset, classes(tag))))
    dataset = dataset.map(lambda ids, tag: (tf.random.shuffle(ids), tag), training_only=True)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int64"),
            keras.layers.Embedding(5, 3, mask_zero=True),
            keras.layers.SimpleRNN(1),
        ]
    )
    model.compile("sgd", "mse")
    TFOptimizer.from_keras(model, dataset).export_saved_model(tmp_path / "model")
    expected = model(words(texts)).numpy()

    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    np.testing.assert_allclose(served(text=tf.constant(texts))["output_0"], expected, atol=1e-6)
    predictor = TFPredictor.from_keras(model, dataset)
    rows = predictor.predict(frame.selectExpr("text AS line"), "line").collect()
    for found in (
        [row.prediction for row in rows],
        predictor.predict(sc.parallelize(texts, 1)).collect(),
        predictor.predict(np.array(texts)).collect(),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    loss = np.mean((expected[:, 0] - [0, 1, 1, 0]) ** 2)
    assert KerasModel(model).evaluate(dataset)["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_graph_is_exported_with_its_maps_but_not_its_transform(tmp_path):
    dataset = TFDataset.from_ndarrays((X, Y), transform=lambda pair: (pair[0] + 1, pair[1]))
    dataset = dataset.map(lambda x, y: (x[:2] * 2, y))
    np.testing.assert_allclose(
        np.sort(joined(epochs_of(dataset)[0]), 0), np.sort(X[:, :2] * 2 + 2, 0)
    )
    with tf.Graph().as_default():
        x, y = dataset.tensors
        output = x @ tf.compat.v1.get_variable("w", initializer=[[1.0], [3.0]])
        optimizer = TFOptimizer(tf.reduce_mean(tf.square(output - y)), SGD())
        with pytest.warns(TFSparkWarning, match=r"cannot hold .* transform.*dataset\.map"):
            optimizer.export_saved_model(tmp_path / "model", x, {"score": output})
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    np.testing.assert_allclose(
        served(input_0=tf.constant(X))["score"], X[:, :2] @ [[2], [6]], atol=1e-5
    )


def test_a_variable_that_a_map_reads_must_not_change_in_training():
    model, dataset, scale = linear(), TFDataset.from_ndarrays((X, Y)), tf.Variable(1.0)
    with pytest.raises(TrainingError, match=r"a map reads .* which training changes"):
        KerasModel(model).fit(dataset.map(lambda x, y: (x, model(x[None])[0])))
    change = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.assign(2.0))
    with pytest.raises(TrainingError, match="a callback changed a variable that a map reads"):
        scaled = dataset.map(lambda x, y: (x * scale, y))
        KerasModel(model).fit(scaled, epochs=2, callbacks=[change], num_workers=1, verbose=0)
