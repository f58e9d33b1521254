"""Traces the standardizing and splitting of a ``TextVectorization``, for the executors to run."""

from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.schema import FieldSpec
from tfspark.errors import TrainingError
from tfspark.graph.maps.program import Mapped, Rows, compiled
from tfspark.graph.maps.resources import copies_of
from tfspark.graph.maps.runner import Program
from tfspark.graph.maps.stages import Map, Record
from tfspark.graph.tracing import with_autograph

_INPUTS = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)


def trace_tokenizer(layer: Any, spec: FieldSpec) -> Program:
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

    stage = Map.trace(tf.autograph.experimental.do_not_convert(tokenize), _INPUTS)
    if stage.obstacle:
        raise TrainingError(
            f"the layer's standardize or split {stage.obstacle}, so the executors cannot run it; "
            f"write it with TensorFlow's ops, or do that work in a transform={stage.where}"
        )
    with tf.Graph().as_default():
        inputs = [tf.placeholder(each.dtype, each.shape) for each in _INPUTS]
        copies, fills = copies_of(stage.captures)
        outputs = stage.call(inputs, record := Record(copies=copies))
    return compiled(inputs, Mapped(list(map(Rows, outputs)), fills, record.replay.lines))


def _by_record(tokens: Any) -> tf.RaggedTensor:
    if isinstance(tokens, tf.SparseTensor):
        return tf.RaggedTensor.from_sparse(tokens)
    if isinstance(tokens, tf.RaggedTensor):
        return tokens.merge_dims(1, -1)
    return tf.RaggedTensor.from_tensor(tf.reshape(tokens, [tf.shape(tokens)[0], -1]))
