"""Two days with ``warm_start`` equal one process that knew every token from the start."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests.frontends.keras.twins import assert_same_variables
from tests.harness import RATE, assert_same, dataset_of, in_one_process, in_order, values, weight
from tests.train import adapted_runs
from tests.train.adapted_runs import BATCH, optimizer_for, tensors
from tfspark import Adam, KerasModel, MaxEpoch, TFOptimizer, TrainingError, ZooOptimizer

pytestmark = pytest.mark.usefixtures("without_spark")
MONDAY = {"ad": ["a", "b", "c", "gone"], "tag": [10, 20, 30], "title": ["x", "y"]}
TUESDAY = {"ad": ["new", "c", "a", "é", "b"], "tag": [30, 40, 10, 20], "title": ["z", "y", "x"]}
EVER = {name: list(dict.fromkeys(MONDAY[name] + TUESDAY[name])) for name in MONDAY}


def records(tokens, seed):
    """Each day also has a token that no vocabulary knows."""
    random = np.random.default_rng(seed)
    features = {
        "ad": random.choice([*tokens["ad"], "?"], (32, 1)).astype(object),
        "price": random.normal(size=(32, 2)).astype(np.float32),
        "tag": random.choice([*tokens["tag"], 99], (32, 2)),
        "title": np.array(
            [[" ".join(random.choice(tokens["title"], 3))] for _ in range(32)], object
        ),
    }
    return features, random.normal(size=(32, 1)).astype(np.float32)


DAYS = records(MONDAY, 1), records(TUESDAY, 2)


def row(token, size):
    """The first value of a token's row, which is the same wherever the token stands."""
    return np.random.default_rng(list(str(token).encode())).normal(size=size) / 2


def click_model(tokens, optimizer, package=keras, order=("ads", "bias")):
    """One lookup feeds two tables, and two encodings share a kernel with other features."""
    layers = package.layers
    shapes = {
        "ad": (1, "string"),
        "price": (2, "float32"),
        "tag": (2, "int64"),
        "title": (1, "string"),
    }
    x = {name: package.Input((n,), dtype=kind, name=name) for name, (n, kind) in shapes.items()}
    ids = layers.StringLookup(vocabulary=tokens["ad"], name="ad_ids")(x["ad"])
    tables = {name: layers.Embedding(len(tokens["ad"]) + 1, 2, name=name) for name in order}
    tags = layers.IntegerLookup(vocabulary=tokens["tag"], output_mode="multi_hot", name="tags")
    words = layers.TextVectorization(
        6, output_mode="count", vocabulary=tokens["title"], pad_to_max_tokens=True, name="words"
    )
    rows = [layers.Flatten()(table(ids)) for table in tables.values()]
    parts = [tags(x["tag"]), x["price"], layers.Flatten()(words(x["title"])), layers.Add()(rows)]
    floats = [layers.Rescaling(1.0)(part) for part in parts]
    dense = layers.Dense(1, name="out")
    model = package.Model(x, dense(layers.Concatenate()(floats)))
    for name, table in tables.items():
        table.set_weights([np.array([row(name + t, 2) for t in ["?", *tokens["ad"]]])])
    titles = ["?", *tokens["title"], *range(5 - len(tokens["title"]))]
    columns = [99, *tokens["tag"], "p0", "p1", *titles, "e0", "e1"]
    dense.set_weights([np.array([row(column, 1) for column in columns]), np.zeros(1)])
    model.compile(optimizer, "mse")
    return model


def scores(model):
    return model.predict(tensors(DAYS[1][0]), verbose=0)


def by_fit(optimizer, package=keras):
    model = click_model(EVER, optimizer, package)
    for features, labels in DAYS:
        model.fit(tensors(features), labels, BATCH, 2, shuffle=False, verbose=0)
    return scores(model)


OPTIMIZERS = {
    "Adam": lambda package: package.optimizers.Adam(0.05),
    "Adagrad": lambda package: package.optimizers.Adagrad(0.1),
    "averaged": lambda package: package.optimizers.SGD(0.05, 0.9, use_ema=True, ema_momentum=0.5),
}


