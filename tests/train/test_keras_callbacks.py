"""Keras's callbacks on two workers, against the same callbacks under ``model.fit``."""

import os
import signal

import keras
import numpy as np
import pandas as pd
import pytest
import tf_keras
from keras import callbacks as stock
from pyspark.sql import SparkSession
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.frontends.keras.custom_models import MODELS, records
from tests.frontends.keras.twins import BATCH, assert_same_variables, locally, mlp, twins
from tests.harness import classification, classifier, dataset_of, optimizer_of
from tests.spark.faults import with_events
from tfspark import (
    SGD,
    ClusterError,
    KerasEstimator,
    KerasModel,
    MaxEpoch,
    TFDataset,
    TFOptimizer,
    TFSparkWarning,
    TrainingError,
)

pytestmark = pytest.mark.usefixtures("without_spark")
DATA, HELD = classification(40), classification(21, seed=1)


def optimizer_for(model, data=DATA, held=HELD, **options):
    dataset = TFDataset.from_ndarrays(data, BATCH, val_tensors=held, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, num_workers=2, progress=False, **options)


def make(package=keras, **options):
    return mlp(package.optimizers.Adam(0.05, **options), package, metrics=["accuracy"])


def assert_same_lists(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 0, 1e-4, err_msg=name)


def killed(end, step, folder, rank=1):
    return with_events(end, {step: lambda: os.kill(os.getpid(), signal.SIGKILL)}, folder, rank)


class Diary(stock.Callback):
    """Notes each hook with its logs and a weight, and changes the model in some."""

    def __init__(self):
        super().__init__()
        self.hooks, self.figures = [], []

    def note(self, hook, number=None, logs=None):
        self.hooks.append((hook, number, sorted(logs or {})))
        self.figures += [float(logs[name]) for name in sorted(logs or {})]
        self.figures.append(float(self.model.weights[-1][0]))
        if hook.endswith("end"):
            self.figures += map(float, self.model.get_metrics_result().values())

    def on_train_begin(self, logs=None):
        self.note("train begin", (self.params["epochs"], self.params["steps"]))

    def on_epoch_begin(self, epoch, logs=None):
        self.note("epoch begin", epoch)

    def on_train_batch_begin(self, batch, logs=None):
        self.note("batch begin", batch)
        self.model.optimizer.learning_rate = 0.05 / (1 + batch)

    def on_train_batch_end(self, batch, logs=None):
        self.note("batch end", batch, logs)
        self.model.weights[0].assign(0.9 * self.model.weights[0])

    def on_test_begin(self, logs=None):
        self.note("test begin")
        self.model.weights[-1].assign_add([0.1, 0, 0])

    def on_test_end(self, logs=None):
        self.note("test end", None, logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note("epoch end", epoch, logs)

    def on_train_end(self, logs=None):
        self.note("train end", None, logs)


# Steps 3 and 6 end an epoch. Worker 0 dies there after validation, before the epoch's hooks.
@pytest.mark.parametrize("death", [None, (4, 1), (3, 0)])
def test_every_hook_sees_and_changes_what_it_does_in_fit(tmp_path, caplog, death):
    (ours, theirs), diaries = twins(make), (Diary(), Diary())
    end = killed(MaxEpoch(2), death[0], tmp_path, death[1]) if death else MaxEpoch(2)
    history = optimizer_for(ours).optimize(end, callbacks=[diaries[0]])
    assert_same_lists(history.history, locally(theirs, DATA, HELD, callbacks=[diaries[1]]))
    assert diaries[0].hooks == diaries[1].hooks
    np.testing.assert_allclose(diaries[0].figures, diaries[1].figures, atol=1e-4)
    assert_same_variables(ours.weights, theirs.weights)
    assert ("relaunching" in caplog.text) == bool(death)


def together(folder, package=keras):
    own = package.callbacks
    folder.mkdir()
    return [
        own.LearningRateScheduler(lambda epoch, rate: rate * (1.5 if epoch < 2 else 1.0)),
        own.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05),
        own.EarlyStopping(patience=4, min_delta=0.05, restore_best_weights=True),
        own.ModelCheckpoint(str(folder / "{epoch}.weights.h5"), save_weights_only=True),
        own.CSVLogger(str(folder / "log.csv")),
        own.TensorBoard(str(folder / "board")),
        own.TerminateOnNaN(),
    ]


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_the_stock_callbacks_together_across_a_killed_worker(tmp_path, caplog, package):
    ours, theirs = twins(lambda: make(package), package)
    end = killed(MaxEpoch(30), 8, tmp_path)
    history = optimizer_for(ours).optimize(end, callbacks=together(tmp_path / "ours", package))
    expected = locally(theirs, DATA, HELD, 30, callbacks=together(tmp_path / "theirs", package))
    assert 3 < len(expected["loss"]) < 30
    assert "relaunching" in caplog.text
    assert "wait for the driver" not in caplog.text
    assert_same_lists(history.history, expected)
    assert_same_variables(ours.weights, theirs.weights)
    tables = (pd.read_csv(tmp_path / name / "log.csv") for name in ("ours", "theirs"))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)
    for model, name in ((ours, "ours"), (theirs, "theirs")):
        model.load_weights(str(tmp_path / name / "2.weights.h5"))
    assert_same_variables(ours.weights, theirs.weights)
    board = EventAccumulator(str(tmp_path / "ours/board/validation"), {"tensors": 0}).Reload()
    assert len(board.Tensors("epoch_loss")) == len(expected["loss"])


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_an_error_in_a_callback_keeps_the_weights_and_the_backup(tmp_path, package):
    def fail(epoch, logs):
        if epoch == 1:
            raise ZeroDivisionError("my own")

    (first, theirs), resumed = twins(lambda: make(package), package), make(package)
    own = package.callbacks
    callbacks = [own.BackupAndRestore(str(tmp_path / "b")), own.LambdaCallback(on_epoch_end=fail)]
    with pytest.raises(ZeroDivisionError, match="my own"):
        optimizer_for(first).optimize(MaxEpoch(4), callbacks=callbacks)
    locally(theirs, DATA, HELD, 2)
    assert_same_variables(first.weights, theirs.weights)

    backup = own.BackupAndRestore(str(tmp_path / "b"))
    history = optimizer_for(resumed).optimize(MaxEpoch(4), callbacks=[backup])
    assert_same_lists(history.history, locally(theirs, DATA, HELD, 2))
    assert [epoch["epoch"] for epoch in history.epochs] == [3, 4]
    assert_same_variables(resumed.weights, theirs.weights)
    assert not any((tmp_path / "b").rglob("*.*"))


