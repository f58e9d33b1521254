"""Each failure is one short error that names its cause, and Spark stays usable."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import (
    assert_same,
    assert_short,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    optimizer_of,
    to_rdd,
    values,
    weight,
)
from tfspark import (
    SGD,
    ClusterError,
    DataError,
    Loss,
    MaxEpoch,
    TFDataset,
    TFSparkWarning,
    TrainingError,
)


@pytest.fixture(autouse=True)
def spark_stays_usable(sc):
    yield
    assert sc.parallelize(range(3), 3).barrier().mapPartitions(lambda part: part).sum() == 3


def from_rdd(rdd, **options):
    return TFDataset.from_rdd(rdd, ["x", "y"], [[4], []], [tf.float32, tf.int32], **options)


def test_too_many_workers(sc):
    optimizer = optimizer_of(classifier, dataset_of(sc, classification(20), 8), num_workers=4)
    with pytest.raises(
        ClusterError, match="num_workers=4, but Spark can run only 3 tasks"
    ) as error:
        optimizer.optimize()
    assert_short(error, lines=1)


@pytest.mark.parametrize(
    "empty", [lambda sc: sc.emptyRDD(), lambda sc: sc.range(9).filter(lambda n: n < 0)]
)
def test_an_empty_rdd(sc, empty):
    with pytest.raises(DataError, match="the training RDD has no records") as error:
        optimizer_of(classifier, from_rdd(empty(sc))).optimize()
    assert_short(error, lines=1)
    dataset = from_rdd(to_rdd(sc, classification(4)), val_rdd=empty(sc))
    with pytest.raises(DataError, match="the validation RDD has no records"):
        optimizer_of(classifier, dataset, val_method=Loss()).optimize()


def test_a_bad_record(sc):
    rdd = sc.range(20, numSlices=2).map(lambda n: (np.zeros(3 if n == 13 else 4), 0))
    with pytest.raises(
        DataError, match=r"record 13 .*'x' is declared float32 \[4\], but it has shape \[3\]"
    ) as error:
        optimizer_of(classifier, from_rdd(rdd)).optimize()
    assert_short(error, lines=1)


@pytest.mark.parametrize("workers", [1, 3])
def test_an_exception_in_one_worker_points_at_the_users_line(sc, workers):
    features, labels = classification(40)
    labels[20] = 7
    optimizer = optimizer_of(classifier, dataset_of(sc, (features, labels), 9), num_workers=workers)
    with pytest.raises(
        TrainingError, match=f"step 3 failed in worker {workers - 1} .*label value of 7"
    ) as error:
        optimizer.optimize()
    assert "tf.nn.sparse_softmax_cross_entropy_with_logits(" in str(error.value)
    assert_short(error, lines=2)


def test_an_exception_in_a_loop_body_is_placed_too(sc):
    def model(x, y):
        table = weight("table", 2, 4)
        _, shifted = tf.while_loop(
            lambda n, _: n < 2, lambda n, h: (n + 1, h + tf.gather(table, y)), [0, x]
        )
        return classifier(shifted, y)

    with pytest.raises(TrainingError, match=r"(?s)is not in \[0, 2\).*test_failures.py") as error:
        optimizer_of(model, dataset_of(sc, classification(40), 40)).optimize()
    assert_short(error, lines=2)


def test_a_nan_stops_training_and_keeps_the_last_finite_weights(sc):
    def model(x, y):
        mean = weight("mean", 4, trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(mean, tf.reduce_mean(x, 0)))
        return classifier(x, y)

    arrays = classification(40)
    arrays[0][25, 0] = np.nan
    optimizer = optimizer_of(model, dataset_of(sc, arrays, 8), num_workers=2)
    with pytest.raises(TrainingError, match="the loss is nan at step 4") as error:
        optimizer.optimize()
    assert_short(error, lines=1)
    assert_same(values(optimizer.sess), in_one_process(model, arrays, in_order(40, 8)[:3]))


@pytest.mark.parametrize(
    ("term", "rate", "message"),
    [
        (tf.sqrt, 0.1, "a gradient is not finite at step 1"),
        (lambda v: 1e10 * v, 1e30, "'w' is not finite at step 1"),
    ],
)
def test_other_things_that_are_not_finite(sc, term, rate, message):
    def model(x, y):
        return tf.reduce_mean(term(tf.Variable(0.0, name="w")) * x)

    optimizer = optimizer_of(model, dataset_of(sc, classification(16), 16), SGD(rate))
    with pytest.raises(TrainingError, match=message):
        optimizer.optimize()
    assert values(optimizer.sess) == {"w": 0}


def test_lost_blocks_that_come_out_different_are_counted_again(sc, tmp_path):
    limit = tmp_path / "limit"
    limit.write_text("30")
    rdd = sc.range(40, numSlices=2).filter(lambda n: n < int(limit.read_text()))
    dataset = from_rdd(rdd.map(lambda n: (np.full(4, n / 40), n % 3)))
    before = set(sc._jsc.getPersistentRDDs())
    assert len(dataset) == 30
    (blocks,) = set(sc._jsc.getPersistentRDDs()) - before
    sc._jsc.getPersistentRDDs()[blocks].unpersist(True)
    limit.write_text("35")
    with pytest.warns(TFSparkWarning, match="got different ones"):
        history = optimizer_of(classifier, dataset).optimize(MaxEpoch(2))
    assert [epoch["records"] for epoch in history.epochs] == [35, 35]
