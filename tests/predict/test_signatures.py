"""SavedModels that other tools wrote: one named input, and sparse and ragged tensors."""

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
import tf_keras
from pyspark.ml.linalg import Vectors

from tfspark import TFNet

pytestmark = pytest.mark.filterwarnings("ignore:each record is scored by itself")
WEIGHTS = np.random.default_rng(0).random((1500, 2), np.float32)
VECTORS = [Vectors.sparse(1500, {7 * n: 1.0, 1400 + n: 2.0} if n else {}) for n in range(5)]
DENSE = np.stack([vector.toArray() for vector in VECTORS])
LISTS = [[3, 0], [], [5, 1, 4], [0, 2]]
SUMS = [WEIGHTS[ids].sum(0) for ids in LISTS]


def saved(folder, version, specs, function):
    """A net whose inputs are named as the keys of ``specs``, which are TensorFlow's type specs."""
    if version != 1:
        module, traced = tf2.Module(), tf2.function(function, autograph=False)
        module.held = traced if version == 2 else None
        tf2.saved_model.save(module, str(folder / "model"), traced.get_concrete_function(**specs))
        return TFNet.from_saved_model(folder / "model")

    def placeholder(spec):
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.sparse_placeholder(spec.dtype, spec.shape)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.ragged.placeholder(spec.dtype, 1, spec.shape[2:])
        return tf.placeholder(spec.dtype, spec.shape, "inner_name")

    with tf.Graph().as_default(), tf.Session() as session:
        inputs = {name: placeholder(spec) for name, spec in specs.items()}
        tf.saved_model.simple_save(
            session, str(folder / "model"), inputs, {"y": function(**inputs)}
        )
    return TFNet.from_saved_model(folder / "model")


def scores(frame):
    return [row.prediction for row in frame.collect()]


@pytest.mark.parametrize("version", [1, 2])
def test_one_input_has_its_name_in_the_signature(sc, spark, tmp_path, version):
    net = saved(tmp_path, version, {"amount": tf.TensorSpec([None])}, lambda amount: 2 * amount)
    frame = spark.createDataFrame([(7.0, 1.0)], "other float, amount float")
    assert scores(net.predict(frame)) == [2]
    assert net.predict(sc.parallelize([1.0, 2.0], 1)).collect() == [2, 4]
    assert net.forward({"amount": [3.0]}) == [6]
    listed = TFNet.from_saved_model(tmp_path / "model", inputs=["amount"])
    assert scores(listed.predict(frame)) == [2]


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
@pytest.mark.parametrize("version", [1, 2, "2, with a function that no object holds"])
def test_a_sparse_input_takes_vectors(spark, tmp_path, version):
    specs = {"words": tf.SparseTensorSpec([None, 1500]), "shift": tf.TensorSpec([None, 1])}
    net = saved(
        tmp_path,
        version,
        specs,
        lambda words, shift: tf.sparse.sparse_dense_matmul(words, WEIGHTS) + shift,
    )
    frame = spark.createDataFrame([(each, 1.0) for each in VECTORS], ["words", "shift"])
    arrays = {"words": DENSE, "shift": np.ones((5, 1))}
    for found in (scores(net.predict(frame)), net.forward(arrays), net.predict(arrays, 2, False)):
        np.testing.assert_allclose(found, DENSE @ WEIGHTS + 1, atol=1e-5)


def sparse_sum(ids):
    rows = tf.gather(WEIGHTS, ids.values)
    return tf.unsorted_segment_sum(rows, ids.indices[:, 0], ids.dense_shape[0])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("spec", "function"),
    [
        (tf.SparseTensorSpec([None, None], tf.int64), sparse_sum),
        (
            tf.RaggedTensorSpec([None, None], tf.int64),
            lambda ids: tf.reduce_sum(tf.gather(WEIGHTS, ids), 1),
        ),
    ],
)
def test_a_list_of_ids_keeps_its_zeros(spark, tmp_path, version, spec, function):
    net = saved(tmp_path, version, {"ids": spec}, function)
    frame = spark.createDataFrame([(ids,) for ids in LISTS], "ids array<long>").coalesce(1)
    for found in (scores(net.predict(frame)), net.predict({"ids": LISTS}, distributed=False)):
        np.testing.assert_allclose(found, SUMS, atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_ragged_output_has_each_records_own_length(spark, tmp_path, version):
    net = saved(
        tmp_path,
        version,
        {"text": tf.TensorSpec([None], tf.string)},
        lambda text: tf2.strings.split(text),
    )
    frame = spark.createDataFrame([("a b c",), ("",), ("d",)], ["text"]).coalesce(1)
    assert scores(net.predict(frame)) == [["a", "b", "c"], [], ["d"]]


def test_a_ragged_model_of_tf_keras_with_weights(sc, tmp_path):
    layers = [
        tf_keras.layers.Embedding(6, 2),
        tf_keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1)),
    ]
    model = tf_keras.Sequential([tf_keras.Input((None,), dtype="int64", ragged=True), *layers])
    model.set_weights([WEIGHTS[:6]])
    tf2.saved_model.save(model, str(tmp_path))
    found = TFNet.from_saved_model(tmp_path).predict(sc.parallelize(zip(LISTS), 1)).collect()
    np.testing.assert_allclose(found, SUMS, atol=1e-5)
    in_parts = TFNet.from_saved_model(tmp_path, inputs=["args_0", "args_0_1"])
    np.testing.assert_allclose(in_parts.forward([[3, 0], [0, 2]]), SUMS[:1], atol=1e-5)
