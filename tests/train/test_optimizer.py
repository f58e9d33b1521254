"""TFOptimizer's arguments, and what it leaves in the user's graph and session."""

import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import (
    RATE,
    assert_same,
    classification,
    classifier,
    cross_entropy,
    dataset_of,
    in_one_process,
    in_order,
    logits_of,
    optimizer_of,
    to_rdd,
    values,
    weight,
)
from tfspark import (
    SGD,
    Loss,
    MaxEpoch,
    ShapeError,
    TFDataset,
    TFOptimizer,
    TFSparkWarning,
    Top1Accuracy,
    TrainingError,
)

ARRAYS = classification(20)


@pytest.fixture
def dataset(sc, graph):
    return dataset_of(sc, ARRAYS, 16)


def expected(model=classifier, epochs=1):
    return in_one_process(model, ARRAYS, in_order(20, 16, epochs))


def test_a_given_session_stays_usable_and_a_second_optimizer_goes_on_from_it(dataset):
    def model(x, y):
        logits = logits_of(x)
        return cross_entropy(
            y, tf.cond(tf.size(x) > 0, lambda: tf.nn.swish(logits), lambda: logits)
        )

    x, y = dataset.tensors
    loss, feed = model(x, y), {x: ARRAYS[0], y: ARRAYS[1]}
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        before = session.run(loss, feed)
        for _ in range(2):
            optimizer = TFOptimizer.from_loss(loss, SGD(RATE), session)
            optimizer.optimize()
            assert optimizer.sess is session
        assert session.run(loss * 1, feed) < before
        assert_same(values(session), expected(model, 2))


def test_weights_changed_between_calls_are_used(dataset, graph):
    loss = classifier(*dataset.tensors)
    reset = tf.global_variables_initializer()
    graph.finalize()
    optimizer = TFOptimizer(loss, SGD(RATE))
    optimizer.optimize()
    optimizer.sess.run(reset)
    optimizer.optimize(MaxEpoch(2))
    assert_same(values(optimizer.sess), expected())


def test_variables_made_from_one_tensor_get_their_own_values_back(dataset):
    def model(x, y):
        zeros = tf.zeros([4, 3])
        return cross_entropy(
            y, x @ tf.Variable(zeros, name="a") + 2 * x @ tf.Variable(zeros, name="b")
        )

    optimizer = TFOptimizer(model(*dataset.tensors), SGD(RATE))
    optimizer.optimize()
    assert_same(values(optimizer.sess), expected(model))


def test_own_placeholders_updates_and_fed_values(dataset):
    x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [None])
    scale = tf.placeholder(tf.float32, [])
    steps = tf.Variable(0.0, trainable=False, name="steps")
    optimizer = TFOptimizer.from_loss(
        classifier(x * scale, y),
        SGD(RATE),
        inputs=(x, y),
        dataset=dataset,
        tensor_with_value={scale: (2, 1)},
        updates=[tf.assign_add(steps, scale)],
    )
    optimizer.optimize()
    assert_same(values(optimizer.sess), {"steps": 4, **expected(lambda x, y: classifier(x * 2, y))})


def test_chosen_variables_and_own_gradients(dataset):
    loss = classifier(*dataset.tensors)
    head = tf.trainable_variables("head")
    gradients = [gradient * 2 for gradient in tf.gradients(loss, head)]
    optimizer = TFOptimizer(loss, SGD(RATE / 2), variables=head, grads=gradients)
    optimizer.optimize()

    def minimize(loss):
        return tf.train.GradientDescentOptimizer(RATE).minimize(
            loss, var_list=tf.trainable_variables("head")
        )

    assert_same(
        values(optimizer.sess), in_one_process(classifier, ARRAYS, in_order(20, 16, 1), minimize)
    )


def test_leftovers_of_an_earlier_cell_and_unused_inputs_do_no_harm(sc, graph):
    stale_x, _ = dataset_of(sc, ARRAYS, 16).tensors
    stale = tf.Variable(tf.reduce_mean(stale_x), trainable=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(stale, tf.reduce_mean(stale_x)))
    x, y, _ = dataset_of(sc, (*ARRAYS, np.arange(20)), 16).tensors
    optimizer = TFOptimizer(classifier(x, y), SGD(RATE))
    optimizer.optimize()
    assert_same(optimizer.sess.run({v.op.name: v for v in tf.trainable_variables()}), expected())


def test_the_rdd_is_evaluated_once(sc):
    seen = sc.accumulator(0)
    rdd = to_rdd(sc, ARRAYS).map(lambda record: seen.add(1) or record)
    dataset = TFDataset.from_rdd(rdd, shapes=[[4], []], types=[tf.float32, tf.int32])
    for workers in (1, 2):
        optimizer_of(classifier, dataset, num_workers=workers).optimize(MaxEpoch(2))
    assert seen.value == len(dataset) == 20


