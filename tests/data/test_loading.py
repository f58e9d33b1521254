"""The order of the records, and what loading them leaves in Spark, for each way to read them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from tests.data.reading import read_back
from tests.harness import assert_short
from tfspark import DataError, TFDataset
from tfspark.data.schema import Split
from tfspark.dataset import distributed
from tfspark.spark.holdout import random_holdout
from tfspark.spark.scoring import parquet_columns
from tfspark.spark.sources.dataframe import split_by_indicator
from tfspark.spark.sources.dataframe_columns import find

SIZES = [3, 400, 1, 90, 700]  # Spark hands out the largest files first
RECORDS = sum(SIZES)


def write_files(folder, null_at=None):
    for number, ids in enumerate(np.split(np.arange(RECORDS), np.cumsum(SIZES)[:-1])):
        columns = {
            "id": pa.array(ids, pa.uint32(), mask=ids == null_at),
            "word": pa.array([f"w{each % 7}" for each in ids]).dictionary_encode(),
            "Pair": pa.array([[each, -each] for each in ids], pa.list_(pa.int16(), 2)),
        }
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=64)
    return folder


@pytest.fixture(params=["arrow", "spark"])
def reader(request, spark):
    """Only Spark can skip missing files, so that setting has it read them, in small splits."""
    settings = {"ignoreMissingFiles": request.param == "spark", "maxPartitionBytes": 4000}
    for name, value in settings.items():
        spark.conf.set(f"spark.sql.files.{name}", value)
    yield
    for name in settings:
        spark.conf.unset(f"spark.sql.files.{name}")


def test_files_keep_their_order_without_a_sort(tmp_path, reader):
    dataset = TFDataset.from_parquet(write_files(tmp_path), ["id", "word", "pair"], "id")
    wanted = [([n, f"w{n % 7}", [n, -n]], n) for n in range(RECORDS)]
    assert read_back(dataset) == wanted
    assert [int(label) for _, label in dataset.rdd.collect()] == list(range(RECORDS))
    lineage = distributed(dataset).splits[Split.TRAINING].blocks().toDebugString()
    assert b"Shuffled" not in lineage


def test_a_bad_record_is_counted_in_the_order_of_the_files(tmp_path, reader):
    with pytest.raises(DataError, match=r"training record 1000 \(counted from 0\).*null"):
        len(TFDataset.from_parquet(write_files(tmp_path, null_at=1000), "id"))


def test_a_damaged_page_names_its_file(tmp_path, sc):
    path = tmp_path / "part.parquet"
    pq.write_table(pa.table({"x": np.arange(1000)}), path, write_page_checksum=True)
    content = path.read_bytes()
    path.write_bytes(content[:500] + bytes(byte ^ 1 for byte in content[500:504]) + content[504:])
    with pytest.raises(DataError, match=r"part.parquet' cannot be read") as error:
        len(TFDataset.from_parquet(path, "x"))
    assert_short(error, lines=2)


def test_a_holdout_reads_the_one_cache_in_few_tasks(spark, sc):
    before = set(sc._jsc.getPersistentRDDs())
    whole = TFDataset.from_dataframe(spark.range(50, numPartitions=14), "id")
    dataset = TFDataset(distributed(whole).with_holdout(0.2))
    is_held = random_holdout(np.arange(50), 50, 0.2)
    for split, wanted in ((Split.TRAINING, ~is_held), (Split.VALIDATION, is_held)):
        assert read_back(dataset, split) == [(n,) for n in np.flatnonzero(wanted)]
        assert distributed(dataset).splits[split].blocks(is_grouped=True).getNumPartitions() <= 6
    assert len(set(sc._jsc.getPersistentRDDs()) - before) == 1


def test_records_that_spark_holds_already_are_not_cached_again(spark, sc):
    frame = spark.range(20, numPartitions=2).withColumn("held", F.rand() < 0.5)
    frame = frame.withColumn("held", (F.col("held") | (F.col("id") == 0)) & (F.col("id") != 1))
    with split_by_indicator(frame, "held", ["id"]) as (training, validation):
        before = set(sc._jsc.getPersistentRDDs())
        dataset = TFDataset.from_dataframe(training, "id", validation_df=validation)
        assert sorted(n for split in Split for (n,) in read_back(dataset, split)) == [*range(20)]
        assert len(TFDataset.from_ndarrays(np.arange(5))) == 5
        assert set(sc._jsc.getPersistentRDDs()) <= before


def test_a_local_table_keeps_its_order(spark):
    frame = spark.sql("SELECT * FROM VALUES (5), (3), (8), (1), (9), (2) AS local(x)")
    assert read_back(TFDataset.from_dataframe(frame, "x")) == [(x,) for x in (5, 3, 8, 1, 9, 2)]


def test_a_lost_partition_is_computed_again_in_its_place(spark, sc):
    before = set(sc._jsc.getPersistentRDDs())
    dataset = TFDataset.from_dataframe(spark.range(30, numPartitions=10), "id")
    assert len(dataset) == 30
    for number in set(cached := sc._jsc.getPersistentRDDs()) - before:
        cached[number].unpersist(True)
    assert read_back(dataset) == [(n,) for n in range(30)]


def test_a_later_call_with_the_same_holdout_finds_its_shards(spark):
    dataset = TFDataset.from_dataframe(spark.range(50, numPartitions=2), "id", batch_size=10)

    def shards(fraction):
        records = distributed(dataset).with_holdout(fraction)
        return records.shard({Split.TRAINING: records.sampler(Split.TRAINING, 2, 0)})

    first = shards(0.2)
    assert shards(0.2) is first
    dataset.batch_size = 5
    assert shards(0.2).samplers[Split.TRAINING].steps == 8
    assert shards(0.5).samplers[Split.TRAINING].steps == 5


def test_a_wide_frame_that_tasks_read_from_its_files_keeps_sparks_order(spark, tmp_path):
    names = [f"c{number}" for number in range(8)]
    for part, size in enumerate(SIZES):
        columns = {name: np.arange(size) + 1000 * part + n for n, name in enumerate(names)}
        pq.write_table(pa.table(columns), tmp_path / f"{part}.parquet", row_group_size=64)
    frame = spark.read.parquet(str(tmp_path)).where("c0 % 3 != 1")
    assert parquet_columns.names_in_files(frame, find(frame, "", [(n, n) for n in names]))
    found = read_back(TFDataset.from_dataframe(frame, names, "c2"))
    assert found == [(list(row), row.c2) for row in frame.collect()]
