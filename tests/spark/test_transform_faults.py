"""Transforms that block, crash, print or call TensorFlow, in training and in Spark's workers."""

import ctypes
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import (
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    optimizer_of,
    values,
)
from tests.spark.faults import eventually, has_ended, with_events
from tfspark import ClusterError, DataError, Loss, MaxEpoch, TFDataset, TFPredictor

X, Y = classification(24)
STALL = "spark.tfspark.stallTimeout"


def numbered(sc, on_record, **options):
    """The records (X, Y), whose transform first calls ``on_record`` with the record's number."""
    features, labels = X, Y

    def transform(number):
        on_record(number)
        return features[number], labels[number]

    return TFDataset.from_rdd(
        sc.parallelize(range(len(X)), 2),
        ["x", "y"],
        [[4], []],
        [tf.float32, tf.int32],
        batch_size=8,
        shuffle=False,
        transform=transform,
        **options,
    )


def test_a_stall_is_reported_and_retried_and_a_slow_record_is_only_reported(
    sc, setting, tmp_path, caplog
):
    setting(STALL, "4s")
    pid, warned = tmp_path / "pid", tmp_path / "warned"

    def note_the_slow_records_warning():
        eventually(lambda: sum(r.levelno == logging.WARNING for r in caplog.records) == 3, 200)
        warned.touch()

    def download(number):
        if number == 13 and not pid.exists():
            with subprocess.Popen(["sleep", "600"]) as process:
                pid.write_text(str(process.pid))
                process.wait()
        elif number == 13:
            eventually(warned.exists)

    threading.Thread(target=note_the_slow_records_warning, daemon=True).start()
    optimizer = optimizer_of(classifier, numbered(sc, download), num_workers=2)
    optimizer.optimize(MaxEpoch(1))
    assert_same(values(optimizer.sess), in_one_process(classifier, (X, Y), in_order(24, 8, 1)))
    warning, relaunch, slow = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "may have stalled: it has been on training record 13 (counted from 0) for 2 s" in warning
    assert "the transform stalled on training record 13" in relaunch
    assert relaunch.splitlines()[0].endswith("(retry 1 of 3)")
    assert "in download\n    process.wait()" in warning
    assert "in download\n    process.wait()" in relaunch
    assert "in download\n    eventually(warned.exists)" in slow
    eventually(lambda: has_ended(int(pid.read_text())))


def test_a_transform_that_stops_the_heartbeats_is_named(sc, setting):
    setting("spark.tfspark.heartbeatTimeout", "4s")
    dataset = numbered(sc, lambda number: number == 13 and ctypes.PyDLL(None).system(b"sleep 600"))
    with pytest.raises(ClusterError, match=r"(?s)no heartbeat.*training record 13.*PyDLL"):
        optimizer_of(classifier, dataset, num_workers=1, max_retries=0).optimize()


def test_one_ctrl_c_ends_a_stalled_run(sc, setting, caplog):
    setting("spark.tfspark.heartbeatTimeout", "4s")
    setting(STALL, "1h")
    dataset = numbered(sc, lambda number: number == 13 and time.sleep(600))

    def interrupt():
        eventually(lambda: "may have stalled" in caplog.text, 120)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        optimizer_of(classifier, dataset, num_workers=2).optimize()
    assert "training stops at the last snapshot" in caplog.text


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: ctypes.string_at(0), ClusterError, "SIGSEGV while the .* 1 .*in string_at"),
        (lambda: os._exit(3), ClusterError, "status 3 while the transform .* validation record 1 "),
        (lambda: sys.exit("bad"), DataError, "failed on validation record 1 .*SystemExit: bad"),
    ],
)
def test_a_transform_that_ends_its_worker_names_the_record(sc, fault, kind, message):
    features, labels = X, Y

    def transform(number):
        return fault() if number == 7 else (features[number], labels[number])

    held_out = sc.parallelize([6, 7], 1)
    dataset = numbered(sc, lambda _: None, val_rdd=held_out, val_transform=transform)
    optimizer = optimizer_of(classifier, dataset, num_workers=2, max_retries=0, val_method=Loss())
    with pytest.raises(kind, match=f"(?s){message}"):
        optimizer.optimize()


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: ctypes.string_at(0), ClusterError, "was on training record 5 .*in string_at"),
        (lambda: time.sleep(600), DataError, r"stalled on training record 5 .*sleep\(600\)"),
    ],
)
def test_a_fault_while_shapes_are_inferred_names_the_record(sc, setting, fault, kind, message):
    setting(STALL, "2s")
    with pytest.raises(kind, match=f"(?s){message}"):
        TFDataset.from_ndarrays(np.arange(9), transform=lambda n: fault() if n == 5 else n)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os._exit(3), "The transform was on record 5 of partition 1 "),
        (lambda: sys.exit("bad"), "failed on record 5 of partition 1 .*SystemExit: bad"),
        (lambda: time.sleep(600), r"stalled on record 5 of partition 1 .*sleep\(600\)"),
    ],
)
def test_a_fault_while_scoring_names_the_record(sc, graph, setting, fault, message):
    setting(STALL, "2s")
    x, _ = numbered(sc, lambda number: number == 17 and fault()).tensors
    with pytest.raises(Exception, match=f"(?s){message}"):
        TFPredictor(tf.Session(), -x).predict().collect()


