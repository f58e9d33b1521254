"""``transform=``."""

import random
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.data.reading import declared, read_back
from tests.harness import (
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    values,
    weight,
)
from tfspark import MAE, SGD, DataError, MaxEpoch, MaxIteration, TFDataset, TFOptimizer, TFPredictor
from tfspark.data.blocks import to_blocks
from tfspark.data.random_transforms import MustNotBeRandom
from tfspark.data.schema import FieldSpec, Schema
from tfspark.dataset import distributed
from tfspark.spark.serialization import make_transform

X, Y = classification(34)  # the last batch of 16 leaves one of three workers without a row


def test_training_sees_what_the_transform_returns(sc):
    scale = sc.broadcast(2)

    def double_in_place(record):
        record[0][:] *= scale.value
        return record

    dataset = dataset_of(sc, (X, Y), 16, transform=double_in_place)
    assert_same(
        on_spark(classifier, dataset, 3), in_one_process(classifier, (2 * X, Y), in_order(34, 16))
    )


def test_random_numbers_follow_the_seed_and_not_the_workers_or_a_restart(sc):
    def dataset(partitions):
        def jitter(record):
            return record[0] + np.random.normal(size=4) * random.random(), record[1]

        return dataset_of(sc, (X, Y), 16, partitions, shuffle=True, seed=1, transform=jitter)

    straight = on_spark(classifier, dataset(2), 2)
    assert_same(on_spark(classifier, dataset(3), 1), straight)
    interrupted = optimizer_of(classifier, dataset(2), num_workers=2)
    interrupted.optimize(MaxIteration(4))
    interrupted.optimize(MaxEpoch(2))
    assert_same(values(interrupted.sess), straight, tolerance=0)


def test_each_record_epoch_and_seed_draws_its_own_numbers(sc):
    dataset = TFDataset.from_ndarrays(
        np.zeros(5),
        transform=lambda _: np.array([np.random.random(), random.random()]),
        features=(tf.float64, [2]),
    )
    split = distributed(dataset).splits["training"]
    (_, block, _), rows = split.blocks().collect(), np.arange(5)
    drawn = [
        list(split.transform().outputs(block.columns, rows, rows, seed, epoch))
        for seed, epoch in [(1, 0), (1, 1), (2, 0), (1, 0)]
    ]
    assert len(np.unique(drawn[:3])) == 30
    np.testing.assert_array_equal(drawn[3], drawn[0])


def test_validation_has_its_own_transform_and_val_split_parts_the_records(sc, graph):
    dataset = TFDataset.from_ndarrays(
        np.ones(40), transform=lambda x: x + 1, val_transform=lambda x: x + 10, batch_size=16
    )
    (x,) = dataset.tensors
    loss = tf.reduce_mean(x * tf.Variable(1.0))
    optimizer = TFOptimizer(loss, SGD(0.0), None, x, 0 * x, MAE(), val_split=0.25, progress=False)
    (epoch,) = optimizer.optimize().epochs
    assert (epoch["records"], epoch["loss"], epoch["MAE"]) == (30, 2, 11)


def test_an_exception_has_the_users_traceback_and_the_records_position(sc):
    def parse(text):
        return float(text)

    def decode(record):
        return [parse("seven" if record[0] == 23 else "1")]

    dataset = dataset_of(sc, [np.arange(30.0)], 8, shuffle=True, transform=decode)
    with pytest.raises(DataError) as error:
        on_spark(lambda x: tf.reduce_mean(x * weight("w", dtype=float)), dataset, 2)
    first, *frames, last = str(error.value).splitlines()
    assert first == "the transform failed on training record 23 (counted from 0):"
    assert [line.rpartition(" in ")[2] for line in frames if "File" in line] == ["decode", "parse"]
    assert "    return float(text)" in frames
    assert last == "ValueError: could not convert string to float: 'seven'"


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda n: np.zeros(2 + (n == 3)), r"output for training record 3 .*has shape \[3\]"),
        (lambda n: None if n == 3 else [0, 0], "returned None for training record 3"),
    ],
)
def test_the_output_is_checked(sc, transform, message):
    dataset = TFDataset.from_ndarrays(np.arange(5), transform=transform, features=(tf.float32, [2]))
    with pytest.raises(DataError, match=message):
        read_back(dataset)


def test_the_output_of_a_decoder_is_inferred(sc):
    def decode(line):
        *words, label = line.split()
        return {"words": words, "sizes": np.int16(list(map(len, words)))}, int(label)

    dataset = TFDataset.from_string_rdd(sc.parallelize(["größe b 1", "c 0"], 1), transform=decode)
    assert declared(dataset) == {
        "words": "string [None]",
        "sizes": "int16 [None]",
        "labels": "int64 []",
    }
    assert read_back(dataset)[0] == ({"words": ["größe".encode(), b"b"], "sizes": [5, 1]}, 1)


