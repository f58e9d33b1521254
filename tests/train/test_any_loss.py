"""Losses that mix records train, on real workers, to the weights of one process."""

import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

from tests.harness import (
    RATE,
    assert_same,
    dataset_of,
    in_memory,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    values,
    weight,
)
from tests.partitioner.random_losses import HEADS, composed, random_loss, records
from tfspark import (
    SGD,
    DataError,
    Loss,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    TFSparkWarning,
    TrainingError,
    ZooOptimizer,
)

pytestmark = pytest.mark.usefixtures("without_spark")

rmse = composed(["dense"], "rmse")


def slow_steps(loss):
    return tf.train.GradientDescentOptimizer(0.02).minimize(loss)


@pytest.mark.parametrize(("seed", "workers"), [(18, 3), (25, 2), (35, 3), (37, 2)])
def test_a_random_loss_with_uneven_and_empty_shares(seed, workers):
    arrays = records(17, seed)  # the last batch has one record
    found = on_spark(random_loss(seed), in_memory(arrays, 8), workers, method=SGD(0.02))
    assert_same(found, in_one_process(random_loss(seed), arrays, in_order(17, 8), slow_steps), 1e-4)


def test_a_sum_over_records_by_a_train_op_on_two_threads(graph):
    arrays, model = records(14), composed(["dense"], "sum")
    loss = model(*in_memory(arrays, 9).tensors)
    step = ZooOptimizer(tf.train.GradientDescentOptimizer(0.02)).minimize(loss)
    optimizer = TFOptimizer.from_train_op(step, loss, num_workers=2, threads_per_worker=2)
    optimizer.optimize()
    assert_same(
        values(optimizer.sess), in_one_process(model, arrays, in_order(14, 9, 1), slow_steps)
    )


def test_gradients_that_the_user_clips_are_those_of_the_whole_batch(graph):
    def clipped(loss):
        variables = tf.trainable_variables()
        return tf.clip_by_global_norm(tf.gradients(loss, variables), 0.3)[0], variables

    def minimize(loss):
        pairs = zip(*clipped(loss), strict=True)
        return tf.train.GradientDescentOptimizer(RATE).apply_gradients(pairs)

    arrays, model = records(12), composed(["dense"], "mean")
    loss = model(*in_memory(arrays, 6).tensors)
    grads, variables = clipped(loss)
    optimizer = TFOptimizer(loss, SGD(RATE), grads=grads, variables=variables, num_workers=3)
    optimizer.optimize()
    assert_same(values(optimizer.sess), in_one_process(model, arrays, in_order(12, 6, 1), minimize))


def test_two_towers_with_a_large_table_and_padded_strings(sc, graph):
    def model(words, item):
        ids = tf.strings.to_hash_bucket_fast(words, 20_000)
        users = tf.reduce_sum(tf.gather(weight("vocabulary", 20_000, 4), ids), 1)
        return HEADS["in-batch softmax"](users, tf.gather(weight("items", 20_000, 4), item))

    rows = [(["a", "bb", "é"][: 1 + n % 3], n * 7 % 5) for n in range(10)]
    dataset = TFDataset.from_rdd(
        sc.parallelize(rows, 2),
        ["words", "item"],
        [[None], []],
        [tf.string, tf.int32],
        8,
        shuffle=False,
    )
    optimizer = TFOptimizer(model(*dataset.tensors), SGD(RATE), num_workers=3)
    optimizer.optimize()
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = tf.placeholder(tf.string, [None, None]), tf.placeholder(tf.int32, [None])
        step = tf.train.GradientDescentOptimizer(RATE).minimize(model(*inputs))
        session.run(tf.global_variables_initializer())
        for batch in (rows[:8], rows[8:]):
            longest = max(len(words) for words, _ in batch)
            padded = [words + [""] * (longest - len(words)) for words, _ in batch]
            session.run(step, dict(zip(inputs, (padded, [n for _, n in batch]), strict=True)))
        assert_same(values(optimizer.sess), values(session))


@pytest.mark.parametrize("fused", [True, False])
def test_batch_norm_uses_the_whole_batch(fused):
    def model(x, y):
        image = tf.reshape(x @ weight("w", 4, 8), [-1, 2, 1, 4])
        normalized = slim.batch_norm(image, 0.5, scale=True, fused=fused)
        return tf.reduce_mean(tf.square(tf.reduce_mean(tf.tanh(normalized), [1, 2]) - y))

    arrays = records(13)
    dataset, expected = in_memory(arrays, 8), in_one_process(model, arrays, in_order(13, 8))
    assert_same(on_spark(model, dataset, 3), expected)
    if fused:
        apart = on_spark(model, dataset, 3, sync_batch_norm=False)
        assert np.abs(apart["w"] - expected["w"]).max() > 1e-3


