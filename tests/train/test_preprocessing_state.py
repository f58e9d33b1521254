"""A checkpoint holds the vocabularies and statistics that its weights were trained with."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests.frontends.keras.twins import assert_same_variables
from tests.harness import assert_same, dataset_of, optimizer_of, values, weight
from tests.train.adapted_runs import BATCH, click_model, day, optimizer_for, tensors, train
from tfspark import SGD, MaxEpoch, TFDataset, TFOptimizer, TrainingError

pytestmark = pytest.mark.usefixtures("without_spark")
FEATURES, LABELS = day(1)


def by_fit(package=keras):
    model = click_model(FEATURES, package)
    model.fit(tensors(FEATURES), LABELS, BATCH, 2, shuffle=False, verbose=0)
    return model


def scores(model):
    return model.predict(tensors(day(2)[0]), verbose=0)


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_layers_that_were_adapted_again_get_their_state_back(tmp_path, package):
    saved, model = train(tmp_path, package), click_model(day(2)[0], package)
    scores(model)  # Keras keeps this trace, with the other day's tables
    optimizer = optimizer_for(model, day(1))
    optimizer.load_checkpoint(tmp_path)
    np.testing.assert_allclose(scores(model), scores(saved), atol=1e-6)
    optimizer.optimize(MaxEpoch(2))
    expected = by_fit(package)
    np.testing.assert_allclose(scores(model), scores(expected), atol=1e-4)

    def reopened(model):
        model.save(tmp_path / "model.keras")
        return package.models.load_model(tmp_path / "model.keras")

    np.testing.assert_allclose(scores(reopened(model)), scores(reopened(expected)), atol=1e-4)


def test_what_45f1fbc_wrote_resumes_to_the_result_of_fit(caplog):
    model = click_model(FEATURES)
    optimizer = optimizer_for(model, day(1))
    optimizer.load_checkpoint(Path(__file__).parent / "released-45f1fbc")
    assert "has no vocabularies" in caplog.text
    assert [epoch["records"] for epoch in optimizer.optimize(MaxEpoch(2)).epochs] == [24]
    expected = by_fit()
    assert_same_variables(model.weights, expected.weights)
    assert_same_variables(model.optimizer.variables, expected.optimizer.variables)


WORDS = np.array(["ant", "bee", "cat", "bee"] * 2, object), np.arange(8, dtype=np.float32)


def word_model(lookup, rows=5):
    word = keras.Input((), dtype="string")
    model = keras.Model(word, keras.layers.Embedding(rows, 1)(lookup(word)))
    model.compile("sgd", "mse")
    return model


def adapted(*words):
    lookup = keras.layers.StringLookup(name="words")
    lookup.adapt(list(words))
    return lookup


def test_a_layer_that_cannot_take_the_saved_vocabulary_is_refused_and_left_alone(tmp_path):
    saved = word_model(adapted("ant", "bee", "cat"))
    optimizer_for(saved, WORDS, model_dir=tmp_path).optimize()
    given = keras.layers.StringLookup(vocabulary=["ant", "cat", "bee"], name="words")
    for lookup, rows in [(given, 5), (adapted("ant", "bee", "cat", "dog", "eel"), 6)]:
        model, vocabulary = word_model(lookup, rows), lookup.get_vocabulary()
        before = model.get_weights()
        with pytest.raises(TrainingError, match=r"'words' has changed its vocabulary.*warm_start"):
            optimizer_for(model, WORDS).load_checkpoint(tmp_path)
        assert lookup.get_vocabulary() == vocabulary
        np.testing.assert_array_equal(model.get_weights(), before)
    fresh = word_model(keras.layers.StringLookup(name="words"))  # never adapted
    optimizer_for(fresh, WORDS).load_checkpoint(tmp_path)
    np.testing.assert_array_equal(fresh(tf.constant(WORDS[0])), saved(tf.constant(WORDS[0])))


def test_a_graphs_table_must_have_the_saved_entries_in_any_order(sc, tmp_path):
    def optimizer(ids):
        def model(word, y):
            entries = tf.lookup.KeyValueTensorInitializer(list(ids), list(ids.values()))
            rows = tf.lookup.StaticHashTable(entries, 0).lookup(word)
            return tf.reduce_mean(tf.square(tf.gather(weight("w", 3), rows) - y))

        return optimizer_of(model, dataset_of(sc, WORDS, 8), model_dir=tmp_path)

    saved, same = optimizer({"ant": 1, "bee": 2}), optimizer({"bee": 2, "ant": 1})
    saved.optimize()
    same.load_checkpoint(tmp_path)
    assert_same(values(same.sess), values(saved.sess), 0)
    with pytest.raises(TrainingError, match=r"(?s)other entries.*warm_start.*StaticHashTable"):
        optimizer({"ant": 2, "bee": 1}).load_checkpoint(tmp_path)


def test_a_function_was_traced_once_so_its_layers_must_have_the_saved_state(tmp_path):
    def optimizer(*words):
        model = word_model(adapted(*words))

        def loss(word, y):
            return tf.reduce_mean(tf.square(model(word)[:, 0] - y))

        dataset = TFDataset.from_ndarrays(WORDS, 8)
        return TFOptimizer.from_function(loss, model, SGD(), dataset, model_dir=tmp_path)

    optimizer("ant", "ant", "bee").optimize()
    optimizer("ant", "ant", "bee").load_checkpoint(tmp_path)
    with pytest.raises(TrainingError, match="'words' has changed its vocabulary"):
        optimizer("ant", "bee", "bee").load_checkpoint(tmp_path)