@pytest.mark.parametrize(
    ("name", "package", "source"),
    [
        ("Adam", keras, "checkpoint"),
        ("Adagrad", keras, "model.keras"),
        ("averaged", keras, "model.keras"),
        ("Adagrad", tf_keras, "checkpoint"),
        ("Adam", tf_keras, "model.keras"),
    ],
)
def test_rows_follow_their_tokens(tmp_path, name, package, source):
    monday = click_model(MONDAY, OPTIMIZERS[name](package), package)
    optimizer_for(monday, DAYS[0], model_dir=tmp_path / "checkpoint").optimize(MaxEpoch(2))
    monday.save(tmp_path / "model.keras")
    # The other order of the layers also gives the optimizer's variables other numbers.
    tuesday = click_model(TUESDAY, OPTIMIZERS[name](package), package, order=("bias", "ads"))
    optimizer = optimizer_for(tuesday, DAYS[1], model_dir=tmp_path / "checkpoint")
    report = optimizer.warm_start(tmp_path / source)
    weights = {name: rows for name, rows in report.moved.items() if ".optimizer" not in name}
    assert weights.keys() == {"ads/embeddings", "bias/embeddings", "out/kernel"}
    assert weights["ads/embeddings"] == 2
    assert "out/bias" in report.loaded
    assert (report.fresh, report.unused, optimizer.epoch, optimizer.step) == ({}, (), 0, 0)
    assert [epoch["epoch"] for epoch in optimizer.optimize(MaxEpoch(2)).epochs] == [1, 2]
    assert (optimizer.epoch, optimizer.step) == (2, 4)
    expected = by_fit(OPTIMIZERS[name](package), package)
    np.testing.assert_allclose(scores(tuesday), expected, atol=1e-4)
    assert sorted(path.name for path in tmp_path.glob("checkpoint/run-*")) == ["run-1", "run-2"]


@pytest.mark.parametrize("norm", [keras.layers.BatchNormalization, keras.layers.LayerNormalization])
def test_the_spare_columns_of_an_encoding_keep_their_weights(tmp_path, norm):
    def model_of(tokens):
        ad = keras.Input((1,), dtype="string")
        ids = keras.layers.StringLookup(vocabulary=tokens, name="ids")(ad)
        columns = norm(name="norm")(keras.layers.CategoryEncoding(9)(ids))
        model = keras.Model(ad, keras.layers.Dense(1, name="out")(columns))
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    monday, tuesday = model_of(MONDAY["ad"]), model_of(MONDAY["ad"][::-1])
    ads, labels = DAYS[0][0]["ad"], DAYS[0][1]
    monday.fit(tf.constant(ads), labels, BATCH, verbose=0)
    monday.save(tmp_path / "model.keras")
    report = optimizer_for(tuesday, (ads, labels)).warm_start(tmp_path / "model.keras")
    assert report.moved["out/kernel"] == 0
    np.testing.assert_allclose(tuesday(tf.constant(ads)), monday(tf.constant(ads)), atol=1e-5)


