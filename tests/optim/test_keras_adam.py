"""Keras's Adam, for whose larger variables tfspark uses TensorFlow's kernel."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import classification
from tests.optim.test_row_updates import OwnStep
from tests.worker.team import Job, train_keras
from tfspark import TFSparkWarning
from tfspark.frontends.keras import update_steps

X, Y = classification(21)[0], np.linspace(-1, 1, 21, dtype=np.float32)[:, None]
JOB = Job.of((X, Y), workers=2)
Adam, AdamW = keras.optimizers.Adam, keras.optimizers.AdamW


class Halved(Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


@pytest.mark.parametrize(
    ("kind", "options", "model", "is_fused"),
    [
        (Adam, {"gradient_accumulation_steps": 2, "use_ema": True}, keras.Sequential, True),
        (AdamW, {"weight_decay": 0.1, "clipnorm": 0.1, "beta_1": 0.5}, keras.Sequential, True),
        (Adam, {}, OwnStep, True),
        (Adam, {"amsgrad": True}, keras.Sequential, False),
        (Adam, {"beta_2": 0.99999}, keras.Sequential, False),
        (Halved, {}, keras.Sequential, False),
    ],
)
def test_the_result_is_that_of_keras(monkeypatch, kind, options, model, is_fused):
    def make():
        layers = [keras.layers.Dense(units, "tanh") for units in (128, 128, 1)]
        made = model([keras.Input((4,)), *layers])
        rate = keras.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)
        made.compile(kind(rate, epsilon=1e-3, **options), "mse")
        return made

    ours, theirs = twins(make)
    calls, kernel = [], tf.raw_ops.ResourceApplyAdam

    def counted(**given):
        calls.extend([] if tf.executing_eagerly() else [given])
        return kernel(**given)

    monkeypatch.setattr(tf.compat.v1.raw_ops, "ResourceApplyAdam", counted)
    train_keras(ours, JOB)
    assert bool(calls) == is_fused
    for start in [0, 8, 16] * JOB.epochs:
        theirs.train_on_batch(X[start : start + 8], Y[start : start + 8])
    assert_same_variables(ours.weights, theirs.weights, 2e-6)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables, 2e-6)


@pytest.mark.parametrize("kind", [Adam, keras.optimizers.Adagrad])
def test_a_keras_with_another_formula_gets_its_own_update(monkeypatch, request, kind):
    def later(self, gradient, variable, learning_rate, earlier=kind.update_step):
        earlier(self, gradient, variable, learning_rate / 2)

    def make():
        made = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, (128, 128, 1))])
        made.compile(kind(0.01, epsilon=1e-3), "mse")
        return made

    monkeypatch.setattr(kind, "update_step", later)
    update_steps._agrees.cache_clear()
    request.addfinalizer(update_steps._agrees.cache_clear)
    ours, theirs = twins(make)
    with pytest.warns(TFSparkWarning, match="in a way that tfspark does not know"):
        train_keras(ours, JOB)
    theirs.fit(X, Y, JOB.batch_size, JOB.epochs, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights, 1e-5)
