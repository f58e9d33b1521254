"""Where a run says that its workers' time went."""

import logging
import time

import keras
import numpy as np
import pytest

from tests.train.test_waiting import linear
from tfspark import History, TFDataset, TFOptimizer
from tfspark.train.callbacks import diagnostics
from tfspark.train.callbacks.history_recorder import HistoryRecorder
from tfspark.worker.timing import with_waiting


def test_waiting_for_a_slow_transform_is_not_the_exchange(without_spark, tmp_path):
    def decode(record):
        time.sleep(0.5 * (record[0][0] % 16 == 15))  # always on worker 1
        return record

    x = np.arange(64, dtype="float32")[:, None]
    dataset = TFDataset.from_ndarrays((x, 0 * x), 4, transform=decode, shuffle=False)
    board = keras.callbacks.TensorBoard(tmp_path, profile_batch=(2, 3), write_graph=False)
    optimizer = TFOptimizer.from_keras(linear(), dataset, num_workers=2, progress=False)
    timing = optimizer.optimize(callbacks=[board]).timing
    first, second = timing.workers
    assert timing == first
    assert min(first["waiting"], second["input"]) > 1.5 > 3 * timing["all_reduce"]
    (profile,) = tmp_path.rglob("*.xplane.pb")
    assert b"MatMul" in profile.read_bytes()  # the driver runs none


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([0, 1, 21, 0], [20, 1, 1, 0], "preparing batches"),
        ([0, 1, 20, 0], [0, 1, 20, 0], "the all-reduce"),
        ([0, 1, 30, 0], [0, 30, 1, 0], "waiting for slower workers"),
    ],
)
def test_the_hint_names_the_cause(caplog, monkeypatch, first, second, cause):
    monkeypatch.setattr(diagnostics, "_table_hint", lambda _: {})
    history, seconds = History(), with_waiting(np.array([[first], [first], [second]], float))
    with caplog.at_level(logging.INFO, "tfspark"):
        for callback in (HistoryRecorder(history), diagnostics.SpeedHint(history, False, None)):
            callback.on_timings(seconds)
    (message,) = caplog.messages
    assert f"went into {cause}" in message
