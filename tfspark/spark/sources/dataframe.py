"""Reads DataFrames and Parquet files, through Arrow."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from functools import partial
from typing import Any

from pyspark import StorageLevel
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.utils import is_remote

from tfspark.data.arrow import arrow_to_blocks
from tfspark.data.limits import require_shallow
from tfspark.data.raw_schema import RawSchema
from tfspark.data.schema import STRING, FieldSpec, Schema, Split, unused_name
from tfspark.data.schema_inference import merge_stats
from tfspark.errors import DataError
from tfspark.spark import backends, jobs
from tfspark.spark.backend import Partitions
from tfspark.spark.cached_split import CachedSplit, Source
from tfspark.spark.core import RDD, Py4JJavaError
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.scoring import parquet_columns
from tfspark.spark.sources import dataframe_columns
from tfspark.spark.sources.base import by_split, path_list, splits_of
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.dataframe_columns import ResolvedColumn
from tfspark.spark.sources.frame_segments import keyed_batches, partition_batches
from tfspark.spark.sources.parquet import ParquetTable, open_parquet
from tfspark.spark.sources.schema_parsing import amended, dtype_name
from tfspark.spark.sources.schema_scan import infer_schema, sample_strings
from tfspark.spark.sources.time_zones import session_zone

_NUMERIC_FRACTION = 0.9  # below 1, since a numeric column may hold a header or an "NA"
_IS_CACHED = "tfspark.is_cached"  # in a column's metadata: tfspark has had Spark cache these rows


class Columns:
    """Checks the arguments that say which columns to use, and what they hold."""

    def __init__(self, features: Any, labels: Any, shapes: Any, types: Any) -> None:
        require_shallow("feature_cols or labels_cols", features, labels)
        self.shapes, self.types = _by_name("shapes", shapes), _by_name("types", types)
        self.wanted: list[tuple[str, str]] = []  # the names of each input's column and of the input
        self._taken: set[str] = set()
        tree = [self._tree("feature_cols", features)]
        if labels is not None and not (isinstance(labels, list) and not labels):
            tree.append(self._tree("labels_cols", labels))
        self.nesting, self.names = Schema(tuple(tree)), [name for name, _ in self.wanted]

    def _tree(self, argument: str, part: Any) -> Any:
        if isinstance(part, str) and part:
            self.wanted.append((part, unused_name(part, self._taken)))
            return FieldSpec(self.wanted[-1][1], (), "float32")
        if isinstance(part, Mapping) and part:
            return {key: self._tree(argument, inner) for key, inner in part.items()}
        if isinstance(part, list | tuple) and part:
            return [self._tree(argument, inner) for inner in part]
        raise TypeError(
            f"{argument} must be a column's name, or a list or dict of names, not {part!r:.60}"
        )


def read_parquet(
    path: Any, validation_path: Any, columns: Columns, config: DatasetConfig
) -> DistributedDataset:
    strings = {name for name, dtype in columns.types.items() if dtype_name(name, dtype) == STRING}
    table, validation = _read_parquet(path, columns.names, strings), None
    if validation_path is not None:  # whose folders may look like numbers where these do not
        strings |= {name for name, kind in table.frame.dtypes if kind == "string"}
        validation = _read_parquet(validation_path, columns.names, strings)
    tables = by_split(table, validation)
    return read_dataframe(table.frame, validation and validation.frame, columns, config, tables)


def read_dataframe(
    df: Any,
    validation_df: Any,
    columns: Columns,
    config: DatasetConfig,
    tables: Mapping[Split, ParquetTable] | None = None,
) -> DistributedDataset:
    """``tables`` are the files behind the two frames, if tfspark has opened those itself."""
    config.refuse_needless_declaration("without one, pass shapes= and types= by column name")
    frames = by_split(df, validation_df)
    for argument, frame in zip(("df", "validation_df"), frames.values(), strict=False):
        require_frame(argument, frame)
    shapes, types, wanted = columns.shapes, columns.types, columns.wanted
    if config.declared is not None and (shapes or types):
        raise ValueError(
            "declare the transform's output with features=, or with shapes= and types="
        )
    found = {
        split: dataframe_columns.find(frame, f"{split} DataFrame", wanted, bool(config.transforms))
        for split, frame in frames.items()
    }
    stored = columns.nesting.with_specs(column.spec for column in found[Split.TRAINING])
    if not config.transforms:
        stored = amended(Schema(stored.map(_usual_type)), shapes, types)
    sources = {}
    for split, frame in frames.items():
        for column, spec in zip(found[split], stored.specs, strict=True):
            column.require_fit(spec)
        own = dataframe_source(split, frame, found[split], columns.names)
        sources[split] = own if tables is None else _unsorted(own, tables[split], found[split])
    if config.transforms:
        splits = splits_of(sources, raw_schema(stored, df, found[Split.TRAINING]), config)
        schema = stored if set(stored.names) == shapes.keys() == types.keys() else config.declared
        schema = schema or infer_schema(splits.values(), stored)
        return DistributedDataset(amended(schema, shapes, types), splits, config)
    splits = splits_of(sources, stored, config)
    texts = [n for n, spec in enumerate(stored.specs) if spec.is_text and spec.name not in types]
    if texts:
        _refuse_numbers_as_text(splits[Split.TRAINING], texts, found[Split.TRAINING])
    return DistributedDataset(_narrow(splits, stored, shapes), splits, config)


def raw_schema(schema: Schema, frame: DataFrame, found: Sequence[ResolvedColumn]) -> RawSchema:
    """Returns the schema with which a transform reads these columns."""
    has_instants = any(column.has_instants for column in found)
    return RawSchema(schema.tree, session_zone(frame.sparkSession) if has_instants else UTC)


@contextlib.contextmanager
def split_by_indicator(
    frame: DataFrame, name: str, others: Sequence[str]
) -> Iterator[tuple[DataFrame, DataFrame]]:
    """Yields the rows in which a boolean column is false, and those in which it is true.

    Both have the columns ``others``, and come from one evaluation, since the column may be random.
    """
    session = frame.sparkSession
    fold = dataframe_columns.name_folding(session)
    quoted, kind = dataframe_columns.locate(frame, "DataFrame", name, fold)
    what = f"the validationIndicatorCol {name!r}"
    if kind.typeName() != "boolean":
        raise DataError(f"{what} is {kind.simpleString():.60}; cast it to boolean")
    kept = [
        F.col(dataframe_columns.locate(frame, "DataFrame", each, fold)[0]).alias(each)
        for each in {fold(each): each for each in others}.values()
    ]
    held = f"held_{uuid.uuid4().hex}"
    # Spark shares one cache among equal plans, so the constant makes this plan unlike any other.
    marker = F.lit(held).alias(f"{held}_plan", metadata={_IS_CACHED: True})
    rows = frame.select(*kept, F.col(quoted).alias(held), marker)
    try:
        with _explained(f"reading {what}", session):
            # Connect plans each query anew, with a new seed for rand(), which would miss a cache.
            level = StorageLevel.DISK_ONLY
            rows = rows.localCheckpoint(True, level) if is_remote() else rows.persist(level)
            values = {value for (value,) in rows.select(held).distinct().collect()}
        if None in values:
            raise DataError(
                f"{what} holds a null; fill it with true to validate, or false to train"
            )
        if values == {True}:
            raise DataError(f"{what} is true in every row, which leaves none to train on")
        if values == {False}:
            raise DataError(f"{what} is true in no row; mark the rows to validate on, or unset it")
        yield rows.where(~F.col(held)), rows.where(F.col(held))
    finally:
        rows.unpersist()


def dataframe_source(
    split: str, frame: DataFrame, found: list[ResolvedColumn], names: Sequence[str]
) -> Source:
    backend = backends.of(frame)
    return Source(
        "DataFrame",
        backend,
        lambda _: backend.arrow_batches(dataframe_columns.select(frame, found)),
        arrow_to_blocks,
        frame=(frame, names),
        keyed=partial(_by_partition, frame, found),
        is_stored=any(_IS_CACHED in field.metadata for field in frame.schema),
    )


def _by_partition(frame: DataFrame, found: Sequence[ResolvedColumn]) -> Partitions:
    """Of a wide table in mounted files, Spark passes only where each row is."""
    names, key = parquet_columns.names_in_files(frame, found), F.monotonically_increasing_id()
    read: Any
    if names is None:
        chosen, read = dataframe_columns.select(frame, found, [key]), iter
    else:
        chosen = frame.select(*parquet_columns.row_addresses(), key)
        read = partial(parquet_columns.read_rows, names)
    return backends.of(frame).arrow_batches(chosen).mapPartitions(partial(partition_batches, read))


def _by_file(table: ParquetTable, found: Sequence[ResolvedColumn]) -> Partitions:
    chosen = dataframe_columns.select(table.unsorted, found, table.segment_key)
    batches = backends.of(chosen).arrow_batches(chosen)
    return batches.mapPartitions(partial(keyed_batches, len(found)))


def _unsorted(source: Source, table: ParquetTable, found: Sequence[ResolvedColumn]) -> Source:
    """Returns a source of the table's rows that gets their order without the sort in its frame."""
    if (direct := table.read_by_arrow(found)) is not None:
        return replace(source, partitions=lambda _: direct[0], read=direct[1], keyed=None)
    if not table.segment_key:
        return source
    return replace(source, keyed=partial(_by_file, table, found))


