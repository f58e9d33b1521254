"""What a shard reads from disk, and what of it stays in memory."""

import os

import numpy as np
import psutil
import pytest

from tfspark.data import shard_files
from tfspark.data.blocks import Block, to_blocks
from tfspark.data.column import to_arrow
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import STRING, FieldSpec, Schema

WIDE = FieldSpec("x", (256,), "float32")
RECORDS = 1 << 16  # of 1 kB


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shard")
    values = np.repeat(np.arange(RECORDS, dtype=np.float32), 256)
    block = Block.of([WIDE], [to_arrow(WIDE, RECORDS, values)])
    shard_files.append(folder, "split", np.arange(RECORDS), block)
    return folder


@pytest.mark.parametrize("resident", [0, 1 << 20], ids=["read", "mapped"])
@pytest.mark.parametrize("rows", [[], [4], [0, 1, 2, 3, 4], [3, 0, 1, 1, 4]])
@pytest.mark.parametrize("key", [b"", bytes(range(32))], ids=["clear", "encrypted"])
def test_every_kind_of_input_is_read_back(tmp_path, monkeypatch, resident, rows, key):
    monkeypatch.setattr(shard_files, "_RESIDENT_BYTES", resident)
    monkeypatch.setattr(shard_files, "_READ_BYTES", 64)
    specs = [
        FieldSpec("words", (None,), STRING),
        FieldSpec("flag", (), "bool"),
        FieldSpec("grid", (2, 2), "float64"),
        FieldSpec("boxes", (None, 2), "int16"),
        FieldSpec("none", (0,), "float32"),
        FieldSpec("pair", (2,), STRING),
    ]
    records = [
        [[b"w" * n] * (n % 3), n > 2, [[n, 0.1], [2, 3]], [[n, -n]] * n, [], [b"", b"%d\0" % n]]
        for n in range(5)
    ]
    for start, end in ((0, 2), (2, 5)):
        (block,) = to_blocks(Schema(specs), records[start:end])
        shard_files.append(tmp_path, "split", np.arange(start, end), block, key)
    shard = shard_files.Shard(tmp_path, "split", specs, BatchSampler(5, 2, 1, seed=0), 0, key)
    on_disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"wwww" in on_disk, np.float64(0.1).tobytes() in on_disk) == (not key, not key)
    for number, column in enumerate(shard.columns):
        found = [np.asarray(each).tolist() for each in column.records(np.array(rows, np.int64))]
        assert found == [records[row][number] for row in rows]


def test_an_epoch_over_a_large_shard_leaves_none_of_it_resident(large, monkeypatch):
    monkeypatch.setattr(shard_files, "_RESIDENT_BYTES", 1 << 20)
    shard = shard_files.Shard(large, "split", [WIDE], BatchSampler(RECORDS, 512, 1, seed=0), 0)
    for _, rows in shard.epoch(0):
        np.testing.assert_array_equal(shard.columns[0].batch(rows)[:, -1], rows)
    maps = psutil.Process().memory_maps()
    assert sum(each.rss for each in maps if each.path.startswith(str(large))) < 1 << 20


@pytest.mark.parametrize("resident", [0, 1 << 30], ids=["read", "mapped"])
def test_a_cold_shuffled_batch_reads_little_more_than_its_records(large, monkeypatch, resident):
    monkeypatch.setattr(shard_files, "_RESIDENT_BYTES", resident)
    with open(large / "split.table.values", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    shard = shard_files.Shard(large, "split", [WIDE], BatchSampler(RECORDS, 32, 1, seed=0), 0)
    _, rows = next(shard.epoch(0))
    before = psutil.Process().io_counters().read_bytes
    shard.columns[0].batch(rows)
    read = psutil.Process().io_counters().read_bytes - before
    if not read:
        pytest.skip("this file system does not count the bytes that it reads")
    assert read <= 32 * 4 * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("resident", [0, 1 << 20])
@pytest.mark.parametrize("key", [b"", bytes(32)])
def test_inputs_of_strings_share_a_file(tmp_path, monkeypatch, resident, key):
    monkeypatch.setattr(shard_files, "_RESIDENT_BYTES", resident)
    shapes = {"one": (), "pair": (2,), "empty": (), "grid": (2, 1)}
    schema = Schema([FieldSpec(name, shape, "string") for name, shape in shapes.items()])
    records = [[b"a" * n, [b"\0", b"%d" % n], b"", [[b"x" * (n % 3)], [b"\xff"]]] for n in range(9)]
    for start in (0, 4):
        (block,) = to_blocks(schema, records[start : 4 + 5 * bool(start)])
        shard_files.append(tmp_path, "split", start + np.arange(block.rows), block, key)
    shard = shard_files.Shard(tmp_path, "split", schema.specs, BatchSampler(9, 2, 1), 0, key)
    for rows in ([8, 0, 3, 4, 4], [], [0]):
        for number, column in enumerate(shard.columns):
            assert column.batch(np.array(rows, int)).tolist() == [records[n][number] for n in rows]
