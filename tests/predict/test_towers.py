"""Several inputs of varying length are scored in full batches, and still without padding."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from keras import layers

from tfspark import KerasModel, TFDataset, TFPredictor
from tfspark.compiler.row_independence import plan_prediction
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.spark.scoring import batch_predictor

pytestmark = pytest.mark.usefixtures("without_spark")

COUNT = 40
RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(2, 6, (2, COUNT))[[0, 1, 1]]  # the last two lists are equally long
LISTS = [np.array([RANDOM.integers(1, 9, n) for n in own], object) for own in LENGTHS]
X = [*LISTS, RANDOM.normal(size=(COUNT, 2)).astype(np.float32)]
Y = RANDOM.normal(size=(COUNT, 1)).astype(np.float32)


def mean(vectors):
    return layers.GlobalAveragePooling1D()(vectors)


def apart(a, b, c, numbers):
    return [mean(a), layers.GlobalMaxPooling1D()(b), layers.LSTM(2)(c), numbers]


def weighted(a, b, c, numbers):
    return [mean(a * numbers[:, None, :1]), mean(b * c)]


def attending(a, b, c, numbers):
    return [mean(layers.Attention()([a, mean(b)[:, None]])), mean(b), mean(c)]


def end_to_end(a, b, c, numbers):
    return [mean(layers.concatenate([a, b, c], 1)), numbers]


def make_model(parts):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((None,), dtype="int64") for _ in LISTS] + [keras.Input((2,))]
    table = layers.Embedding(9, 3, embeddings_initializer="he_normal")  # padding would count
    hidden = layers.concatenate(parts(*map(table, inputs[:3]), inputs[3]))
    model = keras.Model(inputs, layers.Dense(1)(layers.Dense(4, "tanh")(hidden)))
    model.compile("sgd", "mse", metrics=["mae"])
    return model


def alone(model):
    call = tf.function(model, reduce_retracing=True)
    return np.concatenate([call([own[n][None] for own in X]) for n in range(COUNT)])


@pytest.mark.parametrize(
    ("parts", "towers"),
    [
        (apart, [(0,), (1,), (2,)]),
        (weighted, [(0,), (1, 2)]),
        (attending, [(0, 1), (2,)]),
        (end_to_end, []),
    ],
)
def test_each_record_gets_the_score_that_it_gets_alone(parts, towers):
    model = make_model(parts)
    frontend, expected = KerasFrontend(model, None), alone(model)
    schema = frontend.input_schema()
    plan = plan_prediction(frontend.prediction(schema), schema, 128)
    assert [tower.same_shape for tower in plan.towers] == towers
    found = KerasModel(model).predict(X, batch_per_thread=7, distributed=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("waiting_bytes", [300, 1 << 20])
def test_evaluation_runs_the_towers_too(monkeypatch, waiting_bytes):
    model, runs = make_model(apart), []
    feed = batch_predictor.BatchPredictor._feed
    monkeypatch.setattr(batch_predictor, "_WAITING_BYTES", waiting_bytes)
    monkeypatch.setattr(
        batch_predictor.BatchPredictor,
        "_feed",
        lambda self, window, *rest: runs.append(bool(window.given)) or feed(self, window, *rest),
    )
    found = KerasModel(model).evaluate(X, Y, 8, distributed=True)
    errors = alone(model) - Y
    assert found == pytest.approx({"loss": np.mean(errors**2), "mae": np.mean(abs(errors))}, 1e-4)
    assert COUNT / 8 <= sum(runs) <= COUNT / 4


@pytest.mark.parametrize("join", [lambda a, b: a * b, lambda a, b: b])
def test_a_graph_whose_towers_are_outputs(sc, graph, join):
    dataset = TFDataset.from_ndarrays(LISTS[:2], batch_per_thread=16)
    first, second = (tf.reduce_mean(tf.cast(each, tf.float32), 1) for each in dataset.tensors)
    found = TFPredictor(tf.Session(), [first, join(first, second)]).predict().collect()
    expected = [[a.mean(), join(a.mean(), b.mean())] for a, b in zip(*LISTS[:2], strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
