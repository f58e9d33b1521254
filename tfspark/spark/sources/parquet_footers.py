"""Finds Parquet files and reads their footers: through the JVM, or by Spark Connect's queries."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyspark.errors import PySparkException
from pyspark.sql import DataFrameReader, SparkSession
from pyspark.sql.types import StructType

from tfspark.data.limits import MOST_RECORD_BYTES
from tfspark.errors import DataError
from tfspark.spark import backends, jobs
from tfspark.spark.core import Py4JJavaError
from tfspark.spark.sources.dataframe_columns import name_folding
from tfspark.spark.sources.listing import is_bookkeeping
from tfspark.spark.sources.parquet_schemas import FileSchema, read_footer, schema_in
from tfspark.storage import locate

_SPARK_SCHEMA = "org.apache.spark.sql.parquet.row.metadata"  # a key in the footer
_NOT_PARQUET = "is not Parquet, or is cut short"
_EMPTY = "has 0 bytes, as after a write or a copy that failed"
_NEWER_TYPE = "has a column of a type that only a newer Spark can open, such as float16"
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
# Each column costs calls to the JVM, so only row groups that may have large rows are measured.
_LARGE_ROW, _FEW_ROWS = 1 << 16, 16


def escaped(path: str) -> str:
    """Returns the pattern that matches only ``path``."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)


def input_files(session: SparkSession, pattern: str, **options: str) -> list[str]:
    """Spark lists them, since it knows which files a streaming query has committed."""
    reader = _without_columns(session).options(recursiveFileLookup=True, **options)
    return sorted(map(unquote, reader.parquet(pattern).inputFiles()))


def _without_columns(session: SparkSession) -> DataFrameReader:
    return session.read.schema("tfspark_unused int")


class ColumnSize(NamedTuple):
    """Bytes of one column in one row group, once they are decoded."""

    mean_row: int
    largest_page: int


@dataclass(frozen=True)
class Footer:
    path: str
    columns: str = ""  # equal for files that have the same columns
    has_rows: bool = False
    problem: str | None = None
    large_rows: tuple[Mapping[str, ColumnSize], ...] = ()  # by column, for such row groups
    #: The number and the bytes of each that has rows; none if only Spark can read them.
    row_groups: tuple[tuple[int, int], ...] = ()


