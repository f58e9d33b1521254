"""Callbacks, a killed worker and Ctrl-C under Spark Connect, with and without the relay."""

import os
import signal
from dataclasses import replace
from unittest import mock

import keras
import numpy as np
import pytest

from tests.backends.programs import TABLE, X, Y, assert_same_weights, fitted, new_model
from tests.harness import assert_short
from tests.spark.faults import eventually, hang, has_ended, wait_for_stop, with_events
from tfspark import ClusterError, MaxEpoch, TFDataset, TFOptimizer
from tfspark.distributed import tls
from tfspark.settings import Settings

pytestmark = pytest.mark.parametrize("spark", ["connect", "relayed"], indirect=True)


@pytest.fixture(scope="module")
def dataset(spark):
    frame = spark.createDataFrame(TABLE)
    return TFDataset.from_dataframe(frame, ["a", "b"], "label", batch_size=16, shuffle=False)


def halving():
    return keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)


def test_the_control_channel_can_be_encrypted(spark, dataset, monkeypatch):
    """Spark's own setting cannot change in a running server."""
    settings_of, made = Settings.of, mock.Mock(wraps=tls.new_certificate)
    monkeypatch.setattr(Settings, "of", lambda conf: replace(settings_of(conf), encrypts=True))
    monkeypatch.setattr(tls, "new_certificate", made)
    model = new_model()
    TFOptimizer.from_keras(model, dataset, num_workers=2, max_retries=0).optimize()
    assert made.called
    assert_same_weights(model.get_weights(), fitted(1)[0].get_weights())


def test_callbacks_and_progress_outlast_a_killed_worker(dataset, tmp_path, caplog, capsys):
    expected, expected_history = fitted(3, callbacks=[halving()])
    model = new_model()
    optimizer = TFOptimizer.from_keras(model, dataset, num_workers=2)
    kill = {6: lambda: os.kill(os.getpid(), signal.SIGKILL)}
    history = optimizer.optimize(with_events(MaxEpoch(3), kill, tmp_path, 1), callbacks=[halving()])
    assert "was killed (SIGKILL)" in caplog.text
    assert "relaunching from step 4" in caplog.text
    assert_same_weights(model.get_weights(), expected.get_weights())
    np.testing.assert_allclose(history.history["loss"], expected_history["loss"], rtol=1e-4)
    assert "poch 3" in capsys.readouterr().err + caplog.text


def test_ctrl_c_keeps_the_weights(dataset, tmp_path):
    model, driver = new_model(), os.getpid()

    def interrupt():
        os.kill(driver, signal.SIGINT)
        wait_for_stop()

    optimizer = TFOptimizer.from_keras(model, dataset, num_workers=1, progress=False)
    end = with_events(MaxEpoch(100), {6: interrupt}, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        optimizer.optimize(end, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=print)])
    eventually(lambda: has_ended(int((tmp_path / "event-6").read_text())))
    expected, steps = new_model(), int(model.optimizer.iterations)
    assert steps in (6, 7)
    for start in ([0, 16, 32, 48] * 2)[:steps]:
        expected.train_on_batch(X[start : start + 16], Y[start : start + 16])
    assert_same_weights(model.get_weights(), expected.get_weights())


def test_a_query_interrupted_in_spark_is_not_relaunched(spark, dataset, tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            spark.interruptAll()

    optimizer = TFOptimizer.from_keras(new_model(), dataset, num_workers=1, progress=False)
    with pytest.raises(ClusterError, match=r"(?i)cancel") as error:
        optimizer.optimize(with_events(MaxEpoch(3), {5: hang}, tmp_path), callbacks=[Interrupt()])
    assert_short(error, lines=1)
