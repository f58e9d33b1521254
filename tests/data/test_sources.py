"""Every source against plain TensorFlow, and what is particular to those that are no DataFrame."""

import gc
import gzip
import io
import time
import zlib
from collections import namedtuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow.compat.v1 as tf
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from tensorflow import data as tf_data_2

from tests.data.reading import declared, read_back
from tests.harness import (
    assert_same,
    assert_short,
    classification,
    classifier,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    to_rdd,
    values,
)
from tfspark import DataError, Loss, MaxEpoch, TFDataset
from tfspark.spark.sources.tfrecord_format import read_records

X, Y = classification(50)
HELD = classification(11, seed=1)
OPTIONS = {"batch_size": 16, "shuffle": False}


def from_lists(features, labels):
    return classifier(features[0], labels[0])


def from_text(lines):
    *features, label = tf.io.decode_csv(lines, [0.0, 0.0, 0.0, 0.0, 0])
    return classifier(tf.stack(features, 1), label)


def from_examples(examples):
    kinds = {"x": tf.FixedLenFeature([4], tf.float32), "y": tf.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(examples, kinds)
    return classifier(parsed["x"], parsed["y"])


def lines_of(x, y):
    return [",".join(map(repr, [*a.tolist(), int(b)])) for a, b in zip(x, y, strict=True)]


def examples_of(x, y):
    made = [tf.train.Example() for _ in y]
    for example, features, label in zip(made, x, y, strict=True):
        example.features.feature["x"].float_list.value.extend(features)
        example.features.feature["y"].int64_list.value.append(label)
    return [example.SerializeToString() for example in made]


def write_tfrecords(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def inferred_rdd(spark, _):
    training, held = (to_rdd(spark.sparkContext, each) for each in ((X, Y), HELD))
    return classifier, TFDataset.from_rdd(training, val_rdd=held, **OPTIONS)


def arrays(*_):
    return classifier, TFDataset.from_ndarrays((X.astype(float), Y), val_tensors=HELD, **OPTIONS)


def frame(spark, _):
    training, held = (
        spark.createDataFrame([(Vectors.dense(a), int(b)) for a, b in zip(*each, strict=True)])
        for each in ((X, Y), HELD)
    )
    dataset = TFDataset.from_dataframe(training, ["_1"], ["_2"], validation_df=held, **OPTIONS)
    return from_lists, dataset


def parquet(_, folder):
    (folder / "train").mkdir()
    # Spark alone would read the larger, second file first.
    parts = {"train/a": (X[:7], Y[:7]), "train/b": (X[7:], Y[7:]), "held": HELD}
    for name, (x, y) in parts.items():
        pq.write_table(pa.table({"x": list(x), "y": y}), folder / f"{name}.parquet")
    held = folder / "held.parquet"
    dataset = TFDataset.from_parquet(folder / "train", "x", "y", validation_path=held, **OPTIONS)
    return classifier, dataset


def strings(spark, _):
    training, held = (spark.sparkContext.parallelize(lines_of(*e), 2) for e in ((X, Y), HELD))
    return from_text, TFDataset.from_string_rdd(training, validation_string_rdd=held, **OPTIONS)


def byte_strings(spark, _):
    training, held = (spark.sparkContext.parallelize(examples_of(*e), 2) for e in ((X, Y), HELD))
    return from_examples, TFDataset.from_bytes_rdd(training, validation_bytes_rdd=held, **OPTIONS)


def tfrecords(spark, folder):
    first = write_tfrecords(folder / "z", examples_of(X[:20], Y[:20]))
    second = write_tfrecords(folder / "a", examples_of(X[20:], Y[20:]), "GZIP")
    held = write_tfrecords(folder / "held", examples_of(*HELD))
    return from_examples, TFDataset.from_tfrecord_file(
        spark.sparkContext, f"{first},{second}", validation_file_path=held, **OPTIONS
    )


def tf_data(*_):
    training, held = map(tf.data.Dataset.from_tensor_slices, ((X, Y), HELD))
    return classifier, TFDataset.from_tf_data_dataset(training, validation_dataset=held, **OPTIONS)


@pytest.fixture(scope="module")
def by_rdd(sc):
    declaration = {"shapes": [[4], []], "types": [tf.float32, tf.int32]}
    weights = on_spark(
        classifier, TFDataset.from_rdd(to_rdd(sc, (X, Y)), **declaration, **OPTIONS), 2
    )
    assert_same(weights, in_one_process(classifier, (X, Y), in_order(50, 16)))
    return weights


@pytest.mark.parametrize(
    "source", [inferred_rdd, arrays, frame, parquet, strings, byte_strings, tfrecords, tf_data]
)
def test_every_source_trains_and_validates_as_from_rdd(spark, tmp_path, by_rdd, source):
    model, dataset = source(spark, tmp_path)
    optimizer = optimizer_of(model, dataset, val_method=Loss(), num_workers=2)
    history = optimizer.optimize(MaxEpoch(2))
    assert len(dataset) == 50
    assert_same(values(optimizer.sess), by_rdd)
    hidden = np.tanh(HELD[0] @ by_rdd["body/w"] + by_rdd["body/b"])
    logits = hidden @ by_rdd["head/w"]
    loss = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(11), HELD[1]])
    assert history.epochs[-1]["Loss"] == pytest.approx(loss, abs=1e-5)


