"""The gradients of a layer that takes a sparse tensor, as rows of its weights."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfspark.graph.op_types import IDENTITIES, SPARSE_ROW_GRADIENTS


def as_rows(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | tf.IndexedSlices:
    """The gradient of ``tf.sparse.sparse_dense_matmul`` as rows; TensorFlow makes it dense."""
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    op = gradient.op
    while op.type in IDENTITIES:
        op = op.inputs[0].op
    is_product = op.type == "SparseTensorDenseMatMul" and gradient.dtype.is_floating
    if not is_product or not op.get_attr("adjoint_a") or op.get_attr("adjoint_b"):
        return gradient
    indices, values, _, by_record = op.inputs
    return tf.IndexedSlices(values[:, None] * tf.gather(by_record, indices[:, 0]), indices[:, 1])


def are_distinct(ids: tf.Tensor) -> bool:
    """Whether a gradient's indices come straight from an op that makes them distinct."""
    while ids.op.type in (*IDENTITIES, "Cast", "Reshape"):
        ids = ids.op.inputs[0]
    return ids.op.type in SPARSE_ROW_GRADIENTS or (ids.op.type == "Unique" and not ids.value_index)