def test_keras_model_starts_warm(tmp_path):
    options = {"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0}
    monday, tuesday = (
        click_model(tokens, OPTIMIZERS["Adam"](keras)) for tokens in (MONDAY, TUESDAY)
    )
    KerasModel(monday, tmp_path).fit(*DAYS[0], **options)
    KerasModel(tuesday).fit(*DAYS[1], warm_start=tmp_path, **options)
    np.testing.assert_allclose(scores(tuesday), by_fit(OPTIMIZERS["Adam"](keras)), atol=1e-4)


WORDS = [(features["ad"][:, 0], labels) for features, labels in DAYS]


def word_loss(tokens):
    """A graph's own table, whose one OOV row follows the tokens."""

    def loss(word, y):
        entries = tf.lookup.KeyValueTensorInitializer(tokens, np.arange(len(tokens)))
        ids = tf.lookup.StaticVocabularyTable(entries, 1).lookup(word)
        start = np.float32([row(token, 2) for token in [*tokens, "?"]])
        rows = tf.gather(tf.get_variable("table", initializer=start), ids)
        return tf.reduce_mean(tf.square(rows @ weight("w", 2, 1) - y))

    return loss


@pytest.mark.parametrize("kind", ["optim method", "train op"])
def test_a_graph_over_three_starts(sc, tmp_path, kind):
    def optimizer_on(tokens, day):
        with tf.Graph().as_default():
            loss = word_loss(tokens)(*dataset_of(sc, WORDS[day], BATCH).tensors)
            options = {"model_dir": tmp_path, "progress": False}
            if kind == "optim method":
                return TFOptimizer(loss, Adam(RATE), **options)
            step = ZooOptimizer(tf.train.AdamOptimizer(RATE)).minimize(loss)
            return TFOptimizer.from_train_op(step, loss, **options)

    optimizer_on(MONDAY["ad"], 0).optimize()
    for _ in range(2):
        optimizer = optimizer_on(TUESDAY["ad"], 1)
        optimizer.warm_start(tmp_path)
        optimizer.optimize()
    both = [np.concatenate(parts) for parts in zip(WORDS[0], WORDS[1], WORDS[1], strict=True)]
    adam = tf.train.AdamOptimizer(RATE).minimize
    expected = in_one_process(word_loss(EVER["ad"]), both, in_order(96, BATCH, 1), adam)
    expected["table"] = expected["table"][[*map(EVER["ad"].index, TUESDAY["ad"]), -1]]
    assert_same({name: values(optimizer.sess)[name] for name in expected}, expected)


IDS = np.arange(32) % 5, np.arange(32, dtype=np.float32) % 3


def id_model(rows, *others, is_hashed=False, optimizer="adam"):
    layers = [keras.layers.Hashing(rows)] * is_hashed + [keras.layers.Embedding(rows, 2), *others]
    model = keras.Sequential([keras.Input((), dtype="int64"), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


@pytest.fixture(scope="module")
def saved(sc, tmp_path_factory):
    model, folder = id_model(5), tmp_path_factory.mktemp("ids")
    optimizer_for(model, IDS, model_dir=folder).optimize()
    return model, folder


def test_a_table_that_only_grew_keeps_its_rows_and_todays_learning_rate_stays(saved):
    model = id_model(8, optimizer=keras.optimizers.Adam(0.5))
    start = model.get_weights()[0]
    report = optimizer_for(model, IDS).warm_start(saved[1])
    assert report.moved["embedding/embeddings"] == 3
    expected = np.concatenate([saved[0].get_weights()[0], start[5:]])
    np.testing.assert_array_equal(model.get_weights()[0], expected)
    assert (model.optimizer.iterations.numpy(), model.optimizer.learning_rate.numpy()) == (2, 0.5)


@pytest.mark.parametrize(
    ("build", "reason", "allowed"),
    [
        (lambda: id_model(4), r"embedding/embeddings: it is \[4, 2\], and was \[5, 2\]", "emb"),
        (lambda: id_model(8, is_hashed=True), r"embeddings: it is \[8, 2\]", ["emb"]),
        (lambda: id_model(5, keras.layers.Dense(2, name="new")), "new/bias: it was not", ["new/"]),
        (lambda: id_model(5, optimizer="adagrad"), "Adagrad/accumulators: it was not saved", True),
    ],
)
def test_what_cannot_be_matched_is_an_error_unless_it_is_allowed(saved, build, reason, allowed):
    model = build()
    optimizer, before = optimizer_for(model, IDS), model.get_weights()
    with pytest.raises(TrainingError, match=f"(?s)allow_unmatched=.*{reason}"):
        optimizer.warm_start(saved[1])
    np.testing.assert_equal(model.get_weights(), before)
    assert optimizer.warm_start(saved[1], allow_unmatched=allowed).fresh
    assert_same_variables(model.weights[-2:], saved[0].weights[-2:], 0)


def test_a_keras_file_lacks_the_state_of_an_optim_method_which_a_checkpoint_has(tmp_path):
    monday, tuesday, both = id_model(5), id_model(5), id_model(5)
    both.set_weights(monday.get_weights())
    optimizer_for(monday, IDS, optimizer=Adam(0.1, lazy=True), model_dir=tmp_path).optimize()
    monday.save(tmp_path / "model.keras")
    optimizer = optimizer_for(tuesday, IDS, optimizer=Adam(0.1, lazy=True))
    with pytest.raises(TrainingError, match="train with model_dir="):
        optimizer.warm_start(tmp_path / "model.keras")
    optimizer.warm_start(tmp_path)
    optimizer.optimize()
    adam = keras.optimizers.Adam(0.1, epsilon=1e-8)
    for rows in [slice(BATCH), slice(BATCH, None)] * 2:  # every batch has every id
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(both(IDS[0][rows])[:, 0] - IDS[1][rows]))
        dense = map(tf.convert_to_tensor, tape.gradient(loss, both.weights))
        adam.apply(list(dense), both.weights)
    np.testing.assert_allclose(tuesday.get_weights()[0], both.get_weights()[0], atol=1e-4)


def test_a_saved_weight_that_the_model_lacks_is_named(saved):
    model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(5, 2)])
    model.compile("adam", "mse")
    optimizer = optimizer_for(model, (IDS[0], np.ones((32, 2))))
    with pytest.raises(TrainingError, match="dense/bias: the model no longer has it"):
        optimizer.warm_start(saved[1])
    report = optimizer.warm_start(saved[1], allow_unmatched="dense")
    assert report.unused == ("dense/bias", "dense/kernel")