def test_inference_sees_every_record_and_evaluates_the_rdd_once(sc):
    evaluated = sc.accumulator(0)

    def record(n):
        evaluated.add(1)
        return {
            "ids": [2**53 + 1] * (2 + (n == 299)),
            "weight": 0.5 if n == 298 else 1,
            "more": Row(text="größe", boxes=[[1.0, 2.0]] * (n % 2), image=np.uint8([[n % 256]])),
        }

    dataset = TFDataset.from_rdd(sc.parallelize(range(300), 2).map(record))
    assert declared(dataset) == {
        "ids": "int64 [None]",
        "weight": "float32 []",
        "text": "string []",
        "boxes": "float32 [None, 2]",
        "image": "uint8 [1, 1]",
    }
    more = ("größe".encode(), [[1, 2]], [[43]])
    assert read_back(dataset)[299] == {"ids": [2**53 + 1] * 3, "weight": 1, "more": more}
    assert evaluated.value == 300


def test_with_shapes_numbers_are_float32_and_strings_are_found(sc):
    evaluated = sc.accumulator(0)
    rdd = sc.parallelize(range(2), 3).map(lambda n: evaluated.add(1) or [n, f"#{n}"])
    dataset = TFDataset.from_rdd(rdd, shapes=[[], []])
    assert declared(dataset) == {"features": "float32 []", "labels": "string []"}
    assert read_back(dataset) == [[0, b"#0"], [1, b"#1"]]
    assert evaluated.value == 2


def test_a_string_in_a_later_partition_is_a_bad_record(sc):
    with pytest.raises(DataError, match=r"record 1 .*float32 \[\], but it holds the str 'x'"):
        len(TFDataset.from_rdd(sc.parallelize([[1], ["x"]], 2), shapes=[[]]))


def test_names_and_types_hold_while_shapes_are_inferred(sc):
    rdd = sc.parallelize([Row(b=[1, 2], a=3, unused=None)], 1)
    dataset = TFDataset.from_rdd(rdd, ["a", "b"], types=[tf.int32, tf.float64])
    assert declared(dataset) == {"a": "int32 []", "b": "float64 [2]"}


def test_inference_drops_no_field(sc):
    with pytest.raises(DataError, match="not all nested alike") as error:
        TFDataset.from_rdd(sc.parallelize([(1, 2), (1, 2, 3)], 1))
    assert_short(error, lines=1)


def test_arrays_keep_their_nesting_and_may_be_ragged(sc, graph):
    ragged = np.array([np.int16([1, 2]), np.int16([])], object)
    features = {"z": [np.eye(2).T[::-1], np.array(["é", "b"])], "a": ragged}
    dataset = TFDataset.from_ndarrays((features, np.array([2**63 - 1, 0])))
    assert dataset.input_names == ({"z": ["input_0", "input_1"], "a": "a"}, "input_3")
    assert dataset.feature_tensors["a"].shape.as_list() == [None, None]
    assert read_back(dataset) == [
        ({"z": [[0, 1], "é".encode()], "a": [1, 2]}, 2**63 - 1),
        ({"z": [[1, 0], b"b"], "a": []}, 0),
    ]
    assert len(TFDataset.from_ndarrays(np.eye(3)).tensors) == 1


