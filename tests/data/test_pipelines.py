"""``from_tf_data_dataset`` gives the batches that tf.data gives, or refuses with a remedy."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.feeding import epochs_of, joined
from tests.data.pipelines import BATCH, PIPELINES, write_files
from tests.harness import assert_short
from tfspark import TFDataset, TFSparkWarning
from tfspark.data.schema import Split
from tfspark.dataset import distributed

pytestmark = pytest.mark.usefixtures("without_spark")

Dataset = tf.data.Dataset
AUGMENTED = [
    *("picture_folders_with_keras_layers", "picture_arrays_with_tf_image"),
    *("segmentation_masks", "two_views_of_a_picture", "speaker_sounds"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


def assert_same_batches(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
        else:
            np.testing.assert_array_equal(ours, theirs)


def stored(dataset):
    return list(map(str, distributed(dataset).splits[Split.TRAINING].stored.specs))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_the_batches_of_tf_data(root, name):
    pipeline = PIPELINES[name](root, random=False)
    dataset = TFDataset.from_tf_data_dataset(pipeline)
    assert (dataset.batch_size, dataset.shuffle) == (BATCH, False)
    assert_same_batches(epochs_of(dataset)[0], pipeline.as_numpy_iterator())


@pytest.mark.parametrize("name", AUGMENTED)
def test_random_maps_draw_anew_in_each_epoch_and_alike_on_any_workers(root, name):
    dataset = TFDataset.from_tf_data_dataset(PIPELINES[name](root, random=True), seed=3)
    first, second = epochs_of(dataset, [0, 1], workers=1)
    assert set(map(bytes, joined(first))) != set(map(bytes, joined(second)))
    assert_same_batches(epochs_of(dataset, [1], workers=3, first_step=1)[0], second[1:])
    if name == "picture_folders_with_keras_layers":
        assert stored(dataset) == ["string []", "int32 []"]
    if name == "two_views_of_a_picture":  # which differ, but are of one picture
        one, other = (joined(first, part).reshape(20, -1) for part in (0, 1))
        assert not np.allclose(one, other)
        assert np.diag(np.corrcoef(one, other)[:20, 20:]).min() > 0.99


NUMBERS = Dataset.range(10).map(lambda n: tf.cast(n, tf.float32))


def noisy(x):
    return x + tf.random.uniform(tf.shape(x), 0, 0.5)


def in_python(function):
    return lambda x: tf.ensure_shape(tf.numpy_function(function, [x], tf.float32), x.shape)


def ranges():
    return Dataset.range(7).map(lambda n: tf.range(n % 4))


AS_WRITTEN = {
    "take and skip": lambda: NUMBERS.batch(3).skip(1).take(2),
    "finite repeat": lambda: NUMBERS.repeat(2).batch(4, drop_remainder=True),
    "filter": lambda: NUMBERS.filter(lambda x: x > 2).map(tf.square).batch(4),
    "python": lambda: NUMBERS.map(in_python(np.sqrt)).batch(4),
    "batch statistics": lambda: NUMBERS.batch(4).map(lambda x: x - tf.reduce_mean(x)),
    "unbatch": lambda: NUMBERS.batch(4).map(tf.square).unbatch().batch(3),
    "windows": lambda: NUMBERS.batch(3, True).map(lambda x: (x[:-1], x[1:])).batch(2),
    "pad value": lambda: ranges().padded_batch(3, padding_values=np.int64(-1)),
    "padded shape": lambda: ranges().padded_batch(3, [5], np.int64(7)),
    "sees padding": lambda: ranges().padded_batch(3).map(lambda x: x + 1),
    "shifts padding": lambda: ranges().padded_batch(4).map(lambda x: (x[:, :-1], x[:, 1:])),
    "pads itself": lambda: (
        Dataset.range(7).batch(3).map(lambda n: tf.ragged.range(n).to_tensor(-1))
    ),
    "ragged rows": lambda: (
        Dataset.from_tensor_slices(tf.ragged.range([1, 3, 2]))
        .map(lambda row: row * 2)
        .padded_batch(2)
    ),
    "fixed order": lambda: NUMBERS.shuffle(10, reshuffle_each_iteration=False).take(7).batch(4),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_other_stages_keep_their_meaning(name):
    pipeline = AS_WRITTEN[name]()
    (found,) = epochs_of(TFDataset.from_tf_data_dataset(pipeline))
    assert_same_batches(found, pipeline.as_numpy_iterator())


FILLS = {
    "mean": lambda x: tf.where(x < 0, tf.reduce_mean(x, 0), x),
    "mean of the others": lambda x: tf.where(x < 0, tf.reduce_mean(x[x >= 0]), x),
    "the record before": lambda x: tf.where(x < 0, tf.roll(x, 1, 0), x),
    "branch": lambda x: tf.cond(tf.reduce_any(x < 0), lambda: 0 * x, lambda: x),
    "nested function": tf.function(lambda x: tf.where(x < 0, tf.reduce_max(x), x)),
}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("fill", FILLS)
def test_a_batch_statistic_that_only_a_rare_record_needs_is_still_the_batchs(fill, dtype):
    numbers = np.where(np.arange(1000) == 777, -1, np.arange(1000)).astype(dtype)
    pipeline = Dataset.from_tensor_slices(numbers).batch(200).map(FILLS[fill])
    (found,) = epochs_of(TFDataset.from_tf_data_dataset(pipeline))
    assert_same_batches(found, pipeline.as_numpy_iterator())


KEPT_APART = {
    "each row's mean": lambda x: tf.reduce_mean(x, 1),
    "loop": lambda x: tf.map_fn(tf.reduce_max, x),
    "assertion": lambda x: [tf.debugging.assert_non_negative(x), x][1],
    "longest row": lambda x: tf.sequence_mask(x[:, 0]),
    "ragged": lambda x: tf.ragged.boolean_mask(x, x % 3 > 0).to_tensor(),
    "encoding": keras.layers.CategoryEncoding(20, "count"),
}


@pytest.mark.parametrize("name", KEPT_APART)
def test_a_map_that_combines_only_sizes_or_one_records_values_follows_a_shuffle(name):
    records = Dataset.from_tensor_slices(np.arange(20).reshape(10, 2))
    dataset = TFDataset.from_tf_data_dataset(records.shuffle(10).batch(10).map(KEPT_APART[name]))
    ((batch,),) = epochs_of(dataset)
    expected = KEPT_APART[name](records.batch(10).get_single_element()).numpy()
    assert sorted(tf.nest.flatten(batch)[0].tolist()) == sorted(expected.tolist())


def test_a_shuffle_moves_to_the_sampler_so_the_source_has_one_order(sc):
    pipeline = NUMBERS.shuffle(10).filter(lambda x: x > 0).batch(4, drop_remainder=True)
    runs = [TFDataset.from_tf_data_dataset(pipeline, shuffle=False, seed=1) for _ in range(2)]
    epochs = list(map(joined, epochs_of(runs[0], range(6))))
    assert {len(set(each)) for each in epochs} == {8}
    assert set(np.concatenate(epochs)) == set(range(1, 10))
    np.testing.assert_array_equal(joined(epochs_of(runs[1], [5])[0]), epochs[5])
    assert sorted(runs[0].rdd.collect()) == list(range(1, 10))


def test_a_shuffle_of_batches_keeps_their_records_together():
    dataset = TFDataset.from_tf_data_dataset(NUMBERS.batch(3).shuffle(4), seed=0)
    epochs = [[batch.tolist() for (batch,) in each] for each in epochs_of(dataset, range(3))]
    assert all(sorted(each) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]] for each in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert (
        joined(epochs_of(dataset, [2], 3, first_step=1)[0]).tolist()
        == np.hstack(epochs[2][1:]).tolist()
    )


def test_a_generator_that_runs_once_loses_no_record():
    def pipeline(function):
        once = iter(np.arange(99.0))
        source = Dataset.from_generator(lambda: once, output_signature=tf.TensorSpec([]))
        return source.batch(4).map(function)

    assert len(TFDataset.from_tf_data_dataset(pipeline(tf.square))) == 99
    with pytest.raises(ValueError, match="other records when it was read again"):
        TFDataset.from_tf_data_dataset(pipeline(noisy))


def test_draws_before_a_cache_are_kept_as_in_tf_data():
    pipeline = NUMBERS.map(noisy).cache().map(lambda x: (x, noisy(x))).batch(10)
    (first,), (second,) = epochs_of(TFDataset.from_tf_data_dataset(pipeline), [0, 1])
    np.testing.assert_array_equal(first[0], second[0])
    assert (first[1] != second[1]).all()


def test_a_map_with_the_batch_size_built_in_is_right_but_slow():
    pipeline = NUMBERS.batch(5, drop_remainder=True).map(lambda x: noisy(tf.reshape(x, [5, 1])))
    with pytest.warns(TFSparkWarning, match="batch size built in"):
        dataset = TFDataset.from_tf_data_dataset(pipeline)
    assert np.floor(joined(epochs_of(dataset)[0])).ravel().tolist() == list(range(10))


def test_validation_has_maps_and_a_batch_size_of_its_own(sc):
    held = Dataset.from_tensor_slices(["1", "2", "3"]).map(tf.strings.to_number).batch(2)
    dataset = TFDataset.from_tf_data_dataset(NUMBERS.map(noisy).batch(4), validation_dataset=held)
    (found,) = epochs_of(dataset, split=Split.VALIDATION)
    assert_same_batches(found, held.as_numpy_iterator())
    assert dataset.val_rdd.collect() == [1, 2, 3]


def sometimes_mixed(x):
    return tf.cond(tf.random.uniform([]) < 0.2, lambda: x + tf.reverse(x, [0]), lambda: x)


def random_generator():
    return Dataset.from_generator(lambda: np.random.rand(5), output_signature=tf.TensorSpec([]))


REFUSED = {
    "random map.*cannot run filter": lambda: NUMBERS.map(noisy).filter(lambda x: x > 3),
    "random map.*calls Python": lambda: NUMBERS.map(noisy).map(in_python(np.sqrt)),
    "random map.*rest of its batch; put a map": lambda: NUMBERS.batch(4).map(sometimes_mixed),
    "draws a shape": lambda: NUMBERS.batch(4).map(
        lambda x: tf.tile(x[:, None], [1, tf.random.uniform([], 1, 5, tf.int32)])
    ),
    "before batch.*rest of its batch": lambda: NUMBERS.shuffle(9).batch(4).map(tf.nn.softmax),
    "shuffles before batch": lambda: (
        Dataset.range(400)
        .map(lambda n: n // 200)
        .shuffle(400)
        .batch(8)
        .map(lambda labels: tf.reduce_max(labels) + 0 * labels)
    ),
    "before take.*reshuffle_each_iteration=False": lambda: NUMBERS.shuffle(9).take(3),
    "before zip.*zip first": lambda: Dataset.zip(NUMBERS.shuffle(9), NUMBERS.shuffle(9)),
    "TFDataset.sample_from_datasets": lambda: Dataset.sample_from_datasets([NUMBERS] * 2),
    r"Dataset.random\(\)": lambda: Dataset.zip(NUMBERS, Dataset.random()),
    "other records when it was read again.*transform=": random_generator,
    "read again": lambda: NUMBERS.map(in_python(lambda x: np.float32(np.random.rand()))),
    "never ends": lambda: NUMBERS.repeat().batch(4),
    "differ in size": lambda: NUMBERS.batch(4).concatenate(NUMBERS.batch(4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_frozen_is_refused(message):
    with pytest.raises(ValueError, match=message) as error:
        TFDataset.from_tf_data_dataset(REFUSED[message]())
    assert_short(error)


def test_mixup_of_two_shuffles_is_refused(root):
    with pytest.raises(ValueError, match="mix records in the model or its train_step"):
        TFDataset.from_tf_data_dataset(PIPELINES["mixup"](root, random=True))


def test_a_generator_of_batches_keeps_their_size_and_its_shuffling():
    turns = itertools.count()

    def batches():
        yield from np.split(np.roll(np.arange(7.0), next(turns)), [3, 6])

    pipeline = Dataset.from_generator(batches, output_signature=tf.TensorSpec([None])).map(noisy)
    dataset = TFDataset.from_tf_data_dataset(pipeline, batch_outside=True)
    assert (len(dataset), dataset.batch_size, dataset.shuffle) == (7, 3, True)
