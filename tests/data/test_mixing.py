"""``sample_from_datasets``."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml.linalg import Vectors

from tests.data.feeding import epochs_of, joined
from tests.data.test_maps import X, Y, linear
from tests.harness import assert_short
from tfspark import KerasModel, MaxEpoch, MaxIteration, TFDataset, TFOptimizer
from tfspark.data.schema import Split

pytestmark = pytest.mark.usefixtures("without_spark")


def numbers(start, count, **options):
    return TFDataset.from_ndarrays(np.arange(start, start + count), 8, seed=2, **options)


def test_epochs_have_the_shares_and_draw_each_record_equally_often():
    parts = [numbers(0, 3, val_tensors=np.arange(2)), numbers(100, 50, val_tensors=np.arange(5, 8))]
    mixed = TFDataset.sample_from_datasets([*parts, numbers(200, 4)], [3, 2, 0], records=45)
    epochs = epochs_of(mixed, range(5), workers=3)
    assert len(mixed) == 45
    assert [len(batch[0]) for batch in epochs[0]] == [8] * 5 + [5]
    assert {int((joined(each) < 100).sum()) for each in epochs} == {27}
    counts = Counter(np.concatenate(list(map(joined, epochs))).tolist())
    assert [counts[n] for n in range(3)] == [45] * 3
    assert Counter(counts[n] for n in range(100, 150)) == {2: 40, 1: 10}
    np.testing.assert_equal(epochs_of(mixed, [3], workers=1, first_step=2)[0], epochs[3][2:])
    assert joined(epochs_of(mixed, split=Split.VALIDATION)[0]).tolist() == [0, 1, 5, 6, 7]
    assert len(TFDataset.sample_from_datasets(parts, [1, 1])) == 53


def test_sources_may_differ_in_lengths_and_widths(sc, spark):
    rows = [([1, 2], Vectors.sparse(2000, {7: 1.0}), "a")]
    frame = spark.createDataFrame(rows, ["ids", "vector", "text"])
    first = TFDataset.from_dataframe(frame, ["ids", "vector"], "text", pad_values={"ids": -1})
    arrays = [np.int32([[3, 4, 5]]), np.ones((1, 2000), "float32")], np.array(["b"])
    mixed = TFDataset.sample_from_datasets(
        [first, TFDataset.from_ndarrays(arrays)], [1, 1], records=6
    )
    ((((ids, vectors), texts),),) = epochs_of(mixed)
    found = Counter(zip(map(tuple, ids.tolist()), vectors.sum(1).tolist(), texts, strict=True))
    assert found == {((1, 2, -1), 1, b"a"): 3, ((3, 4, 5), 2000, b"b"): 3}


def test_each_dataset_keeps_its_own_maps(tmp_path):
    noise = keras.layers.GaussianNoise(0.01)
    lines = TFDataset.from_ndarrays((np.array(["7,8,9"]), np.float32([[24]])), 6, seed=0)
    lines = lines.map(lambda line, y: (tf.stack(tf.io.decode_csv(line, [0.0] * 3)), y))
    plain = TFDataset.from_ndarrays((X, Y), 6, val_tensors=(X, Y))
    noisy = lines.map(lambda x, y: (noise(x, training=True), y), training_only=True)
    mixed = TFDataset.sample_from_datasets([noisy, plain], [1, 3], records=16)
    x, y = (joined(epochs_of(mixed)[0], part) for part in (0, 1))
    np.testing.assert_allclose(x.sum(1, keepdims=True), y, atol=0.1)
    assert (len(set(x[y[:, 0] == 24, 0])), set(x[y[:, 0] != 24, 0])) == (4, set(X[:, 0]))
    assert (
        KerasModel(linear()).evaluate(TFDataset.sample_from_datasets([noisy, lines], [1, 1]))[
            "loss"
        ]
        == 0
    )

    mixed = TFDataset.sample_from_datasets([noisy, lines], [1, 1])
    TFOptimizer.from_keras(linear(), mixed).export_saved_model(tmp_path / "model")
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    assert served(input_0=tf.constant(["1,2,3"]))["output_0"] == 6


def test_a_run_resumes_exactly_and_each_copy_is_augmented_anew(tmp_path):
    def mixed():
        parts = [TFDataset.from_ndarrays((X[n], Y[n]), 5, seed=1) for n in (slice(2), slice(2, 12))]
        parts = [each.map(lambda x, y: (x * 2, y)) for each in parts]
        made = TFDataset.sample_from_datasets(parts, [0.5, 0.5])
        return made.map(lambda x, y: (x + tf.random.normal([3]), y), training_only=True)

    expected, resumed = linear(0.01), linear(0.01)
    batches = [batch for epoch in epochs_of(mixed(), [0, 1]) for batch in epoch]
    assert len(set(joined(batches)[:, 0])) == 24
    for batch in batches:
        expected.train_on_batch(*batch)
    options = {"model_dir": tmp_path, "progress": False}
    TFOptimizer.from_keras(linear(0.01), mixed(), num_workers=2, **options).optimize(
        MaxIteration(4)
    )
    rest = TFOptimizer.from_keras(resumed, mixed(), num_workers=3, **options)
    rest.load_checkpoint(tmp_path)
    rest.optimize(MaxEpoch(2))
    np.testing.assert_allclose(resumed.get_weights()[0], expected.get_weights()[0], atol=1e-5)


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (lambda: numbers(0, 2), [1], "a number for each of the 2 datasets"),
        (lambda: numbers(0, 2), [0, 0], "not only zeros"),
        (lambda: numbers(0, 2), [1, -1], "each weight must be a number at least 0"),
        (lambda: TFDataset.from_ndarrays(X), [1, 1], "one type and one rank"),
        (lambda: TFDataset.from_ndarrays((X, Y)), [1, 1], "nest and order them alike"),
    ],
)
def test_what_cannot_be_mixed(other, weights, message):
    with pytest.raises(ValueError, match=message) as error:
        TFDataset.sample_from_datasets([numbers(0, 2), other()], weights)
    assert_short(error)
