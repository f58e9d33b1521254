"""Updates that touch only the rows of a table that the batch used."""

import logging

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import assert_same, in_order, weight
from tests.worker import team
from tests.worker.team import Job, train_graph, train_keras
from tfspark import SGD, Adagrad, Adam, AdamW, History, ZooOptimizer
from tfspark.train.callbacks.diagnostics import SpeedHint
from tfspark.worker.replica import Replica

LARGE = 20_000  # rows of 4 numbers, so they are exchanged as rows
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 30, (21, 2)).astype(np.int32)  # a batch repeats some
Y = RANDOM.normal(size=(21, 1)).astype(np.float32)
JOB = Job.of((IDS, Y))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Halved(keras.optimizers.Adagrad):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def embedding(optimizer, package=keras, kind=None):
    layers = package.layers
    model = (kind or package.Sequential)(
        [
            package.Input((2,), dtype="int32"),
            *(layers.Embedding(LARGE, 4), layers.Flatten(), layers.Dense(1)),
        ]
    )
    model.compile(optimizer, "mse")
    return model


@pytest.fixture
def allocated(monkeypatch):
    """The bytes of each tensor that a worker's session allocates in a training step."""
    sizes = []

    def traced(replica, feeds, fetches, targets=()):
        feeds, fetches = list(feeds), list(fetches)

        def run(*arrays):
            options, found = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), tf.RunMetadata()
            feed = dict(zip(feeds, arrays, strict=True))
            results = replica._session.run([fetches, list(targets)], feed, options, found)[0]
            nodes = (node for device in found.step_stats.dev_stats for node in device.node_stats)
            sizes.extend(memory.total_bytes for node in nodes for memory in node.memory)
            return results

        return run

    def start_late(loop, run=team.TrainingLoop.run):
        loop._train(*next(loop._pipeline.steps([0])))  # which may copy the table that it was fed
        sizes.clear()
        run(loop)

    monkeypatch.setattr(Replica, "stage_callable", traced)
    monkeypatch.setattr(team.TrainingLoop, "run", start_late)
    return sizes


@pytest.mark.parametrize(
    ("make", "package"),
    [
        (lambda: embedding(keras.optimizers.Adagrad(0.3)), keras),
        (lambda: embedding(keras.optimizers.Adagrad(0.3, clipvalue=0.01, weight_decay=0.1)), keras),
        (lambda: embedding(keras.optimizers.Adagrad(0.3), kind=OwnStep), keras),
        (lambda: embedding(keras.optimizers.Adam(0.01, epsilon=1e-3)), keras),
        (lambda: embedding(keras.optimizers.RMSprop(0.01, epsilon=1e-3)), keras),
        (lambda: embedding(Halved(0.3)), keras),
        (lambda: embedding(keras.optimizers.SGD(0.3)), keras),
        (lambda: embedding(tf_keras.optimizers.Adagrad(0.3), tf_keras), tf_keras),
    ],
    ids=["Adagrad", "clipped", "own step", "Adam", "RMSprop", "subclass", "SGD", "tf-keras"],
)
def test_keras_optimizers_give_the_result_of_fit(make, package):
    ours, theirs = twins(make, package)
    train_keras(ours, JOB)
    theirs.fit(IDS, Y, JOB.batch_size, JOB.epochs, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights, 1e-6)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables, 1e-6)
    assert "update_step" not in vars(ours.optimizer)


@pytest.mark.parametrize(
    ("optimizer", "method", "kind", "by_rows"),
    [
        ("adagrad", None, None, True),
        ("adagrad", None, OwnStep, True),
        ("sgd", None, None, True),
        ("sgd", SGD(), None, True),
        ("sgd", Adagrad(), None, True),
        ("sgd", AdamW(lazy=True), None, True),
        ("sgd", Adam(), None, False),
        ("adam", None, None, False),
    ],
)
def test_a_step_by_rows_makes_no_tensor_of_the_tables_size(
    allocated, optimizer, method, kind, by_rows
):
    job = JOB._replace(workers=1, epochs=1)
    step_spec, _ = train_keras(embedding(optimizer, kind=kind), job, method)
    in_place = by_rows or optimizer == "adam"  # TensorFlow's kernel moves every row where it lies
    assert (max(allocated) < LARGE) == in_place
    assert len(step_spec.updated_whole) == (not by_rows)