@pytest.mark.parametrize(
    "join", [lambda a, b: a.union(b).coalesce(3), lambda a, b: a.cartesian(b).keys()]
)
def test_rdds_that_a_barrier_stage_would_refuse(sc, join):
    rdd = join(to_rdd(sc, ARRAYS), to_rdd(sc, classification(2)))
    dataset = TFDataset.from_rdd(rdd, shapes=[[4], []], types=[tf.float32, tf.int32])
    assert optimizer_of(classifier, dataset).optimize().epochs[0]["records"] == rdd.count()


@pytest.mark.parametrize(
    ("batch_size", "workers"), [(15, "1 worker "), (16, "2 workers"), (999, "3 workers")]
)
def test_the_default_worker_count_leaves_each_eight_rows(sc, caplog, batch_size, workers):
    with caplog.at_level(logging.INFO, "tfspark"):
        optimizer_of(classifier, dataset_of(sc, classification(40), batch_size)).optimize()
    (line,) = [record.getMessage() for record in caplog.records if record.name == "tfspark"]
    assert f"training on {workers}" in line


def test_a_shape_error_comes_before_any_session_or_job(sc, dataset, monkeypatch):
    x, y = dataset.tensors
    loss = tf.losses.sparse_softmax_cross_entropy(
        tf.squeeze(y[:, None]), logits_of(x)[:, None, None]
    )
    jobs = sc.statusTracker().getJobIdsForGroup()
    monkeypatch.setattr(tf.Session, "__init__", None)
    with pytest.raises(ShapeError) as error:
        TFOptimizer(loss, SGD())
    assert [finding.code for finding in error.value.findings] == ["logits-labels-rank"]
    assert sc.statusTracker().getJobIdsForGroup() == jobs


def test_an_uninitialised_variable_is_named(dataset):
    optimizer = TFOptimizer(classifier(*dataset.tensors), SGD(), tf.Session())
    with pytest.raises(TrainingError, match="'body/w' and 2 more are not initialised"):
        optimizer.optimize()


def test_an_unfed_placeholder_in_a_metric_is_named(sc, graph):
    x, y = dataset_of(sc, ARRAYS, 16, validation=ARRAYS).tensors
    with pytest.raises(
        TrainingError, match=r"(?s)nothing feeds the placeholder 'extra'.*test_optimizer"
    ):
        TFOptimizer(classifier(x, y), SGD(), metrics={"m": tf.placeholder(tf.float32, [], "extra")})


def test_validation_without_records_gets_a_warning(dataset):
    with pytest.warns(TFSparkWarning, match="no val_rdd"):
        TFOptimizer(classifier(*dataset.tensors), SGD(), val_method=Loss())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"loss": 1.0}, "loss must be a tensor"),
        (lambda x: {"loss": tf.reduce_sum(weight("lone", 2))}, "depends on no dataset"),
        (lambda x: {"optim_method": tf.train.AdamOptimizer()}, "such as Adam"),
        (lambda x: {"optim_method": {"head": SGD()}}, "covers 'body/w', 'body/b'"),
        (lambda x: {"sess": tf.Session(graph=tf.Graph())}, "on the graph of the loss"),
        (lambda x: {"num_workers": 0}, "num_workers must be a whole number of at least 1"),
        (lambda x: {"clip_value": (1, -1)}, "above 1"),
        (lambda x: {"val_method": Top1Accuracy()}, "needs as many val_labels"),
        (lambda x: {"val_method": "accuracy"}, "such as Top1Accuracy"),
        (lambda x: {"metrics": {"m": tf.metrics.mean(x)}}, "streaming metric"),
        (
            lambda x: {"tensor_with_value": {tf.placeholder(tf.bool, []): True}},
            "training value, validation",
        ),
        (lambda x: {"num_worker": 2}, "unexpected keyword argument 'num_worker'"),
        (lambda x: {"inputs": [x]}, "inputs has 1 tensors"),
    ],
)
def test_bad_arguments(dataset, arguments, message):
    x, y = dataset.tensors
    with pytest.raises((TypeError, ValueError), match=message):
        TFOptimizer(**{"loss": classifier(x, y), "optim_method": SGD(), **arguments(x)})


def test_a_number_is_not_a_trigger(dataset):
    with pytest.raises(TypeError, match=r"such as MaxEpoch\(5\)"):
        TFOptimizer(classifier(*dataset.tensors), SGD()).optimize(5)


def test_own_gradients_may_cross_what_has_none(dataset):
    x, _ = dataset.tensors
    w = tf.Variable(tf.zeros(4), name="w")
    loss = tf.reduce_mean(tf.cast(x * w <= 0, tf.float32))
    optimizer = TFOptimizer(loss, SGD(1), variables=[w], grads=[tf.reduce_mean(x, 0)])
    optimizer.optimize()
    assert_same(values(optimizer.sess), {"w": -ARRAYS[0][:16].mean(0) - ARRAYS[0][16:].mean(0)})
