"""Makes one DataFrame of Parquet files, whose schemas and folders may differ.

Spark alone takes the schema of any one file for all, and skips subfolders. Here each group
of files that share a schema is read with it, and the groups are cast to common types.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial, reduce
from operator import itemgetter
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from tfspark.data.blocks import group_by_size
from tfspark.data.encoding import Reader
from tfspark.data.limits import FRAMING_BYTES, too_large
from tfspark.errors import DataError
from tfspark.spark import backends
from tfspark.spark.backend import Partitions
from tfspark.spark.cached_split import task_count
from tfspark.spark.sources import dataframe_columns
from tfspark.spark.sources.dataframe_columns import ResolvedColumn
from tfspark.spark.sources.parquet_files import ParquetFile, list_files
from tfspark.spark.sources.parquet_footers import escaped
from tfspark.spark.sources.parquet_row_groups import RowGroup, row_groups_to_blocks
from tfspark.spark.sources.parquet_schemas import FileSchema, from_halves

_PARTITION = re.compile(r"([^=]+)=(.+)")
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?"
_INTEGERS: list[T.DataType] = [T.ByteType(), T.ShortType(), T.IntegerType(), T.LongType()]
_NUMBERS = [*_INTEGERS, T.FloatType(), T.DoubleType()]
_PAGE_RECORDS = 4  # a page's limit, in the largest records; Spark holds a page and a copy of it
_PATH, _OFFSET, _ROW = "tfspark_file_path", "tfspark_file_block_start", "tfspark_row_index"
_ORDER = {name: f"_metadata.{name.removeprefix('tfspark_')}" for name in (_PATH, _OFFSET, _ROW)}
_PLAIN = (*_NUMBERS, T.BooleanType(), T.StringType(), T.BinaryType())


@dataclass(frozen=True)
class _Group:
    """Files with one schema and the same partition columns."""

    first: ParquetFile
    frame: DataFrame


@dataclass(frozen=True)
class ParquetTable:
    files: Sequence[ParquetFile]
    frame: DataFrame  # the rows in the order of their files' names, which takes a sort
    unsorted: DataFrame
    segment_key: Sequence[Column] = ()  # of ``unsorted``; none if that is in order

    def read_by_arrow(self, found: Sequence[ResolvedColumn]) -> tuple[Partitions, Reader] | None:
        """Returns the row groups in their order, and their reader, if tasks can open the files.

        That holds for files on a mounted file system, and columns that need no conversion by Spark.
        """
        session = self.frame.sparkSession
        if dataframe_columns.needs_sparks_reader(session):
            return None
        fold = dataframe_columns.name_folding(session)
        schemas = {file.schema for file in self.files}
        names = {schema: _plain_columns(schema, found, fold) for schema in schemas}
        groups = []
        for file in self.files:
            columns, is_mounted = names[file.schema], file.path.startswith("file:/")
            has_folders = any(fold(name) in _partitioning(file, fold)[1] for name in columns or ())
            if columns is None or has_folders or not (is_mounted and file.row_groups):
                return None
            path = file.path.removeprefix("file:")
            groups += [(RowGroup(path, number, columns), size) for number, size in file.row_groups]
        backend, total = backends.of(session), sum(size for _, size in groups)
        sized = group_by_size(groups, itemgetter(1), total // task_count(backend, total))
        tasks = [[group for group, _ in each] for each in sized]
        partitions = backend.range(len(tasks)).mapPartitions(
            lambda numbers: [group for number in numbers for group in tasks[number]]
        )
        types = [to_arrow_type(column.kind) for column in found]
        return partitions, partial(row_groups_to_blocks, types)


def _plain_columns(
    schema: FileSchema, found: Sequence[ResolvedColumn], fold: Callable[[str], str]
) -> list[str] | None:
    """Returns the files' names of these columns, if all hold numbers, strings or arrays of them."""
    fields = {fold(dataframe_columns.quote(field.name)): field for field in schema.readable}
    names = []
    for column in found:
        field, held = fields.get(fold(column.quoted)), dataframe_columns.innermost(column.kind)
        if field is None or field.name in schema.halves or "." in field.name:
            return None
        if held[0] not in _PLAIN or dataframe_columns.innermost(field.dataType) != held:
            return None
        names.append(field.name)
    return names