def test_ids_that_are_crossed_cannot_follow_their_tokens(tmp_path):
    def optimizer(tokens):
        word = keras.Input((), dtype="string")
        ids = keras.layers.StringLookup(vocabulary=tokens, name="ads")(word)
        crossed = keras.layers.HashedCrossing(7)((ids, ids))
        model = keras.Model(word, keras.layers.Embedding(7, 1, name="pairs")(crossed))
        model.compile("sgd", "mse")
        return optimizer_for(model, WORDS[0], model_dir=tmp_path)

    optimizer(["a", "b"]).optimize()
    assert "pairs/embeddings" in optimizer(["a", "b"]).warm_start(tmp_path).loaded
    with pytest.raises(TrainingError, match="pairs/embeddings: it depends on the layer 'ads'"):
        optimizer(["b", "a"]).warm_start(tmp_path)


def test_each_kind_of_adapted_layer_and_a_checkpoint_without_vocabularies(tmp_path):
    features, labels = day = adapted_runs.day(1)
    monday, tuesday = adapted_runs.train(tmp_path), adapted_runs.click_model(adapted_runs.day(2)[0])
    for then, now in zip(monday.layers, tuesday.layers, strict=True):
        if isinstance(now, keras.layers.Normalization | keras.layers.Discretization):
            now.adapt(features["price"])
        elif isinstance(now, keras.layers.TextVectorization):  # the same weights, in another order
            tokens, weights = then.get_vocabulary(), then._lookup_layer.idf_weights.numpy()
            order = [0, *range(len(tokens) - 1, 0, -1)]
            now.set_vocabulary([tokens[n] for n in order], weights[order])
    optimizer = optimizer_for(tuesday, (features, labels))
    assert optimizer.warm_start(tmp_path).moved
    expected = monday(tensors(features))
    np.testing.assert_allclose(tuesday(tensors(features)), expected, atol=1e-5)
    with pytest.raises(TrainingError, match="whose earlier tokens were not saved"):
        optimizer_for(tuesday, day).warm_start(Path(__file__).parent / "released-45f1fbc")


def test_a_resume_with_nothing_to_train_on_other_records_is_an_error(saved):
    def resumed(arrays):
        optimizer = optimizer_for(id_model(5), arrays)
        optimizer.load_checkpoint(saved[1])
        return optimizer.optimize().epochs

    assert resumed(tuple(array[::-1] for array in IDS)) == []
    for arrays in [(IDS[0], IDS[1] + 1), (IDS[0][:20], IDS[1][:20])]:
        with pytest.raises(TrainingError, match=r"on other records.*warm_start"):
            resumed(arrays)
