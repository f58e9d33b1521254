"""Where and when Spark runs the workers' tasks, and how often a Connect server reads a source."""

import gc
import socket
import uuid

import pytest
from pyspark.sql import SparkSession

from tests.backends.programs import TABLE, assert_same_weights, fitted, new_model
from tests.spark.faults import eventually, slots_held
from tfspark import TFDataset, TFOptimizer
from tfspark.settings import Settings
from tfspark.spark import backends, capacity


def dealt(spark):
    pairs = backends.of(spark).range(1).mapPartitions(lambda _: [(n % 3, n) for n in range(7)])
    return pairs.partitionBy(3, int)


def by_partition(partitions):
    return partitions.mapPartitionsWithIndex(lambda n, own: [(n, sorted(own))]).collect()


def test_a_workers_task_prefers_no_host(sc):
    backends.of(sc).prepare()
    free = backends.of(sc).without_locality(shuffled := dealt(sc))
    assert by_partition(free) == by_partition(shuffled)
    hosts = [sc._jsc.sc().getPreferredLocs(each._jrdd.rdd(), 1).size() for each in (shuffled, free)]
    assert hosts == [1, 0]


@pytest.mark.parametrize("spark", ["connect"], indirect=True)
def test_a_wide_shuffle_gives_the_same_partitions(spark):
    backends.of(spark).prepare()
    assert by_partition(dealt(spark).spread()) == by_partition(dealt(spark))


@pytest.mark.parametrize(
    ("key", "value", "is_long"),
    [("", "3s", False), ("", "0", False), ("", "60000", True), (".node", "1min", True)],
)
def test_a_long_wait_for_locality_is_recognised(key, value, is_long):
    assert Settings.of([(f"spark.locality.wait{key}", value)]).waits_for_locality == is_long


@pytest.mark.parametrize("spark", ["relayed"], indirect=True)
def test_a_client_without_linuxs_options_relays_on_the_slots_that_are_free(
    sc, spark, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(capacity, "most_slots", lambda _: None)  # as on a standalone cluster
    for option in ("TCP_USER_TIMEOUT", "TCP_KEEPIDLE", "SO_PEERCRED"):
        monkeypatch.delattr(socket, option)
    frame, model = spark.createDataFrame(TABLE), new_model()
    dataset = TFDataset.from_dataframe(frame, ["a", "b"], "label", batch_size=16, shuffle=False)
    with slots_held(sc, 1, tmp_path):
        TFOptimizer.from_keras(model, dataset, max_retries=0).optimize()
    assert "training on 1 worker " in caplog.text
    assert_same_weights(model.get_weights(), fitted(1)[0].get_weights())


@pytest.mark.parametrize("spark", ["connect"], indirect=True)
@pytest.mark.parametrize("source", ["rand", "jdbc"])
def test_a_source_that_resolves_differently_each_time_is_read_once(sc, spark, tmp_path, source):
    if source == "jdbc":
        url = f"jdbc:derby:memory:{uuid.uuid4().hex};create=true"
        sc._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
        SparkSession(sc).range(0, 40, 1, 1).write.jdbc(url, "records")
        frame = spark.read.jdbc(url, "records")
    else:
        frame = spark.sql("SELECT id FROM range(0, 40, 1, 1) WHERE rand() < 0.5")

    def note(batches):
        (tmp_path / f"read-{uuid.uuid4()}").touch()
        return [number for batch in batches for number in batch[0].to_pylist()]

    backend = backends.of(spark)
    backend.prepare()
    read = backend.arrow_batches(frame).mapPartitions(note)
    cached = backend.cache(read, int)
    first = cached.items().collect()
    for size in range(10):  # the server keeps only its last few plans
        assert spark.range(size).columns
    assert cached.collect() == first
    assert len(list(tmp_path.glob("read-*"))) == 1

    derived = cached.items().to_frame(lambda _: iter(()), "id long")
    cached.unpersist()
    del cached
    gc.collect()
    assert derived.collect() == []  # it still has its source
    assert len(list(tmp_path.glob("read-*"))) == 2
    del derived
    eventually(lambda: gc.collect() >= 0 and not spark.catalog.listTables(pattern="tfspark_*"))