def _usual_type(spec: FieldSpec) -> FieldSpec:
    """As in TFPark, an array or a vector of doubles is float32, and a single double is not."""
    return spec.as_float32() if spec.shape else spec


def _narrow(
    splits: Mapping[Split, CachedSplit], stored: Schema, shapes: Mapping[str, Any]
) -> Schema:
    """Fix each size that was not declared and is the same in all rows."""
    if not any(spec.varies and spec.name not in shapes for spec in stored.specs):
        return stored
    seen = merge_stats((split.field_stats() for split in splits.values()), len(stored.specs))
    pairs = zip(stored.specs, seen, strict=True)
    specs = [spec if spec.name in shapes else observed.narrow(spec) for spec, observed in pairs]
    schema = stored.with_specs(specs)
    for split in splits.values():
        split.stored = schema
    return schema


def _refuse_numbers_as_text(
    split: CachedSplit, numbers: list[int], found: list[ResolvedColumn]
) -> None:
    for number, sample in zip(numbers, sample_strings(split, numbers), strict=True):
        texts = list(filter(None, sample))
        numeric = [text for text in texts if _is_number(text)]
        # One more may be a header that was read as a row.
        if numeric and len(numeric) + (not _is_number(texts[0])) >= _NUMERIC_FRACTION * len(texts):
            column = found[number]
            raise DataError(
                f"the column {column.spec.name!r} holds numbers as strings, such as "
                f"{numeric[0].decode()!r:.40}; {column.how_to_cast()}. If strings are meant, pass "
                f"types={{{column.spec.name!r}: tf.{STRING}}}"
            )


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _read_parquet(given: Any, used: list[str], strings: set[str]) -> ParquetTable:
    paths = path_list(given)
    session = backends.session()
    backends.of(session).prepare()
    with _explained(f"opening {', '.join(paths):.200} as Parquet", session):
        return open_parquet(session, paths, used, strings)


@contextlib.contextmanager
def _explained(doing: str, session: SparkSession) -> Iterator[None]:
    try:
        yield
    except AnalysisException as error:
        raise DataError(f"{doing} failed: {str(error).splitlines()[0]:.300}") from None
    except (PySparkException, Py4JJavaError) as error:
        raise jobs.explain(doing, str(error), backends.of(session).python) from None


def require_frame(argument: str, frame: Any, may_stream: bool = False) -> None:
    kind = f"{type(frame).__module__}.{type(frame).__name__}"
    if ".connect." in kind:
        backends.of(frame.sparkSession).prepare()  # which refuses a version that is too old
    if not isinstance(frame, DataFrame):
        remedy = "use TFDataset.from_rdd" if isinstance(frame, RDD) else "see spark.createDataFrame"
        raise TypeError(f"{argument} must be a Spark DataFrame, not a {kind}; {remedy}")
    if frame.isStreaming and not may_stream:
        raise TypeError(f"{argument} is a stream; train on a table that it has been written to")


def _by_name(argument: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{argument} must be a dict by column name, not {given!r:.60}")
    return given or {}
