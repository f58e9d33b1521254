"""Every kind of loss and step, with every feature of the exchange, against Keras in one process."""

import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.frontends.keras.twins import IS_KERAS_3_8, assert_same_variables, twins
from tests.harness import in_order
from tests.partitioner.threads import ThreadCommunicator
from tests.worker.team import Job, train_keras
from tfspark import TrainingError
from tfspark.compiler.passes import bucket, elementwise_updates
from tfspark.compiler.step_spec import SendBucket
from tfspark.data.schema import FieldSpec, Schema
from tfspark.optim.clipping import Clipping

RECORDS, BATCH, SIZE, NORM = 18, 8, 1 << 15, 0.05  # the last batch is too short for three workers
RANDOM = np.random.default_rng(0)
Y = RANDOM.normal(size=(RECORDS, 4)).astype(np.float32)
DENSE = RANDOM.normal(size=(RECORDS, 6)).astype(np.float32)
IDS = RANDOM.integers(1, 9, (RECORDS, 5)).astype(np.int32)
IDS *= np.arange(5) < RANDOM.integers(1, 6, (RECORDS, 1))
SPARSE = np.zeros((RECORDS, SIZE), np.float32)
SPARSE[:, 7::5000] = RANDOM.normal(size=(RECORDS, 7)) * (RANDOM.random((RECORDS, 7)) < 0.6)
BAGS = [row[row > 0] for row in IDS]


class BagMean(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(9, 8), initializer="he_normal", autocast=False)

    def call(self, ids):
        return tf.reduce_mean(tf.gather(tf.convert_to_tensor(self.table), ids), axis=1)

    def compute_output_shape(self, shape):
        return shape[0], 8


def contrastive(y, z):
    return ops.mean(ops.logsumexp(z @ ops.transpose(y), 1) - ops.sum(z * y, 1))


LOSSES = {
    "mean": "mse",
    "root": lambda y, z: ops.sqrt(ops.mean(ops.square(y - z))),
    "contrastive": contrastive,
}
INPUTS = {
    "dense": (DENSE, lambda: [keras.Input((6,)), layers.Dense(24, "tanh")]),
    "batch norm and dropout": (
        DENSE,
        lambda: [
            *(keras.Input((6,)), layers.Dense(24, use_bias=False), layers.BatchNormalization()),
            layers.Dropout(0.3, seed=1),
        ],
    ),
    "masked ids in a GRU": (
        IDS,
        lambda: [
            keras.Input((5,), dtype="int32"),
            *(layers.Embedding(9, 4, mask_zero=True), layers.GRU(8)),
        ],
    ),
    "ragged": (BAGS, lambda: [keras.Input((None,), dtype="int32", ragged=True), BagMean()]),
    "sparse": (SPARSE, lambda: [keras.Input((SIZE,), sparse=True), layers.Dense(8, "tanh")]),
}


class Clips:
    """One process clips each optimizer's gradients by hand. Rows of one id are added up first."""

    def apply(self, gradients, variables=None):
        scale = self.scale_loss(tf.ones([]))
        dense = [tf.convert_to_tensor(each) for each in gradients]
        clipped, norm = tf.clip_by_global_norm(dense, NORM * scale)
        is_finite = tf.math.is_finite(norm)
        pairs = zip(clipped, dense, strict=True)
        super().apply([tf.where(is_finite, *pair) for pair in pairs], variables)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Adversaries(keras.Sequential):
    """The body's loss uses the head that has just been updated, and the weights from before."""

    def train_step(self, data):
        *body, head = self.layers
        weights = [each for layer in body for each in layer.trainable_weights]
        with tf.GradientTape() as outer:
            hidden = data[0]
            for layer in body:
                hidden = layer(hidden, training=True)
            with tf.GradientTape() as tape:
                first = self.compute_loss(y=data[1], y_pred=head(hidden))
            with outer.stop_recording():
                self.critic.apply(tape.gradient(first, head.weights), head.weights)
            loss = first + self.compute_loss(y=-data[1], y_pred=head(hidden))
        self.optimizer.apply(outer.gradient(loss, weights), weights)
        return {"loss": loss}


STEPS = {"stock": keras.Sequential, "own": OwnStep, "two optimizers": Adversaries, "float16": None}