def test_columns_reach_the_transform_as_python_values_and_keep_their_names(spark):
    def decode(record):
        (raw, text), label = record
        return [np.frombuffer(raw, np.uint8), len(text)], label

    frame = spark.createDataFrame([(b"\1\0", "größe", 7)], "raw binary, text string, label int")
    dataset = TFDataset.from_dataframe(
        frame, ["raw", "text"], "label", transform=decode, types={"raw": tf.float32}
    )
    assert declared(dataset) == {"raw": "float32 [2]", "text": "int64 []", "label": "int32 []"}
    assert read_back(dataset) == [([[1, 0], 5], 7)]


def test_a_transform_that_cannot_be_pickled_is_refused_at_once(sc):
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"transform cannot be sent to the workers.*lock"):
        TFDataset.from_ndarrays(X, transform=lambda x: lock and x)
    with pytest.raises(TypeError, match="transform must be a function"):
        TFDataset.from_ndarrays(X, transform="flip")


GENERATOR = np.random.default_rng(0)


def doubled_in_place(x):
    x *= 2
    return x


def seeded_by_the_record(x):
    np.random.seed(int(x[0]))
    return x + np.random.normal(size=2)


def validated(function, records=200):
    """What validation makes of some records, if ``function`` is the dataset's only transform."""
    schema = Schema((FieldSpec("x", (2,), "float64"),))
    (block,), rows = to_blocks(schema, np.arange(2.0 * records).reshape(-1, 2)), np.arange(records)
    transform = make_transform("validation", MustNotBeRandom(function), schema)
    return list(transform.outputs(block.columns, rows, rows, 0, 0))


@pytest.mark.parametrize(
    ("function", "records"),
    [
        (lambda x: x[::-1] if random.random() < 0.5 else x, 1),
        (lambda x: {"x": [x + np.random.normal()], "label": None}, 1),
        (lambda x: x + np.random.default_rng().normal(), 1),
        (lambda x, own=GENERATOR: x.tolist()[: own.integers(1, 3)], 1),
        (lambda x: x + np.random.normal() if x[0] == 202 else x, 200),
    ],
)
def test_a_random_transform_does_not_stand_in_for_val_transform(function, records):
    with pytest.raises(DataError, match=r"transform is random.*validation record.*val_transform"):
        validated(function, records)


@pytest.mark.parametrize(
    "function",
    [doubled_in_place, seeded_by_the_record, lambda x: x * np.nan + 0 * random.random()],
)
def test_a_transform_that_repeats_its_results_does(function):
    expected = list(map(function, np.arange(400.0).reshape(-1, 2)))
    np.testing.assert_array_equal(validated(function), expected)


def test_a_random_transform_is_refused_before_training_and_in_scoring(sc, graph):
    def jitter(x):
        return x + np.random.normal()

    dataset = TFDataset.from_ndarrays(np.ones(40), 16, transform=jitter)
    (x,), scale = dataset.tensors, tf.Variable(1.0)
    loss = tf.reduce_mean(x * scale)
    optimizer = TFOptimizer(loss, SGD(0.5), None, x, x, MAE(), val_split=0.25, progress=False)
    with pytest.raises(DataError, match="val_transform"):
        optimizer.optimize()
    assert optimizer.sess.run(scale) == 1
    with pytest.raises(Exception, match="val_transform"):
        TFPredictor(optimizer.sess, x).predict(np.ones(3)).collect()


@pytest.mark.parametrize(
    ("record", "arrays"),
    [
        ((np.ones(4), 0), X),
        ([np.ones(4), 0], X),
        ([np.ones(4), 0], [X]),
        (({"a": np.ones(4)}, 0, 1.0), {"a": X}),
        ([1.0] * 4, X),
    ],
)
def test_arrays_to_score_take_the_form_of_the_datasets_records(sc, graph, record, arrays):
    def doubled(given):
        assert len(given) == len(record)
        first = given[0]["a"] if isinstance(given[0], dict) else given[0]
        return [2 * np.asarray(first if np.ndim(first) else given)]

    dataset = TFDataset.from_rdd(
        sc.parallelize([record], 1), ["x"], [[4]], [tf.float32], transform=doubled
    )
    predictor = TFPredictor(tf.Session(), dataset.tensors[0])
    np.testing.assert_array_equal(predictor.predict(arrays).collect(), 2 * X)
    if record == [1.0] * 4:
        with pytest.raises(ValueError, match="not nested as its records"):
            predictor.predict(X.reshape(-1, 2, 2))
