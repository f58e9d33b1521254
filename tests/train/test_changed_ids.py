"""Saved rows are never loaded under other ids, although their number is the same."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.train.adapted_runs import BATCH, optimizer_for, tensors
from tfspark import SGD, TFDataset, TFOptimizer, TrainingError

pytestmark = pytest.mark.usefixtures("without_spark")
_random = np.random.default_rng(0)
FEATURES = {
    "ad": _random.choice(["Tea", "tea", "jam", "rye", "-"], (32, 1)).astype(object),
    "price": _random.uniform(0, 4, (32, 1)).astype(np.float32),
    "site": _random.integers(0, 30, (32, 1)),
}
RECORDS = FEATURES, _random.normal(size=(32, 1)).astype(np.float32)
KINDS = {"ad": "string", "price": "float32", "site": "int64"}


def inputs_of(package):
    return {name: package.Input((1,), dtype=kind, name=name) for name, kind in KINDS.items()}


def compiled(package, x, parts):
    layers = package.layers
    floats = [layers.Rescaling(1.0)(layers.Flatten()(part)) for part in [*parts, x["price"]]]
    model = package.Model(x, layers.Dense(1, name="out")(layers.Concatenate()(floats)))
    model.compile(package.optimizers.Adam(0.05), "mse")
    return model


def id_model(package, is_changed):
    """Each variable but ``same``'s gets its ids in another way if ``is_changed``."""
    layers, x, n = package.layers, inputs_of(package), int(is_changed)
    words = ["tea", "jam"]
    ids = {
        "same": layers.Hashing(8, mask_value="-", salt=5, name="same_ids")(x["ad"]),
        "salt": layers.Hashing(8, salt=1 + n, name="salt_ids")(x["ad"]),
        "mask": layers.Hashing(8, mask_value=["-", "jam"][n], name="mask_ids")(x["ad"]),
        "fewer": layers.Hashing(8 - n, name="fewer_ids")(x["site"]),
        "cross": layers.HashedCrossing(8, name="cross_ids")((x["ad"], x["site"])[:: 1 - 2 * n]),
        "oov": layers.StringLookup(vocabulary=words, num_oov_indices=1 + n, name="oov_ids")(
            x["ad"]
        ),
        "pad": layers.TextVectorization(vocabulary=words, output_sequence_length=1)(x["ad"])
        if n
        else layers.StringLookup(vocabulary=words)(x["ad"]),
    }
    rows = [layers.Embedding(8, 2, name=name)(each) for name, each in ids.items()]
    hot = layers.Hashing(4, mask_value="-", salt=1 + n, output_mode="multi_hot", name="hot_ids")
    wide = layers.Rescaling(1.0)(hot(x["ad"]))
    beside = layers.Concatenate()([wide, layers.Flatten()(rows[0])])
    return compiled(package, x, [*rows, layers.Dense(2, name="hot")(beside)])


def scores(model):
    return model.predict(tensors(FEATURES), verbose=0)


def trained(model, folder):
    optimizer_for(model, RECORDS, model_dir=folder / "checkpoint").optimize()
    model.save(folder / "model.keras")
    return model


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_other_hashes_crossings_and_special_ids_are_refused_by_the_layers_name(tmp_path, package):
    monday = trained(id_model(package, False), tmp_path)
    same = id_model(package, False)
    optimizer = optimizer_for(same, RECORDS)
    optimizer.load_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_array_equal(scores(same), scores(monday))
    tuesday = id_model(package, True)
    changed = optimizer_for(tuesday, RECORDS)
    names = ["salt", "mask", "fewer", "cross", "oov", "hot"]
    for source in ["checkpoint", "model.keras"]:
        report = optimizer.warm_start(tmp_path / source)
        assert (report.moved, report.fresh) == ({}, {})
        with pytest.raises(TrainingError, match=r"(?s)allow_unmatched=.*the layer 'salt_ids'"):
            changed.warm_start(tmp_path / source)
        report = changed.warm_start(tmp_path / source, allow_unmatched=[*names, "pad"])
        reasons = {name.partition("/")[0]: why for name, why in report.fresh.items()}
        assert reasons.keys() == {*names, "pad"}
        assert all(f"the layer '{name}_ids' has changed" in reasons[name] for name in names)
        for name in ["same", "out"]:
            expected = monday.get_layer(name).get_weights()
            np.testing.assert_equal(tuesday.get_layer(name).get_weights(), expected)


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_resume_with_another_salt_is_refused(tmp_path, package):
    def model_of(salt):
        x, layers = inputs_of(package), package.layers
        ids = [layers.Hashing(8, salt=each)(x["ad"]) for each in (salt, 7)]
        return compiled(package, x, [layers.Embedding(8, 2)(each) for each in ids])

    trained(model_of(1), tmp_path)
    model = model_of(2)
    before, first = (
        model.get_weights(),
        next(e for e in model.layers if vars(e).get("salt") == [2, 2]),
    )
    with pytest.raises(TrainingError, match=f"the layer '{first.name}' has changed.*warm_start"):
        optimizer_for(model, RECORDS).load_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_equal(model.get_weights(), before)


