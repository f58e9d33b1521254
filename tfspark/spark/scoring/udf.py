"""Adds a column of predictions to a DataFrame, through Arrow."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from tfspark.compiler.inference_graph import TensorInfo, nest
from tfspark.data.blocks import Block
from tfspark.data.column import offsets
from tfspark.spark.connect.partitions import FramePartitions
from tfspark.spark.scoring import parquet_columns
from tfspark.spark.scoring.batch_predictor import BatchPredictor, Rows
from tfspark.spark.scoring.partition_reader import PartitionReader

# Predictions go back to Spark in batches of a bounded size, since an output may be far wider than
# its input. The limit on rows bounds the input rows that wait for them.
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 4096

# For each TensorFlow dtype, the nearest Spark type and its Arrow name.
_TYPES: dict[str, tuple[T.DataType, str]] = {
    "bool": (T.BooleanType(), "bool"),
    "string": (T.StringType(), "string"),
    "float64": (T.DoubleType(), "float64"),
    **dict.fromkeys(["float16", "bfloat16", "float32"], (T.FloatType(), "float32")),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], (T.IntegerType(), "int32")),
    **dict.fromkeys(["uint32", "int64"], (T.LongType(), "int64")),
}


def require_new_column(frame: DataFrame, name: str) -> None:
    if name.lower() in map(str.lower, frame.columns):
        raise ValueError(f"the DataFrame has a column {name!r} already; drop or rename it")


def with_predictions(
    frame: DataFrame, columns: Sequence[Column], name: str, predict: ColumnPredictor
) -> DataFrame:
    require_new_column(frame, name)
    net = predict.predictor.model.net
    kind = _spark_type(net.structure, net.outputs)
    packed = F.struct(*(each.alias(f"c{n}") for n, each in enumerate(columns)))
    if arrow_udf := getattr(F, "arrow_udf", None):
        # Spark infers the kind of UDF from these type hints.
        def prediction(structs: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return predict(structs)

        return frame.withColumn(name, arrow_udf(prediction, kind)(packed))
    # Before Spark 4.1, only mapInArrow gives Arrow data, and it passes all the columns.
    schema = T.StructType([*frame.schema.fields, T.StructField(name, kind)])
    return frame.withColumn(name, packed).mapInArrow(partial(_replace_last_column, predict), schema)


def only_predictions(blocks: FramePartitions, name: str, predictor: BatchPredictor) -> DataFrame:
    """A DataFrame with one column, for records that did not come from a DataFrame."""
    net = predictor.model.net

    def predict(own: Iterable[Block]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch([array], [name]) for array in _predicted(predictor, own))

    kind = _spark_type(net.structure, net.outputs)
    return blocks.to_frame(predict, T.StructType([T.StructField(name, kind)]))


@dataclass(frozen=True, eq=False)
class ColumnPredictor:
    """The UDF: maps structs of the input columns to predictions, in arrays of a bounded size."""

    read: PartitionReader
    predictor: BatchPredictor
    in_files: Sequence[str] | None = None  # the columns' names, if a struct is a row's address

    def __call__(self, structs: Iterable[pa.StructArray]) -> Iterator[pa.Array]:
        batches: Iterator[pa.RecordBatch] = map(pa.RecordBatch.from_struct_array, structs)
        if self.in_files is not None:
            batches = parquet_columns.read_rows(self.in_files, batches)
        return _predicted(self.predictor, self.read(batches))


def _predicted(predictor: BatchPredictor, blocks: Iterable[Block]) -> Iterator[pa.Array]:
    net = predictor.model.net
    waiting: list[pa.Array] = []
    rows = size = 0
    for outputs in predictor.outputs(blocks):
        columns = list(map(_to_list_array, net.outputs, outputs))
        whole = _to_struct_array(nest(net.structure, columns))
        step = max(1, len(whole) * _BATCH_BYTES // max(whole.nbytes, 1))
        for start in range(0, len(whole), step):
            waiting.append(whole[start : start + step])
            rows, size = rows + len(waiting[-1]), size + waiting[-1].nbytes
            if rows >= _BATCH_ROWS or size >= _BATCH_BYTES:
                yield pa.concat_arrays(waiting)
                waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_arrays(waiting)


def _replace_last_column(
    predict: Callable[[Iterable[pa.Array]], Iterator[pa.Array]], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Replace each batch's last column with its predictions, which come in other batch sizes."""
    pending = deque[pa.RecordBatch]()

    def structs() -> Iterator[pa.Array]:
        for batch in filter(len, batches):
            pending.append(batch)
            yield batch.columns[-1]

    for predictions in predict(structs()):
        while len(predictions):
            batch = pending.popleft()
            if len(batch) > len(predictions):
                pending.appendleft(batch[len(predictions) :])
                batch = batch[: len(predictions)]
            own, predictions = predictions[: len(batch)], predictions[len(batch) :]
            yield pa.record_batch([*batch.columns[:-1], own], batch.schema.names)


def _fields(structure: Any) -> dict[str, Any]:
    """Name the parts of a nested output. A list's are _1, _2..., as Spark names a tuple's."""
    if isinstance(structure, Mapping):
        return {str(key): part for key, part in structure.items()}
    names = getattr(structure, "_fields", None) or [f"_{n + 1}" for n in range(len(structure))]
    return dict(zip(names, structure, strict=True))


def _spark_type(structure: Any, outputs: Sequence[TensorInfo]) -> T.DataType:
    if not isinstance(structure, int):
        types = {key: _spark_type(part, outputs) for key, part in _fields(structure).items()}
        return T.StructType(list(map(T.StructField, types, types.values())))
    output = outputs[structure]
    if not output.shape or output.dtype not in _TYPES:
        raise ValueError(
            f"the output {output.name!r} is {output.dtype} {output.shape or 'of no known rank'}, "
            "which fits no column; cast it, or give its squeeze an axis"
        )
    kind = _TYPES[output.dtype][0]
    for _ in output.shape[1:]:
        kind = T.ArrayType(kind)
    return kind


def _to_list_array(output: TensorInfo, rows: Rows) -> pa.Array:
    if isinstance(rows, list):
        flat, shapes = np.concatenate(rows, axis=None), np.array([row.shape for row in rows])
    else:
        flat, shapes = rows.reshape(-1), np.broadcast_to(rows.shape[1:], (len(rows), rows.ndim - 1))
    dtype = _TYPES[output.dtype][1]
    values = pa.array(flat if dtype == "string" else flat.astype(dtype, copy=False), dtype)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = pa.ListArray.from_arrays(offsets(lengths).astype(np.int32), values)
    return values


def _to_struct_array(value: Any) -> pa.Array:
    if isinstance(value, pa.Array):
        return value
    fields = _fields(value)
    return pa.StructArray.from_arrays(list(map(_to_struct_array, fields.values())), list(fields))
