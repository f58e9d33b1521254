"""Training on sparse tensors, by several workers, against one process."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow.compat.v1 as tf
import tf_keras
from pyspark.ml.linalg import Vectors

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import assert_same, in_order, weight
from tests.optim.test_row_updates import OwnStep
from tests.worker.team import Job, train_graph, train_keras
from tfspark import SGD, Adam, ZooOptimizer
from tfspark.data.schema import FieldSpec, Part, Schema
from tfspark.frontends.tensors import export_spec
from tfspark.graph.placeholders import Placeholders
from tfspark.predict.export import write_saved_model

SIZE, RECORDS = 1 << 15, 18  # the last batch has fewer records than there are workers
RANDOM = np.random.default_rng(0)
X = np.zeros((RECORDS, SIZE), np.float32)
X[:, 5::3000] = RANDOM.normal(size=(RECORDS, 11)) * (RANDOM.random((RECORDS, 11)) < 0.4)
X[[1, 4, 7, 15]] = 0  # all of worker 1's first records, and the end of a batch
Y = RANDOM.normal(size=(RECORDS, 1)).astype(np.float32)
JOB = Job(
    Schema((FieldSpec("x", (SIZE,), "float32"), FieldSpec("y", (1,), "float32"))),
    [(Vectors.sparse(SIZE, np.flatnonzero(x), x[x != 0]), y) for x, y in zip(X, Y, strict=True)],
)
SPARSE_INPUTS = {1, Part.PLACES.number(0, 2), Part.NONZEROS.number(0, 2)}


def rmse(y, predicted):
    return tf.sqrt(tf.reduce_mean(tf.square(y - predicted)))


def model(optimizer, package=keras, loss="mse", kind=None, first=(), sparse=True):
    layers = [*first, package.layers.Dense(3, "tanh"), package.layers.Dense(1)]
    made = (kind or package.Sequential)([package.Input((SIZE,), sparse=sparse), *layers])
    made.compile(optimizer, loss, metrics=None if kind else ["mae"])
    return made


@pytest.mark.parametrize(
    ("make", "package"),
    [
        (lambda: model(keras.optimizers.Adagrad(0.3)), keras),
        (lambda: model(keras.optimizers.Adam(0.1)), keras),
        (lambda: model(tf_keras.optimizers.Adagrad(0.3), tf_keras), tf_keras),
        (lambda: model(keras.optimizers.Adagrad(0.3), loss=rmse), keras),
        (lambda: model(keras.optimizers.Adagrad(0.3), kind=OwnStep), keras),
    ],
    ids=["Adagrad", "Adam", "tf-keras", "RMSE", "own step"],
)
def test_a_sparse_keras_input_trains_as_fit(make, package):
    ours, theirs = twins(make, package)
    plan = train_keras(ours, JOB)
    theirs.fit(scipy.sparse.csr_matrix(X), Y, JOB.batch_size, JOB.epochs, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights, 1e-5)
    assert plan.step.inputs.keys() == SPARSE_INPUTS
    assert plan.sparse
    assert not plan.step.gathers_rows


def test_a_dense_keras_input_gets_dense_batches():
    ours, theirs = twins(lambda: model("sgd", sparse=False))
    assert train_keras(ours, JOB).step.inputs.keys() == {0, 1}
    theirs.fit(X, Y, JOB.batch_size, JOB.epochs, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights, 1e-5)


def test_a_model_that_refuses_a_sparse_tensor_gets_dense_batches():
    ours, theirs = twins(lambda: model("sgd", first=[keras.layers.LayerNormalization()]))
    with pytest.warns(UserWarning, match=r"each batch of \['x'\] is made dense"):
        assert train_keras(ours, JOB).step.inputs.keys() == {0, 1}
    theirs.fit(X, Y, JOB.batch_size, JOB.epochs, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights, 1e-4)


def columns(x):
    return x.with_values(x.indices[:, 1])


def averaged(x, table):
    x, _ = tf.sparse.fill_empty_rows(x, 0)
    return tf.nn.embedding_lookup_sparse(table, columns(x), None, combiner="mean")


def summed(x, table):
    x, _ = tf.sparse.fill_empty_rows(x, 0)
    return tf.nn.embedding_lookup_sparse(table, columns(x), x, combiner="sum")


product = tf.sparse.sparse_dense_matmul
LAYERS = {  # each with whether it stays split
    "product": (product, True),
    "scaled": (lambda x, w: product(x.with_values(tf.tanh(x.values)), w), True),
    "dense": (lambda x, w: tf.sparse.to_dense(x) @ w, True),
    "look-up": (summed, True),
    "mean of rows": (averaged, True),
    "safe look-up": (lambda x, w: tf.nn.safe_embedding_lookup_sparse(w, columns(x)), True),
    "row numbers": (
        lambda x, w: product(x.with_values(tf.cast(x.indices[:, 0], tf.float32) / 8), w),
        False,
    ),
    "distinct ids": (
        lambda x, w: product(x, w) + tf.reduce_mean(tf.gather(w, tf.unique(x.indices[:, 1])[0])),
        False,
    ),
    "transposed": (lambda x, w: product(x, product(x, product(x, w), adjoint_a=True)) / 9, False),
}


def in_one_process(layer, optimizer):
    with tf.Graph().as_default(), tf.Session() as session:
        x, y = tf.sparse_placeholder(tf.float32, [None, SIZE]), tf.placeholder(tf.float32)
        step = optimizer.minimize(loss_of(layer, x, y))
        session.run(tf.global_variables_initializer())
        for batch in in_order(RECORDS, JOB.batch_size, JOB.epochs):
            own = X[batch]
            value = tf.SparseTensorValue(np.argwhere(own), own[own != 0], own.shape)
            session.run(step, {x: value, y: Y[batch]})
        return {"table": session.run(tf.trainable_variables()[0])}


def loss_of(layer, x, y):
    return tf.reduce_mean(tf.square(layer(x, weight("table", SIZE, 2)) - tf.tile(y, [1, 2])))


def on_workers(layer, **options):
    return train_graph(lambda fed: loss_of(layer, fed.sparse(0), fed.inputs[1]), JOB, **options)


@pytest.mark.parametrize("name", LAYERS)
def test_a_graph_on_a_sparse_tensor_trains_as_one_process(name):
    layer, is_split = LAYERS[name]
    found, (step_spec, _) = on_workers(layer, method=SGD(0.1))
    assert_same(found, in_one_process(layer, tf.train.GradientDescentOptimizer(0.1)))
    assert step_spec.inputs.keys() <= SPARSE_INPUTS
    assert not (is_split and step_spec.gathers_rows)


def test_two_look_ups_in_one_table_train_as_one_process():
    def twice(x, table):
        return summed(x, table) + summed(x.with_values(tf.square(x.values)), table)

    minimize = ZooOptimizer(tf.train.AdagradOptimizer(0.1)).minimize
    found, _ = on_workers(twice, minimize=minimize)
    expected = in_one_process(twice, tf.train.AdagradOptimizer(0.1))
    assert_same({"table": found["table"]}, expected)


def test_a_graph_is_exported_with_the_parts_of_its_sparse_tensor(graph, tmp_path):
    x = Placeholders(JOB.schema.specs, None).sparse(0)
    inputs = {"indices": x.indices, "values": x.values, "shape": x.dense_shape}
    outputs = {"sums": product(x, tf.ones([SIZE, 1]))}
    write_saved_model(tmp_path / "model", export_spec(tf.Session(), inputs, outputs))
    with tf.Session(graph=tf.Graph()) as session:
        loaded = tf.saved_model.load(session, ["serve"], str(tmp_path / "model"))
        signature = loaded.signature_def["serving_default"]
        given = {"indices": [[1, 9]], "values": [2], "shape": [2, SIZE]}
        feed = {signature.inputs[name].name: value for name, value in given.items()}
        assert session.run(signature.outputs["sums"].name, feed).tolist() == [[0], [2]]


def test_the_gradient_of_a_sparse_product_is_rows():
    _, plan = on_workers(product, method=Adam(lazy=True))
    assert plan.sparse == {"table"}
    assert not plan.step.updated_whole