def test_validation_on_swapped_moving_averages():
    ours, theirs = twins(lambda: make(use_ema=True, ema_momentum=0.7))
    history = optimizer_for(ours).optimize(MaxEpoch(2), callbacks=stock.SwapEMAWeights())
    expected = locally(theirs, DATA, HELD, callbacks=[stock.SwapEMAWeights()])
    assert_same_lists(history.history, expected)
    assert_same_variables(ours.weights, theirs.weights)


def test_swapped_averages_after_giving_up_in_validation(tmp_path):
    def die_once(record, armed=tmp_path / "armed"):
        if armed.exists():
            armed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return record

    ours, theirs = twins(lambda: make(use_ema=True, ema_momentum=0.7))
    transforms = {"transform": lambda record: record, "val_transform": die_once}
    dataset = TFDataset.from_ndarrays(DATA, BATCH, val_tensors=HELD, shuffle=False, **transforms)
    optimizer = TFOptimizer.from_keras(ours, dataset, num_workers=1, max_retries=0, progress=False)
    swap = stock.SwapEMAWeights()
    arm = stock.LambdaCallback(on_epoch_end=lambda *_: (tmp_path / "armed").touch())
    with pytest.raises(ClusterError, match="Gave up"):
        optimizer.optimize(MaxEpoch(3), callbacks=[swap, arm])
    optimizer.optimize(MaxEpoch(3), callbacks=stock.CallbackList([swap]))
    locally(theirs, DATA, HELD, 3, callbacks=[stock.SwapEMAWeights()])
    assert_same_variables(ours.weights, theirs.weights)


