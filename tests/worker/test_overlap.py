"""Between hosts, the exchanges run while the graph computes, and the result is one process's."""

import threading
import time
from types import SimpleNamespace

import keras
import pytest
import tensorflow.compat.v1 as tf

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import (
    assert_same,
    classification,
    cross_entropy,
    in_one_process,
    in_order,
    weight,
)
from tests.partitioner.threads import ThreadCommunicator
from tests.worker.team import Job, train_graph, train_keras
from tfspark import SGD, TrainingError, ZooOptimizer
from tfspark.compiler.passes import bucket, elementwise_updates
from tfspark.distributed.background import BackgroundExchanges
from tfspark.distributed.communicator import CollectiveError
from tfspark.graph.source_map import line_of_failed_op
from tfspark.graph.traversal import ancestors
from tfspark.worker import overlap_trial
from tfspark.worker.replica import Replica

ARRAYS = classification(17)  # the last batch has one record, so two workers have none
JOB, BATCHES = Job.of(ARRAYS), in_order(17, 8)
SHAPES = {"first": (4, 37), "second": (37, 61), "third": (61, 3)}


@pytest.fixture(autouse=True)
def replicas(monkeypatch):
    """Makes a bucket of each weight, and exchanges so slow that a stale weight would be read."""
    monkeypatch.setattr(bucket, "_LEAST_BYTES", 400)
    monkeypatch.setattr(bucket, "_MOST_BUCKETS", 100)
    monkeypatch.setattr(elementwise_updates, "_LEAST_EACH", 100)
    monkeypatch.setattr(elementwise_updates, "_LEAST_TOTAL", 100)
    monkeypatch.setattr(overlap_trial, "_WARM_UP_STEPS", 4)  # then one step takes the other way
    start, made, plan = BackgroundExchanges.start, [], Replica.__init__

    def slowly(background, exchange):
        return start(background, lambda: time.sleep(0.005) or exchange())

    monkeypatch.setattr(BackgroundExchanges, "start", slowly)
    monkeypatch.setattr(Replica, "__init__", lambda *a: made.append(a[0]) or plan(*a))
    yield made
    assert made
    assert all("tfspark_send_0_0" in replica.program.calls for replica in made)


@pytest.fixture(params=["sharded", "whole"])
def update(request, monkeypatch):
    if request.param == "whole":
        monkeypatch.setattr(elementwise_updates, "_LEAST_TOTAL", 10**9)


def logits(features, between=tf.tanh, **options):
    for name, shape in SHAPES.items():
        features = between(features) @ weight(name, *shape, **options) / 4
    return features + weight("bias", 3)


def plain(features, labels):
    return cross_entropy(labels, logits(features))


def reference_variables(features, labels):
    return cross_entropy(labels, logits(features, use_resource=False))


def weight_decay(features, labels):
    return plain(features, labels) + 0.01 * tf.add_n(
        list(map(tf.nn.l2_loss, tf.trainable_variables()))
    )


def masked(features, labels):
    """Some workers' rows are all masked, and so is the last batch."""
    mask = tf.cast(tf.not_equal(labels, ARRAYS[1][-1]), tf.float32)
    return tf.losses.sparse_softmax_cross_entropy(labels, logits(features), mask)


def masked_and_decayed(features, labels):
    return masked(features, labels) + 0.01 * tf.nn.l2_loss(tf.trainable_variables()[1])


def loop(features, labels):
    square = weight("square", 37, 37)
    start = features @ weight("first", 4, 37)
    _, hidden = tf.while_loop(
        lambda n, _: n < 2, lambda n, each: (n + 1, tf.tanh(each @ square / 4)), (0, start)
    )
    return cross_entropy(labels, hidden @ weight("last", 37, 3))


def table(features, labels):
    """The table's gradient is sparse."""
    rows = tf.gather(weight("table", 20_000, 4), tf.argmax(features, 1))
    return plain(features + rows, labels)


def on_workers(model, job=JOB):
    return train_graph(lambda inputs: model(*inputs.inputs), job, SGD(0.1))[0]


@pytest.mark.parametrize("model", [plain, masked])
def test_sharded_and_whole_updates(update, model):
    assert_same(on_workers(model), in_one_process(model, ARRAYS, BATCHES))


@pytest.mark.parametrize(
    "model", [reference_variables, weight_decay, masked_and_decayed, loop, table]
)
def test_kinds_of_graph(model):
    assert_same(on_workers(model), in_one_process(model, ARRAYS, BATCHES))


def test_a_loop_of_tensorflow_1():
    tf.disable_control_flow_v2()
    try:
        assert_same(on_workers(loop), in_one_process(loop, ARRAYS, BATCHES))
    finally:
        tf.enable_control_flow_v2()