def test_sigusr1_sends_a_workers_stacks_to_the_driver(sc, tmp_path, caplog):
    def look_inside():
        signal.raise_signal(signal.SIGUSR1)

    caplog.set_level(logging.DEBUG, "tfspark.workers")
    optimizer = optimizer_of(classifier, dataset_of(sc, (X, Y), 8), num_workers=2)
    optimizer.optimize(with_events(MaxEpoch(1), {2: look_inside}, tmp_path, rank=1))
    assert re.search(r"\[worker 1\] +File .* in look_inside", caplog.text)
    assert re.search(rf"worker 1 on .* process {(tmp_path / 'event-2').read_text()}\n", caplog.text)
    assert_same(values(optimizer.sess), in_one_process(classifier, (X, Y), in_order(24, 8, 1)))


def test_a_transform_may_call_tensorflow_and_its_output_reaches_the_driver(sc, setting, caplog):
    setting("spark.tfspark.outputLinesPerMinute", "20")
    caplog.set_level(logging.DEBUG, "tfspark.workers")

    def double(record):
        import tensorflow

        warnings.warn("odd \x1b[2J record", stacklevel=1)
        print("seen", int(record[1]))
        return tensorflow.multiply(record[0], 2), record[1]

    optimizer = optimizer_of(classifier, dataset_of(sc, (X, Y), 8, transform=double), num_workers=1)
    optimizer.optimize(MaxEpoch(1))
    assert_same(values(optimizer.sess), in_one_process(classifier, (2 * X, Y), in_order(24, 8, 1)))
    *lines, note = (r for r in caplog.records if r.message.startswith("[worker 0] "))
    shown = [line.message for line in lines if line.levelno == logging.INFO]
    assert r"UserWarning: odd \x1b[2J record" in shown[0]
    seen = shown[2:]
    assert seen
    assert seen == [f"[worker 0] seen {label}" for label in Y[: len(seen)]]
    assert len(lines) == 20  # TensorFlow's own log, which differs by version, is among them
    assert "more not shown" in note.message


def test_scoring_leaves_the_generators_of_the_users_other_code_alone(sc, graph):
    def seeded(numbers):
        np.random.seed(3)
        return numbers

    def noise(_):
        return [np.random.random(4000)]

    dataset = TFDataset.from_rdd(
        sc.range(600, numSlices=1).mapPartitions(seeded),
        ["x"],
        [[4000]],  # so that there are several blocks
        transform=noise,
        val_transform=noise,
    )
    predictions = TFPredictor(tf.Session(), dataset.tensors[0][:, 0]).predict()
    drawn = predictions.map(lambda _: np.random.random()).collect()
    np.testing.assert_array_equal(drawn, np.random.RandomState(3).random_sample(600))


def test_scoring_leaves_the_generators_of_the_code_that_makes_the_records_alone(sc, graph):
    def draw(numbers):
        random.seed(3)
        return (np.full(4000, random.random(), np.float32) for _ in numbers)

    records = sc.range(600, numSlices=1).mapPartitions(draw)
    dataset = TFDataset.from_rdd(records, ["x"], [[4000]], transform=lambda record: [record])
    scores = TFPredictor(tf.Session(), dataset.tensors[0][:, 0]).predict().collect()
    generator = random.Random(3)
    np.testing.assert_array_equal(scores, np.float32([generator.random() for _ in range(600)]))