def test_validation_is_that_of_one_process_batch_by_batch(sc, graph):
    held_out = records(23, 1)
    x, y = dataset_of(sc, records(8), 5, validation=held_out).tensors
    z, mask = x @ weight("w", 4, 4), tf.cast(y > 0, tf.float32)
    loss, masked = HEADS["in-batch softmax"](z, y), tf.reduce_sum(z * mask) / tf.reduce_sum(mask)
    optimizer = TFOptimizer(
        loss, SGD(RATE), val_method=Loss(), metrics={"masked": masked}, num_workers=3
    )
    (found,) = optimizer.optimize().epochs

    def value(tensor, rows):
        return optimizer.sess.run(tensor, {x: held_out[0][rows], y: held_out[1][rows]})

    by_batch = sum(value(loss, rows) * len(rows) for rows in in_order(23, 5, 1)) / 23
    assert found["Loss"] == pytest.approx(by_batch, rel=1e-5)
    assert found["masked"] == pytest.approx(value(masked, slice(None)), rel=1e-5)
    rdd = sc.parallelize(zip(*held_out, strict=True))
    found = TFPredictor(optimizer.sess, z).evaluate(rdd, metrics={"l": loss})
    assert found["l"] == pytest.approx(by_batch, rel=1e-5)


def test_each_collective_is_logged_on_request(caplog):
    with caplog.at_level(logging.DEBUG, "tfspark.partitioner"):
        optimizer_of(
            composed(["dense"], "in-batch softmax"), in_memory(records(8), 8), num_workers=2
        )
    gathers = [message for message in caplog.messages if message.startswith("all-gather")]
    assert len(gathers) == 2
    assert any("shape [8, 4]" in message and "random_losses.py" in message for message in gathers)


def test_a_step_that_every_worker_repeats_gets_a_warning():
    def looped(x, y):
        w = weight("w", 4, 4)
        body = lambda n, z: (n + 1, (z - tf.reduce_mean(z, 0)) @ w)  # noqa: E731
        return tf.reduce_mean(tf.while_loop(lambda n, _: n < 3, body, (0, x))[1] * y)

    with pytest.warns(TFSparkWarning, match=r"(?s)repeated-step.*all-gather of"):
        optimizer_of(looped, in_memory(records(8), 8), num_workers=2)
    optimizer_of(looped, in_memory(records(8), 8), num_workers=2, ignore=["repeated-step"])


def summed(x, y):
    return tf.reduce_sum(tf.square(x @ weight("w", 4, 4) - y)) * 0.01


def normalized(x, y):
    return tf.reduce_mean(tf.square(slim.batch_norm(x @ weight("w", 4, 4)) - y))


@pytest.mark.parametrize(
    ("model", "opt_out"),
    [
        (rmse, {"ignore": ["summed-loss"]}),
        (summed, {"ignore": ["summed-loss"]}),
        (normalized, {"sync_batch_norm": False}),
    ],
)
def test_one_workers_rows_built_in_are_refused_unless_the_loss_is_a_mean(model, opt_out):
    dataset = in_memory(records(12), 12, hard_code_batch_size=True)
    with pytest.raises(
        TrainingError, match=r"all 12 records .* 4 rows built in.*tf.shape"
    ) as error:
        optimizer_of(model, dataset, num_workers=3)
    ((name, value),) = opt_out.items()
    assert f"pass {name}={value}" in str(error.value)
    optimizer_of(model, dataset, num_workers=3, **opt_out)


def test_one_workers_rows_built_in_are_refused_for_a_metric_that_mixes_records(graph):
    dataset = in_memory(records(12), 12, validation=records(12), hard_code_batch_size=True)
    x, y = dataset.tensors
    loss = tf.reduce_mean(tf.square(x @ weight("w", 4, 4) - y))
    with pytest.raises(TrainingError, match="a validation metric needs all 12 records"):
        TFOptimizer(loss, SGD(RATE), metrics={"root": tf.sqrt(loss)})


def centred(x, y):
    flat = tf.reshape(x @ weight("w", 4, 4), [8 * 4])
    return tf.reduce_mean(tf.square(tf.reshape(flat - tf.reduce_mean(flat), [8, 4]) - y))


def weighted_by_place(x, y):
    return tf.reduce_mean(tf.square(x @ weight("w", 4, 4) - y) * np.arange(8.0)[:, None])


def in_pairs(x, y):
    pairs = tf.reshape(x @ weight("w", 4, 4) - y, [-1, 2, 4])
    return tf.reduce_mean(tf.square(pairs[:, 0] - pairs[:, 1]))


@pytest.mark.filterwarnings("ignore:warning.fixed-batch-size")
@pytest.mark.parametrize("model", [centred, weighted_by_place, in_pairs])
def test_the_whole_batchs_size_built_in(model):
    arrays = records(16)
    with pytest.warns(TFSparkWarning, match="repeated-step.*one worker trains it"):
        found = on_spark(model, in_memory(arrays, 8), 2)
    assert_same(found, in_one_process(model, arrays, in_order(16, 8)))


@pytest.mark.filterwarnings("ignore::tfspark.TFSparkWarning")
def test_a_short_last_batch_that_one_process_cannot_run_is_refused_before_training():
    optimizer = optimizer_of(centred, in_memory(records(19), 8))
    with pytest.raises(DataError, match="the last training batch, whose 3 records are fewer"):
        optimizer.optimize()


def test_a_top_k_over_the_batch_needs_more_rows_than_a_worker_has():
    def hardest(x, y):
        errors = tf.reduce_sum(tf.square(x @ weight("w", 4, 4) - y), 1)
        return tf.reduce_mean(tf.math.top_k(errors, 5).values)

    arrays = records(15)
    found = on_spark(hardest, in_memory(arrays, 9), 3, method=SGD(0.02))
    assert_same(found, in_one_process(hardest, arrays, in_order(15, 9), slow_steps))