def lazy_adam(table, mask, rate, decay):
    """NumPy's weights for a masked mean of ``(the sum of a record's rows - y) ** 2``."""
    table = table.astype(np.float64)
    mean, square = np.zeros_like(table), np.zeros_like(table)
    for step, batch in enumerate(in_order(len(IDS), JOB.batch_size, JOB.epochs), 1):
        errors = (table[IDS[batch]].sum((1, 2)) - Y[batch, 0]) * mask[batch] / mask[batch].sum()
        gradient, rows = np.zeros_like(table), np.unique(IDS[batch])
        np.add.at(gradient, IDS[batch], 2 * errors[:, None, None])
        mean[rows] = 0.9 * mean[rows] + 0.1 * gradient[rows]
        square[rows] = 0.999 * square[rows] + 0.001 * gradient[rows] ** 2
        corrected = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        table[rows] -= rate * decay * table[rows]
        table[rows] -= corrected * mean[rows] / (np.sqrt(square[rows]) + 1e-8)
    return table


@pytest.mark.parametrize(
    ("method", "rows", "workers", "use_resource"),
    [
        (Adam(0.1, lazy=True), 30, 3, True),
        (Adam(0.1, lazy=True), LARGE, 1, False),
        (AdamW(0.1, weightdecay=0.5, lazy=True), LARGE, 3, True),
    ],
)
def test_a_lazy_method_moves_the_rows_that_the_batch_used(method, rows, workers, use_resource):
    mask = np.float32(np.arange(len(IDS)) % JOB.batch_size % 3 != 1)  # all of worker 1's rows

    def loss(placeholders):
        ids, y, mask = placeholders.inputs
        table = weight("table", rows, 4, use_resource=use_resource)
        errors = tf.reduce_sum(tf.gather(table, ids), [1, 2]) - y[:, 0]
        return tf.reduce_sum(mask * tf.square(errors)) / tf.reduce_sum(mask)

    found, _ = train_graph(loss, Job.of((IDS, Y, mask), workers=workers), method)
    start = np.random.default_rng(list(b"table")).normal(size=(rows, 4)) / 2
    assert_same(found, {"table": lazy_adam(start, mask, 0.1, getattr(method, "weightdecay", 0))})


def test_lazy_changes_nothing_for_a_dense_gradient():
    def loss(placeholders):
        table = weight("table", 30, 4)
        return tf.reduce_mean(tf.gather(table, placeholders.inputs[0])) + tf.nn.l2_loss(table)

    lazy, eager = (train_graph(loss, JOB, Adam(0.1, lazy=each))[0] for each in (True, False))
    assert_same(lazy, eager, 0)


def test_lazy_is_a_keyword_and_a_bool():
    assert repr(AdamW(lazy=True)).endswith("weightdecay=0.01, lazy=True)")
    with pytest.raises(TypeError, match="positional"):
        Adam(1e-3, 0, 0.9, 0.999, 1e-8, True)
    with pytest.raises(TypeError, match="lazy must be True or False, not 'no'"):
        AdamW(lazy="no")


@pytest.mark.parametrize(
    ("optimizer", "dense_rows", "is_hinted"),
    [
        (tf.train.AdamOptimizer, 1, True),
        (tf.train.AdamOptimizer, 2 * LARGE, False),
        (tf.train.AdagradOptimizer, 1, False),
    ],
)
def test_the_hint_offers_lazy_if_a_table_dominates(caplog, optimizer, dense_rows, is_hinted):
    def loss(placeholders):
        rows = tf.gather(weight("table", LARGE, 4), placeholders.inputs[0])
        return tf.reduce_mean(rows) + tf.reduce_mean(weight("dense", dense_rows, 4))

    _, (step_spec, _) = train_graph(loss, JOB, minimize=ZooOptimizer(optimizer(0.1)).minimize)
    timing = {"input": 1.0, "compute": 3.0, "all_reduce": 1.0, "update": 15.0, "waiting": 0.0}
    hint = SpeedHint(History(timing=timing), False, step_spec)
    with caplog.at_level(logging.INFO, "tfspark"):
        hint.on_timings(np.zeros((1, 5)))
        hint.on_timings(np.zeros((1, 5)))
    assert caplog.text.count("75% of the training time went into the update") == is_hinted
    assert ("every row of 'table'; tfspark's Adam(lazy=True)" in caplog.text) == is_hinted
