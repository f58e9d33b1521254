"""Resolves column names as Spark does, and maps each column's type to a spec."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from tfspark.data.schema import OBJECT, STRING, FieldSpec, shape_text
from tfspark.errors import DataError

_NUMBERS: dict[type, str] = {
    T.BooleanType: "bool",
    T.ByteType: "int8",
    T.ShortType: "int16",
    T.IntegerType: "int32",
    T.LongType: "int64",
    T.FloatType: "float32",
    T.DoubleType: "float64",
}
_TEXTS = (T.StringType, T.CharType, T.VarcharType)
_TIMES = (T.DateType, T.TimestampType, T.TimestampNTZType, T.DayTimeIntervalType)
_PART = r"`(?:[^`]|``)*`|[^.`]+"
_MOST_LISTED = 40


@dataclass(frozen=True)
class ResolvedColumn:
    """A column. ``spec`` has the column's own type, and None for the size of each array."""

    quoted: str
    spec: FieldSpec
    kind: T.DataType

    @property
    def is_vector(self) -> bool:
        return _is_vector(self.kind)

    @property
    def has_instants(self) -> bool:
        """Whether it holds timestamps that are shown in the session's time zone."""
        return any(isinstance(leaf, T.TimestampType) for leaf in _leaf_types(self.kind))

    def column(self) -> Column:
        return F.unwrap_udt(F.col(self.quoted)) if self.is_vector else F.col(self.quoted)

    def require_fit(self, declared: FieldSpec) -> None:
        """Refuse a declaration that no row could meet."""
        own, name = self.spec, self.spec.name
        if isinstance(self.kind, T.NullType):
            return
        if OBJECT in (own.dtype, declared.dtype):
            if own.dtype != declared.dtype:
                raise DataError(
                    f"the column {name!r} is {self.kind.simpleString():.100}, which is not the "
                    "kind of column that the dataset was made from; cast it to that type"
                )
            return
        fields, wanted = own.struct_fields, declared.struct_fields
        if fields and wanted and sorted(map(str.lower, fields)) != sorted(map(str.lower, wanted)):
            raise DataError(
                f"the structs in the column {name!r} have the fields {list(fields)!r:.200}, but "
                f"the training rows have {list(wanted)!r:.200}; give them the same names"
            )
        if own.dtype == STRING != declared.dtype:
            held = "strings" if own.is_text else "bytes"
            remedy = self.how_to_cast() if own.is_text else "decode them in a transform="
            raise DataError(
                f"the column {name!r} holds {held}, but is declared {declared.dtype}; {remedy}"
            )
        if declared.dtype == STRING != own.dtype:
            raise DataError(
                f"the column {name!r} holds {own.dtype}; cast it to declare it a string"
            )
        is_flat = len(own.shape) <= 1 and declared.shape.count(None) <= 1
        if len(own.shape) != len(declared.shape) and not is_flat:
            raise ValueError(
                f"the column {name!r} nests arrays {len(own.shape)} deep, so it cannot have the "
                f"shape {shape_text(declared.shape)}; only a flat array can take another rank, "
                "with at most one None"
            )

    def how_to_cast(self) -> str:
        if self.spec.struct_fields:
            return "cast the fields of its structs"
        depth = len(self.spec.shape)
        target = "array<" * depth + "float" + ">" * depth
        name = self.spec.name if re.fullmatch(r"\w+", self.spec.name) else self.quoted
        cast = f"df[{name!r}].cast({target!r})"
        return (
            f"cast it, as in df.withColumn({self.spec.name!r}, {cast}), "
            "or read the CSV with header=True and inferSchema=True"
        )


def find(
    frame: DataFrame, what: str, wanted: Sequence[tuple[str, str]], is_raw: bool = False
) -> list[ResolvedColumn]:
    """Resolves ``(column name, input name)`` pairs. ``what`` names the frame in errors.

    ``is_raw`` says that a transform reads the columns, so they need not be tensors.
    """
    fold = name_folding(frame.sparkSession)
    found = []
    for name, input_name in wanted:
        quoted, held = locate(frame, what, name, fold)
        if (spec := _tensor_spec(input_name, held)) is None:
            if not (is_raw and _has_python_values(held)):
                raise _not_a_tensor(input_name, held)
            spec = FieldSpec(input_name, (), OBJECT)
        found.append(ResolvedColumn(quoted, spec, held))
    return found


def name_folding(session: SparkSession) -> Callable[[str], str]:
    """Returns the function that the session applies to names before it compares them."""
    return str if is_set(session, "caseSensitive") else str.lower


def is_set(session: SparkSession, setting: str) -> bool:
    """Whether the boolean setting of this name, after ``spark.sql.``, is true."""
    return str(session.conf.get(f"spark.sql.{setting}")).lower() == "true"


def needs_sparks_reader(session: SparkSession) -> bool:
    """Whether a setting is on that Arrow's reader of Parquet files would not obey."""
    names = "files.ignoreCorruptFiles", "files.ignoreMissingFiles", "parquet.fieldId.read.enabled"
    return any(is_set(session, name) for name in names)


