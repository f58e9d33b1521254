"""Traces the standardizing and splitting of a ``TextVectorization``, for the executors to run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import InferenceGraph
from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.schema import FieldSpec
from tfspark.graph.graph_defs import ResourceUses
from tfspark.graph.source_map import where
from tfspark.graph.tracing import Capture, GraphBuilder, Trace, with_autograph
from tfspark.graph.variable_store import VariableStore


def trace_tokenizer(layer: Any, spec: FieldSpec) -> InferenceGraph:
    """Returns a graph from a block's strings and its records' sizes to its ``Tokens``.

    Uses a private Keras API: the layer gives its tokens in no other way.
    """

    def tokenize(strings: tf.Tensor, sizes: tf.Tensor) -> list[tf.Tensor]:
        if spec.varies:
            batch = tf.RaggedTensor.from_row_lengths(strings, sizes, validate=False)
        else:
            batch = tf.reshape(strings, [-1, *(spec.shape or [1])])
        tokens = _by_record(with_autograph(layer._preprocess)(batch))
        return [*tf.unique(tokens.values), tokens.value_rowids()]

    builder = _ConstantCaptures()
    with builder.graph.as_default():
        inputs = [tf.placeholder(tf.string, [None]), tf.placeholder(tf.int64, [None])]
    outputs = builder.inline(Trace.of(tokenize, inputs), inputs, "tokenizer").results
    model = ModelSpec(inputs=dict(enumerate(inputs)), open_store=lambda: builder, outputs=outputs)
    return extraction.extract(model)


def _by_record(tokens: Any) -> tf.RaggedTensor:
    if isinstance(tokens, tf.SparseTensor):
        return tf.RaggedTensor.from_sparse(tokens)
    if isinstance(tokens, tf.RaggedTensor):
        return tokens.merge_dims(1, -1)
    return tf.RaggedTensor.from_tensor(tf.reshape(tokens, [tf.shape(tokens)[0], -1]))


class _ConstantCaptures(GraphBuilder, VariableStore):
    """Copies the tensors and tables, such as stop words, that the user's callables refer to.

    It is also the ``VariableStore`` of its graph, which has no variables.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def copy_captures(
        self, trace: Trace, graph_def: tf.GraphDef, captures: Sequence[Capture]
    ) -> list[tf.Tensor]:
        return [self._copy(ResourceUses(graph_def), *capture) for capture in captures]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        assert not values

    def table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self._tables[name]

    def _copy(self, uses: ResourceUses, outer: Any, inner: tf.Tensor) -> tf.Tensor:
        if outer.dtype != tf.resource:
            value = outer.numpy()
            with self.graph.as_default():
                return tf.constant(value, outer.dtype)
        users = [path[-1] for path in uses.of(inner.op.name)]
        if {node.op for node in users} != {"LookupTableFindV2"}:
            raise ValueError(
                "the layer's standardize or split uses a variable, or a resource other than a "
                "table that it looks keys up in, which cannot be sent to the executors; do that "
                f"work in the dataset's transform={where(inner.consumers()[0])}"
            )
        types = users[0].attr["Tin"].type, users[0].attr["Tout"].type
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=outer, Tkeys=types[0], Tvalues=types[1]
        )
        with self.graph.as_default():
            table = tf.raw_ops.HashTableV2(key_dtype=types[0], value_dtype=types[1])
        self._tables[table.op.name] = keys.numpy(), values.numpy()
        return table