def test_changes_that_keep_the_ids_are_not_refused(tmp_path):
    def model_of(is_tuned):
        x, layers = inputs_of(keras), keras.layers
        hot = layers.Rescaling(1.0)(layers.Hashing(4, output_mode="multi_hot")(x["ad"]))
        model = compiled(keras, x, [layers.BatchNormalization(trainable=not is_tuned)(hot)])
        model.compile("sgd", "mae" if is_tuned else "mse")
        return model

    monday, tuned = trained(model_of(False), tmp_path), model_of(True)
    optimizer_for(tuned, RECORDS).load_checkpoint(tmp_path / "checkpoint")
    np.testing.assert_array_equal(scores(tuned), scores(monday))


def test_two_layers_with_the_same_bins_today_keep_their_own_rows(tmp_path):
    def model_of(*boundaries):
        x, layers = inputs_of(keras), keras.layers
        bins = [
            layers.Discretization(b, name=n) for b, n in zip(boundaries, ["b_1", "b"], strict=True)
        ]
        return compiled(keras, x, [layers.Embedding(3, 2)(each(x["price"])) for each in bins])

    monday, tuesday = trained(model_of([1.0], [3.0]), tmp_path), model_of([1.0, 3.0], [1.0, 3.0])
    optimizer_for(tuesday, RECORDS).warm_start(tmp_path / "checkpoint")
    np.testing.assert_allclose(scores(tuesday), scores(monday), atol=1e-6)


def binned_model(package, boundaries, tokens):
    """The bins index a table, and share a kernel with a vocabulary's columns."""
    layers, x = package.layers, inputs_of(package)
    bins = layers.Discretization(boundaries, name="bins")
    ids, count = bins(x["price"]), len(boundaries) + 1
    words = layers.TextVectorization(vocabulary=tokens, output_mode="count", name="words")
    parts = [
        layers.CategoryEncoding(count, "multi_hot")(ids),
        words(x["ad"]),
        layers.Embedding(count, 2, name="prices")(ids),
    ]
    return compiled(package, x, parts)


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_bins_that_were_split_keep_their_rows(tmp_path, package):
    monday = trained(binned_model(package, [1.0, 3.0], ["tea", "jam"]), tmp_path)
    for source in ["checkpoint", "model.keras"]:
        tuesday = binned_model(package, [0.5, 1.0, 2.0, 3.0], ["jam", "tea"])
        report = optimizer_for(tuesday, RECORDS).warm_start(tmp_path / source)
        assert report.moved["prices/embeddings"] == report.moved["out/kernel"] == 0
        np.testing.assert_allclose(scores(tuesday), scores(monday), atol=1e-6)


@pytest.mark.parametrize(("package", "source"), [(keras, "model.keras"), (tf_keras, "checkpoint")])
def test_a_nightly_job_adapts_its_bins_again(tmp_path, package, source):
    def model_of(low, high):
        x, bins = inputs_of(package), package.layers.Discretization(num_bins=4, name="bins")
        bins.adapt(np.linspace(low, high, 400, dtype=np.float32))
        return compiled(package, x, [package.layers.Embedding(4, 2, name="rows")(bins(x["price"]))])

    monday = trained(model_of(0, 4), tmp_path)  # the boundaries are near 1, 2 and 3
    tuesday = model_of(1.1, 5.1)
    optimizer = optimizer_for(tuesday, RECORDS)
    with pytest.raises(TrainingError, match="'bins' has other bin boundaries; list 'bins' itself"):
        optimizer.warm_start(tmp_path / source)
    report = optimizer.warm_start(tmp_path / source, allow_unmatched="bins")
    assert not report.fresh
    inside = tensors(FEATURES | {"price": np.float32([[0.5], [2.5], [3.5], [4.5]] * 8)})
    np.testing.assert_allclose(tuesday(inside), monday(inside), atol=1e-6)
    optimizer.optimize()
    # Keras goes on from Monday's rows and slots, with the last row used twice.
    twin = model_of(1.1, 5.1)
    twin.optimizer.build(twin.trainable_weights)
    pairs = [(twin.trainable_weights, monday.trainable_weights)]
    pairs.append([each.optimizer.variables for each in (twin, monday)])
    for new, old in (pair for lists in pairs for pair in zip(*lists, strict=True)):
        new.assign(old.numpy()[[0, 2, 3, 3]] if tuple(old.shape) == (4, 2) else old.numpy())
    twin.fit(tensors(FEATURES), RECORDS[1], BATCH, shuffle=False, verbose=0)
    np.testing.assert_allclose(scores(tuesday), scores(twin), atol=1e-4)