def open_parquet(
    session: SparkSession, paths: Sequence[str], used: Sequence[str], strings: Collection[str]
) -> ParquetTable:
    """Opens the files at ``paths`` as one table.

    Every file must have the ``used`` columns. Any other column is null where a file lacks it, and
    is left out if Spark cannot read it or its types conflict. The partition columns that are among
    ``strings`` keep their folders' spelling.
    """
    files = list_files(session, paths)
    files = [file for file in files if file.has_rows] or files[:1]
    fold = dataframe_columns.name_folding(session)
    # Scoring sorts several files, which makes further copies of a row.
    limit = backends.of(session).record_limit() // min(2, len(files))
    for file in files:
        _refuse_large_rows(file, used, limit, fold)
    groups = _groups(session, files, strings, fold)
    for name in used:
        _check_column(groups, name, fold)
    if len(files) == 1:
        return ParquetTable(files, groups[0].frame, groups[0].frame)
    common = _common_struct([group.frame.schema for group in groups], fold)
    frames = [
        group.frame.select(*_fields(None, group.frame.schema, common, fold))
        if len(groups) > 1
        else group.frame
        for group in groups
    ]
    rows = reduce(lambda some, more: some.union(more), frames)
    ordered = rows.orderBy(_PATH, _ROW).drop(*_ORDER)
    return ParquetTable(files, ordered, rows, [F.col(_PATH), F.col(_OFFSET)])


def _refuse_large_rows(
    file: ParquetFile, used: Sequence[str], limit: int, fold: Callable[[str], str]
) -> None:
    """Spark's reader would run out of memory before tfspark saw the record."""
    for sizes in file.large_rows:
        read = [own for path, own in sizes.items() if any(_overlap(path, u, fold) for u in used)]
        if (size := sum(own.mean_row for own in read)) > limit + FRAMING_BYTES:
            raise DataError(f"the file {file.path!r} has a large record: {too_large(size, limit)}")
        if (page := max((own.largest_page for own in read), default=0)) > _PAGE_RECORDS * limit:
            raise DataError(
                f"the file {file.path!r} has a page of {page >> 20:,} MB, and the limit is "
                f"{_PAGE_RECORDS * limit >> 20:,} MB; split its largest records, write smaller row "
                "groups, or raise spark.executor.memory (in local mode, spark.driver.memory)"
            )


def _overlap(path: str, name: str, fold: Callable[[str], str]) -> bool:
    """Whether one of two columns is the other, or a field of it."""
    one, other = fold(f"{path}."), fold(f"{name.replace('`', '')}.")
    return one.startswith(other) or other.startswith(one)


def _groups(
    session: SparkSession,
    files: Sequence[ParquetFile],
    strings: Collection[str],
    fold: Callable[[str], str],
) -> list[_Group]:
    alike, values = defaultdict(list), defaultdict(set)
    for file in files:
        base, folders = _partitioning(file, fold)
        alike[file.schema, base, tuple(folders)].append(file)
        for key, value in folders.items():
            values[key].add(value)
    texts = {fold(name.strip("`")) for name in strings}
    texts |= {key for key, own in values.items() if _are_codes(own)}
    order = {name: F.col(source) for name, source in _ORDER.items() if len(files) > 1}
    groups = []
    for (own, base, keys), members in alike.items():
        left_out = {*keys, *(["_metadata"] if order else [])}  # which would hide Spark's own
        fields = [field for field in own.readable if fold(field.name) not in left_out]
        halves = {
            field.name: from_halves(F.col(dataframe_columns.quote(field.name)), field.dataType)
            for field in fields
            if field.name in own.halves
        }
        fields += [T.StructField(key, T.StringType()) for key in keys if key in texts]
        reader = session.read.schema(T.StructType(fields))
        if keys:
            reader = reader.option("basePath", base)
        frame = reader.parquet(*(escaped(file.path) for file in members))
        added = order | halves
        groups.append(_Group(members[0], frame.withColumns(added) if added else frame))
    return groups


def _are_codes(values: set[str]) -> bool:
    """Whether reading folders' values as numbers would confuse them, as it does 007, 7 and 7d."""
    values = values - {_NULL_FOLDER}
    numbers = [value for value in values if re.fullmatch(rf"{_NUMBER}[dDfF]?", value)]
    distinct = {Decimal(value) for value in numbers if not value[-1].isalpha()}
    return bool(numbers) and len(distinct) < len(values)


def _partitioning(file: ParquetFile, fold: Callable[[str], str]) -> tuple[str, dict[str, str]]:
    """Returns the folder that holds the file's ``column=value`` folders, and those values.

    The path that the user gave may end in such folders. Those never hide a column of the file.
    """
    folders, given = file.path.split("/")[:-1], len(file.root.split("/"))
    while len(folders) > given and not _PARTITION.fullmatch(folders[-1]):
        folders.pop()
    values: dict[str, str] = {}
    while match := _PARTITION.fullmatch(folders[-1]):
        key = fold(unquote(match[1]))
        if len(folders) <= given and key in (*values, *map(fold, file.schema.readable.names)):
            break
        values[key] = match[2]
        folders.pop()
    return "/".join(folders) + "/" if values else "", values


