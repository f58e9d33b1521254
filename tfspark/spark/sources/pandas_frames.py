"""Turns pandas DataFrames and Series into NumPy arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tfspark.data.casting import cast_numbers
from tfspark.data.schema import BadValue, FieldSpec, field_names
from tfspark.errors import DataError

# Results of ``pd.api.types.infer_dtype``.
_NUMBERS = {"boolean", "complex", "decimal", "floating", "integer", "mixed-integer-float"}
_STRINGS = {"bytes", "string"}


class ColumnList(list[np.ndarray]):
    """A DataFrame's columns. They name their inputs, as the fields of a Row do."""

    def __init__(self, frame: pd.DataFrame, is_raw: bool = False) -> None:
        super().__init__(_array(column, is_raw) for _, column in frame.items())
        self.__fields__ = [str(label) for label in frame.columns]


class Matrix(np.ndarray):
    """A DataFrame's values as one array. Its columns' names bind them to a model's inputs."""

    columns: tuple[str, ...] = ()


def as_arrays(structure: Any, is_raw: bool = False) -> Any:
    """Replaces each Series with an array, and each DataFrame with a ``Matrix`` or ``ColumnList``.

    A DataFrame becomes a matrix if it has only numbers or only strings. ``is_raw`` says that a
    transform reads the rows, so they may hold nulls and dates.
    """
    return _map(partial(_converted, is_raw), structure)


def check_same_columns(training: Any, validation: Any) -> None:
    """Refuses DataFrames whose columns would pair up by position, though their names differ."""
    for own, other in zip(_parts(training), _parts(validation), strict=False):
        if isinstance(own, pd.DataFrame) and isinstance(other, pd.DataFrame):
            names, others = list(own.columns), list(other.columns)
            is_by_name = set(names) == set(others) and not _is_matrix(ColumnList(own, is_raw=True))
            if names != others and len(names) > 1 and not is_by_name:
                raise ValueError(
                    f"the validation columns {others!r:.200} are not the training columns "
                    f"{names!r:.200}; select the same columns in the same order, as in "
                    "validation[training.columns]"
                )


def column_names(structure: Any) -> list[list[Any]]:
    """The columns of each DataFrame in the structure, in turn."""
    return [list(part.columns) for part in _parts(structure) if isinstance(part, pd.DataFrame)]


def with_columns(structure: Any, names: Iterable[Sequence[Any]]) -> Any:
    """Selects, in each DataFrame in turn, the next of these lists of columns."""
    remaining = iter(names)

    def select(part: Any) -> Any:
        if not isinstance(part, pd.DataFrame) or (wanted := next(remaining, None)) is None:
            return part
        if missing := [name for name in wanted if name not in part.columns]:
            raise ValueError(
                f"the dataset's transform reads the column {missing[0]!r}, which the DataFrame "
                "lacks; name its columns as the dataset's are named"
            )
        return part[list(wanted)]

    return _map(select, structure)


def _parts(structure: Any) -> list[Any]:
    parts: list[Any] = []
    _map(parts.append, structure)
    return parts


def _map(convert: Callable[[Any], Any], part: Any) -> Any:
    if isinstance(part, Mapping):
        return {key: _map(convert, inner) for key, inner in part.items()}
    if not isinstance(part, list | tuple) or isinstance(part, ColumnList):
        return convert(part)
    parts = [_map(convert, inner) for inner in part]
    if all(new is old for new, old in zip(parts, part, strict=True)):
        return part
    if field_names(part) and hasattr(part, "_make"):
        return part._make(parts)
    return tuple(parts) if isinstance(part, tuple) else parts


def _converted(is_raw: bool, part: Any) -> Any:
    if isinstance(part, pd.Series):
        return _array(part, is_raw)
    if not isinstance(part, pd.DataFrame):
        return part
    columns = ColumnList(part, is_raw)
    if not _is_matrix(columns):
        return columns
    matrix = _values(part, columns, is_raw).view(Matrix)
    matrix.columns = tuple(columns.__fields__)
    return matrix


def _values(frame: pd.DataFrame, columns: ColumnList, is_raw: bool) -> np.ndarray:
    if any(column.dtype == object and pd.isna(column).any() for column in columns):
        return np.stack(columns, axis=1, dtype=object)
    if frame.empty or pd.api.types.infer_dtype(columns[0]) in _STRINGS:
        return np.asarray(frame)
    numbers = [c.astype(np.float64) if c.dtype == object else c for c in columns]
    dtype = np.result_type(*{column.dtype for column in numbers})
    if dtype.kind in "biu" and np.asarray(frame.iloc[:1]).dtype == object:
        dtype = np.dtype(np.int64) if np.can_cast(dtype, np.int64) else dtype  # as Python's ints
    if dtype.kind == "f":
        _refuse_rounding(columns, dtype.name if is_raw or dtype != np.float64 else "float32")
    return np.stack(numbers, axis=1, dtype=dtype)


def _is_matrix(columns: ColumnList) -> bool:
    kinds = {pd.api.types.infer_dtype(column) for column in columns} - {"empty"}
    return kinds <= _NUMBERS or kinds <= _STRINGS


def _refuse_rounding(columns: ColumnList, dtype: str) -> None:
    for name, column in zip(columns.__fields__, columns, strict=True):
        if column.dtype.kind not in "iuO":
            continue
        try:
            cast_numbers(FieldSpec(name, (), dtype), column, np.ones(len(column), np.int8))
        except BadValue as error:
            raise DataError(
                f"the DataFrame's numbers become one {dtype} matrix, which rounds "
                f"{column[error.row]} in the column {name!r}; pass dict(df) to give each column "
                f"its own type, or df.astype({dtype!r}) if that column holds no ids"
            ) from None


def _array(column: pd.Series, is_raw: bool) -> np.ndarray:
    column = column.infer_objects()
    is_null = column.isna().to_numpy()
    has_nulls = column.dtype.kind not in "fc" and is_null.any()  # NaN is a float
    if is_raw and (has_nulls or column.dtype.kind in "mM"):
        return np.where(is_null, np.array(None), column.astype(object).to_numpy())
    what = "the Series" if column.name is None else f"the column {column.name!r}"
    if column.dtype.kind in "mM":
        raise ValueError(
            f"{what} is {column.dtype}, not a tensor type; convert it to a number, as "
            "astype('int64') does"
        )
    if has_nulls:
        raise DataError(
            f"{what} holds a null in record {is_null.argmax()} (counted from 0); fill the nulls or "
            "drop those rows, as df.fillna and df.dropna do"
        )
    return np.asarray(column)