def test_a_token_keeps_its_row_however_the_text_is_cut(tmp_path):
    def model_of(tokens, **settings):
        x = inputs_of(keras)
        words = keras.layers.TextVectorization(
            vocabulary=tokens, output_sequence_length=1, name="words", **settings
        )
        return compiled(keras, x, [keras.layers.Embedding(4, 2, name="rows")(words(x["ad"]))])

    monday = trained(model_of(["tea", "jam"]), tmp_path)
    tuesday = model_of(["jam", "tea"], standardize=None, ngrams=2)
    optimizer_for(tuesday, RECORDS).warm_start(tmp_path / "checkpoint")
    is_plain = ~np.isin(FEATURES["ad"], ["Tea", "-"])
    np.testing.assert_allclose(scores(tuesday)[is_plain], scores(monday)[is_plain], atol=1e-6)


def strong(text, n):
    return tf.strings.to_hash_bucket_strong(text, 8, [1, 2 + n])


WAYS = {
    "key": lambda x, n: strong(x["ad"], n),
    "called": lambda x, n: tf.function(lambda text: strong(text, n))(x["ad"]),
    "joined": lambda x, n: strong(
        tf.strings.join([x["ad"], tf.as_string(x["site"])][:: 1 - 2 * n]), 0
    ),
    "divided": lambda x, n: x["site"] // (4 + n),
    "scaled": lambda x, n: tf.cast(x["price"] * (1.0 + n), tf.int64),
    "bucketized": lambda x, n: tf.raw_ops.Bucketize(input=x["price"], boundaries=[1.0, 2.0 + n]),
    "searched": lambda x, n: tf.searchsorted([1.0, 2.0 + n], x["price"][:, 0])[:, None],
    "remapped": lambda x, n: tf.gather(np.roll(np.arange(30) % 8, n), x["site"]),
}


def test_a_functions_own_ways_to_make_ids(tmp_path):
    def optimizer(n):
        module = tf.Module()
        module.tables = {name: tf.Variable(tf.zeros([8]), name=name) for name in [*WAYS, "same"]}
        module.slope = tf.Variable(1.0, name="slope")

        def loss(x, y):
            ids = {name: way(x, n) for name, way in WAYS.items()} | {"same": x["site"] % 8}
            rows = [tf.gather(module.tables[name], each) for name, each in ids.items()]
            return tf.reduce_mean(tf.square(sum(rows) + module.slope * x["price"] * (1.0 + n) - y))

        dataset = TFDataset.from_ndarrays(RECORDS, BATCH)
        return TFOptimizer.from_function(loss, module, SGD(), dataset, model_dir=tmp_path)

    optimizer(0).optimize()
    optimizer(0).load_checkpoint(tmp_path)
    changed = optimizer(1)
    with pytest.raises(TrainingError, match=r"the op '.*Bucketize' has changed"):
        changed.load_checkpoint(tmp_path)
    fresh = changed.warm_start(tmp_path, allow_unmatched=True).fresh
    assert {way for way in WAYS for name in fresh if way in name} == WAYS.keys()
    assert len(fresh) == len(WAYS)


def test_ids_that_a_map_makes(tmp_path):
    def optimizer(salt, tokens):
        hashing = keras.layers.Hashing(8, salt=salt)
        lookup = keras.layers.StringLookup(vocabulary=tokens)
        x = {name: keras.Input((1,), dtype="int64", name=name) for name in ["hashed", "known"]}
        rows = [keras.layers.Embedding(8, 1, name=f"{name}_rows")(x[name]) for name in x]
        model = keras.Model(x, keras.layers.Flatten()(keras.layers.Add()(rows)))
        model.compile("sgd", "mse")
        dataset = TFDataset.from_ndarrays(RECORDS, BATCH).map(
            lambda x, y: ({"hashed": hashing(x["ad"]), "known": lookup(x["ad"])}, y)
        )
        return TFOptimizer.from_keras(model, dataset, model_dir=tmp_path, progress=False)

    optimizer(1, ["tea", "jam"]).optimize()
    optimizer(1, ["tea", "jam"]).load_checkpoint(tmp_path)
    with pytest.raises(TrainingError, match="the map that makes 'hashed' has changed"):
        optimizer(2, ["tea", "jam"]).load_checkpoint(tmp_path)
    report = optimizer(1, ["jam", "tea"]).warm_start(tmp_path, allow_unmatched="known")
    assert list(report.fresh) == ["known_rows/embeddings"]
