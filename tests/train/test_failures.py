"""Each failure is one short error that names its cause, and Spark stays usable."""

import keras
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
    TFOptimizer,
    TFSparkWarning,
    TrainingError,
)
from tfspark.train.optimizer import run_of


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
    assert "a label from 'input1' is no class" in str(error.value)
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
    message = r"the loss is nan at step 4: training record 25 .*'input0' holds nan; .* of step 3$"
    with pytest.raises(TrainingError, match=message) as error:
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


def test_a_nan_label_is_named_and_not_a_nan_that_the_model_allows_for(sc):
    def model(x, y):
        return tf.reduce_mean(tf.square(tf.where_v2(tf.is_nan(x), 0.0, x) @ weight("w", 4, 1) - y))

    x, y = classification(100)[0], np.ones((100, 1), np.float32)
    y[57] = np.inf
    with pytest.raises(TrainingError, match=r"training record 57 .*'input1' holds inf"):
        optimizer_of(model, dataset_of(sc, (x, y), 20, shuffle=True, seed=1)).optimize()
    x[99, 0], y[57] = np.nan, 1e30  # this one only overflows
    with pytest.raises(TrainingError, match="the loss is inf at step 3; lower the learning rate"):
        optimizer_of(model, dataset_of(sc, (x, y), 20)).optimize()


def test_an_id_out_of_range_names_its_layer_and_its_column(sc):
    inputs = {name: keras.Input((), dtype="int32", name=name) for name in ("ad", "user")}
    rows = [keras.layers.Embedding(5, 1, name=f"{name}s")(ids) for name, ids in inputs.items()]
    model = keras.Model(inputs, keras.layers.Add()(rows))
    model.compile("sgd", "mse")
    features = {"ad": np.arange(8) % 5, "user": np.arange(8)}
    dataset = TFDataset.from_ndarrays((features, np.ones(8)), batch_size=8)
    with pytest.raises(TrainingError, match="an id from 'user' has no row in 'users/") as error:
        TFOptimizer.from_keras(model, dataset, progress=False).optimize()
    assert_short(error, lines=2)


def lose_blocks_of_a_source_that_grows(sc, folder, before_the_loss):
    limit = folder / "limit"
    limit.write_text("30")
    rdd = sc.range(40, numSlices=2).filter(lambda n: n < int(limit.read_text()))
    before = set(sc._jsc.getPersistentRDDs())
    result = before_the_loss(from_rdd(rdd.map(lambda n: (np.full(4, n / 40), n % 3))))
    cached = sc._jsc.getPersistentRDDs()
    for blocks in set(cached) - before:
        cached[blocks].unpersist(True)
    limit.write_text("35")
    return result


def test_lost_blocks_that_come_out_different_are_counted_again(sc, tmp_path):
    dataset, count = lose_blocks_of_a_source_that_grows(sc, tmp_path, lambda own: (own, len(own)))
    assert count == 30
    with pytest.warns(TFSparkWarning, match="got different ones"):
        history = optimizer_of(classifier, dataset).optimize(MaxEpoch(2))
    assert [epoch["records"] for epoch in history.epochs] == [35, 35]


def test_lost_blocks_that_would_move_trained_records_into_validation_are_refused(sc, tmp_path):
    def train(dataset):
        first = optimizer_of(classifier, dataset, val_split=0.3, model_dir=tmp_path, num_workers=1)
        first.optimize()
        second = optimizer_of(classifier, dataset, val_split=0.3, num_workers=2)
        second.load_checkpoint(tmp_path)
        assert run_of(second).trainer.dataset.count("training") == 21
        return second

    with pytest.raises(DataError, match="train from the saved copy"):
        lose_blocks_of_a_source_that_grows(sc, tmp_path, train).optimize(MaxEpoch(2))
