"""DataFrames and Parquet: types, shapes, names and bad input."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import tensorflow.compat.v1 as tf
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row

from tests.data.reading import declared, read_back
from tests.harness import assert_short
from tfspark import DataError, TFDataset
from tfspark.data.arrow import arrow_to_blocks
from tfspark.data.blocks import BLOCK_BYTES, BadRecord
from tfspark.spark.sources.frame_segments import keyed_batches
from tfspark.spark.sources.schema_parsing import flat_schema


def test_every_kind_of_column(spark):
    schema = (
        "big long, flag boolean, real double, price decimal(10,2), id decimal(20,0), text string, "
        "raw binary, ids array<long>, grid array<array<double>>, flat array<tinyint>, "
        "words array<string>"
    )
    rows = [
        (2**53 + 1, True, 0.1, Decimal("0.30"), Decimal(2**60 + 1), "größe", b"a\0", [2**62 + 1],
         [[1.0, 2.0]], [1, 2, 3, 4], ["é"]),
        (-1, False, 2.0, Decimal("-7.25"), Decimal(0), "", b"", [], [], [5, 6, 7, 8], ["b"]),
    ]  # fmt: skip
    frame = spark.createDataFrame(rows, schema)
    dataset = TFDataset.from_dataframe(frame, frame.columns, shapes={"flat": [2, 2]})
    assert list(declared(dataset).values()) == [
        *("int64 []", "bool []", "float64 []", "float64 []", "int64 []", "string []", "string []"),
        *("int64 [None]", "float32 [None, 2]", "int8 [2, 2]", "string [1]"),
    ]
    first = [2**53 + 1, True, 0.1, 0.3, 2**60 + 1, "größe", b"a\0", [2**62 + 1], [[1, 2]]]
    assert read_back(dataset) == [
        ([*first, [[1, 2], [3, 4]], ["é"]],),
        ([-1, False, 2, -7.25, 0, "", b"", [], [], [[5, 6], [7, 8]], ["b"]],),
    ]


def test_dense_and_sparse_vectors_in_one_column_are_read_once(spark):
    evaluated = spark.sparkContext.accumulator(0)
    vectors = [Vectors.sparse(3, {2: 5}), Vectors.dense(1, 2, 3), Vectors.sparse(3, {})]
    rdd = spark.sparkContext.parallelize([(vector,) for vector in vectors], 1)
    schema = spark.createDataFrame([(vectors[0],)], ["v"]).schema
    frame = spark.createDataFrame(rdd.map(lambda row: evaluated.add(1) or row), schema)
    dataset = TFDataset.from_dataframe(frame, "v")
    assert declared(dataset) == {"v": "float32 [3]"}
    assert read_back(dataset) == [([0, 0, 5],), ([1, 2, 3],), ([0, 0, 0],)]
    assert evaluated.value == 3


def test_blocks_of_wide_sparse_vectors_stay_small():
    fields = {"type": 0, "size": 1 << 18, "indices": [7], "values": [1.0]}
    vectors = pa.StructArray.from_arrays([[value] * 20 for value in fields.values()], list(fields))
    schema = flat_schema(["v"], [[1 << 18]], None)
    blocks = list(arrow_to_blocks(schema, [pa.record_batch([vectors], ["v"])]))
    assert sum(block.rows for block in blocks) == 20
    assert max(block.columns[0].values.nbytes for block in blocks) <= BLOCK_BYTES


def test_names_match_as_in_spark_and_keep_their_structure(spark, graph):
    frame = spark.createDataFrame([(1, 2, 3, Row(b=4))], ["Sepal Length", "x.y", "a`b", "s"])
    features = {"one": "sepal length", "more": ["x.y", "`X.y`", "`a``b`"]}
    dataset = TFDataset.from_dataframe(frame, features, "S.B")
    assert read_back(dataset) == [({"one": 1, "more": [2, 2, 3]}, 4)]
    assert dataset.label_tensors.shape.as_list() == [None]
    spark.conf.set("spark.sql.caseSensitive", "true")
    try:
        with pytest.raises(DataError, match="did you mean 'Sepal Length'"):
            TFDataset.from_dataframe(frame, ["sepal length"])
    finally:
        spark.conf.unset("spark.sql.caseSensitive")


@pytest.mark.parametrize(
    ("columns", "more", "kind", "message"),
    [
        (["lable"], {}, DataError, "no column 'lable'; it has 'label', 'day', 'text', 's.b'"),
        (["twin"], {}, DataError, "2 columns that 'twin' could mean"),
        (["day"], {}, ValueError, "'day' is date.*unix_date"),
        (["s"], {}, ValueError, r"name its fields, such as 's\.b'"),
        (["text"], {"types": {"text": tf.float32}}, DataError, r"\['text'\]\.cast\('float'\)"),
        (["label"], {"types": {"label": tf.string}}, DataError, "cast it to declare it a string"),
        (["label"], {"shapes": {"other": []}}, ValueError, "names 'other', but the inputs are"),
        (["label"], {"shapes": [[]]}, TypeError, "shapes must be a dict by column name"),
        (["grid"], {"shapes": {"grid": [4]}}, ValueError, "nests arrays 2 deep"),
        ([], {}, TypeError, "feature_cols must be a column's name"),
    ],
)
def test_bad_columns_are_refused_before_any_job(spark, columns, more, kind, message):
    schema = (
        "label int, day date, text string, s struct<b:int>, grid array<array<int>>, "
        "twin int, TWIN int"
    )
    with pytest.raises(kind, match=message) as error:
        TFDataset.from_dataframe(spark.createDataFrame([], schema), columns, **more)
    assert_short(error, lines=1)


@pytest.mark.parametrize(
    ("values", "shape", "dtype", "message"),
    [
        ([[1], [2], [3, None]], [None], tf.int64, "holds a null"),
        ([[[1]], [], [None]], [None, 1], tf.int64, "holds a null"),
        ([[[1]], [], [[1], [2, 3]]], [None, None], tf.int64, "lists of unequal lengths"),
        ([[1, 2], [1, 2], [1]], [2], tf.int64, r"has shape \[1\]"),
        ([[1, 2], [], [1, 2, 3]], [None, 2], tf.int64, r"has shape \[3\]"),
        ([[1.0], [], [2.0, 2.5]], [None], tf.int32, "holds 2.5"),
        ([1, 2, 2**31], [], tf.int32, "holds 2147483648"),
        ([1, 2, 2**24 + 1], [], tf.float32, "holds 16777217"),
        ([Decimal("1.0"), Decimal("2.0"), Decimal("2.5")], [], tf.int64, "holds 2.5"),
        ([Decimal(1), Decimal(2), Decimal(2**64)], [], tf.int64, "int64 cannot hold"),
    ],
)
def test_a_bad_value_is_found_in_its_row(values, shape, dtype, message):
    batch = pa.record_batch([pa.array(values)], ["x"])
    with pytest.raises(BadRecord, match=message) as error:
        list(arrow_to_blocks(flat_schema(["x"], [shape], [dtype]), [batch[:1], batch[1:]]))
    assert error.value.index == 2


def test_batches_are_cut_where_their_key_changes():
    batch = pa.record_batch({"x": [1, 2, 3, 4], "file": list("aabb"), "offset": [0, 9, 9, 9]})
    found = keyed_batches(1, [batch, batch[:0], batch[2:]])
    assert [(key, part.to_pydict()) for key, part in found] == [
        (("a", 0), {"x": [1]}),
        (("a", 9), {"x": [2]}),
        *[(("b", 9), {"x": [3, 4]})] * 2,
    ]


def test_a_null_names_its_column_and_row(spark):
    frame = spark.range(30, numPartitions=3).selectExpr("id", "nullif(id, 17) as age")
    with pytest.raises(DataError, match=r"training record 17 .*'age'.*null.*fillna") as error:
        len(TFDataset.from_dataframe(frame, ["id"], ["age"]))
    assert_short(error, lines=1)


def test_numbers_left_as_strings_by_a_csv_read(spark, tmp_path):
    (tmp_path / "people.csv").write_text("name,age\nAda,36\nAlan,41\n")
    frame = spark.read.csv(str(tmp_path), header=True)
    with pytest.raises(
        DataError, match=r"'age' holds numbers as strings.*\.cast\('float'\)"
    ) as error:
        TFDataset.from_dataframe(frame, ["name", "age"])
    assert_short(error, lines=1)
    dataset = TFDataset.from_dataframe(frame, ["name", "age"], types={"age": tf.string})
    assert read_back(dataset) == [(["Ada", "36"],), (["Alan", "41"],)]


def test_validation_rows_count_towards_an_inferred_shape(spark):
    training, held = (spark.sql(f"select array_repeat(1, {n}) as x") for n in (2, 3))
    dataset = TFDataset.from_dataframe(training, "x", validation_df=held)
    assert declared(dataset) == {"x": "int32 [None]"}


def test_a_path_that_holds_no_parquet(sc, tmp_path):
    with pytest.raises(DataError, match=r"nowhere.*does not exist") as error:
        TFDataset.from_parquet(tmp_path / "nowhere", ["x"])
    assert_short(error, lines=1)
    (tmp_path / "table.csv").write_text("x\n1\n")
    with pytest.raises(DataError, match="not Parquet") as error:
        TFDataset.from_parquet(tmp_path, ["x"])
    assert_short(error, lines=1)


def test_a_record_larger_than_a_block_arrives_whole(spark):
    rows = [(np.random.default_rng(0).bytes(size),) for size in (3, 17 << 20, 5)]
    frame = spark.createDataFrame(rows, "x binary").coalesce(1)
    assert read_back(TFDataset.from_dataframe(frame, "x")) == rows
