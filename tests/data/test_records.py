"""From records to blocks, to a worker's disk, to batches."""

from decimal import Decimal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row

from tfspark.data import shard_files
from tfspark.data.blocks import BadRecord, to_blocks
from tfspark.data.encoding import encode_segment, layout_of
from tfspark.data.sampler import BatchSampler
from tfspark.data.sharding import Sharder, require_complete
from tfspark.spark.sources.schema_parsing import flat_schema, nested_schema


def batch_of(schema, records):
    (block,) = to_blocks(schema, records)
    return [column.batch(np.arange(block.rows)) for column in block.columns]


def one_input(shape, dtype):
    return flat_schema(["x"], [shape], [dtype])


@pytest.mark.parametrize(
    ("shape", "dtype", "value", "expected"),
    [
        ([1], tf.int32, np.array(3), [3]),
        ([1], tf.int32, 3, [3]),
        ([], tf.int32, [3], 3),
        ([2], tf.float32, np.array([0.1, 2]), np.float32([0.1, 2])),
        ([2], tf.int32, np.uint8([0, 255]), [0, 255]),
        ([], tf.int32, 2.0, 2),
        ([], tf.int64, 2**63 - 1, 2**63 - 1),
        ([2], tf.int64, [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ([], tf.uint64, 2**64 - 1, 2**64 - 1),
        ([], tf.bool, 1, True),
        ([], tf.float32, True, 1.0),
        ([], tf.float32, Decimal("1.25"), 1.25),
        ([], tf.float32, float("inf"), float("inf")),
        ([2], tf.float32, Vectors.dense(1, 2), [1, 2]),
        ([3], tf.float32, Vectors.sparse(3, {1: 2}), [0, 2, 0]),
        ([], tf.string, "größe", "größe".encode()),
        ([2], tf.string, [b"a\0", ""], [b"a\0", b""]),
        ([], tf.string, bytearray(b"ab"), b"ab"),
        ([None, 2], tf.float32, [], []),
    ],
)
def test_records_are_coerced(shape, dtype, value, expected):
    (batch,) = batch_of(one_input(shape, dtype), [[value]])
    assert batch.dtype == dtype.as_numpy_dtype
    assert batch.tolist() == [expected.tolist() if isinstance(expected, np.ndarray) else expected]


@pytest.mark.parametrize(
    ("shape", "dtype", "value", "found"),
    [
        ([], tf.int32, 1.5, "holds 1.5"),
        ([], tf.int32, 2**31, "holds 2147483648"),
        ([], tf.int32, float("nan"), "holds nan"),
        ([], tf.int64, 2.0**63, "cannot hold"),
        ([], tf.int64, 2**70, "cannot hold"),
        ([], tf.int64, np.uint64(2**63), "cannot hold"),
        ([], tf.uint8, np.int8(-1), "holds -1"),
        ([], tf.float32, 2**24 + 1, "holds 16777217"),
        ([], tf.float32, 1e300, "holds 1e+300"),
        ([], tf.float32, 1j, "holds 1j"),
        ([], tf.bool, 2, "holds 2"),
        ([], tf.int32, Decimal("1.5"), "holds 1.5"),
        ([], tf.float32, None, "a null"),
        ([2], tf.float32, None, "a null"),
        ([2], tf.float32, [1, None], "a null"),
        ([2], tf.float32, np.ma.array([1, 2], mask=[0, 1]), "a null"),
        ([], tf.float32, "1.5", "the str '1.5'"),
        ([], tf.string, 3, "the int 3"),
        ([2], tf.float32, [1, 2, 3], "has shape [3]"),
        ([2, 2], tf.float32, [1, 2, 3, 4], "has shape [4]"),
        ([None, 2], tf.float32, [[1, 2, 3]], "has shape [1, 3]"),
        ([2, 2], tf.float32, [[1, 2], [3]], "unequal lengths"),
    ],
)
def test_a_bad_value_is_named_with_its_position(shape, dtype, value, found):
    good = "" if dtype == tf.string else np.zeros([size or 1 for size in shape])
    with pytest.raises(BadRecord) as error:
        list(to_blocks(one_input(shape, dtype), [[good]] * 7 + [[value], [good]], block_bytes=400))
    assert error.value.index == 7
    assert f"input 'x' is declared {dtype.name} {shape}" in str(error.value)
    assert found in str(error.value)


def test_the_first_bad_record_is_the_one_reported():
    schema = flat_schema(["a", "b"], [[], []], [tf.int32, tf.int32])
    with pytest.raises(BadRecord, match="'b'") as error:
        list(to_blocks(schema, [(0, 0), (0, 0.5), (0.5, 0), (None, 0)]))
    assert error.value.index == 1


@pytest.mark.parametrize(
    "record",
    [[1, 2], (1, 2, "extra"), {"b": 2, "a": 1}, Row(b=2, a=1), Row(p=1, q=2), np.array([1, 2])],
)
def test_kinds_of_record(record):
    schema = flat_schema(["a", "b"], [[], []], None)
    assert [batch.tolist() for batch in batch_of(schema, [record])] == [[1], [2]]


@pytest.mark.parametrize(
    ("record", "held"),
    [
        ([1], "has only 1 field"),
        ({"a": 1}, "has only the keys ['a']"),
        (None, "is null"),
        (5, "single int"),
    ],
)
def test_a_missing_field(record, held):
    with pytest.raises(BadRecord, match="is missing") as error:
        batch_of(flat_schema(["a", "b"], [[], []], None), [record])
    assert held in str(error.value)


def test_nested_records():
    schema = nested_schema(
        {"z": (tf.int32, []), "a": [(tf.float32, [2]), (tf.int32, [])]}, (tf.int32, [])
    )
    batches = batch_of(schema, [({"a": [[1, 2], 3], "z": 4}, 5)])
    assert [batch.tolist() for batch in batches] == [[4], [[1, 2]], [3], [5]]
    features_only = nested_schema((tf.float32, [2]), None)
    assert batch_of(features_only, [[1, 2], ([3, 4],)])[0].tolist() == [[1, 2], [3, 4]]


def test_a_source_may_reuse_its_buffer():
    def records():
        buffer = np.zeros(2, np.float32)
        for number in range(3):
            buffer[:] = number
            yield [buffer]

    assert batch_of(one_input([2], tf.float32), records())[0][:, 0].tolist() == [0, 1, 2]


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), st.lists(st.text(), max_size=3)
        ),
        min_size=1,
        max_size=25,
    ),
    st.integers(1, 8),
    st.integers(1, 4),
)
def test_records_reach_the_workers_whole(tmp_path_factory, records, batch_size, workers):
    schema = flat_schema(
        ["id", "ints", "texts"], [[], [None], [None]], [tf.int32, tf.int64, tf.string]
    )
    numbered = [(number, *record) for number, record in enumerate(records)]
    parts = enumerate((numbered[:3], [], numbered[3:]))
    segments = [list(encode_segment(schema, (key,), part, False)) for key, part in parts]
    sampler = BatchSampler(len(records), batch_size, workers, seed=5)
    folders = [tmp_path_factory.mktemp("shard") for _ in range(workers)]
    sharder = Sharder("split", schema, sampler, layout_of([each[-1] for each in segments]))
    for rank, chunk in sharder.shard(item for each in reversed(segments) for item in each):
        shard_files.append(folders[rank], chunk.split, chunk.indices, chunk.block)

    seen = []
    for rank, folder in enumerate(folders):
        shard = shard_files.Shard(folder, "split", schema.specs, sampler, rank)
        for _, rows in shard.epoch(1):
            ids, ints, texts = (column.batch(rows) for column in shard.columns)
            assert ints.shape[1] == max((len(records[number][0]) for number in ids), default=0)
            for number, own_ints, own_texts in zip(ids, ints.tolist(), texts.tolist(), strict=True):
                wanted_ints, wanted_texts = records[number]
                assert own_ints == wanted_ints + [0] * (len(own_ints) - len(wanted_ints))
                padding = [b""] * (len(own_texts) - len(wanted_texts))
                assert own_texts == [text.encode() for text in wanted_texts] + padding
            seen += ids.tolist()
    assert sorted(seen) == list(range(len(records)))