def test_a_keras_model():
    def make():
        dense = keras.layers.Dense
        constrained = dense(37, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.3))
        model = keras.Sequential([keras.Input((4,)), constrained, dense(61, "tanh"), dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss, metrics=["accuracy"])
        return model

    ours, theirs = twins(make)
    train_keras(ours, JOB)
    for rows in BATCHES:
        theirs.train_on_batch(*(array[rows] for array in ARRAYS))
    assert_same_variables(ours.variables, theirs.variables, 5e-6)


def test_weights_that_a_callback_changes_are_not_replaced_by_the_exchanged_ones(monkeypatch):
    halved = []

    def gather_state(replica, gather=Replica.gather_state):
        state = {name: value.copy() for name, value in gather(replica).items()}
        replica.assign({"second": replica.read(["second"])["second"] / 2})
        halved.append(replica)
        return state

    def minimize(loss):
        second = tf.trainable_variables()[1]
        with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            return second.assign(second.read_value() / 2)

    monkeypatch.setattr(Replica, "gather_state", gather_state)
    monkeypatch.setattr("tfspark.worker.reporting.Reporter.wants_snapshot", True)
    found = on_workers(plain)
    assert len(halved) == len(BATCHES) * JOB.workers
    found["second"] /= 2
    assert_same(found, in_one_process(plain, ARRAYS, BATCHES, minimize))


def test_the_order_of_exchanges_and_products(replicas):
    """A layer's gradient leaves before the layer below is reached, and its weights come last."""
    on_workers(plain)
    replica = replicas[0]
    layers = [
        [each.variable for each in bucket.gradients]
        for bucket in replica.program.stages[0].exchange.buckets
    ]
    assert layers == [["third"], ["second"], ["first"], ["bias"]]
    graph = replica._session.graph

    def products_before(call):
        op = graph.get_operation_by_name(f"tfspark_{call}")
        return {each for each in ancestors([op]) if each.type == "MatMul"}

    assert [len(products_before(f"receive_1_{number}_0")) for number in range(3)] == [0, 1, 2]
    assert [len(products_before(f"send_0_{number}")) for number in range(3)] == [4, 6, 8]
    (send,) = (op for op in graph.get_operations() if "send_0_0" in op.name)
    later = products_before("send_0_2") - products_before("send_0_0")
    assert all(send in ancestors([product]) for product in later)


@pytest.mark.parametrize("pays", [True, False])
def test_the_trial_keeps_the_quicker_way_and_changes_no_bit(monkeypatch, pays):
    job, trial, ways = JOB._replace(epochs=6), overlap_trial.OverlapTrial, []
    monkeypatch.setattr(overlap_trial, "_WARM_UP_STEPS", 100)
    always = on_workers(plain, job)
    clock = threading.local()

    def after_update(self, choose=trial.after_update):
        clock.now = getattr(clock, "now", 0) + (1 if self.in_background == pays else 2)
        choose(self)
        ways.append(self.in_background)

    monkeypatch.setattr(overlap_trial, "_WARM_UP_STEPS", 2)
    monkeypatch.setattr(overlap_trial, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(trial, "after_update", after_update)
    assert_same(on_workers(plain, job), always, tolerance=0)
    assert set(ways) == {True, False}
    assert set(ways[-5 * job.workers :]) == {pays}


def test_a_gradient_that_is_not_finite_stops_every_worker(update):
    def model(*inputs):
        loss, last = plain(*inputs), tf.trainable_variables()[2][-1, -1]
        return loss + tf.sqrt(last - tf.stop_gradient(last))

    with pytest.raises(TrainingError, match="a gradient is not finite at step 1"):
        on_workers(model)


def test_an_error_in_the_graph_leads_to_the_users_line():
    graphs = []

    def model(features, labels):
        graphs.append(features.graph)
        return plain(tf.debugging.check_numerics(tf.sqrt(features), "root"), labels)

    with pytest.raises(tf.errors.InvalidArgumentError) as error:
        on_workers(model)
    assert "check_numerics(" in line_of_failed_op(graphs[0], error.value.message)


def test_a_failed_exchange_of_weights_is_raised_as_itself(monkeypatch):
    def fail(communicator, rows):
        raise CollectiveError("cut")

    monkeypatch.setattr(ThreadCommunicator, "all_gather_rows", fail)
    with pytest.raises(CollectiveError, match="cut"):
        on_workers(plain)


def test_a_later_stage_uses_only_one_weight_of_a_bucket(monkeypatch):
    monkeypatch.setattr(bucket, "_LEAST_BYTES", 10_000)

    def model(*inputs):
        return plain(*inputs) + 0 * weight("seen", 3, trainable=False)[0]

    def minimize(loss, wrap):
        *_, third, _, seen = tf.global_variables()
        with tf.control_dependencies([wrap(tf.train.GradientDescentOptimizer(0.3)).minimize(loss)]):
            return seen.assign_add(loss * tf.reduce_mean(third.read_value(), 0))

    found, plan = train_graph(
        lambda fed: model(*fed.inputs), JOB, minimize=lambda loss: minimize(loss, ZooOptimizer)
    )
    assert [len(each.gradients) for each in plan.program.stages[1].exchange.buckets] == [3]
    expected = in_one_process(model, ARRAYS, BATCHES, lambda loss: minimize(loss, lambda own: own))
    assert_same(found, expected)
