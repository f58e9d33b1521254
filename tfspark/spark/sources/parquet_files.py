"""Lists Parquet files with their schemas, through Spark's own file systems and credentials."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress

from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.errors import DataError
from tfspark.log import warn
from tfspark.spark.sources.dataframe_columns import is_set
from tfspark.spark.sources.listing import hidden_part, is_bookkeeping, refuse_hidden
from tfspark.spark.sources.parquet_footers import (
    Footer,
    HadoopFiles,
    QueriedFiles,
    escaped,
    input_files,
)
from tfspark.spark.sources.parquet_schemas import FileSchema

_THREADS = 16  # an object store takes long to answer
_STREAM_LOG = "_spark_metadata"
# What the folder of a table holds, whose log says which of its files and rows count.
_TABLE_LOGS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/{v[0-9],[0-9]}*.metadata.json*": "Iceberg",
}


@dataclass(frozen=True, kw_only=True)
class ParquetFile(Footer):
    root: str  # the folder or file that the user named, or that a pattern matched
    schema: FileSchema


def list_files(session: SparkSession, paths: Sequence[str]) -> list[ParquetFile]:
    """Returns the files at ``paths`` and in all their subfolders, sorted by path."""
    storage = QueriedFiles(session) if is_remote() else HadoopFiles(session)
    with ThreadPoolExecutor(_THREADS) as pool:
        lister = _Lister(session, storage, pool)
        found = list(map(lister.roots_by_file, paths))
        roots = {file: root for each in found for file, root in each.items()}
        refuse_hidden(lister.hidden - roots.keys())
        if bare := [path for path, each in zip(paths, found, strict=True) if not each]:
            raise DataError(
                f"there are no Parquet files at {', '.join(bare):.200}; check the path, or leave "
                "it out"
            )
        footers = list(pool.map(storage.summary, sorted(roots)))

    damaged = [footer for footer in footers if footer.problem is not None]
    if damaged:
        first = f"the file {damaged[0].path!r} {damaged[0].problem}"
        if not is_set(session, "files.ignoreCorruptFiles") or len(damaged) == len(footers):
            raise DataError(
                f"{first}; write it again, move it away, or choose the others with a pattern "
                "such as 'folder/part-*.parquet'"
            )
        more = f", and so are {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warn(f"{first}; it is left out{more}, as spark.sql.files.ignoreCorruptFiles asks")
    sound = [footer for footer in footers if footer.problem is None]
    samples = {footer.columns: footer.path for footer in sound}
    schemas = {key: storage.schema(path) for key, path in samples.items()}
    return [
        ParquetFile(**vars(each), root=roots[each.path], schema=schemas[each.columns])
        for each in sound
    ]


class _Lister:
    def __init__(
        self, session: SparkSession, storage: HadoopFiles | QueriedFiles, pool: ThreadPoolExecutor
    ) -> None:
        self._session, self._storage, self._pool = session, storage, pool
        self._logs: dict[str, list[str]] = {}  # by folder
        self.hidden: set[str] = set()  # Parquet files that Spark passes over

    def roots_by_file(self, path: str) -> dict[str, str]:
        """Returns the files at a path, each with the folder or file that the path matched."""
        pattern = escaped(path) if self._storage.exists(escaped(path)) else path
        listed = {_spelled(file) for file in input_files(self._session, pattern)}
        matches = set(map(_spelled, self._storage.matches(pattern)))
        drafts = _matched_drafts(path, matches) if pattern == path else set()
        folders = matches - drafts - listed
        files = {}
        for file in listed.union(*self._pool.map(self._every_file, folders)):
            root = next((each for each in _ancestors(file) if each in matches), file)
            if root not in drafts and not any(map(is_bookkeeping, file[len(root) :].split("/"))):
                files[file] = root
        unfinished = self._outside_logs(files, folders)
        visible = {file for file in listed if not file.rpartition("/")[2].startswith("_")}
        self.hidden.update(filter(self._is_parquet, files.keys() - visible - unfinished))
        return {file: files[file] for file in (visible & files.keys()) - unfinished}

    def _every_file(self, root: str) -> list[str]:
        return list(map(_spelled, self._storage.every_file(root)))

    def _is_parquet(self, file: str) -> bool:
        is_named_so = re.search(r"\.(parq|pq\b)[^/]*$", file, re.IGNORECASE)
        return bool(is_named_so) or self._storage.summary(file).problem is None

    def _outside_logs(self, files: Iterable[str], roots: Iterable[str]) -> set[str]:
        """Refuses a table's files. Returns those that a streaming query did not commit."""
        starts = {*roots, *(file.rpartition("/")[0] for file in files)}
        if not is_remote():  # a link may lead into a table
            local = [start.removeprefix("file:") for start in starts if start.startswith("file:")]
            starts |= {f"file:{os.path.realpath(path)}" for path in local}
        folders = sorted({folder for start in starts for folder in _ancestors(start)})
        new = [folder for folder in folders if folder not in self._logs]
        self._logs.update(zip(new, self._pool.map(self._logs_in, new), strict=True))
        unfinished: set[str] = set()
        for folder in folders:
            for log in self._logs[folder]:
                if table := _TABLE_LOGS.get(log):
                    raise DataError(
                        f"{folder!r} is a table in {table}'s format, whose files also hold deleted "
                        f"and replaced rows; pass spark.read.format({table.lower()!r}).load(path) "
                        "to TFDataset.from_dataframe"
                    )
                committed = map(_spelled, input_files(self._session, escaped(folder)))
                unfinished |= {f for f in files if f.startswith(f"{folder}/")} - set(committed)
        return unfinished

    def _logs_in(self, folder: str) -> list[str]:
        logs = [*_TABLE_LOGS, _STREAM_LOG]
        patterns = (f"{escaped(folder)}/{log}" for log in logs)
        return list(compress(logs, map(self._storage.exists, patterns)))


def _matched_drafts(pattern: str, matches: Iterable[str]) -> set[str]:
    """A wildcard also matches folders such as _temporary, which Spark would then read."""
    if (wild := re.search(r"[^/]*[*?\[{].*", pattern.rstrip("/"))) is None:
        return set()
    tails = {match: "/".join(match.split("/")[-1 - wild[0].count("/") :]) for match in matches}
    return {each for each in tails if is_bookkeeping(hidden_part(tails[each], pattern) or "")}


def _spelled(path: str) -> str:
    """Spark writes ``file:///x`` where Hadoop writes ``file:/x``."""
    return re.sub(r"^(\w+):///", r"\1:/", path)


def _ancestors(path: str) -> Iterator[str]:
    """Yields the path, and then each folder above it, as far as ``s3://bucket`` or ``file:``."""
    while path and not path.endswith(":/"):
        yield path
        path = path.rpartition("/")[0]