def build(step, loss, inputs, clips_itself=False):
    def kind(base):
        return type(base.__name__, (Clips, base), {}) if clips_itself else base

    def momentum(kind=kind):
        return kind(keras.optimizers.SGD)(0.05, momentum=0.5)

    keras.mixed_precision.set_global_policy("mixed_float16" if step == "float16" else "float32")
    try:
        parts = [*INPUTS[inputs][1](), layers.Dense(40, "tanh"), layers.Dense(4, dtype="float32")]
        model = (STEPS[step] or keras.Sequential)(parts)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    optimizer, model.critic = momentum(), momentum()
    if step == "float16":  # its first steps overflow, and are skipped
        optimizer = kind(keras.optimizers.LossScaleOptimizer)(momentum(lambda base: base), 2.0**18)
    model.compile(optimizer, LOSSES[loss], auto_scale_loss=False)
    return model


def job_of(x, y=Y, **options):
    specs = (
        FieldSpec("x", (None,) if x is BAGS else x[0].shape, x[0].dtype.name),
        FieldSpec("y", (4,), "float32"),
    )
    return Job(Schema(specs), list(zip(x, y, strict=True)), BATCH, **options)


def in_one_process(model, x, steps=None):
    step = tf.function(model.train_step, reduce_retracing=True)
    for rows in in_order(RECORDS, BATCH)[:steps]:
        own = tf.RaggedTensor.from_tensor(IDS[rows], padding=0) if x is BAGS else x[rows]
        step((tf.sparse.from_dense(own) if x is SPARSE else own, Y[rows]))


def pairwise_cases():
    """A seeded choice of cases, in which every value of each option meets every other's."""
    options = [
        STEPS,
        LOSSES,
        INPUTS,
        (1, 2, 3, 4),
        (False, True),
        ("one host", "hosts", "bfloat16"),
    ]
    cases = list(itertools.product(*options))
    random.Random(0).shuffle(cases)
    cases = [case for case in cases if (case[0], case[2]) != ("float16", "sparse")]  # Keras fails

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = set().union(*map(pairs, cases))
    while missing:
        yield (best := max(cases, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(best)


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(bucket, "_LEAST_BYTES", 400)
    monkeypatch.setattr(elementwise_updates, "_LEAST_EACH", 100)
    monkeypatch.setattr(elementwise_updates, "_LEAST_TOTAL", 100)


@pytest.mark.parametrize(
    ("step", "loss", "inputs", "workers", "clips", "link"), list(pairwise_cases())
)
def test_the_weights_are_those_of_one_process(
    monkeypatch, step, loss, inputs, workers, clips, link
):
    if inputs == "ragged" and IS_KERAS_3_8:
        pytest.skip("this Keras has no ragged inputs")
    monkeypatch.setattr(ThreadCommunicator, "is_one_host", link == "one host" or workers == 1)
    x, kinds = INPUTS[inputs][0], iter([False, clips])
    ours, theirs = twins(lambda: build(step, loss, inputs, next(kinds)))
    start = theirs.get_weights()
    clipping = Clipping(norm=NORM if clips else None)
    job = job_of(x, workers=workers, clipping=clipping, compresses=link == "bfloat16")
    plan = train_keras(ours, job)
    in_one_process(theirs, x)
    moved = max(np.abs(a - b).max() for a, b in zip(start, theirs.get_weights(), strict=True))
    is_rounded = step == "float16" or (link == "bfloat16" and workers > 1)
    assert moved > 1e-3
    assert_same_variables(ours.weights, theirs.weights, moved / 30 if is_rounded else 1e-5)
    if workers > 1:
        # A float16 sum inside a loop is kept whole, so that it overflows as in one process.
        is_gathered = loss == "contrastive" or (step == "float16" and x is IDS)
        assert plan.step.gathers_rows == is_gathered
        assert plan.sharded or step == "float16"  # whose update lies in a branch
        sends = any(isinstance(call, SendBucket) for call in plan.program.calls.values())
        assert sends == (link != "one host")


@pytest.mark.parametrize("step", STEPS)
def test_a_record_that_is_not_finite_changes_no_variable(step):
    ours, theirs = twins(lambda: build(step, "root", "batch norm and dropout"))
    y = Y.copy()
    y[BATCH + 1] = np.nan
    with pytest.raises(TrainingError, match="at step 2"):
        train_keras(ours, job_of(DENSE, y))
    in_one_process(theirs, DENSE, steps=1)
    assert_same_variables(ours.weights, theirs.weights, 1e-2 if step == "float16" else 1e-5)


def test_compression_rounds_only_what_travels_between_hosts(monkeypatch):
    def trained(**options):
        model = twins(lambda: build("stock", "mean", "sparse"))[0]
        train_keras(model, job_of(SPARSE, **options))
        return np.concatenate(model.get_weights(), axis=None)

    assert (trained(compresses=True) != trained()).any()
    monkeypatch.setattr(ThreadCommunicator, "is_one_host", True)
    assert (trained(compresses=True) == trained()).all()
