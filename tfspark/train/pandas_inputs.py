"""Binds the columns of pandas DataFrames to a Keras model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf

from tfspark.data.binding import Named, bind, named
from tfspark.frontends.keras import layout
from tfspark.spark.sources.pandas_frames import ColumnList, as_arrays


def by_column(model: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Split a DataFrame into columns if the model has several inputs, or several outputs."""

    def split(part: Any, tensors: Sequence[Any] | None) -> Any:
        return (
            ColumnList(part) if isinstance(part, pd.DataFrame) and len(tensors or ()) > 1 else part
        )

    return split(x, getattr(model, "inputs", None)), split(y, getattr(model, "outputs", None))


def with_series_as_columns(part: Any) -> Any:
    """Give each Series of single values the shape ``[rows, 1]``, as Keras does."""
    if isinstance(part, pd.Series):
        array = as_arrays(part)
        return array if len(array) and np.ndim(array[0]) else array[:, None]
    if isinstance(part, Mapping):
        return {key: with_series_as_columns(each) for key, each in part.items()}
    if type(part) in (list, tuple):
        return type(part)(map(with_series_as_columns, part))
    return part


def for_keras(model: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Convert ``x`` and ``y`` for Keras, which reads a DataFrame as one matrix of one type."""
    x, y = by_column(model, x, y)
    if isinstance(x, ColumnList):
        x = _bound(x, "inputs", layout.declared_inputs(model), layout.input_names(model))
    if isinstance(y, ColumnList):
        y = _bound(y, "outputs", model.output, layout.output_names(model, model.output))
    return _of_one_type(x), _of_one_type(y)


def _bound(columns: ColumnList, kind: str, structure: Any, names: Sequence[Named]) -> Any:
    if len(columns) != len(names):
        raise ValueError(
            f"the model has the {kind} {[each.label for each in names]}, but the DataFrame has the "
            f"columns {columns.__fields__!r:.300}; select one for each"
        )
    given = list(map(named, columns.__fields__))
    pairs = bind(given, names, is_ordered=layout.is_ordered(structure))
    return tf.nest.pack_sequence_as(structure, [_dense(columns[n]) for n in pairs.values()])


def _of_one_type(part: Any) -> Any:
    if not isinstance(part, pd.DataFrame) or part.dtypes.nunique() <= 1:
        return part
    arrays = as_arrays(part)
    return list(map(_dense, arrays)) if isinstance(arrays, ColumnList) else np.asarray(arrays)


def _dense(column: np.ndarray) -> np.ndarray:
    """Stack a column whose cells hold lists."""
    holds_lists = column.dtype == object and len(column) and np.ndim(column[0])
    return np.stack(list(column)) if holds_lists else column
