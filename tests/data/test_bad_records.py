"""``max_bad_records``."""

import numpy as np
import pytest
import tensorflow as tf

from tests.data.feeding import epochs_of, joined
from tests.data.test_maps import Y, linear
from tests.harness import assert_short
from tfspark import (
    DataError,
    KerasModel,
    TFDataset,
    TFSparkWarning,
)
from tfspark.data.schema import Split
from tfspark.dataset import distributed
from tfspark.spark import jobs

pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture
def pictures(tmp_path):
    paths = np.array([str(tmp_path / f"{number}.jpg") for number in range(12)])
    for number, path in enumerate(paths):
        jpeg = tf.io.encode_jpeg(np.full((1, 1, 3), 20 * number, "uint8"))
        tf.io.write_file(path, "no picture" if number in (3, 8) else jpeg)
    return paths


def decode(path, label):
    picture = tf.io.decode_jpeg(tf.io.read_file(path), 3)
    return tf.cast(tf.reshape(picture, [3]), tf.float32) / 255, label


def test_bad_records_are_named_and_left_out_only_if_allowed(pictures):
    def dataset(rows=slice(None), **options):
        arrays = pictures[rows], Y[rows]
        made = TFDataset.from_ndarrays(arrays, 4, val_tensors=arrays, seed=1, **options).map(decode)
        return made.map(lambda x, y: (x + tf.random.normal([3]), y), training_only=True)

    with pytest.raises(DataError, match=r"(?s)record [38] .*/[38]\.jpg'.*max_bad_records") as error:
        KerasModel(linear()).fit(dataset(), num_workers=1, verbose=0)
    assert_short(error)
    with pytest.raises(DataError, match=r"(?s)more than max_bad_records=1 .*3\.jpg.*8\.jpg"):
        len(dataset(max_bad_records=1))
    tolerant, clean = dataset(max_bad_records=2), dataset(np.delete(np.arange(12), [3, 8]))
    with pytest.warns(TFSparkWarning, match=r"(?s)left out 2 of 12 .*3\.jpg.*8\.jpg"):
        assert (len(tolerant), len(tolerant.bad_records)) == (10, 4)
    for split in Split:
        found, expected = (epochs_of(each, [1], split=split)[0] for each in (tolerant, clean))
        np.testing.assert_equal(found, expected)


@pytest.mark.filterwarnings("ignore:left out")
def test_ignore_errors_and_a_transform_leave_records_out_too(sc, pictures):
    pipeline = (
        tf.data.Dataset.from_tensor_slices((pictures, Y)).map(decode).ignore_errors().batch(4)
    )
    model = linear()
    found = KerasModel(model).evaluate(pipeline, distributed=True)
    assert found["loss"] == pytest.approx(model.evaluate(pipeline, verbose=0), rel=1e-5)

    def invert(number):
        return None if number == 1 else [1 / number, 0.0]

    numbers = sc.parallelize(range(6), 2)
    dataset = TFDataset.from_rdd(numbers, shuffle=False, transform=invert, max_bad_records=2)
    np.testing.assert_allclose(joined(epochs_of(dataset)[0])[:, 0], 1 / np.arange(2, 6))
    assert ["ZeroDivisionError" in each for each in dataset.bad_records] == [True, False]


@pytest.mark.parametrize("source", ["rdd", "dataframe", "arrays"])
def test_records_that_do_not_fit_are_left_out_too(sc, spark, source):
    rows = [([n, n], n) for n in range(7)]
    rows[1], rows[5] = ([1, 1], None), ([None, 5], 5)

    def dataset(most):
        options = {"shuffle": False, "max_bad_records": most}
        if source == "rdd":
            return TFDataset.from_rdd(sc.parallelize(rows, 2), shapes=[[2], []], **options)
        if source == "dataframe":
            frame = spark.createDataFrame(rows, "x array<long>, y long").coalesce(1)
            return TFDataset.from_dataframe(frame, "x", "y", **options)
        arrays = (np.fromiter(part, object) for part in zip(*rows, strict=True))
        return TFDataset.from_ndarrays(tuple(arrays), **options)

    with pytest.warns(TFSparkWarning, match=r"(?s)left out 2 of 7 .*record 1 .*record 5 "):
        assert joined(epochs_of(dataset(2))[0], 1).tolist() == [0, 2, 3, 4, 6]
    with pytest.raises(DataError, match="record 5 "):
        len(dataset(1))


@pytest.mark.filterwarnings("ignore:left out")
def test_a_holdout_of_the_good_records_is_counted_once(pictures, monkeypatch):
    dataset = TFDataset.from_ndarrays((pictures, Y), 4, max_bad_records=2).map(decode)
    divided = distributed(dataset).with_holdout(0.3)
    assert [divided.count(split) for split in Split] == [7, 3]
    monkeypatch.setattr(jobs, "Job", None)
    assert [divided.count(split) for split in Split] == [7, 3]
