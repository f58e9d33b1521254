"""A map of a table's record runs on whole batches, and gives what tf.data gives each record."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.feeding import epochs_of
from tfspark import DataError, TFDataset
from tfspark.dataset import distributed

pytestmark = pytest.mark.usefixtures("without_spark")

RANDOM = np.random.default_rng(0)
ROWS = 6  # in batches of 3, which is also the length of a vector
TABLE = {
    "x": RANDOM.normal(size=ROWS).astype(np.float32),
    "v": RANDOM.normal(size=(ROWS, 3)).astype(np.float32),
    "n": np.array([2, 0, 1, 1, 2, 0]),
    "word": np.array([b"Tea", b"jam ", b"?", b"tea", b"rye", b""], object),
    "line": np.array([b"%d,%d.5,w" % (n, n) for n in range(ROWS)], object),
}
TABLE["example"] = np.array(
    [
        tf.train.Example(
            features={"feature": {"a": {"float_list": {"value": row[: n + 1]}}}}
        ).SerializeToString()
        for row, n in zip(TABLE["v"], TABLE["n"], strict=True)
    ],
    object,
)
LOOKUP = keras.layers.StringLookup(vocabulary=["tea", "jam"], num_oov_indices=2)
SCALE = keras.layers.Normalization(axis=None, mean=1.0, variance=4.0)
SCALE.build((3,))


def sequence_mean(r):
    feature = tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True)
    return tf.reduce_mean(tf.io.parse_single_example(r["example"], {"a": feature})["a"])


AT_ONCE = {
    "broadcast": lambda r: r["x"] * r["v"] + tf.constant([[1.0], [2.0]]),
    "stacked": lambda r: tf.stack([r["x"], 1.0, tf.math.log1p(abs(r["x"]))]) - r["v"][::-1],
    "reduced": lambda r: tf.concat([r["v"] / tf.reduce_max(r["v"]), r["x"][None]], 0),
    "chosen": lambda r: tf.where(r["x"] > 0, r["v"], tf.one_hot(r["n"], 3)),
    "looked up": lambda r: LOOKUP(tf.strings.strip(tf.strings.lower(r["word"]))),
    "hashed": lambda r: tf.strings.to_hash_bucket_fast(tf.as_string(r["n"]), 99),
    "scaled": lambda r: SCALE(r["v"]),
    "csv": lambda r: tf.stack(tf.io.decode_csv(r["line"], [0.0, 0.0, ""])[:2]),
    "constant": lambda r: tf.zeros_like(r["v"]),
}
IN_A_LOOP = {
    "own index": lambda r: r["v"][r["n"]],
    "own length": lambda r: tf.reduce_mean(r["v"][: r["n"] + 1]),
    "parsed sequence": sequence_mean,
    "branch": lambda r: tf.cond(r["n"] > 0, lambda: 4 // r["n"], lambda: r["n"]),
}


@pytest.mark.parametrize("name", [*AT_ONCE, *IN_A_LOOP])
def test_a_map_gives_each_record_what_tf_data_does(name):
    function = (AT_ONCE | IN_A_LOOP)[name]
    dataset = TFDataset.from_ndarrays(TABLE, 3, shuffle=False).map(function)
    expected = tf.data.Dataset.from_tensor_slices(TABLE).map(function).batch(3)
    for found, batch in zip(epochs_of(dataset)[0], expected, strict=True):
        np.testing.assert_allclose(tf.nest.flatten(found)[0], batch, rtol=1e-6, strict=True)
    maps = distributed(dataset).config.transforms["training"]
    has_loop = b"While" in maps.runner(None, None, 1).program.graph_def
    assert has_loop == (name in IN_A_LOOP)


def test_a_failure_names_the_record_and_the_line():
    dataset = TFDataset.from_ndarrays(TABLE, 3, shuffle=False).map(lambda r: 4 // r["n"])
    with pytest.raises(DataError, match=r"(?s)record 1 .*division by zero.*4 // r"):
        epochs_of(dataset)
