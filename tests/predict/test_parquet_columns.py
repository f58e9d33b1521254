"""Scoring tasks read a wide table's columns from its files only where Spark would give the same."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from tfspark import TFPredictor
from tfspark.spark.scoring import parquet_columns

NAMES = [f"c{number}" for number in range(8)]


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for day in (1, 2):
        (own := tmp_path / "a table, 100%" / f"day={day}").mkdir(parents=True)
        table = pa.table({name: rng.integers(0, 99, 700).astype("int32") for name in NAMES})
        pq.write_table(table, own / "part.parquet", row_group_size=300)
    return own.parent


def test_scores_are_those_of_the_frames_own_columns(spark, folder):
    inputs = [keras.Input((1,), name=name) for name in NAMES]
    predictor = TFPredictor.from_keras(keras.Model(inputs, keras.layers.add(inputs)))

    def is_read_from_files(frame):
        scored = predictor.predict(frame, NAMES)
        assert scored.columns == [*frame.columns, "prediction"]
        rows = scored.collect()
        assert [row.prediction for row in rows] == [[sum(row[n] for n in NAMES)] for row in rows]
        assert len(rows) == frame.count()
        return "row_index" in scored._jdf.queryExecution().executedPlan().toString()

    frame = spark.read.parquet(str(folder))
    assert is_read_from_files(frame)
    assert is_read_from_files(frame.where("c1 > 80").withColumn("other", F.lit(1)).drop("day"))
    assert not is_read_from_files(frame.withColumn("c3", frame.c3 + 1))
    assert not is_read_from_files(frame.toDF("c1", "c0", *frame.columns[2:]))
    assert not is_read_from_files(frame.drop("c0").withColumnRenamed("day", "c0"))
    try:
        assert not is_read_from_files(frame.cache().select(*NAMES))
    finally:
        frame.unpersist()


@pytest.mark.parametrize(("length", "is_read_from_files"), [(3, True), (8000, False)])
def test_only_short_strings_are_read_from_the_files(spark, tmp_path, length, is_read_from_files):
    words = [f"{number:é>{length}}" for number in range(300)]
    chosen = np.random.default_rng(0).integers(0, 300, (8, 700))
    pq.write_table(pa.table([*map(pa.array(words).take, chosen)], NAMES), tmp_path / "part.parquet")
    inputs = [keras.Input((1,), dtype="string", name=name) for name in NAMES]
    ids = map(keras.layers.StringLookup(vocabulary=words), inputs)
    model = keras.Model(inputs, keras.layers.concatenate(list(ids)))
    scored = TFPredictor.from_keras(model).predict(spark.read.parquet(str(tmp_path)), NAMES)
    assert [row[0] for row in scored.select("prediction").collect()] == (chosen.T + 1).tolist()
    plan = scored._jdf.queryExecution().executedPlan().toString()
    assert ("row_index" in plan) == is_read_from_files


def test_rows_may_be_asked_for_in_any_order(folder, monkeypatch):
    monkeypatch.setattr(parquet_columns, "_BATCH_ROWS", 64)
    files, rng = sorted(folder.glob("*/*")), np.random.default_rng(0)
    rows = np.concatenate([np.arange(100, 650), rng.integers(0, 700, 50), [699, 699, 0]])
    which = np.where(np.arange(len(rows)) < 400, 0, rng.integers(0, 2, len(rows)))
    asked = pa.table({"url": [files[n].as_uri() for n in which], "row": rows}).to_batches(130)
    found = pa.Table.from_batches(parquet_columns.read_rows(["c2", "c5"], asked))
    expected = np.stack([pq.ParquetFile(file).read()["c5"] for file in files])[which, rows]
    np.testing.assert_array_equal(found["c5"], expected)