@pytest.mark.parametrize("again", [[[1], [2]], [[1], [2], [3], [4]], [[1], [3], [2]]])
def test_a_partition_that_changed_is_flagged_to_every_worker(again):
    schema = one_input([], tf.int32)
    *_, stats = encode_segment(schema, (0,), [[1], [2], [3]], False)
    sharder = Sharder("split", schema, BatchSampler(3, 2, 2, seed=0), layout_of([stats]))
    sharded = sharder.shard(encode_segment(schema, (0,), again, False))
    assert [rank for rank, chunk in sharded if chunk.block is None] == [0, 1]


@pytest.mark.parametrize(("arrived", "is_stale"), [(2, False), (1, True)])
def test_a_segment_that_has_gone_is_flagged(arrived, is_stale):
    schema, sampler = one_input([], tf.int32), BatchSampler(5, 2, 1, seed=0)
    parts = enumerate([[[1], [2]], [[3], [4], [5]]])
    segments = [list(encode_segment(schema, (key,), part, False)) for key, part in parts]
    sharder = Sharder("split", schema, sampler, layout_of([each[-1] for each in segments]))
    sharded = sharder.shard(item for each in segments[:arrived] for item in each)
    chunks = require_complete({"split": sampler}, 0, sharded)
    assert any(chunk.block is None for _, chunk in chunks) == is_stale
