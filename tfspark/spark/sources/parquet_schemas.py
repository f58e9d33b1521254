"""A Parquet file's columns in Spark's types, also where Spark rejects the file for one of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

_END_BYTES = 8  # the footer's length, and "PAR1"
_TYPES: dict[pa.DataType, T.DataType] = {
    pa.bool_(): T.BooleanType(),
    pa.int8(): T.ByteType(),
    pa.float32(): T.FloatType(),
    pa.float64(): T.DoubleType(),
    pa.date32(): T.DateType(),
    pa.uint64(): T.DecimalType(20, 0),
    **dict.fromkeys([pa.int16(), pa.uint8()], T.ShortType()),
    **dict.fromkeys([pa.int32(), pa.uint16()], T.IntegerType()),
    **dict.fromkeys([pa.int64(), pa.uint32()], T.LongType()),
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], T.StringType()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], T.BinaryType()),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType)


@dataclass(frozen=True, eq=False)
class FileSchema:
    """Files that have the same schema share one of these."""

    readable: T.StructType
    unreadable: Mapping[str, str] = field(default_factory=dict)  # why, by column or ``a.b`` field
    halves: Sequence[str] = ()  # columns of float16, or of arrays of it, which are read as bytes


def read_footer(tail: Callable[[int], bytes]) -> bytes:
    """``tail`` returns so many of a file's last bytes."""
    return tail(int.from_bytes(tail(_END_BYTES)[:4], "little") + _END_BYTES)


def schema_in(footer: bytes, fold: Callable[[str], str]) -> FileSchema:
    """Returns the columns that Spark can read, once it is told their types."""
    unreadable: dict[str, str] = {}

    def struct(fields: Sequence[pa.Field], above: str) -> T.StructType:
        names, kept = [fold(each.name) for each in fields], T.StructType()
        for each in fields:
            path = above + each.name
            if names.count(fold(each.name)) > 1:
                unreadable[path] = "is named as another is, but for letter case; rename one"
            elif (kind := convert(each.type, path, not above)) is not None:
                kept.add(each.name, kind)
        return kept

    def convert(kind: Any, path: str, is_column: bool) -> T.DataType | None:
        if isinstance(kind, pa.BaseExtensionType):
            return convert(kind.storage_type, path, is_column)
        if isinstance(kind, pa.DictionaryType):
            return convert(kind.value_type, path, is_column)
        if isinstance(kind, pa.StructType):
            return struct(list(kind), f"{path}.") or None
        if isinstance(kind, pa.MapType):
            key, item = (convert(each, path, False) for each in (kind.key_type, kind.item_type))
            return None if key is None or item is None else T.MapType(key, item)
        if isinstance(kind, _LISTS):
            item = convert(kind.value_type, path, is_column)
            return None if item is None else T.ArrayType(item)
        if kind == pa.float16() and is_column:
            halves.append(path)
            return T.BinaryType()
        if (found := _scalar_type(kind)) is None:
            name = "float16 inside a struct or a map" if kind == pa.float16() else kind
            unreadable[path] = f"is {name}, which Spark cannot read; write it as another type"
        return found

    halves: list[str] = []
    file = pq.ParquetFile(pa.BufferReader(footer), coerce_int96_timestamp_unit="s")
    return FileSchema(struct(list(file.schema_arrow), ""), unreadable, halves)


def _scalar_type(kind: Any) -> T.DataType | None:
    if pa.types.is_decimal(kind):
        return T.DecimalType(kind.precision, kind.scale) if kind.precision <= 38 else None
    if pa.types.is_timestamp(kind) and kind.unit != "ns":  # only INT96 is in seconds
        return T.TimestampType() if kind.tz or kind.unit == "s" else T.TimestampNTZType()
    if pa.types.is_fixed_size_binary(kind):
        return T.BinaryType()
    return T.LongType() if pa.types.is_duration(kind) else _TYPES.get(kind)


def from_halves(column: Column, kind: T.DataType) -> Column:
    """Turns the two bytes of each float16 into a float, which Spark has no function for."""
    if isinstance(kind, T.ArrayType):
        return F.transform(column, lambda item: from_halves(item, kind.elementType))
    swapped = F.concat(F.substring(column, 2, 1), F.substring(column, 1, 1))
    bits = F.conv(F.hex(swapped), 16, 10).cast("int")
    exponent, fraction = F.shiftright(bits, 10).bitwiseAND(31), bits.bitwiseAND(1023)
    size = (
        F.when(exponent == 0, fraction * 2.0**-24)
        .when(exponent < 31, (fraction + 1024) * F.pow(2.0, exponent - 25))
        .when(fraction == 0, float("inf"))
        .when(fraction > 0, float("nan"))
    )
    return (size * (1 - 2 * F.shiftright(bits, 15))).cast("float")
