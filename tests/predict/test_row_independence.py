"""Each record gets the prediction that it gets alone, however the records are laid out."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontends.keras.twins import IS_KERAS_3_8
from tests.harness import to_rdd
from tfspark import KerasModel, TFDataset, TFNet, TFPredictor, TFSparkWarning, TrainingError
from tfspark.compiler.row_independence import plan_prediction
from tfspark.data.blocks import to_blocks
from tfspark.data.schema import FieldSpec, Schema
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.spark.scoring.batching import by_shape

RANDOM = np.random.default_rng(0)
LENGTHS = [3, 9, 4, 20, 4, 3, 12, 4, 3, 9, 4]
TOKENS = np.array([RANDOM.integers(1, 9, length) for length in LENGTHS], object)
TEXTS = np.array([" ".join(map(str, row)) for row in TOKENS], object)
X = RANDOM.normal(size=(len(LENGTHS), 4)).astype(np.float32)


def over_tokens(*layers, package=keras, shape=(None,), dtype="int64", first=()):
    package.utils.set_random_seed(0)
    table = package.layers.Embedding(12, 4, embeddings_initializer="he_normal")
    return package.Sequential([package.Input(shape, dtype=dtype), *first, table, *layers])


def over_text(**options):
    split = keras.layers.TextVectorization(vocabulary=list("12345678"), **options)
    pool = keras.layers.GlobalAveragePooling1D()
    return over_tokens(pool, shape=(), dtype="string", first=[split])


def of_keras(model, records):
    alone = [np.asarray(model(tf.constant([row])))[0] for row in records]
    return TFPredictor.from_keras(model), records, alone


def of_graph(function, rows=None):
    """A graph with a fixed batch size is given a batch that holds only the one record."""
    with tf.Graph().as_default():
        x, session = tf.placeholder(tf.float32, [rows, 4]), tf.Session()
        output = function(x)
    alone = [session.run(output, {x: [row] * (rows or 1)})[0] for row in X]
    return TFPredictor(session, output, x), X, alone


MODELS = {
    "pooled tokens": lambda: of_keras(
        over_tokens(keras.layers.Conv1D(3, 3), keras.layers.GlobalMaxPooling1D()), TOKENS
    ),
    "a score for each token": lambda: of_keras(over_tokens(keras.layers.Softmax(1)), TOKENS),
    "text that the graph pads": lambda: of_keras(over_text(), TEXTS),
    "a maximum over the batch": lambda: of_graph(lambda x: x / tf.reduce_max(tf.abs(x))),
    "a fixed batch size": lambda: of_graph(lambda x: x + tf.reduce_mean(x, 0), rows=4),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


def assert_rows(found, expected):
    assert len(found) == len(expected)
    for own, other in zip(found, expected, strict=True):
        assert np.shape(own) == np.shape(other)
        np.testing.assert_allclose(own, other, atol=1e-5)


@pytest.mark.filterwarnings("ignore:each record is scored by itself")
@settings(max_examples=4)
@given(
    order=st.permutations(range(len(LENGTHS))),
    cuts=st.lists(st.integers(0, len(LENGTHS)), max_size=2),
    rows=st.sampled_from([2, 3, None, 1]),
)
def test_no_partitioning_order_or_batch_size_changes_a_score(sc, model, order, cuts, rows):
    predictor, records, alone = model
    rdd = to_rdd(sc, [records[order]], np.diff([0, *sorted(cuts), len(order)]).tolist())
    found = predictor.predict(rdd, batch_per_thread=rows).collect()
    assert_rows(found, [alone[number] for number in order])


def test_every_way_to_score_gives_a_record_its_own_score(sc, tmp_path):
    model = over_tokens(keras.layers.Softmax(1))
    predictor, _, alone = of_keras(model, TOKENS)
    model.export(tmp_path / "model", verbose=False)
    net = TFNet.from_saved_model(tmp_path / "model")
    dataset = TFDataset.from_ndarrays(TOKENS, batch_per_thread=4)
    assert_rows(predictor.predict(dataset).collect(), alone)
    assert_rows(net.predict(TOKENS).collect(), alone)
    assert_rows(net.predict(TOKENS, distributed=False), alone)
    pooled = keras.Sequential([model, keras.layers.GlobalMaxPooling1D()])
    assert_rows(KerasModel(pooled).predict(TOKENS, distributed=True), [a.max(0) for a in alone])


def test_the_driver_scores_records_alone_too(graph):
    x = tf.placeholder(tf.float32, [None, 4])
    net = TFNet(tf.Session(), x, x / tf.reduce_max(tf.abs(x)))
    with pytest.warns(TFSparkWarning, match=r"(?s)by itself.*the op Max.*test_row_independence"):
        found = net.predict(X, distributed=False)
    np.testing.assert_allclose(found, X / np.abs(X).max(1, keepdims=True), rtol=1e-6)


def test_records_are_grouped_by_the_shapes_of_all_their_inputs():
    schema = Schema([FieldSpec(name, (None,), "int64") for name in "ab"])
    (block,) = to_blocks(schema, [(row, row[: 1 + n % 2]) for n, row in enumerate(TOKENS)])
    groups = by_shape(block.columns, np.arange(block.rows))
    assert sorted(map(list, groups)) == [[0, 8], [1, 9], [2, 4, 10], [3], [5], [6], [7]]


def test_many_records_keep_their_order_across_blocks_and_windows(sc, graph):
    def record(number):
        return [np.full(1 + number * 7919 % 600, number)]

    x = tf.placeholder(tf.int64, [None, None])
    outputs = [tf.reduce_mean(x, 1), tf.tile(x, [1, 40])]  # 10 MB in, and 400 MB out
    scored = TFPredictor(tf.Session(), outputs, x).predict(sc.range(4000, numSlices=1).map(record))
    found = scored.map(lambda row: (row[0], len(row[1]))).collect()
    assert found == [(number, 40 * len(record(number)[0])) for number in range(4000)]


def attention(package):
    own, tokens = package.layers, package.Input((None,), dtype="int64")
    hidden = own.Embedding(12, 4, mask_zero=True)(tokens)
    hidden = own.MultiHeadAttention(2, 2)(hidden, hidden, use_causal_mask=True)
    return package.Model(tokens, own.GlobalAveragePooling1D()(own.LayerNormalization()(hidden)))


def ragged_mean():
    layers = [tf_keras.layers.Embedding(12, 4), tf_keras.layers.GlobalAveragePooling1D()]
    return tf_keras.Sequential([tf_keras.Input((None,), dtype="int64", ragged=True), *layers])


@pytest.mark.parametrize(
    ("make", "same_shape"),
    [
        (lambda: over_tokens(keras.layers.Bidirectional(keras.layers.LSTM(2))), (0,)),
        (lambda: attention(keras), (0,)),
        (lambda: attention(tf_keras), (0,)),
        pytest.param(
            lambda: over_text(output_sequence_length=5),
            (),
            marks=pytest.mark.skipif(IS_KERAS_3_8, reason="its layer hides that length"),
        ),
        (ragged_mean, ()),
    ],
)
def test_usual_models_run_in_batches(make, same_shape):
    frontend = KerasFrontend(make(), None)
    schema = frontend.input_schema()
    plan = plan_prediction(frontend.prediction(schema), schema, 128)
    assert (plan.is_alone, plan.same_shape) == (False, same_shape)


@pytest.mark.filterwarnings("ignore:each record is scored by itself")
def test_a_ragged_input_that_the_graph_pads_again(sc, graph):
    dataset = TFDataset.from_ndarrays(TOKENS, batch_per_thread=16)
    (name,) = tf.nest.flatten(dataset.input_names)
    ragged = dataset.ragged(name)
    outputs = [ragged.to_tensor(), tf.ragged.boolean_mask(ragged, ragged > 4).to_tensor()]
    for output, expected in zip(outputs, [TOKENS, [row[row > 4] for row in TOKENS]], strict=True):
        assert_rows(TFPredictor(tf.Session(), output).predict().collect(), expected)


@pytest.mark.parametrize("fused", [True, False])
def test_batch_norm_in_training_mode_is_refused_unless_each_record_is_its_batch(sc, graph, fused):
    x, session, images = (
        tf.placeholder(tf.float32, [None, 2, 1, 2]),
        tf.Session(),
        X.reshape(-1, 2, 1, 2),
    )
    output = slim.batch_norm(x, fused=fused, updates_collections=None)
    session.run(tf.global_variables_initializer())
    predictor = TFPredictor(session, output, x)
    with pytest.raises(TrainingError, match=r"batch norm is in training mode.*batch size of 1"):
        predictor.predict(images)
    with warnings.catch_warnings(action="ignore"):
        found = predictor.predict(images, batch_per_thread=1).collect()
    assert_rows(found, [session.run(output, {x: [image]})[0] for image in images])


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
def test_layer_norm_is_not_taken_for_batch_norm(sc):
    model = tf_keras.Sequential([tf_keras.Input((2, 2)), tf_keras.layers.LayerNormalization()])
    found = KerasModel(model).predict(X.reshape(-1, 2, 2), distributed=True)
    np.testing.assert_allclose(found, model(X.reshape(-1, 2, 2)), atol=1e-4)


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("in_branch", [True, False])
def test_a_graph_that_carries_state_is_refused(sc, graph, use_resource, in_branch):
    x = tf.placeholder(tf.float32, [None, 4])
    total = tf.get_variable("total", initializer=0.0, use_resource=use_resource)

    def add():
        return tf.identity(total.assign_add(tf.reduce_sum(x)))

    if in_branch and not use_resource:
        tf.disable_control_flow_v2()
    try:
        output = x + (tf.cond(x[0, 0] > 0, add, lambda: 0.0) if in_branch else add())
    finally:
        tf.enable_control_flow_v2()
    predictor = TFPredictor(tf.Session(), output, x)
    with pytest.raises(TrainingError, match="stateful: each batch changes 'total'"):
        predictor.predict(X)
    with pytest.raises(TrainingError, match="stateful"):
        predictor.evaluate(X, metrics={"mean": tf.reduce_mean(output)})


def test_a_copy_of_a_graph_keeps_its_state_or_is_refused(graph):
    x, session = tf.placeholder(tf.float32, [None]), tf.Session()
    kept, lost = (
        tf.get_variable(str(own), initializer=0.0, use_resource=own) for own in (True, False)
    )
    session.run(tf.global_variables_initializer())
    net = TFNet.from_session(session, x, x + kept.assign_add(1.0))
    assert [net.forward(np.zeros(1)).item() for _ in range(2)] == [1, 2]
    with pytest.raises(TrainingError, match="use_resource=True"):
        TFNet.from_session(session, x, x + lost.assign_add(1.0))


def test_an_output_may_be_an_input(sc, graph):
    ids, x = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, 4])
    keys = 2**60 + np.arange(len(X))
    found = TFPredictor(tf.Session(), [ids, x[:, 0], ids], [ids, x]).predict([keys, X]).collect()
    assert found == [[key, row[0], key] for key, row in zip(keys, X, strict=True)]


def test_doubles_reach_a_model_that_takes_them(sc, graph):
    x, values = tf.placeholder(tf.float64, [None, 1]), np.array([[0.1], [2.0**24 + 1]])
    np.testing.assert_array_equal(TFPredictor(tf.Session(), x, x).predict(values).collect(), values)


def test_an_id_is_not_rounded_to_fit_its_placeholder(sc, graph):
    x = tf.placeholder(tf.float32, [None])
    with pytest.raises(Exception, match="holds 16777217, which float32 cannot hold"):
        TFPredictor(tf.Session(), x, x).predict(np.array([1, 2**24 + 1])).collect()


def test_copies_of_a_record_do_not_stand_in_for_it_in_a_sum(sc):
    predictor, *_ = of_graph(lambda x: x / tf.reduce_sum(x), rows=4)
    with pytest.raises(TrainingError, match=r"Sum mixes the records.*cannot run on one record"):
        predictor.predict(X)