def _check_column(groups: Sequence[_Group], name: str, fold: Callable[[str], str]) -> None:
    found = []
    for group in groups:
        path, own = group.first.path, group.first.schema
        for column, why in own.unreadable.items():
            is_other = len(column) < len(name) and fold(name) in map(fold, own.readable.names)
            if _overlap(column, name, fold) and not is_other:
                raise DataError(f"the column {column!r} of {path!r} {why}")
        found.append(
            (group, *dataframe_columns.locate(group.frame, f"Parquet file {path!r}", name, fold))
        )
    common: T.DataType | None = T.NullType()
    first = ""
    for group, _, kind in found:
        if common is None or isinstance(common, T.NullType):
            common, first = kind, f"{kind.simpleString():.60} in {group.first.path!r}"
        elif (common := _common([common, kind], fold, is_whole=True)) is None:
            raise DataError(
                f"the column {name!r} is {first} but {kind.simpleString():.60} in "
                f"{group.first.path!r}; write both with one type"
            )
    if common is None or dataframe_columns.innermost(common)[0] != T.DoubleType():
        return
    for group, quoted, kind in found:
        held, depth = dataframe_columns.innermost(kind)
        bits, floats = (24, "float32") if depth else (53, "a double")
        if (
            held in _INTEGERS
            and not group.frame.where(_exceeds(F.col(quoted), depth, 2**bits)).isEmpty()
        ):
            raise DataError(
                f"the column {name!r} has floats in some files, and in files like "
                f"{group.first.path!r} integers too large for {floats}; write all with one type"
            )


def _exceeds(numbers: Column, depth: int, most: int) -> Column:
    """Whether a number, or one in arrays nested so deep, is further than ``most`` from zero."""
    if depth:
        return F.exists(numbers, lambda inner: _exceeds(inner, depth - 1, most))
    return ~numbers.between(-most, most)


def _common(
    kinds: Sequence[T.DataType], fold: Callable[[str], str], is_whole: bool = False
) -> T.DataType | None:
    """Returns a type that holds the values of all of ``kinds``, or None.

    Unless ``is_whole``, a struct loses the fields whose types conflict.
    """
    kinds = [kind for kind in kinds if not isinstance(kind, T.NullType)] or kinds
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    if all(kind in _NUMBERS for kind in kinds):
        widest = max(kinds, key=_NUMBERS.index)
        return widest if widest in _INTEGERS else T.DoubleType()
    if len(structs := [kind for kind in kinds if isinstance(kind, T.StructType)]) == len(kinds):
        merged = _common_struct(structs, fold, is_whole)
        names = {fold(name) for struct in structs for name in struct.names}
        return None if not merged or (is_whole and len(merged) < len(names)) else merged
    if len(items := [k.elementType for k in kinds if isinstance(k, T.ArrayType)]) == len(kinds):
        item = _common(items, fold)  # a cast would pair the fields of structs by position
        return None if item is None or isinstance(item, T.StructType) else T.ArrayType(item)
    return None


def _common_struct(
    structs: Sequence[T.StructType], fold: Callable[[str], str], is_whole: bool = False
) -> T.StructType:
    by_name = defaultdict(list)
    for struct in structs:
        for field in struct:
            by_name[fold(field.name)].append(field)
    kinds = {
        fields[0].name: _common([field.dataType for field in fields], fold, is_whole)
        for fields in by_name.values()
    }
    return T.StructType([T.StructField(n, kind) for n, kind in kinds.items() if kind is not None])


def _fields(
    parent: Column | None, own: T.StructType, common: T.StructType, fold: Callable[[str], str]
) -> list[Column]:
    """Returns a struct's fields or a frame's columns, matched by name and cast to ``common``."""
    owned, columns = {fold(field.name): field for field in own}, []
    for field in common:
        kind, source = field.dataType, owned.get(fold(field.name))
        if source is None:
            columns.append(F.lit(None).cast(kind).alias(field.name))
            continue
        column = (
            F.col(dataframe_columns.quote(source.name)) if parent is None else parent[source.name]
        )
        if isinstance(source.dataType, T.StructType) and isinstance(kind, T.StructType):
            inner = _fields(column, source.dataType, kind, fold)
            column = F.when(column.isNotNull(), F.struct(*inner))
        elif source.dataType != kind:
            column = column.cast(kind)
        columns.append(column.alias(field.name))
    return columns
