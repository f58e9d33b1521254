"""Orca's helper that adds an RDD of predictions to the DataFrame that they were made for."""

from __future__ import annotations

from typing import Any

import numpy as np
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DataType, FloatType, StructField, StructType

from tfspark.spark.core import RDD


def convert_predict_rdd_to_dataframe(df: DataFrame, prediction_rdd: RDD) -> DataFrame:
    """``df`` with the column ``prediction``. The RDD must be partitioned as ``df`` is.

    A number gives a float, a vector an ML vector, and a higher rank nested arrays. A list of
    outputs gives an array of ML vectors.
    """
    if "prediction" in df.columns:
        raise ValueError("the DataFrame has a column 'prediction' already; drop or rename it")

    def with_prediction(pair: tuple[Any, Any]) -> tuple[Any, ...]:  # nested, to be pickled by value
        row, found = pair
        if isinstance(found, list):
            return (*row, [Vectors.dense(np.ravel(output)) for output in found])
        array = np.asarray(found, float)
        return (*row, Vectors.dense(array) if array.ndim == 1 else array.tolist())

    column = StructField("prediction", _column_type(next(iter(prediction_rdd.take(1)), 0.0)))
    rows = df.rdd.zip(prediction_rdd).map(with_prediction)
    return df.sparkSession.createDataFrame(rows, StructType([*df.schema.fields, column]))


def _column_type(prediction: Any) -> DataType:
    if isinstance(prediction, list):
        return ArrayType(VectorUDT())
    if np.ndim(prediction) == 1:
        return VectorUDT()
    kind: DataType = FloatType()
    for _ in range(np.ndim(prediction)):
        kind = ArrayType(kind)
    return kind
