"""``dataset.adapt``, against Keras's own ``adapt`` and NumPy."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

from tests.harness import assert_short
from tfspark import DataError, TFDataset, TFOptimizer, TFPredictor, TrainingError

pytestmark = [
    pytest.mark.usefixtures("without_spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
both = pytest.mark.parametrize("package", [keras, tf_keras], ids=["keras", "tf_keras"])

ROWS, RANDOM = 600, np.random.default_rng(0)
WORDS = [
    "The",
    "the",
    "cat,",
    "Größe",
    "größe",
    "猫",
    "it's",
    "[UNK]",
    *map("w{}".format, range(90)),
]
TABLE = pd.DataFrame(
    {
        "age": RANDOM.normal(40, 10, ROWS),
        "time": 1.7e9 + RANDOM.normal(0, 3, ROWS),
        "visits": RANDOM.poisson(4, ROWS) - 2,
        "shop": RANDOM.integers(0, 150, ROWS) << 33,  # many counts are tied
        "city": RANDOM.choice(
            ["", "[UNK]", "Köln", "Zürich", *map("c{}".format, range(150))], ROWS
        ),
        "text": [" ".join(RANDOM.choice(WORDS, RANDOM.integers(0, 9))) for _ in range(ROWS)],
        "label": RANDOM.integers(0, 2, ROWS).astype(float),
    }
)
TEXTS = TABLE[["text"]].to_numpy()


@pytest.fixture(scope="module")
def table(sc):
    """In three partitions, of which one is empty. Its validation rows are nothing like the rest."""
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.getOrCreate()
    frame = spark.createDataFrame(TABLE).coalesce(2)
    frame = frame.union(frame.coalesce(1).where("age > 1000"))
    held = spark.createDataFrame(TABLE.assign(age=1e6, visits=99, city="held", text="held")[:50])
    return TFDataset.from_dataframe(frame, list(TABLE)[:-1], "label", 200, validation_df=held)


def adapted(dataset, make, values, input=None):
    """Returns a layer that tfspark adapted, and its twin that Keras did."""
    ours, theirs = make(), make()
    dataset.adapt(ours, input)
    theirs.adapt(values)
    return ours, theirs


def assert_same_outputs(ours, theirs, values):
    values = tf.constant(values)
    np.testing.assert_allclose(ours(values), theirs(values), rtol=1e-5, atol=1e-5)


@both
def test_normalization_joins_columns_as_a_model_does(table, package):
    values = TABLE[["age", "visits"]].to_numpy()
    ours, theirs = adapted(table, package.layers.Normalization, values, ["age", "VISITS"])
    for own, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-5)
    assert_same_outputs(ours, theirs, values)
    assert getattr(ours, "is_adapted", True)


def test_a_large_mean_does_not_swamp_the_variance(table):
    layer = keras.layers.Normalization()
    table.adapt(layer, "time")
    np.testing.assert_allclose(layer.variance, [[TABLE.time.var(ddof=0)]], rtol=1e-6)


def test_normalization_over_any_axes_and_without_padding(sc):
    images = RANDOM.integers(0, 256, (20, 4, 3, 2), np.uint8)
    steps = [RANDOM.normal(5, 1, (n % 4, 2)).astype(np.float32) for n in range(20)]
    records = [
        {"image": image, "flat": image.reshape(-1), "steps": own, "across": own.T}
        | {"a": image[:, 0, 0], "b": image[:, 0, 1]}
        for image, own in zip(images, steps, strict=True)
    ]
    dataset = TFDataset.from_rdd(sc.parallelize(records, 2))
    cases = [
        ("image", (1, -1), None, images, (0, 2)),
        ("image", None, None, images, None),
        ("flat", -1, (4, 3, 2), images, (0, 1, 2)),
        (["a", "b"], -1, (4, 2), images[:, :, 0], (0, 1)),
        ("steps", -1, (None, 2), np.concatenate(steps), 0),
        ("across", 1, None, np.concatenate(steps), 0),
    ]
    for name, axis, shape, values, reduced in cases:
        layer = keras.layers.Normalization(axis)
        if shape:
            layer(keras.Input(shape))
        dataset.adapt(layer, name)
        np.testing.assert_allclose(layer.adapt_mean, values.mean(reduced), rtol=1e-5)
        np.testing.assert_allclose(layer.adapt_variance, values.var(reduced), rtol=1e-5)


@pytest.mark.parametrize(
    ("package", "kind", "name", "options"),
    [
        (keras, "StringLookup", "city", {}),
        (keras, "StringLookup", "city", {"max_tokens": 40, "mask_token": "", "num_oov_indices": 2}),
        (keras, "IntegerLookup", "shop", {"max_tokens": 30, "output_mode": "one_hot"}),
        (tf_keras, "StringLookup", "city", {"max_tokens": 40}),
        (tf_keras, "IntegerLookup", "visits", {"mask_token": 0}),
    ],
)
def test_a_vocabulary_is_keras_own_with_its_ties(table, package, kind, name, options):
    values = TABLE[[name]].to_numpy()
    ours, theirs = adapted(table, lambda: getattr(package.layers, kind)(**options), values, name)
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    assert_same_outputs(ours, theirs, values)


def test_a_lookup_counts_lists_without_their_padding(sc):
    baskets = [RANDOM.integers(1, 9, n % 5).tolist() for n in range(40)]
    dataset = TFDataset.from_rdd(sc.parallelize(baskets, 2), features=(tf.int32, [None]))
    ragged = tf.data.Dataset.from_tensors(tf.ragged.constant(baskets, tf.int64))
    ours, theirs = adapted(
        dataset, lambda: keras.layers.IntegerLookup(output_mode="tf_idf"), ragged
    )
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    np.testing.assert_allclose(ours.idf_weights, theirs.idf_weights, rtol=1e-6)


@pytest.mark.parametrize(
    ("package", "options"),
    [
        (keras, {"max_tokens": 200, "ngrams": 2, "output_mode": "tf_idf"}),
        (keras, {"split": "character", "standardize": None}),
        (keras, {"split": None, "max_tokens": 20}),
        (tf_keras, {"max_tokens": 50, "output_mode": "tf_idf", "pad_to_max_tokens": True}),
    ],
)
def test_text_is_tokenized_and_weighted_as_keras_does(table, package, options):
    ours, theirs = adapted(
        table, lambda: package.layers.TextVectorization(**options), TEXTS, "text"
    )
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    assert_same_outputs(ours, theirs, TEXTS)


def test_the_users_callables_run_with_their_tables(table):
    initializer = tf.lookup.KeyValueTensorInitializer(["the", "w1"], [1, 1])
    stop_words, space = tf.lookup.StaticHashTable(initializer, 0), tf.constant(" ")

    def split(texts):
        words = tf.strings.split(texts, space)
        return tf.ragged.boolean_mask(
            words, words.with_values(stop_words.lookup(words.values) == 0)
        )

    def make():
        return keras.layers.TextVectorization(None, lambda x: tf.strings.lower(x, "utf-8"), split)

    ours, theirs = adapted(table, make, TEXTS, "text")
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    assert "the" not in ours.get_vocabulary()


@both
def test_boundaries_are_the_exact_quantiles(table, package):
    ages = TABLE.age.to_numpy(np.float32)
    ours, theirs = adapted(table, lambda: package.layers.Discretization(num_bins=7), ages, "age")
    shares = np.arange(1, 7) / 7
    expected = np.quantile(ages.astype(float), shares, method="interpolated_inverted_cdf")
    np.testing.assert_allclose(ours.bin_boundaries, expected, rtol=1e-6)
    assert len(theirs.bin_boundaries) == 6
    assert np.abs((ages[:, None] <= ours.bin_boundaries).mean(0) - shares).max() < ours.epsilon


@pytest.mark.parametrize(
    "values",
    [[3.0, -1.0, 2.0], RANDOM.poisson(1, 90) - 1.0, -1.7e9 + RANDOM.normal(0, 2e4, 99)],
    ids=["fewer than the bins", "tied", "in one bucket"],
)
def test_boundaries_are_keras_own_where_it_keeps_every_value(sc, values):
    values = np.array(values, np.float32)
    dataset = TFDataset.from_rdd(sc.parallelize(values, 2), shapes=[[]], types=[tf.float32])
    ours, theirs = adapted(dataset, lambda: keras.layers.Discretization(num_bins=5), values)
    np.testing.assert_allclose(ours.bin_boundaries, theirs.bin_boundaries, rtol=2e-7, atol=1e-5)


def feature_space(package):
    kinds = {"age": "float_normalized", "city": "string_categorical", "label": "float"}
    kinds["visits"] = package.utils.FeatureSpace.integer_categorical(max_tokens=6)
    return package.utils.FeatureSpace(kinds, crosses=[("city", "visits")])


@both
def test_a_feature_space_is_keras_own(table, package):
    columns = {name: TABLE[name].to_numpy() for name in ("age", "city", "visits", "label")}
    columns["label"] = columns["label"].astype(np.float32)
    batches = tf.data.Dataset.from_tensor_slices(columns).batch(ROWS)
    ours, theirs = adapted(table, lambda: feature_space(package), batches)
    (batch,) = batches
    np.testing.assert_allclose(ours(batch), theirs(batch), atol=1e-5)


@both
def test_layers_in_a_built_model_are_adapted_and_saved(table, package, tmp_path):
    layers = package.layers
    age, text = package.Input((1,)), package.Input((1,), dtype="string")
    scale, bins = layers.Normalization(), layers.Discretization(num_bins=4)
    words = layers.TextVectorization(20, ngrams=2, output_mode="count", pad_to_max_tokens=True)
    model = package.Model([age, text], [scale(age), bins(age), words(text)])
    for layer, name in ((scale, "age"), (bins, "age"), (words, "text")):
        table.adapt(layer, name)
    model.save(tmp_path / "model.keras")
    inputs = [tf.constant(TABLE[["age"]], tf.float32), tf.constant(TEXTS)]
    loaded = package.models.load_model(tmp_path / "model.keras")
    if package is tf_keras:  # it loads only the summary, also after its own adapt
        loaded.get_layer(bins.name).finalize_state()
    scaled, binned, counts = loaded(inputs)
    assert (np.mean(scaled), np.std(scaled)) == pytest.approx((0, 1), abs=1e-5)
    assert np.bincount(np.ravel(binned)) == pytest.approx([ROWS / 4] * 4, abs=1)
    np.testing.assert_array_equal(counts, words(inputs[1]))


def test_a_model_on_a_feature_space_trains_scores_and_is_saved(tmp_path):
    kinds = {"age": "float_discretized", "time": "float_normalized", "city": "string_hashed"}
    space = keras.utils.FeatureSpace(kinds | {"visits": "integer_categorical"})
    frame = TABLE[[*kinds, "visits"]].assign(time=TABLE.time - 1.7e9)
    dataset = TFDataset.from_ndarrays((dict(frame), TABLE.label), 200)
    dataset.adapt(space)
    model = keras.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    model.compile("adam", "mse")
    TFOptimizer.from_keras(model, dataset, num_workers=1, progress=False).optimize()
    model.save(tmp_path / "model.keras")
    columns = {name: tf.constant(frame[[name]].to_numpy()) for name in frame}
    expected = keras.models.load_model(tmp_path / "model.keras").predict(columns, verbose=0)
    scored = TFPredictor.from_keras(model, dataset).predict().collect()
    np.testing.assert_allclose(scored, expected, atol=1e-5)


def test_the_columns_of_a_pandas_matrix_have_names():
    numbers, strings = TABLE[["age", "visits"]], TABLE[["text", "city"]]
    space = keras.utils.FeatureSpace(
        {"age": "float_normalized", "visits": "integer_categorical", "city": "string_categorical"}
    )
    TFDataset.from_ndarrays(([numbers, strings], TABLE.label)).adapt(space)
    layers = space.preprocessors
    assert float(layers["age"].mean[0, 0]) == pytest.approx(TABLE.age.mean())
    assert set(layers["visits"].get_vocabulary()) == {-1, *TABLE.visits}
    assert set(layers["city"].get_vocabulary()) == set(TABLE.city)


def test_a_dicts_key_comes_before_a_columns_name(spark):
    frame = spark.sql("SELECT 1 AS a, 2 AS b")
    layer = keras.layers.IntegerLookup()
    TFDataset.from_dataframe(frame, {"b": "a", "a": "b"}).adapt(layer, "a")
    assert layer.get_vocabulary() == [-1, 2]


def test_the_layer_sees_the_training_transforms_output(spark):
    frame = spark.range(200, numPartitions=2).selectExpr("nullif(id % 7, 3) AS x", "id AS y")
    dataset = TFDataset.from_dataframe(
        frame,
        "x",
        "y",
        transform=lambda record: (-10.0 if record[0] is None else float(record[0]), record[1]),
        val_transform=lambda record: (0.0, record[1]),
    )
    values = frame.toPandas()[["x"]].fillna(-10).to_numpy()
    assert_same_outputs(*adapted(dataset, keras.layers.Normalization, values), values)


def test_more_distinct_tokens_than_a_task_keeps(spark):
    frame = spark.range(1_500_000, numPartitions=2).selectExpr("id % 700001 AS x")
    values = np.arange(1_500_000) % 700_001
    dataset = TFDataset.from_dataframe(frame, "x")
    ours, theirs = adapted(dataset, lambda: keras.layers.IntegerLookup(max_tokens=1000), values)
    assert ours.get_vocabulary() == theirs.get_vocabulary()


def test_bad_values_are_named_and_leave_the_layer_as_it_was(spark):
    frame = spark.range(30, numPartitions=3).selectExpr(
        "if(id in (17, 25), double('NaN'), id) AS x", "slice(array(1), 1, 0) AS none"
    )
    dataset, layer = TFDataset.from_dataframe(frame, ["x", "none"]), keras.layers.Normalization()
    with pytest.raises(DataError, match=r"training record 17 .*'x' holds nan.*fillna") as error:
        dataset.adapt(layer, "x")
    assert_short(error, lines=1)
    assert not layer.built
    with pytest.raises(DataError, match="'none' is empty in every training record"):
        dataset.adapt(keras.layers.IntegerLookup(), "none")


class Clipped(keras.layers.Normalization):
    def adapt(self, data):
        super().adapt(np.clip(data, 0, 1))


def built_for(size):
    layer = keras.layers.Normalization()
    layer(keras.Input((size,)))
    return layer


def calling_python(texts):
    return tf.ensure_shape(tf.numpy_function(np.copy, [texts], tf.string), texts.shape)


@pytest.mark.parametrize(
    ("make", "input", "kind", "message"),
    [
        (keras.layers.StringLookup, None, ValueError, "name the layer's in input=.*'city'"),
        (keras.layers.StringLookup, "cty", ValueError, "no input 'cty'; it has .*'city'"),
        (keras.layers.StringLookup, 0, TypeError, "input must be an input's name"),
        (keras.layers.StringLookup, "age", ValueError, "takes strings, but 'age' is float64"),
        (keras.layers.Normalization, None, ValueError, "takes real numbers, but 'city' is string"),
        (keras.layers.TextVectorization, ["text", "city"], ValueError, "one text in each record"),
        (keras.layers.ReLU, "age", TypeError, "one of Keras's Normalization, .*not a ReLU"),
        (Clipped, "age", TypeError, "Clipped has its own adapt"),
        (lambda: built_for(3), "age", ValueError, r"built for the shape \[3\]"),
        (lambda: keras.layers.Normalization(2), "age", ValueError, "pass axis=None"),
        (lambda: keras.layers.Normalization(None, 0, 1), "age", ValueError, "given its mean"),
        (lambda: keras.layers.Discretization([0]), "age", ValueError, "given its bin boundaries"),
        (lambda: tf_keras.layers.StringLookup(vocabulary=["a"]), "city", ValueError, "given its"),
        (lambda: feature_space(keras), "age", ValueError, "leave out input="),
        (lambda: keras.utils.FeatureSpace({"z": "float_normalized"}), None, ValueError, "'z', but"),
        (lambda: keras.layers.TextVectorization(9, calling_python), "text", TrainingError, "py_f"),
    ],
)
def test_a_call_that_cannot_be_right_is_refused(table, make, input, kind, message):
    with pytest.raises(kind, match=message) as error:
        table.adapt(make(), input)
    assert_short(error)


def test_graph_mode_is_refused(table):
    layer = keras.layers.Normalization()
    with tf.Graph().as_default(), pytest.raises(ValueError, match="only in eager mode"):
        table.adapt(layer, "age")


@both
def test_a_dict_of_layers_shares_its_passes(table, package, sc):
    def make():
        layers = package.layers
        return {
            "city": [layers.StringLookup(mask_token=""), layers.StringLookup(max_tokens=9)],
            "shop": [layers.IntegerLookup(num_oov_indices=2, max_tokens=40)],
            ("age", "visits"): [layers.Normalization()],
            "text": [layers.TextVectorization()],
        }

    ours, theirs, jobs = make(), make(), sc.statusTracker().getJobIdsForGroup
    before = set(jobs())
    table.adapt(ours | {"shop": ours["shop"][0]})
    assert len(set(jobs()) - before) == 1
    for key, layers in ours.items():
        values = TABLE[[key] if isinstance(key, str) else list(key)].to_numpy()
        for own, other in zip(layers, theirs[key], strict=True):
            other.adapt(values)
            assert_same_outputs(own, other, values)


def test_a_faulty_dict_of_layers_adapts_none(table):
    lookup, other = keras.layers.StringLookup(), keras.layers.StringLookup()
    for layers, message in [
        ({"city": lookup, "text": lookup}, "only once; give it one key"),
        ({lookup: "city"}, "pass {input: layer}"),
        ({"city": lookup, "age": other}, "takes strings"),
        ({"city": lookup, "town": other}, "no input 'town'"),
        ({"city": keras.utils.FeatureSpace({"city": "string_categorical"})}, "by itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message) as error:
            table.adapt(layers)
        assert_short(error, lines=1)
    assert lookup.get_vocabulary() == ["[UNK]"]