def test_large_arrays_are_copied_at_once_and_span_partitions(sc):
    array = np.arange(9 << 20, dtype=np.int32).reshape(9, -1)
    dataset = TFDataset.from_ndarrays(array)
    array[:] = 0
    assert dataset.get_num_partitions() == 2
    assert dataset.rdd.map(lambda row: int(row[-1]) + 1 >> 20).collect() == list(range(1, 10))


@pytest.mark.timeout(60)
def test_the_files_of_dropped_arrays_go_once_nothing_can_read_them(sc):
    def parallelize_blocks(value):
        before = set(Path(sc._temp_dir).iterdir())
        dataset = TFDataset.from_ndarrays(np.full(3, value))
        (file,) = set(Path(sc._temp_dir).iterdir()) - before
        return dataset, file

    (dropped, dropped_file), (used, used_file) = parallelize_blocks(1), parallelize_blocks(2)
    assert len(dropped) == 3
    only_in_the_jvm = sc.union([used.rdd, used.rdd])
    del dropped, used
    while dropped_file.exists():  # pytest's timeout ends a failure
        gc.collect()
        sc._jvm.System.gc()
        time.sleep(0.5)
    assert used_file.exists()
    assert only_in_the_jvm.sum() == 12


@pytest.mark.parametrize(
    ("tensors", "more", "kind", "message"),
    [
        ((X, Y[:3]), {}, ValueError, "same number of rows, but have input_0 50, input_1 3"),
        ((X, [1, 2]), {}, TypeError, "'input_1' is a list; convert it with np.array"),
        ((X, Y), {"val_tensors": X}, ValueError, "nested as tensors is"),
        (X, {"val_tensors": X[:, :2]}, DataError, r"validation record 0 .*has shape \[2\]"),
        (np.array([1, 1e300]), {}, DataError, "record 1 .*float32 cannot hold"),
        (np.ma.masked_equal([1, 2], 2), {}, DataError, "record 1 .*a null"),
        (X, {"features": (tf.float32, [4])}, ValueError, "describe the output of transform="),
    ],
)
def test_bad_arrays(sc, tensors, more, kind, message):
    with pytest.raises(kind, match=message):
        len(TFDataset.from_ndarrays(tensors, **more))


Pair = namedtuple("Pair", "left right")


def test_tf_data_in_graph_mode_keeps_structure_and_lengths(sc, graph):
    source = tf.data.Dataset.range(3).map(lambda n: {"up": tf.range(n), "pair": Pair(n, "x")})
    assert read_back(TFDataset.from_tf_data_dataset(source)) == [
        {"up": list(range(n)), "pair": (n, b"x")} for n in range(3)
    ]


