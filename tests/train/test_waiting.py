"""What a run shows of its waits, and what it does ahead or only once."""

import gc
import io
import time

import keras
import numpy as np
import psutil
import pytest

from tests.spark.faults import eventually
from tfspark import MaxEpoch, MaxIteration, TFDataset, TFOptimizer, waiting
from tfspark.dataset import distributed


class Terminal(io.StringIO):
    def isatty(self):
        return True


def linear(width=1):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


@pytest.fixture
def impatient(monkeypatch):
    for name in ("LINE_SECONDS", "_SILENT_SECONDS", "_REDRAW_SECONDS"):
        monkeypatch.setattr(waiting, name, 0.05)


@pytest.mark.parametrize(("kind", "shown"), [(Terminal, "| 3/4 tasks"), (io.StringIO, "3 of 4")])
def test_only_the_innermost_wait_is_shown(impatient, monkeypatch, kind, shown):
    monkeypatch.setattr("sys.stderr", screen := kind())
    with waiting.Wait("outer"), waiting.Wait("reading", lambda: (3, 4)):
        eventually(lambda: shown in screen.getvalue())
        assert "reading: 0:0" in screen.getvalue() and "outer" not in screen.getvalue()


def test_each_wait_is_shown_unless_progress_is_off(sc, impatient, capsys):
    def slow(number):
        time.sleep(0.1)
        return [np.float32(number)], np.float32(0)

    for progress in (False, True):
        records = sc.range(8, numSlices=2).map(slow)
        dataset = TFDataset.from_rdd(records, features=("float32", [1]), labels=("float32", []))
        TFOptimizer.from_keras(linear(), dataset, num_workers=1, progress=progress).optimize()
        printed = capsys.readouterr().err
        assert ("tracing" in printed) == ("starting the workers" in printed) == progress
    dataset = TFDataset.from_rdd(records, features=("float32", [1]), labels=("float32", []))
    dataset.adapt(keras.layers.Normalization())
    printed = capsys.readouterr().err
    assert "reading the training records: 0:00" in printed
    assert " of 2 tasks" in printed and "adapting to" in printed


def test_the_records_are_read_before_optimize_asks_for_them(sc, tmp_path):
    def note(number):
        with open(tmp_path / "read", "a") as file:
            file.write("x")
        return [np.float32(number)], np.float32(0)

    records = sc.range(6, numSlices=2).map(note)
    dataset = TFDataset.from_rdd(records, features=("float32", [1]), labels=("float32", []))
    optimizer = TFOptimizer.from_keras(linear(), dataset, progress=False)
    eventually((tmp_path / "read").exists)
    assert len(optimizer.dataset) == len((tmp_path / "read").read_text()) == 6


def keepers_of(dataset):
    name = distributed(dataset)._sharded._keepers.name
    found = []
    for process in psutil.process_iter(["cmdline"]):
        if "tfspark.worker.shard_keeper" in (process.info["cmdline"] or ()):
            found += [process] * any(name in each.laddr for each in process.net_connections("unix"))
    return found


def test_later_calls_train_on_the_kept_shards_or_write_lost_ones_again(sc):
    x = np.random.default_rng(0).normal(size=(5000, 500)).astype("float32")
    dataset = TFDataset.from_ndarrays((x, x[:, :1]), 1000, shuffle=False)
    ours, theirs = linear(500), linear(500)
    optimizer = TFOptimizer.from_keras(ours, dataset, num_workers=2, progress=False)
    optimizer.optimize(MaxIteration(2))
    first = keepers_of(dataset)
    optimizer.optimize(MaxEpoch(1))
    assert keepers_of(dataset) == first and len(first) == 2
    first[0].kill()
    optimizer.optimize(MaxEpoch(2))
    second = keepers_of(dataset)
    assert len(second) == 2 and not {*first} & {*second}
    theirs.fit(x, x[:, :1], 1000, 2, shuffle=False, verbose=0)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)
    del optimizer, dataset
    gc.collect()
    eventually(lambda: not any(each.is_running() for each in first + second))
