"""URLs that only Spark can open. ``make test-hadoop`` has those of real HDFS and S3 servers."""

import os
import uuid

import pytest
import tensorflow as tf
from pyspark.sql import SparkSession

from tests.harness import assert_short
from tests.storage.models import KINDS, save_checkpoint
from tfspark import DataError, TFDataset, TFSparkWarning, check_writable
from tfspark.storage import locate
from tfspark.train.checkpoints import KEEP, CheckpointStore


@pytest.fixture
def mount(sc, tmp_path):
    """Hadoop's ``viewfs://`` URL for ``tmp_path``, from a setting of the session alone."""
    table, conf = f"t{uuid.uuid4().hex}", SparkSession.builder.getOrCreate().conf
    conf.set(key := f"fs.viewfs.mounttable.{table}.link./mount", tmp_path.as_uri())
    yield f"viewfs://{table}/mount"
    conf.unset(key)


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_save_loads_from_the_url_and_from_the_disk(mount, tmp_path, kind):
    save, load = KINDS[kind]
    for number in (2, 3) if kind != "export" else (3,):
        save(f"{mount}/a b%20/{kind}", number)
    assert load(f"{mount}/a b%20/{kind}") == load(tmp_path / "a b%20" / kind) == 3
    assert [path for path in tmp_path.rglob(".*") if path.suffix != ".crc"] == []


def test_old_checkpoints_are_removed(mount, tmp_path):
    store = CheckpointStore(f"{mount}/[m]")
    for step in range(1, KEEP + 3):
        save_checkpoint(None, step, store)
    assert len(os.listdir(tmp_path / "[m]" / "run-1")) == KEEP


def test_hadoops_errors_are_short(mount):
    with pytest.raises(FileNotFoundError) as missing:
        locate(f"{mount}/none").read_bytes()
    with pytest.raises(OSError, match="AccessControlException") as refused:
        check_writable(mount.replace("mount", "other/model"))
    with pytest.raises(ValueError, match="Spark cannot open") as hostless:
        check_writable("hdfs:///model")
    for error in (missing, refused, hostless):
        assert_short(error, lines=1)


def test_fsspec_opens_a_scheme_whose_jar_spark_lacks(sc):
    assert type(locate("s3a://bucket/model").fs).__module__.startswith("s3fs")


def test_the_driver_reads_tfrecord_files_that_only_spark_can_reach(sc, mount, tmp_path):
    (tmp_path / "records/in").mkdir(parents=True)
    for name, compression in {"b": "", "in/c": "ZLIB", "a": "GZIP", "_SUCCESS": ""}.items():
        with tf.io.TFRecordWriter(f"{tmp_path}/records/{name}", compression) as writer:
            writer.write(name.encode())
    for path, options in (("records", {}), ("rec*/*", {"transform": len})):
        with pytest.warns(TFSparkWarning, match="the driver reads them all"):
            dataset = TFDataset.from_tfrecord_file(sc, f"{mount}/{path}", **options)
        assert dataset.rdd.collect() == [b"a", b"b", b"in/c"]
    with pytest.raises(DataError, match="no TFRecord files at viewfs"):
        TFDataset.from_tfrecord_file(sc, f"{mount}/nowhere")
    (tmp_path / "records/d").touch()
    with pytest.raises(DataError, match="d' has 0 bytes"):
        TFDataset.from_tfrecord_file(sc, f"{mount}/records")
