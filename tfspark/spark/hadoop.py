"""Spark's own file systems, with Spark's credentials, behind fsspec's interface.

PySpark has no public way to them, so this uses its private handles on the driver's JVM. That JVM
is on this machine, and streams each file to or from the local disk.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.spark.core import Py4JJavaError, SparkContext

_BUFFER_BYTES = 1 << 20
_READ_ONLY = ("http", "https")  # Hadoop can neither list nor measure these
_OBJECT_STORES = ("s3", "s3a", "s3n", "gs")  # where a file appears only once it is closed


def open_url(url: str) -> tuple[HadoopFileSystem, str] | None:
    """The URL's file system and its path there, or None if no Spark here knows the scheme."""
    scheme, _, rest = url.partition("://")
    if scheme in _READ_ONLY or (conf := configuration()) is None:
        return None
    jvm: Any = SparkContext._jvm
    try:
        jvm.org.apache.hadoop.fs.FileSystem.getFileSystemClass(scheme, conf)
    except Py4JJavaError:  # also where Hadoop names a class whose jar Spark lacks
        return None
    authority, _, path = rest.partition("/")
    return HadoopFileSystem(jvm, conf, scheme, authority), f"/{path}"


def configuration() -> Any:
    """The session's Hadoop settings; before or after a session, those that the JVM started with."""
    if is_remote() or not (SparkContext._gateway or "PYSPARK_GATEWAY_PORT" in os.environ):
        return None
    if SparkContext._active_spark_context is not None:
        return SparkSession.builder.getOrCreate()._jsparkSession.sessionState().newHadoopConf()
    SparkContext._ensure_initialized()  # connects to the JVM of spark-submit, and starts nothing
    spark = SparkContext._jvm.org.apache.spark  # type: ignore[union-attr]
    return spark.deploy.SparkHadoopUtil.get().newConfiguration(spark.SparkConf())


class HadoopFileSystem(AbstractFileSystem):
    """The calls that ``storage.Location`` makes, on one Hadoop ``FileSystem``."""

    cachable = False  # Hadoop has a cache of its own
    marks_folders = True  # in an object store, a folder outlasts its last file

    def __init__(self, jvm: Any, conf: Any, scheme: str, authority: str) -> None:
        super().__init__()
        self._streams, self._root = jvm.java.io, (scheme, authority or None)
        self._new_path = jvm.org.apache.hadoop.fs.Path
        self._copy_bytes = jvm.org.apache.hadoop.io.IOUtils.copyBytes
        with _as_os_error():
            self._system = self._path("/").getFileSystem(conf)
        self.protocol = "s3" if scheme in _OBJECT_STORES else "hadoop"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with _as_os_error():
            return _entry(path, self._system.getFileStatus(self._path(path)))

    def ls(self, path: str, detail: bool = False, **_: Any) -> list[Any]:
        if (own := self.info(path))["type"] == "file":
            return [own if detail else path]
        with _as_os_error():
            found = self._system.listStatus(self._path(path))
            names = [posixpath.join(path, status.getPath().getName()) for status in found]
            return list(map(_entry, names, found)) if detail else names

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        with _as_os_error():
            if not self._system.mkdirs(self._path(path)):
                raise OSError("the file system did not make the folder")

    def rm_file(self, path: str) -> None:
        """Removes a file, or a folder that is empty."""
        with _as_os_error():
            self._system.delete(self._path(path), False)

    def mv(self, source: str, target: str, **_: Any) -> None:
        with _as_os_error():
            if not self._system.rename(self._path(source), self._path(target)):
                raise OSError("the file system did not rename it")

    def put_file(self, local: str, path: str, **_: Any) -> None:
        with _as_os_error(), contextlib.closing(self._streams.FileInputStream(local)) as source:
            self._copy_bytes(source, self._system.create(self._path(path)), _BUFFER_BYTES, True)

    def get_file(self, path: str, local: str, **_: Any) -> None:
        with _as_os_error(), contextlib.closing(self._system.open(self._path(path))) as source:
            self._copy_bytes(source, self._streams.FileOutputStream(local), _BUFFER_BYTES, True)

    def pipe_file(self, path: str, content: bytes, **_: Any) -> None:
        with _scratch_file() as local:
            local.write_bytes(content)
            self.put_file(str(local), path)

    def cat_file(self, path: str, start: int | None = None, **_: Any) -> bytes:
        with _scratch_file() as local:
            self.get_file(path, str(local))
            return local.read_bytes()[start:]

    def cp_file(self, source: str, target: str, **_: Any) -> None:
        with _scratch_file() as local:
            self.get_file(source, str(local))
            self.put_file(str(local), target)

    def _open(self, path: str, **_: Any) -> IO[bytes]:
        """Opens a local copy for reading, which lasts until it is closed."""
        with _scratch_file() as local:
            self.get_file(path, str(local))
            return local.open("rb")

    def _path(self, path: str) -> Any:
        return self._new_path(*self._root, path or "/")


def _entry(name: str, status: Any) -> dict[str, Any]:
    kind = "directory" if status.isDirectory() else "file"
    return {"name": name, "type": kind, "size": status.getLen()}


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tfspark-") as folder:
        yield Path(folder, "file")


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Py4JJavaError as error:
        name = error.java_exception.getClass().getSimpleName()
        kind = FileNotFoundError if name == "FileNotFoundException" else OSError
        raise kind(f"{name}: {error.java_exception.getMessage()}") from None
