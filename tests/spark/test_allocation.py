"""Task slots that come and go: dynamic allocation, elastic training, and other trainings."""

import re
import threading

import numpy as np
import pytest

from tests.harness import (
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    values,
)
from tests.spark.faults import (
    eventually,
    set_reporting_clock,
    slots_held,
    wait_for_stop,
    with_events,
)
from tests.spark.scripts import run_script
from tfspark import Adam, ClusterError, MaxEpoch, TFSparkWarning

ARRAYS = classification(45)


def assert_saved_weights(folder, names, epochs):
    expected = in_one_process(classifier, ARRAYS, in_order(45, 16, epochs))
    for name in names:
        assert_same(dict(np.load(folder / f"{name}.npz")), expected)


@pytest.mark.starts_spark
def test_from_no_executor_to_one_worker_then_two_then_one_and_back_to_no_executor(tmp_path):
    result = run_script(
        """
        import gc, threading
        from tests.spark.faults import executor_jvm, set_reporting_clock, wait_for_stop

        sc = init_nncontext({
            "spark.master": "local-cluster[2,1,1024]",
            "spark.executor.cores": "1",
            "spark.dynamicAllocation.enabled": "true",
            "spark.dynamicAllocation.executorIdleTimeout": "5s",
            "spark.decommission.enabled": "true",
        })
        scala = sc._jsc.sc()
        assert scala.getExecutorIds().isEmpty()
        dataset = dataset_of(sc, classification(45), 16)
        optimizer = optimizer_of(classifier, dataset, num_workers=2, max_retries=0)
        optimizer.optimize(MaxEpoch(4))
        np.savez("fixed", **values(optimizer.sess))

        # Spark may end the Python worker that started a fork server, so make that certain.
        for server in our_processes():
            if "pyspark.daemon" in server.parent().cmdline():
                server.parent().terminate()

        def name_executor():
            words = executor_jvm().cmdline()
            (HERE / "leaving").write_text(words[words.index("--executor-id") + 1])
            (HERE / "leaving").rename(HERE / "named")
            wait_for_stop()

        def decommission():
            eventually((HERE / "named").exists, 200)
            why = sc._jvm.org.apache.spark.scheduler.ExecutorDecommissionInfo(
                "a test", sc._jvm.scala.Option.empty()
            )
            leaving = (HERE / "named").read_text()
            scala.schedulerBackend().decommissionExecutor(leaving, why, False, False)

        threading.Thread(target=decommission, daemon=True).start()
        with slots_held(sc, 1, HERE) as release:
            events = {
                0: lambda: set_reporting_clock(0),
                1: lambda: (release.touch(), wait_for_stop()),
                5: lambda: set_reporting_clock(0),
                7: name_executor,
            }
            optimizer = optimizer_of(classifier, dataset, num_workers=(1, 2), max_retries=0)
            optimizer.optimize(with_events(MaxEpoch(4), events, HERE))
        np.savez("elastic", **values(optimizer.sess))

        del dataset, optimizer
        eventually(lambda: gc.collect() >= 0 and scala.getExecutorIds().isEmpty(), 60)
        """,
        tmp_path,
    )
    assert_saved_weights(tmp_path, ["fixed", "elastic"], 4)
    assert re.findall(r"training on (\d) worker", result.stderr) == ["2", "1", "2", "1"]
    grown, shrunk = re.findall(r"went from .*; training paused for [\d.]+ s", result.stderr)
    assert "from 1 to 2 workers after step 2, since more task slots are free" in grown
    assert re.search(r"from 2 to 1 worker after step 8, since .* is decommissioned", shrunk)


def test_growth_keeps_the_shuffle_and_the_optimizer_state(sc, tmp_path):
    dataset = dataset_of(sc, ARRAYS, 8, shuffle=True, seed=3)
    with slots_held(sc, 2, tmp_path) as release:
        events = {0: lambda: set_reporting_clock(0), 2: lambda: (release.touch(), wait_for_stop())}
        optimizer = optimizer_of(classifier, dataset, Adam(0.01), num_workers=(1, 5))
        history = optimizer.optimize(with_events(MaxEpoch(2), events, tmp_path))
    assert [epoch["records"] for epoch in history.epochs] == [45, 45]
    assert_same(values(optimizer.sess), on_spark(classifier, dataset, 1, 2, Adam(0.01)))


def test_a_failed_search_for_more_slots_is_told_and_training_goes_on(sc, tmp_path):
    def cancel_the_scouts():
        eventually((tmp_path / "event-1").exists, 120)
        eventually(lambda: len(sc.statusTracker().getActiveJobsIds()) == 3)
        sc._jsc.sc().cancelJob(max(sc.statusTracker().getActiveJobsIds()))
        eventually(lambda: any("will not grow" in str(each.message) for each in caught))
        (tmp_path / "told").touch()

    events = {0: lambda: set_reporting_clock(0), 1: lambda: eventually((tmp_path / "told").exists)}
    optimizer = optimizer_of(classifier, dataset_of(sc, ARRAYS, 16), num_workers=(1, 2))
    with slots_held(sc, 2, tmp_path), pytest.warns(TFSparkWarning, match="cancelled") as caught:
        threading.Thread(target=cancel_the_scouts).start()
        optimizer.optimize(with_events(MaxEpoch(1), events, tmp_path))
    assert_same(values(optimizer.sess), in_one_process(classifier, ARRAYS, in_order(45, 16, 1)))


@pytest.mark.parametrize(
    ("workers", "kind", "message"),
    [
        ((2, 1), ValueError, "least"),
        ((0, 1), ValueError, "at least 1"),
        ((1, 2, 3), (TypeError, ValueError), r"\(least, most\)"),
        ((4, 8), ClusterError, "can run only 3 tasks"),
    ],
)
def test_a_bad_range_of_workers(sc, workers, kind, message):
    with pytest.raises(kind, match=message):
        optimizer_of(classifier, dataset_of(sc, ARRAYS, 16), num_workers=workers).optimize()


@pytest.mark.starts_spark
def test_two_trainings_that_each_hold_half_the_slots_take_turns(tmp_path):
    result = run_script(
        """
        from concurrent.futures import ThreadPoolExecutor
        from tfspark.spark import slots

        slots._LEAST_PATIENCE = 2
        sc = init_nncontext({
            "spark.master": "local[2]",
            "spark.scheduler.mode": "FAIR",
            "spark.tfspark.slotTimeout": "20s",
        })
        optimizers = {
            name: optimizer_of(classifier, dataset_of(sc, classification(45), 16), num_workers=2)
            for name in ("first", "second")
        }
        for optimizer in optimizers.values():  # after this, a launch is a single stage
            optimizer.optimize(MaxEpoch(1))

        def train(name):
            sc.setLocalProperty("spark.scheduler.pool", name)
            optimizers[name].optimize(MaxEpoch(2))
            np.savez(name, **values(optimizers[name].sess))

        with ThreadPoolExecutor() as pool:
            with slots_held(sc, 2, HERE):
                runs = pool.map(train, optimizers)
                eventually(lambda: len(sc.statusTracker().getActiveJobsIds()) == 3)
            list(runs)
        """,
        tmp_path,
    )
    assert "only 1 of 2 task slots are free; trying again" in result.stderr
    assert_saved_weights(tmp_path, ["first", "second"], 2)
