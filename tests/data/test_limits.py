"""What is past a limit is refused quickly and in little memory, and Spark lives on."""

import numpy as np
import pytest
import tensorflow as tf

from tests.data.reading import read_back
from tests.spark.scripts import run_script
from tfspark import DataError, TFDataset
from tfspark.data.blocks import BadRecord, to_blocks
from tfspark.data.limits import MOST_DEPTH
from tfspark.data.schema import FieldSpec, Schema

X = np.ones((4, 2), np.float32)


def nested(value, depth, wrap=lambda part: [part]):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("size", [-1, 0, -2, 2.5, True, 2**24 + 1, 10**30])
def test_a_batch_size_that_cannot_be_trained_on_is_refused(size):
    with pytest.raises(ValueError, match="batch_size must be"):
        TFDataset.from_ndarrays(X, size)


def test_the_unused_batch_size_may_be_minus_one_and_changes_are_checked(sc):
    assert TFDataset.from_ndarrays(X, -1, 8).batch_per_thread == 8
    dataset = TFDataset.from_ndarrays(X, 2**24, -1)
    assert len(read_back(dataset)) == 4
    with pytest.raises(ValueError, match="at most 16,777,216"):
        dataset.batch_size += 1


@pytest.mark.parametrize("depth", [MOST_DEPTH + 1, 100_000])
def test_deep_nesting_is_refused_wherever_it_is_given(spark, depth):
    rdd = spark.sparkContext.range(1, numSlices=1)
    for make in [
        lambda: TFDataset.from_ndarrays(nested(X, depth, lambda part: {"a": part})),
        lambda: TFDataset.from_dataframe(spark.range(1), nested("id", depth)),
        lambda: TFDataset.from_rdd(rdd, features=nested((tf.int64, []), depth)),
        lambda: TFDataset.from_rdd(rdd, shapes=[[1] * depth]),
    ]:
        with pytest.raises(ValueError, match="nested more than 30 levels"):
            make()

    def record(value):
        for _ in range(depth):
            value = [value]
        return (value,)

    for options in ({}, {"shapes": [[None]]}):
        with pytest.raises(DataError, match="nested more than 30 levels"):
            len(TFDataset.from_rdd(rdd.map(record), **options))


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(BadRecord, match="nested more than 30 levels"):
        list(to_blocks(Schema([FieldSpec("x", (None,), "float32")]), [[endless]]))


@pytest.mark.starts_spark
@pytest.mark.timeout(200)
def test_large_records_under_a_cap_on_memory_and_time(tmp_path):
    run_script(
        """
        import resource, struct, time
        import pyarrow as pa, pyarrow.parquet as pq
        from pyspark.sql import SparkSession
        from tfspark import DataError
        from tfspark.spark.sources.tfrecord_format import _checksum

        def cap(room):
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + room, resource.RLIM_INFINITY))

        def capped(make):
            def record(_):
                value = make()
                cap(400 << 20)
                return value
            return sc.range(1, numSlices=1).map(record)

        def refused(words, make):
            start = time.monotonic()
            with pytest.raises(DataError, match=words) as error:
                len(make())
            assert_short(error, lines=1)
            assert time.monotonic() - start < 30

        # A heap of 512 MB makes the limit 64 MB.
        settings = {"spark.driver.memory": "512m", "spark.python.worker.reuse": "false"}
        sc = init_nncontext({"spark.master": "local[2]", **settings})
        spark, over = SparkSession(sc), "65.0 MB, and a record's limit is 64 MB.*driver.memory"
        pq.write_table(pa.table({"x": [bytes(65 << 20)], "y": [1]}), "large.parquet")
        pq.write_table(pa.table({"x": [np.zeros(65 << 17)]}), "equal.parquet")
        hidden = pa.array([b"a"] * 500 + [bytes(520 << 20)])
        pq.write_table(pa.table({"x": hidden}), "page.parquet", use_dictionary=False)
        del hidden
        length = struct.pack("<Q", 2**40)
        (HERE / "length").write_bytes(length + struct.pack("<I", _checksum(length)) + b"data")
        with tf.io.TFRecordWriter("large", "GZIP") as writer:
            writer.write(bytes(65 << 20))
        elements = tf.data.Dataset.from_tensors(tf.zeros([65 << 18]))
        assert len(TFDataset.from_ndarrays(np.zeros((1, 64 << 20), np.uint8))) == 1
        refused(over, lambda: TFDataset.from_tf_data_dataset(elements))

        cap(1 << 30)
        huge = np.broadcast_to(np.float32(0), (2, 2**38))
        refused("1,048,576.0 MB", lambda: TFDataset.from_ndarrays(huge))
        refused(over, lambda: TFDataset.from_ndarrays(np.zeros((1, 65 << 20), np.uint8)))
        gigabyte = "record 0 .*1,024.0 MB, and a record's limit is 512 MB"
        refused(gigabyte, lambda: TFDataset.from_bytes_rdd(capped(lambda: bytes(2**30))))
        refused(gigabyte, lambda: TFDataset.from_rdd(capped(lambda: (np.zeros(2**27),))))
        refused(over, lambda: TFDataset.from_string_rdd(capped(lambda: "a" * (65 << 20))))
        refused("length is cut short", lambda: TFDataset.from_tfrecord_file(sc, "length"))
        refused(over, lambda: TFDataset.from_tfrecord_file(sc, "large"))
        refused(over, lambda: TFDataset.from_parquet("large.parquet", "x"))
        refused(over, lambda: TFDataset.from_parquet("equal.parquet", "x"))
        refused("a page of 520 MB", lambda: TFDataset.from_parquet("page.parquet", "x"))
        assert len(TFDataset.from_parquet("large.parquet", "y")) == 1
        frame = spark.range(0, 1, 1, 1).selectExpr("repeat(string(id), 65 * 1024 * 1024) AS x")
        refused(over, lambda: TFDataset.from_dataframe(frame, "x"))
        assert sc.range(3).sum() == 3
        """,
        tmp_path,
    )