def test_an_epoch_that_a_batch_hook_stops_is_validated():
    class Stop(Diary):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.optimizer.iterations) == 5

    (ours, theirs), diaries = twins(lambda: make(use_ema=True)), (Stop(), Stop())
    history = optimizer_for(ours).optimize(
        MaxEpoch(3), callbacks=[stock.SwapEMAWeights(), diaries[0]]
    )
    expected = locally(theirs, DATA, HELD, 3, callbacks=[stock.SwapEMAWeights(), diaries[1]])
    assert_same_lists(history.history, expected)
    assert diaries[0].hooks == diaries[1].hooks
    np.testing.assert_allclose(diaries[0].figures, diaries[1].figures, atol=1e-4)
    assert_same_variables(ours.weights, theirs.weights)


def test_terminate_on_nan_ends_the_run_with_finite_weights():
    model, x = make(), DATA[0].copy()
    x[20] = np.nan
    with pytest.warns(TFSparkWarning, match="the loss is nan at step 2"):
        history = optimizer_for(model, (x, DATA[1])).optimize(
            MaxEpoch(3), callbacks=[stock.TerminateOnNaN()]
        )
    assert np.isnan(history.history["loss"]).tolist() == [True]
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


def test_a_batch_hook_stops_a_custom_step_and_saves_in_mid_epoch(tmp_path):
    class Stop(stock.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.g_optimizer.iterations) == 5

    (ours, theirs), data = twins(MODELS["GAN"][0]), records("x", 48)
    history = optimizer_for(ours, data, None).optimize(MaxEpoch(3), callbacks=[Stop()])
    expected = theirs.fit(data[0], None, BATCH, 3, 0, [Stop()], shuffle=False).history
    assert_same_lists(history.history, expected)
    assert_same_variables(ours.weights, theirs.weights)


def test_a_callback_that_reads_only_logs_gets_every_batch_without_pauses(caplog):
    class Losses(stock.Callback):
        async_safe = True

        def __init__(self):
            super().__init__()
            self.seen = []

        def on_train_batch_end(self, batch, logs=None):
            self.seen.append((batch, float(logs["loss"]), float(logs["accuracy"])))

    (ours, theirs), found, expected = twins(make), Losses(), Losses()
    optimizer_for(ours).optimize(MaxEpoch(2), callbacks=[found])
    locally(theirs, DATA, HELD, callbacks=[expected])
    np.testing.assert_allclose(sorted(found.seen), sorted(expected.seen), atol=1e-4)
    assert "wait for the driver" not in caplog.text


def test_keras_model_counts_epochs_as_fit_and_the_estimator_takes_callbacks(sc):
    epochs, wrapped = [], KerasModel(make())
    note = stock.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    for first in (0, 5):
        options = {"initial_epoch": first, "callbacks": [note], "verbose": 0}
        wrapped.fit(*DATA, BATCH, first + 2, distributed=True, **options)
    assert epochs == [0, 1, 5, 6]

    model, rows = make(), zip(DATA[0].tolist(), DATA[1].tolist(), strict=True)
    frame = SparkSession(sc).createDataFrame(rows, ["features", "label"])
    freeze, before = stock.LearningRateScheduler(lambda epoch: 0.0), model.get_weights()
    estimator = KerasEstimator(model, callbacks=[freeze], progress=False)
    np.testing.assert_equal(estimator.fit(frame).getWeights(), before)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.05)


def test_what_callbacks_cannot_do_is_refused(sc):
    class Peek(stock.Callback):
        def on_test_batch_end(self, batch, logs=None):
            pass

    model = make()
    optimizer = optimizer_for(model)
    with pytest.raises(ValueError, match="Peek has hooks for each validation batch"):
        optimizer.optimize(callbacks=[Peek()])
    with pytest.raises(TypeError, match=r"must be those of keras.*end_trigger="):
        optimizer.optimize(callbacks=[MaxEpoch(1)])
    again = stock.LambdaCallback(on_epoch_begin=lambda *_: model.compile("sgd", model.loss))
    with pytest.raises(TrainingError, match="a callback compiled the model again"):
        optimizer.optimize(callbacks=[again])
    with pytest.raises(TrainingError, match="optimizer= takes its place"):
        schedule = stock.LearningRateScheduler(lambda epoch: 1.0)
        optimizer_for(make(), optimizer=SGD()).optimize(callbacks=[schedule])
    with pytest.raises(ValueError, match="callbacks need a Keras model"):
        optimizer_of(classifier, dataset_of(sc, DATA, 8)).optimize(callbacks=[Peek()])
