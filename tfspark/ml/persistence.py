"""How the Spark ML stages are saved. ``docs/spark-ml.md`` describes the format.

A stage gives what it holds besides its params by ``_content``, as JSON fields and arrays, and is
made again from those by ``_from_content``.
"""

import hashlib
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import pyarrow as pa
import tensorflow.compat.v1 as tf
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.errors import TFSparkError
from tfspark.graph import op_libraries
from tfspark.graph.side_effects import first_acting_op
from tfspark.ml.params import reset_uid
from tfspark.settings import TRUST_STAGES
from tfspark.spark import backends
from tfspark.spark.scoring.model_broadcast import chunk_arrays

FORMAT_VERSION = 1
GRAPH = ".graph"  # the array that holds a transformer's graph
_KEY = "tfspark"  # in Spark's metadata
_SCHEMA = "name string, start long, content binary"

Arrays = Mapping[str, np.ndarray]


class Writer(MLWriter):
    """Writes through Spark, so any of Spark's file systems works."""

    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        path = os.fspath(path)
        # This may fail, so it comes before Spark deletes the stage that is overwritten.
        self._fields, self._arrays = self._stage._content()
        if self.shouldOverwrite and is_remote():
            # PySpark's own way to empty the folder needs a JVM. This write leaves no data file.
            nothing = self.sparkSession.range(0).selectExpr("id", "id AS folder").write
            nothing.option("partitionOverwriteMode", "static").parquet(path, "overwrite", "folder")
            return self.saveImpl(path)
        super().save(path)

    def saveImpl(self, path: str) -> None:
        encoded = {name: _encoded(array) for name, array in self._arrays.items()}
        index = {
            name: {"dtype": array.dtype.name, "shape": array.shape, **_summary(encoded[name])}
            for name, array in self._arrays.items()
        }
        session = self.sparkSession
        backend = backends.of(session)
        backend.prepare()
        groups = list(map(backend.broadcast, chunk_arrays(encoded)))

        def rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for number in (number for batch in batches for number in batch[0].to_pylist()):
                for name, start, part in groups[number].value:
                    yield pa.record_batch(
                        {"name": [name], "start": [start], "content": [bytes(part)]}
                    )

        numbers = session.range(0, len(groups), 1, len(groups))
        numbers.mapInArrow(rows, _SCHEMA).write.parquet(posixpath.join(path, "data"))
        own = {"format_version": FORMAT_VERSION, "arrays": index, **self._fields}
        DefaultParamsWriter.saveMetadata(self._stage, path, _owner(self), {_KEY: own})


class Reader(MLReader):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str | os.PathLike[str]) -> Any:
        path = os.fspath(path)
        metadata = DefaultParamsReader.loadMetadata(path, _owner(self))
        if metadata["class"] != f"tfspark.{self._kind.__name__}":
            raise TFSparkError(f"{path} holds a {metadata['class']}; load it with that class")
        fields = metadata[_KEY]
        if fields["format_version"] > FORMAT_VERSION:
            raise TFSparkError(
                f"{path} has format version {fields['format_version']}, and this tfspark reads up "
                f"to {FORMAT_VERSION}; upgrade tfspark"
            )
        arrays = _read(self.sparkSession, path, fields["arrays"])
        if GRAPH in arrays and not backends.of(self.sparkSession).settings().trusts_stages:
            arrays = {**arrays, GRAPH: _as_data(arrays[GRAPH], path)}
        stage = self._kind._from_content(fields, arrays)
        reset_uid(stage, metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage


def _owner(access: MLReader | MLWriter) -> Any:
    """What PySpark reads and writes metadata with. Before Spark 4 it takes no session."""
    return access.sparkSession if is_remote() else access.sc


def _read(session: SparkSession, path: str, index: Mapping[str, Any]) -> Arrays:
    contents = {name: np.zeros(entry["bytes"], np.uint8) for name, entry in index.items()}
    table = session.read.schema(_SCHEMA).parquet(posixpath.join(path, "data"))
    # A file at a time, so that no task's result outgrows the driver's heap.
    for file in table.inputFiles():
        for name, start, content in session.read.schema(_SCHEMA).parquet(file).collect():
            contents[name][start : start + len(content)] = np.frombuffer(content, np.uint8)
    for name, entry in index.items():
        if _summary(contents[name])["sha256"] != entry["sha256"]:
            raise TFSparkError(f"{path} is damaged: part of {name!r} is missing or has changed")
    return {name: _decoded(contents[name], entry) for name, entry in index.items()}


def _as_data(graph: np.ndarray, path: str) -> np.ndarray:
    """Refuse a graph that would write files or run code when it scores."""
    saved, graph_def = (tf.GraphDef.FromString(graph.tobytes()) for _ in range(2))
    op_libraries.record_anew(graph_def)
    if (node := first_acting_op(graph_def)) is None:
        return graph if graph_def == saved else np.frombuffer(graph_def.SerializeToString(), "u1")
    if op_libraries.definition(node.op) is None:
        raise TFSparkError(f"{path} has the op {node.op!r}; import its package before you load it")
    raise TFSparkError(
        f"{path} has the op {node.op!r}, which can write files or run code; if you trust the "
        f"stage, set {TRUST_STAGES}=true"
    )


def _summary(content: np.ndarray) -> dict[str, Any]:
    return {"bytes": content.size, "sha256": hashlib.sha256(content.data).hexdigest()}


def _encoded(array: np.ndarray) -> np.ndarray:
    if array.dtype != object:
        return array.reshape(-1).view(np.uint8)
    strings = [item.decode("latin-1") for item in array.flat]
    return np.frombuffer(json.dumps(strings).encode(), np.uint8)


def _decoded(content: np.ndarray, entry: Mapping[str, Any]) -> np.ndarray:
    if entry["dtype"] != "object":
        return content.view(entry["dtype"]).reshape(entry["shape"])
    strings = [item.encode("latin-1") for item in json.loads(content.tobytes())]
    return np.array(strings, object).reshape(entry["shape"])
