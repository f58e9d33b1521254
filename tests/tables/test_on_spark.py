"""Split tables on real workers, through all that may happen in a run."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.frontends.keras.twins import (
    BATCH,
    assert_same_history,
    assert_same_variables,
    locally,
    twins,
)
from tests.harness import assert_same, dataset_of, in_one_process, in_order, optimizer_of, values
from tests.spark.faults import set_reporting_clock, slots_held, wait_for_stop, with_events
from tests.tables.test_one_process import IDS, ROWS, Y, densely, embedding, looked_up
from tfspark import (
    Adam,
    EarlyStopping,
    MaxEpoch,
    SeveralIteration,
    TFDataset,
    TFOptimizer,
    TrainingError,
    TrainSummary,
    TriggerOr,
)
from tfspark.train.optimizer import run_of
from tfspark.worker.table_shards import TableShards

pytestmark = pytest.mark.usefixtures("without_spark")

RANDOM = np.random.default_rng(1)
ARRAYS, VALIDATION = (
    ((RANDOM.zipf(1.2, (count, 3)) % ROWS).astype(np.int32), RANDOM.random((count, 1), np.float32))
    for count in (50, 17)  # two workers have no part in the last validation batch
)


def make():
    return embedding(keras.optimizers.Adagrad(0.3))


def meddling(model, kept):
    """Changes the table at one kind of pause or the other, and keeps tensors of it."""
    table = model.weights[0]

    def before_validation(_):
        if len(kept) == 1:
            table.assign(table * 0.5)

    def at_the_end(epoch, _):
        kept.append(tf.identity(table.value))
        if epoch == 2:
            table.assign(table + 0.25)

    return [
        keras.callbacks.LambdaCallback(on_epoch_end=at_the_end, on_test_begin=before_validation)
    ]


def die_within_the_next_snapshot():
    read = TableShards._read

    def die(self, shard, is_whole):
        return (
            read(self, shard, is_whole)
            if shard.is_trained
            else os.kill(os.getpid(), signal.SIGKILL)
        )

    TableShards._read = die


def test_through_validation_callbacks_a_killed_worker_and_a_checkpoint(tmp_path, caplog):
    dataset = TFDataset.from_ndarrays(ARRAYS, BATCH, val_tensors=VALIDATION, shuffle=False)
    (first, theirs), kept, expected = twins(make), [], []
    optimizer = TFOptimizer.from_keras(first, dataset, num_workers=3, model_dir=tmp_path / "model")
    assert len(run_of(optimizer).trainer.train_step.together.split.shards) == 2
    end = with_events(MaxEpoch(4), {6: die_within_the_next_snapshot}, tmp_path, 1)
    history = optimizer.optimize(end, callbacks=meddling(first, kept))
    assert "relaunching from step 4" in caplog.text
    logs = locally(theirs, ARRAYS, VALIDATION, 4, callbacks=meddling(theirs, expected))
    assert_same_history(history, logs)
    np.testing.assert_allclose(kept, expected, atol=1e-5)

    optimizer = TFOptimizer.from_keras(second := make(), dataset, num_workers=2)
    optimizer.load_checkpoint(tmp_path / "model")
    optimizer.optimize(MaxEpoch(5))
    locally(theirs, ARRAYS, epochs=1)
    assert_same_variables(second.weights, theirs.weights, 1e-5)
    assert_same_variables(second.optimizer.variables, theirs.optimizer.variables, 1e-5)


def test_a_run_that_grows_from_two_workers_to_three(sc, tmp_path, caplog):
    caplog.set_level("INFO", "tfspark")
    dataset, summary = dataset_of(sc, (IDS, Y), 8), TrainSummary(tmp_path, "run")
    summary.set_summary_trigger("Parameters", SeveralIteration(6))
    with slots_held(sc, 1, tmp_path) as release:
        events = {0: lambda: set_reporting_clock(0), 2: lambda: (release.touch(), wait_for_stop())}
        optimizer = optimizer_of(looked_up, dataset, Adam(0.1, epsilon=1e-3), num_workers=(2, 3))
        optimizer.set_train_summary(summary)
        optimizer.optimize(with_events(MaxEpoch(2), events, tmp_path))
    assert "went from 2 to 3 workers" in caplog.text
    found = values(optimizer.sess)

    def minimize(loss):
        return densely(tf.train.AdamOptimizer(0.1, epsilon=1e-3))(loss)

    assert_same(found, in_one_process(looked_up, (IDS, Y), in_order(len(Y), 8), minimize))
    (file,) = tmp_path.glob("run/train/*")
    items = (item for event in tf.train.summary_iterator(str(file)) for item in event.summary.value)
    (histogram,) = (item.histo for item in items if item.tag == "table")
    assert list(histogram.bucket) == np.histogram(found["table"].astype(float), 30)[0].tolist()


def test_the_best_weights_are_not_those_that_later_snapshots_change():
    opposite = ARRAYS[0], -ARRAYS[1]
    dataset = TFDataset.from_ndarrays(ARRAYS, BATCH, val_tensors=opposite, shuffle=False)
    ours, theirs = twins(make)
    stop = EarlyStopping("loss", patience=9, min_delta=9, restore_best_weights=True)
    TFOptimizer.from_keras(ours, dataset, num_workers=2).optimize(TriggerOr(stop, MaxEpoch(3)))
    locally(theirs, ARRAYS, epochs=1)
    assert_same_variables(ours.weights, theirs.weights, 1e-5)


def test_an_id_without_a_row_names_its_column_and_table(sc):
    dataset = dataset_of(sc, (np.where(IDS.max() == IDS, ROWS, IDS), Y), 8)
    with pytest.raises(TrainingError, match=r"61 is not in \[0, 61\); an id from 'input0' has no"):
        optimizer_of(looked_up, dataset, num_workers=2).optimize()
