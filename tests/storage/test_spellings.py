"""Every reader and writer takes the same spellings of a path, and refuses the same."""

import importlib.util
import os
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
import tf_keras
from fsspec.implementations.arrow import ArrowFSWrapper

from tests.harness import assert_short
from tests.storage.models import KINDS, keras_model, load_weights
from tfspark import check_writable


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_saved_to_a_file_url_loads_from_a_path(tmp_path, kind):
    save, load = KINDS[kind]
    save(f"file:{tmp_path}/a/{kind}", 3)
    save(Path("b", kind), 4)
    assert sorted(os.listdir()) == ["a", "b"]
    assert [load(Path("a", kind)), load(f"file://{tmp_path}/b/{kind}")] == [3, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_a_url_with_one_slash_is_refused(kind):
    save, load = KINDS[kind]
    with pytest.raises(ValueError, match=f"hdfs:///x/{kind}"):
        save(f"hdfs:/x/{kind}", 1)
    with pytest.raises(ValueError, match=f"write s3://bucket/{kind} "):
        load(Path(f"s3://bucket/{kind}"))
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("path", "words"),
    [
        *((path, "is not a URL") for path in ("new:/x/y", "S3:/x/y", " gs:/x/y")),
        *((path, "write s3://x/y ") for path in ("s3:x/y", "s3//x/y", "s3;//x/y", "./s3:/x/y")),
        *((path, "write file:///PATH") for path in ("file://tmp/x", "file:x/y")),
        ("s4://x/y", "the scheme 's4' is unknown"),
        ("simplecache::s4://x/y", "the scheme 's4' is unknown"),
        ("logs/s3://x/y", "the scheme 'logs/s3' is unknown"),
        ("://x/y", "the scheme '' is unknown"),
        ("s4://me:secret@x/y", r"me:\*\*\*@x"),
        *((path, "mount it and pass a local path") for path in ("dbfs:///x/y", "dbfs:/x/y")),
    ],
)
def test_a_mistyped_url_makes_no_folder(path, words):
    with pytest.raises(ValueError, match=words) as error:
        check_writable(path)
    assert_short(error, lines=1)
    assert os.listdir() == []


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("abfss", "adlfs")])
def test_a_missing_package_is_named(scheme, package):
    assert importlib.util.find_spec(package) is None
    with pytest.raises(ValueError, match=f"install {package}"):
        check_writable(f"{scheme}://x/y")


@pytest.mark.parametrize("name", ["12:30", "run:1", "sweep::1", "data:v1", "s3", "a%20b"])
@pytest.mark.parametrize("start", ["", "~/", "file://./", "file://localhost{}/"])
def test_a_local_name_may_have_a_colon(tmp_path, start, name):
    assert check_writable(f"{start.format(tmp_path)}{name}/x") == f"{tmp_path}/{name}/x"
    assert (os.listdir(), os.listdir(name)) == ([name], [])


@pytest.mark.parametrize("start", ["", "memory://"])
def test_a_prefix_that_ends_in_a_slash_is_inside_the_folder(start):
    keras_model(3, tf_keras).save_weights(f"{start}model/")
    assert fsspec.open(f"{start}model/.index").open().read()
    assert load_weights(f"{start}model/", tf_keras) == 3


class Disk(ArrowFSWrapper):
    """The local disk, through the class that fsspec uses for HDFS."""

    def __init__(self):
        super().__init__(pyarrow.fs.LocalFileSystem())


class DiskWithoutRmFile(Disk):
    """As fsspec's DBFS, it removes files and folders only through ``rm``."""

    rm_file, rmdir = fsspec.AbstractFileSystem.rm_file, fsspec.AbstractFileSystem.rmdir

    def rm(self, path):
        os.rmdir(path) if os.path.isdir(path) else os.remove(path)


@pytest.mark.parametrize("system", [Disk, DiskWithoutRmFile])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_system_that_has_folders(tmp_path, kind, system):
    fsspec.register_implementation("disk", system, clobber=True)
    save, load = KINDS[kind]
    for number in (2, 3) if kind != "export" else (3,):
        save(f"disk://{tmp_path}/a/{kind}", number)
    assert load(f"a/{kind}") == load(f"disk://{tmp_path}/a/{kind}") == 3
    assert list(tmp_path.rglob(".*")) == []