@pytest.mark.parametrize("api", [tf.data, tf_data_2], ids=["v1", "v2"])
def test_tf_data_that_is_batched_or_repeats(sc, api):
    numbers = api.Dataset.range(4)
    assert TFDataset.from_tf_data_dataset(numbers.batch(2).prefetch(1)).batch_size == 2
    with pytest.raises(ValueError, match=r"batched by 2, but batch_size is 3; leave one out"):
        TFDataset.from_tf_data_dataset(numbers.batch(2), 3)
    with pytest.raises(ValueError, match="repeats or never ends"):
        TFDataset.from_tf_data_dataset(numbers.repeat().filter(lambda n: n > 0))
    with pytest.raises(DataError, match="failed at record 2") as error:
        TFDataset.from_tf_data_dataset(numbers.filter(lambda n: tf.gather([1, 2], n) > 0))
    assert_short(error, lines=1)
    failing = tf.data.Dataset.range(90).filter(lambda n: 1 // (n - 70) < 9)
    with pytest.raises(DataError, match="failed at record 70"):
        TFDataset.from_tf_data_dataset(failing.batch(8))
    assert len(TFDataset.from_tf_data_dataset(numbers.batch(3), batch_outside=True)) == 4
    assert len(TFDataset.from_tf_data_dataset(numbers.repeat().batch(2).unbatch().take(6))) == 6


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_no_cut_or_changed_byte_of_a_tfrecord_file_loses_a_record_in_silence(tmp_path, compression):
    records = [b"first", b"", b"\0third\0"]
    whole = write_tfrecords(tmp_path / "file", records, compression).read_bytes()
    assert list(read_records(io.BytesIO(whole), "f")) == records
    between_records = set() if compression else {21, 37}  # the format cannot tell these
    for size in set(range(1, len(whole))) - between_records:
        with pytest.raises(DataError, match="the-name"):
            list(read_records(io.BytesIO(whole[:size]), "the-name"))
    codec = {"GZIP": gzip, "ZLIB": zlib}.get(compression)
    plain = codec.decompress(whole) if codec else whole
    for place in range(len(plain)):
        changed = plain[:place] + bytes([plain[place] ^ 1]) + plain[place + 1 :]
        with pytest.raises(DataError, match=r"damaged|not a TFRecord"):
            list(read_records(io.BytesIO(codec.compress(changed) if codec else changed), "f"))


def test_large_and_joined_zlib_files(tmp_path):
    records = [np.random.default_rng(0).bytes(100_000), bytes(1_000_000), b"last"]
    whole = write_tfrecords(tmp_path / "file", records, "ZLIB").read_bytes()
    assert list(read_records(io.BytesIO(whole * 2), "f")) == records * 2


def test_tfrecord_paths_with_commas_brackets_and_subfolders(sc, tmp_path):
    folder = tmp_path / "_a, b [1]"
    for name, compression in {"a": "ZLIB", "in/b": "", ".old/c": "", "_temporary/d": ""}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_tfrecords(folder / name, [name.encode()], compression)
    for path in (folder, str(folder), [str(folder)], f"{tmp_path}/_a*/**"):
        assert TFDataset.from_tfrecord_file(sc, path).rdd.collect() == [b"a", b"in/b"]
    with pytest.raises(DataError, match="pass a list if one has a comma"):
        TFDataset.from_tfrecord_file(sc, f"{folder},{folder}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("b", b"", "/b' has 0 bytes"), ("_b", b"?", "a leading _"), ("_old/b", b"?", "a leading _")],
)
def test_a_tfrecord_file_that_gives_no_records_is_refused(sc, tmp_path, name, content, message):
    write_tfrecords(tmp_path / "a", [b"a"])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as error:
        TFDataset.from_tfrecord_file(sc, tmp_path)
    assert_short(error, lines=1)
    assert len(TFDataset.from_tfrecord_file(sc, f"{tmp_path}/a*")) == 1


def test_a_plain_tfrecord_file_may_start_like_a_gzipped_one(tmp_path):
    whole = write_tfrecords(tmp_path / "file", [bytes(0x8B1F)]).read_bytes()
    assert whole.startswith(b"\x1f\x8b")
    assert list(read_records(io.BytesIO(whole), "f")) == [bytes(0x8B1F)]


def test_tfrecord_folders_and_patterns_and_a_file_that_is_cut_short(sc, tmp_path):
    for name in ("b", "a"):
        write_tfrecords(tmp_path / f"part-{name}", [name.encode()] * 2)
    (tmp_path / "_SUCCESS").write_text("not a record")
    for path in (tmp_path, f"file://{tmp_path}/*"):
        assert TFDataset.from_tfrecord_file(sc, path).rdd.collect() == [b"a", b"a", b"b", b"b"]
    (tmp_path / "part-b").write_bytes((tmp_path / "part-b").read_bytes()[:-1])
    with pytest.raises(DataError, match="part-b is cut short at its record 1") as error:
        len(TFDataset.from_tfrecord_file(sc, tmp_path))
    assert_short(error, lines=1)
    with pytest.raises(DataError, match=r"no TFRecord files at .*nowhere"):
        TFDataset.from_tfrecord_file(sc, tmp_path / "nowhere")
