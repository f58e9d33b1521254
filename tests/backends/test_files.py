"""Files and names as other tools write them give the right records, or a refusal."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from pyspark.sql import functions as F

from tests.data.reading import read_back
from tests.data.test_parquet import GOOD, write
from tests.harness import assert_short
from tfspark import DataError, TFDataset, TFSparkWarning

pytestmark = [
    pytest.mark.usefixtures("spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
SPARK = tuple(map(int, pyspark.__version__.split(".")[:2]))


def column(path, name="x", **options):
    return [value for (value,) in read_back(TFDataset.from_parquet(path, name, **options))]


def refused(words, path, name="x", **options):
    with pytest.raises(DataError, match=words) as error:
        len(TFDataset.from_parquet(path, name, **options))
    assert_short(error, lines=1)


@pytest.mark.parametrize(
    ("table", "log"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/00001-5f2f8166.metadata.json"),
        ("Iceberg", "metadata/v1.gz.metadata.json"),
    ],
)
def test_a_table_is_refused_however_its_files_are_named(tmp_path, table, log):
    folder = write(tmp_path / "lake [1]/sales", {"data/day=1/a.parquet": GOOD})
    (folder / log).parent.mkdir()
    (folder / log).write_text("{}")
    plain = write(tmp_path / "plain", {"a.parquet": GOOD})
    for path in [
        folder,
        folder.parent,
        f"{tmp_path}/l*/*/data/*/*.parquet",
        [plain, folder / "data/day=1/a.parquet"],
    ]:
        refused(f"sales' is a table in {table}'s .*from_dataframe", path)


def test_only_what_a_job_committed_is_read(tmp_path):
    parts = {"a.parquet": {"x": [1]}, "b.parquet": {"x": [2]}, "_temporary/0/c.parquet": {"x": [3]}}
    job = write(tmp_path / "job", parts | {"_metadata": GOOD})
    (job / "_notes.txt").write_text("no records")
    assert column(f"{job}/*") == [1, 2]

    stream = write(tmp_path / "stream", parts)
    about = {"path": (stream / "a.parquet").as_uri(), "isDir": False, "action": "add"}
    about |= {"size": (stream / "a.parquet").stat().st_size, "modificationTime": 0}
    about |= {"blockReplication": 1, "blockSize": 2**20}
    (stream / "_spark_metadata").mkdir()
    (stream / "_spark_metadata/0").write_text("v1\n" + json.dumps(about))
    assert column(stream) == column(f"{stream}/*.parquet") == [1]


def test_no_file_is_left_out_in_silence(spark, tmp_path):
    full = write(tmp_path / "full", {"a.parquet": GOOD})
    (tmp_path / "empty").mkdir()
    refused("no Parquet files at .*empty", [full, tmp_path / "empty"])
    (full / "b.parquet").touch()
    refused(r"b\.parquet' has 0 bytes", full)
    spark.conf.set("spark.sql.files.ignoreCorruptFiles", True)
    try:
        with pytest.warns(TFSparkWarning, match="left out, as spark.sql.files.ignoreCorruptFiles"):
            assert column(full) == GOOD["x"]
    finally:
        spark.conf.unset("spark.sql.files.ignoreCorruptFiles")


@pytest.mark.parametrize("name", ["_logs.parquet", "_2024/b.parquet"])
def test_a_file_that_spark_would_hide_is_refused(spark, tmp_path, name):
    if SPARK < (4, 3) and not hasattr(spark, "sparkContext"):
        pytest.skip("an older Spark Connect server lists no hidden files")
    write(tmp_path, {"a.parquet": GOOD, name: GOOD})
    refused(f"{name}' has a name that would leave it out", tmp_path)
    assert column(f"{tmp_path}/a*") == GOOD["x"]


def test_folders_keep_their_spelling_as_strings(tmp_path):
    codes = write(tmp_path / "codes", {"zip=007/a": GOOD, "zip=010/a": {"x": [3]}})
    assert column(codes, "zip", types={"zip": "string"}) == ["007", "007", "010"]
    assert column(codes, "zip") == [7, 7, 10]
    assert column(write(tmp_path / "odd", {"_started_at=5/a": GOOD}), "_started_at") == [5, 5]
    refused("If strings are meant", write(codes, {"zip=7/a": {"x": [3]}}), "zip")
    sizes = write(tmp_path / "sizes", {"size=12d/a": {"x": [1]}, "size=3f/a": {"x": [1]}})
    dataset = TFDataset.from_parquet(
        sizes, "size", validation_path=write(tmp_path, {"size=01/a": GOOD}) / "size=01"
    )
    assert read_back(dataset) == [("12d",), ("3f",)]
    assert read_back(dataset, "validation") == [("01",)] * 2


def test_a_name_is_never_read_as_sql(spark, tmp_path):
    names = ["price${usd}", "${env:HOME}", "a`b", "*", "x -- y", "price"]
    frame = spark.createDataFrame([tuple(range(len(names)))], names).coalesce(1)
    assert read_back(TFDataset.from_dataframe(frame, names)) == [([0, 1, 2, 3, 4, 5],)]
    files = {"a": {names[0]: [1], "price": [7]}, "b": {names[0]: [2.5], "price": [7]}}
    assert column(write(tmp_path / "${usd}", files), names[0]) == [1, 2.5]


def test_no_unused_column_stops_a_read(tmp_path):
    clock, instant = pa.array([datetime.time(9)]), pa.array([1], "timestamp[ns]")
    odd = {
        "clock": clock,
        "clocks": pa.ListArray.from_arrays([0, 1], clock),
        "instant": instant,
        "wait": pa.array([1], "duration[s]"),
        "huge": pa.array([decimal.Decimal(1)], pa.decimal256(60, 2)),
        "nothing": pa.nulls(1),
        "note": ["a"],
        "NOTE": ["b"],
        "_metadata": [1],
        "s": pa.StructArray.from_arrays([pa.array([4], "uint8"), instant], ["u", "t"]),
    }
    used = {
        "x": pa.array([[1, 2]], pa.list_(pa.uint32(), 2)),
        "c": pa.array(["k"]).dictionary_encode(),
    }
    write(tmp_path, {"a": used | odd, "b": used | {"clock": clock, "s": [{"u": 5}]}})
    dataset = TFDataset.from_parquet(tmp_path, ["x", "c", "s.u"])
    assert read_back(dataset) == [([[1, 2], "k", 4],), ([[1, 2], "k", 5],)]
    refused(
        r"'s\.t' of .* is timestamp\[ns\], which Spark cannot", tmp_path / "a", "s", transform=len
    )
    refused("letter case", tmp_path / "a", "note")


def test_every_float16_is_read_exactly(tmp_path):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    lists = pa.FixedSizeListArray.from_arrays(pa.array(every), 2**8)
    write(tmp_path, {"a": {"x": lists, "first": every[:: 2**8]}})
    if SPARK < (4, 0):
        refused("only a newer Spark can open, such as float16", tmp_path)
        return
    records = read_back(TFDataset.from_parquet(tmp_path, "x", "first"))
    found, firsts = (np.array(part, np.float32) for part in zip(*records, strict=True))
    np.testing.assert_array_equal(found.ravel(), every)
    np.testing.assert_array_equal(firsts, every[:: 2**8])


def test_a_codec_that_spark_lacks_is_named(tmp_path):
    pq.write_table(pa.table({"s": [{"x": 1}]}), tmp_path / "a.parquet", compression="brotli")
    refused(r"a\.parquet is compressed with Brotli", tmp_path, "s.x")  # which only Spark reads


def test_the_advice_for_a_null_in_a_list_works(spark):
    frame = spark.createDataFrame([([1],), ([2, None],)], "x array<int>").coalesce(1)
    with pytest.raises(DataError, match=r"record 1 .*a list in its column holds a null.*F.exists"):
        TFDataset.from_dataframe(frame, "x")
    filled = frame.select(F.transform("x", lambda each: F.coalesce(each, F.lit(0))).alias("x"))
    assert read_back(TFDataset.from_dataframe(filled, "x")) == [([1],), ([2, 0],)]
    assert len(TFDataset.from_dataframe(frame.where(~F.exists("x", F.isnull)), "x")) == 1