class HadoopFiles:
    """Uses PySpark's private JVM handles, as no public call gives a file's status or footer."""

    def __init__(self, session: SparkSession) -> None:
        jvm: Any = session._jvm
        self._session = session
        self._state = session._jsparkSession.sessionState()
        self._conf = self._state.newHadoopConf()
        self._may_decrypt = bool(self._conf.get("parquet.crypto.factory.class"))
        self._path = jvm.org.apache.hadoop.fs.Path
        self._parquet = jvm.org.apache.parquet
        self._read_footer = self._parquet.hadoop.ParquetFileReader.readFooter
        self._read_page_header = self._parquet.format.Util.readPageHeader
        self._spark = jvm.org.apache.spark.sql.execution.datasources.parquet

    def exists(self, pattern: str) -> bool:
        try:
            return bool(self.matches(pattern))
        except Py4JJavaError:  # such as a folder above the files that the user may not read
            return False

    def matches(self, pattern: str) -> list[str]:
        path = self._path(pattern)
        found = path.getFileSystem(self._conf).globStatus(path) or ()
        return [status.getPath().toString() for status in found]

    def every_file(self, name: str) -> Iterator[str]:
        """Yields the files at ``name``, also those that Spark hides."""
        path = self._path(name)
        for status in path.getFileSystem(self._conf).listStatus(path):
            if not is_bookkeeping(posixpath.basename(inner := status.getPath().toString())):
                yield from self.every_file(inner) if status.isDirectory() else [inner]

    def summary(self, name: str) -> Footer:
        path = self._path(name)
        try:
            footer = self._read_footer(self._conf, path)
        except Py4JJavaError as error:
            if not path.getFileSystem(self._conf).getFileStatus(path).getLen():
                return Footer(name, problem=_EMPTY)
            cause = error.java_exception.toString().splitlines()[0]
            if "not a Parquet file" in cause:
                return Footer(name, problem=_NOT_PARQUET)
            if "parquet.format.LogicalType" in cause:
                return Footer(name, problem=_NEWER_TYPE)
            return Footer(name, problem=f"cannot be read ({cause:.200})")
        about = footer.getFileMetaData()
        as_spark_wrote = about.getKeyValueMetaData().get(_SPARK_SCHEMA) or ""
        schema = about.getSchema().toString() + as_spark_wrote
        groups = [
            (number, group, rows, group.getTotalByteSize())
            for number, group in enumerate(footer.getBlocks())
            if (rows := group.getRowCount())
        ]
        sizes = tuple(
            {c.getPath().toDotString(): self._size(path, c, rows) for c in group.getColumns()}
            for _, group, rows, size in groups
            if size > rows * _LARGE_ROW or (rows < _FEW_ROWS and "repeated" in schema)
        )
        row_groups = tuple((number, size) for number, _, _, size in groups)
        return Footer(
            name, schema, bool(groups), None, sizes, () if self._may_decrypt else row_groups
        )

    def _size(self, path: Any, chunk: Any, rows: int) -> ColumnSize:
        """Equal numbers take next to no room in a file, so their count is used too."""
        stored, page = chunk.getTotalUncompressedSize(), 0
        decoded = chunk.getValueCount() * _WIDTHS.get(chunk.getType().name(), 0)
        if stored > MOST_RECORD_BYTES:
            with contextlib.closing(path.getFileSystem(self._conf).open(path)) as stream:
                place, end = chunk.getStartingPos(), chunk.getStartingPos() + chunk.getTotalSize()
                while place < end:
                    stream.seek(place)
                    header = self._read_page_header(stream)
                    page = max(page, header.getUncompressed_page_size())
                    place = stream.getPos() + header.getCompressed_page_size()
        return ColumnSize(max(stored, decoded) // rows, page)

    def schema(self, name: str) -> FileSchema:
        """Converts the footer on the driver, since a job that failed would log a Java trace."""
        path = self._path(name)
        footer = self._parquet.hadoop.Footer(path, self._read_footer(self._conf, path))
        converter = self._spark.ParquetToSparkSchemaConverter(self._state.conf())
        try:
            found = self._spark.ParquetFileFormat.readSchemaFromFooter(footer, converter)
            struct = StructType.fromJson(json.loads(found.json()))
            self._session.read.schema(struct).parquet(escaped(name))  # Spark checks it further
            return FileSchema(struct)
        except (PySparkException, ImportError):  # the latter for a user-defined type
            return schema_in(read_footer(partial(self._tail, name)), name_folding(self._session))

    def _tail(self, name: str, size: int) -> bytes:
        path = self._path(name)
        system = path.getFileSystem(self._conf)
        with contextlib.closing(system.open(path)) as stream:
            stream.seek(system.getFileStatus(path).getLen() - size)
            return bytes(stream.readAllBytes())


class QueriedFiles:
    """Answers as ``HadoopFiles`` does, with two small Spark jobs for each file."""

    def __init__(self, session: SparkSession) -> None:
        self._session = session
        self._schemas: dict[str, FileSchema] = {}

    def exists(self, pattern: str) -> bool:
        try:
            input_files(self._session, pattern)
        except PySparkException:
            return False
        return True

    def matches(self, pattern: str) -> list[str]:
        """Finds them in the paths of the files, since only the server knows its working folder."""
        path = posixpath.normpath(re.sub(r"^\w+:(//[^/]*)?", "", pattern) or "/")
        path = re.sub(r"\\(.)|\{[^}]*\}", lambda each: f"[{each[1]}]" if each[1] else "*", path)
        wanted = [part.replace("[^", "[!") for part in path.split("/") if part.strip(".")]
        files = [file.split("/") for file in self._listed(pattern)]
        ends = range(3 + len(wanted), min(map(len, files), default=0) + 1)  # after scheme://host/
        for end in ends if path.startswith("/") else reversed(ends):
            if all(all(map(fnmatchcase, file[end - len(wanted) : end], wanted)) for file in files):
                return sorted({"/".join(file[:end]) for file in files})
        return list(map("/".join, files))

    def every_file(self, name: str) -> list[str]:
        return self._listed(escaped(name))

    def _listed(self, pattern: str) -> list[str]:
        """A server older than 4.3 ignores the option, and hides the names that start with _."""
        return input_files(self._session, pattern, ignoredPathSegmentRegex=r"^\.")

    def summary(self, name: str) -> Footer:
        try:
            reader = _without_columns(self._session).option("ignoreCorruptFiles", False)
            has_rows = not reader.parquet(escaped(name)).isEmpty()
        except PySparkException as error:
            if "not a Parquet file" in str(error):
                return Footer(name, problem=_NOT_PARQUET)
            return Footer(name, problem=f"cannot be read ({str(error).splitlines()[0]:.200})")
        try:
            schema = FileSchema(self._session.read.parquet(escaped(name)).schema)
        except (PySparkException, ImportError) as error:
            if "UNABLE_TO_INFER_SCHEMA" in str(error):  # Spark passes over an empty file
                return Footer(name, problem=_EMPTY)
            schema = schema_in(self._footer(name, error), name_folding(self._session))
        self._schemas[name] = schema
        return Footer(name, f"{schema.readable.json()}{schema.unreadable}{schema.halves}", has_rows)

    def schema(self, name: str) -> FileSchema:
        return self._schemas[name]

    def _footer(self, name: str, rejection: Exception) -> bytes:
        """No query gives the schema of a file that Spark rejects, so an executor opens it."""
        task = backends.of(self._session).range(1).mapPartitions(partial(_footer_in_task, name))
        (footer,) = jobs.collect(task, f"reading the footer of {name}")
        if isinstance(footer, str):
            raise DataError(
                f"Spark rejects the file {name!r} ({str(rejection).splitlines()[0]:.150}), and "
                f"the executors cannot open it to find its other columns ({footer:.150}); pass "
                "spark.read.schema(...).parquet(path) to from_dataframe"
            )
        return footer


def _footer_in_task(name: str, _: Iterable[int]) -> list[bytes | str]:
    try:
        return [read_footer(locate(name).read_tail)]
    except (OSError, ValueError) as error:
        return [str(error)]
