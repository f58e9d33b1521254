"""Optimizer state that lies in shards on real workers reaches snapshots and checkpoints whole."""

import os
import signal

import keras
import pytest

from tests.frontends.keras.twins import BATCH, assert_same_variables, locally, twins
from tests.harness import classification
from tests.spark.faults import with_events
from tfspark import MaxEpoch, TFDataset, TFOptimizer
from tfspark.compiler import train_step

pytestmark = pytest.mark.usefixtures("without_spark")

ARRAYS = classification(60)


def wide():
    layers = [keras.layers.Dense(units, "tanh") for units in (513, 600)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(epsilon=1e-3), "sparse_categorical_crossentropy")
    return model


def forgetting(model):
    """A callback that reads and writes both the weights and the optimizer's state."""

    def halve(epoch, logs):
        for variable in (*model.weights, *model.optimizer.variables[2:]):
            variable.assign(variable / 2)

    return [keras.callbacks.LambdaCallback(on_epoch_end=halve)]


def test_through_callbacks_a_killed_worker_and_a_checkpoint(tmp_path, monkeypatch, caplog):
    find, sharded = train_step.find_elementwise_updates, []

    def record(*arguments):
        sharded.append(find(*arguments))
        return sharded[-1]

    monkeypatch.setattr(train_step, "find_elementwise_updates", record)
    dataset = TFDataset.from_ndarrays(ARRAYS, BATCH, shuffle=False)
    first, theirs = twins(wide)
    kill = {6: lambda: os.kill(os.getpid(), signal.SIGKILL)}
    optimizer = TFOptimizer.from_keras(first, dataset, num_workers=3, model_dir=tmp_path / "model")
    optimizer.optimize(with_events(MaxEpoch(2), kill, tmp_path, 1), callbacks=forgetting(first))
    assert "relaunching from step 4" in caplog.text
    locally(theirs, ARRAYS, callbacks=forgetting(theirs))
    assert_same_variables(first.variables, theirs.variables, 1e-5)
    assert_same_variables(first.optimizer.variables, theirs.optimizer.variables, 1e-5)

    optimizer.optimize(MaxEpoch(3))
    second = wide()
    optimizer = TFOptimizer.from_keras(second, dataset, num_workers=2)
    optimizer.load_checkpoint(tmp_path / "model")
    optimizer.optimize(MaxEpoch(4))
    locally(theirs, ARRAYS)
    assert_same_variables(second.variables, theirs.variables, 1e-5)
    assert_same_variables(second.optimizer.variables, theirs.optimizer.variables, 1e-5)
    assert {len(each.elementwise) for each in sharded} == {1}
