"""Lets a scoring task read a wide table's input columns from the Parquet files themselves.

Spark turns a file's columns into rows and those into Arrow's columns, which takes as long as a
click model does. So where it can, it passes only each row's file and number.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from tfspark.spark.sources.dataframe_columns import ResolvedColumn, needs_sparks_reader, quote
from tfspark.spark.sources.parquet_row_groups import open_file

_LEAST_COLUMNS = 8  # a file's name costs as much as a few numbers
_MOST_FILES = 256  # since the driver opens each
_BATCH_ROWS = 8192
_NUMBERS = T.BooleanType | T.IntegralType | T.FloatType | T.DoubleType
_MOST_VALUE_BYTES = 256  # in the mean; only Spark bounds the bytes of a batch of longer texts


def row_addresses() -> list[Column]:
    return [F.col("_metadata.file_path"), F.col("_metadata.row_index")]


def names_in_files(frame: DataFrame, found: Sequence[ResolvedColumn]) -> list[str] | None:
    """The columns' names, if they are numbers or words that lie unchanged in mounted files."""
    by_quoted = {quote(name): name for name in frame.columns}
    names = [by_quoted.get(each.quoted, ".") for each in found]
    if (
        len(found) < _LEAST_COLUMNS
        or not all(isinstance(each.kind, _NUMBERS) or each.kind == T.StringType() for each in found)
        or any("." in name for name in names)
        or needs_sparks_reader(frame.sparkSession)
        or not _are_scanned_from_parquet(frame, names)
    ):
        return None
    types = dict(zip(names, (to_arrow_type(each.kind) for each in found), strict=True))
    files = frame.inputFiles()
    is_plain = len(files) <= _MOST_FILES and all(_has_columns(url, types) for url in files)
    return names if is_plain else None


def read_rows(names: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Turn batches of ``row_addresses`` into batches of those rows' columns."""
    reader = None
    for urls, numbers in (batch.columns for batch in batches if len(batch)):
        rows, pieces = numbers.to_numpy(), list[pa.RecordBatch]()
        is_new = pc.not_equal(urls[1:], urls[:-1]).to_numpy(False) | (np.diff(rows) <= 0)
        for start, end in pairwise([0, *(1 + np.flatnonzero(is_new)).tolist(), len(rows)]):
            if reader is None or reader.url != urls[start].as_py():
                reader = _FileReader(urls[start].as_py(), list(dict.fromkeys(names)))
            pieces += reader.take(rows[start:end])
        # Files may differ in their metadata, or in whether a column can hold nulls.
        columns = (pa.concat_arrays([piece.column(name) for piece in pieces]) for name in names)
        yield pa.record_batch(list(columns), list(names))


class _FileReader:
    """Reads on from the last row that it gave, since Spark scans a file in order."""

    def __init__(self, url: str, names: list[str]) -> None:
        self.url, self._file, self._names = url, _open(url), names
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._firsts = np.cumsum([0, *(each.num_rows for each in groups)])
        self._start = self._end = self._group_end = 0  # of the latest batch, and of its row group

    def take(self, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        """``rows`` ascend."""
        while len(rows):
            if not self._start <= rows[0] < self._group_end:
                group = int(np.searchsorted(self._firsts, rows[0], "right")) - 1
                self._end, self._group_end = self._firsts[group : group + 2]
                self._batches = self._file.iter_batches(_BATCH_ROWS, [group], self._names, False)
            while self._end <= rows[0]:
                self._batch = next(self._batches)
                self._start, self._end = self._end, self._end + len(self._batch)
            own, rows = np.split(rows, [np.searchsorted(rows, self._end)])
            own = own - self._start
            is_dense = own[-1] - own[0] == len(own) - 1
            yield self._batch.slice(own[0], len(own)) if is_dense else self._batch.take(own)


def _are_scanned_from_parquet(frame: Any, names: Sequence[str]) -> bool:
    """Whether a DataFrame's columns come from Parquet files through projections and filters alone.

    Reads its plan through ``_jdf``. Under Spark Connect there is none to read.
    """
    if "_jdf" not in vars(frame):
        return False

    def kind(java: Any) -> str:
        return java.getClass().getSimpleName()

    def items(sequence: Any) -> list[str]:
        return sequence.mkString("\0").split("\0")

    plan = frame._jdf.queryExecution().withCachedData()
    # An attribute prints as its name and its id, and a changed column has a new id.
    wanted = {each for each in items(plan.output()) if each.rpartition("#")[0] in names}
    while kind(plan) in ("Filter", "Project"):
        plan = plan.child()
    if kind(plan) != "LogicalRelation" or plan.isStreaming() or plan.catalogTable().isDefined():
        return False
    if kind(files := plan.relation()) != "HadoopFsRelation":
        return False
    folders = {name.lower() for name in files.partitionSchema().fieldNames()}
    columns = {name.lower() for name in (*files.schema().fieldNames(), *frame.columns)}
    return (
        kind(files.fileFormat()) == "ParquetFileFormat"  # Delta's subclass changes what is read
        and len(wanted) == len(set(names))
        and wanted <= set(items(plan.output()))
        and not folders & set(map(str.lower, names))
        and "_metadata" not in columns
        and not any(word in files.options().toString().lower() for word in ("ignore", "fieldid"))
    )


def _open(url: str) -> pq.ParquetFile:
    return open_file(unquote(urlsplit(url).path))


def _has_columns(url: str, types: dict[str, pa.DataType]) -> bool:
    """Whether Arrow reads these columns as Spark does. If it cannot tell, Spark reads them."""
    if urlsplit(url)[:2] != ("file", ""):
        return False
    try:
        with _open(url) as file:
            if not {(each.name, each.type) for each in file.schema_arrow} >= set(types.items()):
                return False
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (each.column(n) for each in groups for n in range(each.num_columns))
            if any(each.path_in_schema in types and _has_long_values(each) for each in chunks):
                return False
            # This fails for a column that is encrypted, or has a codec that Arrow lacks.
            next(file.iter_batches(1, None, list(types), False), None)
    except (OSError, pa.ArrowException):
        return False
    return True


def _has_long_values(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.total_uncompressed_size > _MOST_VALUE_BYTES * max(chunk.num_values, _BATCH_ROWS)
