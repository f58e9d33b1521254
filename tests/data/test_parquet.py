"""Parquet files as pandas, Arrow and Spark leave them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

from tests.harness import assert_short
from tfspark import DataError, TFDataset

pytestmark = [
    pytest.mark.usefixtures("sc"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
GOOD = {"x": [1.5, 2.5], "y": [0, 1]}


def write(folder, files):
    for name, columns in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    return folder


def rows(path, features="x", labels="y"):
    records = TFDataset.from_parquet(path, features, labels).rdd.collect()
    return [tuple(value.tolist() for value in record) for record in records]


def test_files_of_any_depth_name_and_width_are_read_in_order(tmp_path):
    files = {
        "a.parquet": {
            "x": pa.array([1], pa.int32()),
            "y": [0],
            "t": pa.array([1], "timestamp[ns]"),
        },
        "b, [é] 50%/deep/{c}.parquet": {"Y": pa.array([1], pa.int8()), "x": [2.5], "note": ["a"]},
        "c.parquet": {"x": pa.array([], pa.string())},
        "d.parquet": {"x": [2**40], "y": [2], "note": [7]},
        "_temporary/0/e.parquet": GOOD,
    }
    folder = write(tmp_path / "set [1]", files)
    (folder / "_SUCCESS").touch()
    assert rows(folder) == [(1, 0), (2.5, 1), (2**40, 2)]


def test_partition_folders_keep_their_columns_however_they_are_named(tmp_path):
    write(
        tmp_path, {f"day={d}/y={y}/p.parquet": {"x": [10 * d + y]} for d in (1, 2) for y in (0, 1)}
    )
    assert rows(tmp_path) == [(10, 0), (11, 1), (20, 0), (21, 1)]
    assert rows([tmp_path / "day=1/y=1", tmp_path / "day=2/y=0"], "day") == [(1, 1), (2, 0)]
    assert rows(f"{tmp_path}/*/y=1/*.parquet") == [(11, 1), (21, 1)]


def test_a_folder_that_the_user_names_does_not_replace_a_column(tmp_path):
    assert rows(write(tmp_path / "y=7", {"p.parquet": GOOD})) == [(1.5, 0), (2.5, 1)]


def test_the_fields_of_structs_are_matched_by_name(tmp_path):
    write(tmp_path, {"a": {"s": [{"u": 1, "v": 2}]}, "b": {"s": [{"w": "", "v": 4, "u": 3.5}]}})
    assert rows(tmp_path, "s.u", "s.v") == [(1, 2), (3.5, 4)]


def test_vectors_that_spark_wrote(spark, tmp_path):
    records = [(Vectors.dense(1, 2), 0), (Vectors.sparse(2, {1: 3}), 1)]
    spark.createDataFrame(records, ["x", "y"]).write.partitionBy("y").parquet(f"{tmp_path}/set")
    assert rows(tmp_path / "set") == [([1, 2], 0), ([0, 3], 1)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (GOOD, {"y": [0]}, r"/b' has no column 'x'; it has 'y'"),
        ({"y": [0]}, GOOD, r"/a' has no column 'x'"),
        (GOOD, {"x": ["1"], "y": [0]}, r"'x' is double in .*/a' but string in .*/b'"),
        (GOOD, {"x": [2**53 + 1], "y": [0]}, r"/b' integers too large for a double"),
        ({"x": [[0.5]], "y": [0]}, {"x": [[2**24 + 1]], "y": [0]}, "too large for float32"),
        (GOOD, {"x": pa.array([1], "timestamp[ns]"), "y": [0]}, r"column 'x' .*timestamp"),
    ],
)
def test_a_part_that_does_not_fit_is_named(tmp_path, first, second, message):
    with pytest.raises(DataError, match=message) as error:
        rows(write(tmp_path, {"a": first, "b": second}))
    assert_short(error, lines=1)


def test_a_part_that_is_cut_short_is_named(tmp_path):
    part = write(tmp_path, {"a": GOOD, "b": GOOD}) / "b"
    part.write_bytes(part.read_bytes()[:-20])
    with pytest.raises(DataError, match="/b' is not Parquet, or is cut short") as error:
        rows(tmp_path)
    assert_short(error, lines=1)