def quote(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def select(
    frame: DataFrame, columns: Sequence[ResolvedColumn], more: Sequence[Column] = ()
) -> DataFrame:
    """Selects columns as c0, c1, ... SQL text would have ``${...}`` in a name substituted."""
    chosen = frame.select(*(each.quoted for each in columns), *more)
    chosen = chosen.toDF(*(f"c{n}" for n in range(len(columns) + len(more))))
    vectors = {f"c{n}": F.unwrap_udt(f"c{n}") for n, each in enumerate(columns) if each.is_vector}
    return chosen.withColumns(vectors) if vectors else chosen


def locate(
    frame: DataFrame, what: str, name: str, fold: Callable[[str], str]
) -> tuple[str, T.DataType]:
    """Returns the column's quoted name and its type.

    A column of exactly that name wins. Otherwise ``a.b`` is a struct's field, and backticks quote.
    Of an array of structs, ``a.b`` is the array of that field.
    """
    path = [name]
    is_literal = fold(name) in map(fold, frame.schema.names)
    if not is_literal and re.fullmatch(rf"({_PART})(\.({_PART}))*", name):
        path = [re.sub(r"^`|`$", "", part).replace("``", "`") for part in re.findall(_PART, name)]
    held: T.DataType = frame.schema
    for part in path:
        is_array = isinstance(held, T.ArrayType)
        fields = _struct_fields(held)
        matches = [field for field in fields if fold(field.name) == fold(part)]
        if len(matches) > 1:
            raise DataError(
                f"the {what} has {len(matches)} columns that {name!r} could mean; rename or drop "
                "all but one"
            )
        if not matches:
            raise _missing(frame, what, name)
        held = T.ArrayType(matches[0].dataType) if is_array else matches[0].dataType
    return ".".join(map(quote, path)), held


def _struct_fields(kind: T.DataType) -> list[T.StructField]:
    """Returns the fields of a struct or of an array of structs, and none for another type."""
    item = kind.elementType if isinstance(kind, T.ArrayType) else kind
    return item.fields if isinstance(item, T.StructType) else []


def _is_vector(kind: T.DataType) -> bool:
    return type(kind).__name__ == "VectorUDT"


def innermost(kind: T.DataType) -> tuple[T.DataType, int]:
    """Returns the type inside any arrays, and how deep they nest."""
    depth = 0
    while isinstance(kind, T.ArrayType):
        kind, depth = kind.elementType, depth + 1
    return kind, depth


def _tensor_spec(name: str, whole: T.DataType) -> FieldSpec | None:
    if _is_vector(whole):
        return FieldSpec(name, (None,), "float64", is_ml_vector=True)
    held, depth = innermost(whole)
    if isinstance(held, (*_TEXTS, T.BinaryType)):
        return FieldSpec(name, (None,) * depth, STRING, is_text=isinstance(held, _TEXTS))
    if isinstance(held, T.DecimalType):
        return FieldSpec(name, (None,) * depth, "float64" if held.scale else "int64")
    if type(held) in _NUMBERS:
        return FieldSpec(name, (None,) * depth, _NUMBERS[type(held)])
    return _structs_spec(name, held, depth) if depth and isinstance(held, T.StructType) else None


def _structs_spec(name: str, struct: T.StructType, depth: int) -> FieldSpec | None:
    """An array of structs has one more axis, if its fields are all numbers or all strings."""
    found = (_tensor_spec(name, field.dataType) for field in struct.fields)
    scalars = [spec for spec in found if spec is not None and not spec.shape]
    kinds = {(spec.dtype == STRING, spec.is_text) for spec in scalars}
    if len(scalars) != len(struct.fields) or len(kinds) != 1:
        return None
    dtypes = {spec.dtype for spec in scalars}
    return replace(
        scalars[0],
        shape=(*[None] * depth, len(scalars)),
        dtype=STRING if STRING in dtypes else np.result_type(*dtypes).name,
        struct_fields=tuple(struct.names),
    )


def _leaf_types(kind: T.DataType) -> list[T.DataType]:
    kind, _ = innermost(kind)
    if isinstance(kind, T.MapType) and isinstance(kind.keyType, T.AtomicType):  # so, hashable
        return [*_leaf_types(kind.keyType), *_leaf_types(kind.valueType)]
    if isinstance(kind, T.StructType) and kind.fields:
        return [leaf for field in kind.fields for leaf in _leaf_types(field.dataType)]
    return [kind]


def _has_python_values(kind: T.DataType) -> bool:
    known = (*_NUMBERS, *_TEXTS, *_TIMES, T.BinaryType, T.DecimalType, T.NullType)
    return all(isinstance(leaf, known) for leaf in _leaf_types(kind))


def _not_a_tensor(name: str, whole: T.DataType) -> ValueError:
    held, _ = innermost(whole)
    if fields := _struct_fields(whole):
        remedy = f"name its fields, such as '{name}.{fields[0].name}'"
    elif isinstance(held, T.NullType):
        remedy = "it holds only nulls, so fill it or leave it out"
    elif isinstance(held, T.DateType | T.TimestampType | T.TimestampNTZType):
        remedy = "convert it to a number, as unix_date and unix_timestamp do"
    else:
        remedy = "convert it to numbers, strings or arrays of them"
    if _has_python_values(whole):
        remedy += ", or read it in a transform="
    return ValueError(
        f"the column {name!r} is {whole.simpleString():.100}, not a tensor type; {remedy}"
    )


def _missing(frame: DataFrame, what: str, name: str) -> DataError:
    names = []
    for field in frame.schema.fields:
        if not isinstance(field.dataType, T.StructType):
            names.append(field.name)
        names += [f"{field.name}.{inner.name}" for inner in _struct_fields(field.dataType)]
    listed = ", ".join(map(repr, names[:_MOST_LISTED]))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    close = difflib.get_close_matches(name, names, 1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return DataError(f"the {what} has no column {name!r}; it has {listed}{more}{hint}")
