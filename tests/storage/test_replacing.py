"""A second save replaces the first, and neither is lost if it fails."""

import os
from pathlib import Path

import fsspec
import pytest
import tensorflow as tf
from fsspec.implementations.local import LocalFileSystem

from tests.storage.models import KINDS, save_checkpoint
from tests.storage.webhdfs import serving
from tfspark import TFDataset
from tfspark.storage import locate

NAMES = ["m.data", "m.index"]


@pytest.fixture
def hdfs(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path) as server:
        yield server


def write(url, names, text):
    with locate(url).writing() as path:
        for name in names:
            Path(path).with_name(name).write_text(text)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "export"])
def test_a_second_save_to_webhdfs_is_what_loads(hdfs, tmp_path, kind):
    save, load = KINDS[kind]
    for number in (2, 3):
        save(f"{hdfs.url}/a/{kind}", number)
    assert load(tmp_path / "a" / kind) == load(f"{hdfs.url}/a/{kind}") == 3
    assert list(tmp_path.rglob(".*")) == []


@pytest.mark.parametrize("names", [NAMES[:1], NAMES])
@pytest.mark.parametrize("lasts", [1, 100], ids=["one rename", "all later renames"])
def test_no_failed_rename_loses_or_mixes_the_two_models(hdfs, tmp_path, names, lasts):
    for first in range(1, 6):
        folder, hdfs.failing = tmp_path / str(first), ()
        write(f"{hdfs.url}/{first}/m", names, "old")
        hdfs.renames, hdfs.failing = 0, range(first, first + lasts)
        try:
            write(f"{hdfs.url}/{first}/m", names, "new")
            error = ""
        except OSError as failure:
            error = str(failure)
        files = {path: path.read_text() for path in folder.rglob("m.*")}
        placed = {path.name: text for path, text in files.items() if path.parent == folder}
        if not error:
            assert placed == dict.fromkeys(names, "new") and len(files) == len(names)
            continue
        assert sorted(files.values()) == ["new"] * len(names) + ["old"] * len(names)
        assert all(path.parent.name in error for path in files)
        if lasts == 1 or names[-1] in placed:
            assert placed == dict.fromkeys(names, "old")


def test_a_file_is_not_moved_into_a_folder_of_its_name(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    with pytest.raises(IsADirectoryError, match="checkpoint is a folder"):
        locate(tmp_path / "checkpoint").write_bytes(b"new")


def test_a_local_file_is_kept_until_the_new_one_is_whole(tmp_path):
    (model := tmp_path / "v1").write_text("old")
    model.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(model)
    with pytest.raises(KeyboardInterrupt), locate(link).replacing() as path:
        Path(path).write_text("ne")
        raise KeyboardInterrupt
    assert model.read_text() == "old"
    with locate(link).replacing() as path:
        Path(path).write_text("new")
    assert (model.read_text(), model.stat().st_mode & 0o777) == ("new", 0o640)
    assert link.is_symlink() and sorted(os.listdir(tmp_path)) == ["latest", "v1"]


class Remembering(fsspec.AbstractFileSystem):
    """The local disk, with its listings in fsspec's cache, and no ``invalidate_cache``."""

    root_marker, disk = "/", LocalFileSystem(auto_mkdir=True)
    protocol = "remembering"

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            self.dircache[path] = self.disk.ls(path, detail=True)
        return [entry if detail else entry["name"] for entry in self.dircache[path]]

    def _open(self, path, mode="rb", **_):
        return self.disk.open(path, mode)


def test_what_another_program_wrote_is_seen(sc, tmp_path):
    fsspec.register_implementation("remembering", Remembering, clobber=True)
    (tmp_path / "records").mkdir()
    for number in (1, 2):
        save_checkpoint(tmp_path / "run", number)
        assert KINDS["checkpoints"][1](f"remembering://{tmp_path}/run") == number
        with tf.io.TFRecordWriter(f"{tmp_path}/records/{number}") as writer:
            writer.write(b"record")
        for path in ("records", "records/*"):
            dataset = TFDataset.from_tfrecord_file(sc, f"remembering://{tmp_path}/{path}")
            assert len(dataset) == number
