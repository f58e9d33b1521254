"""Asks TensorFlow's own shape functions, by building single ops in a scratch graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.graph.symbolic.live import tensor_attrs
from tfspark.graph.symbolic.nodes import MOST_ELEMENTS, Node, shape_from_proto
from tfspark.graph.symbolic.values import ShapeFailure, Spec, element_count, known
from tfspark.tracebacks import first_sentence

_FOLLOWED = {"bool", "int8", "int16", "int32", "int64", "uint8", "float32", "float64"}
_OPAQUE = {"resource", "variant"}


def dtype_attr(node: Node, name: str) -> str | None:
    enum = node.attr(name)
    return tf.as_dtype(enum).base_dtype.name if enum else None


def array_spec(value: Any, dtype: str | None) -> Spec:
    array = np.asarray(value)
    if dtype not in _FOLLOWED or array.size > MOST_ELEMENTS:
        return Spec(dtype, array.shape)
    return Spec(dtype, array.shape, tuple(array.astype(dtype).ravel().tolist()))


def const_spec(node: Node) -> Spec:
    dtype = dtype_attr(node, "dtype")
    if "value" not in node.attrs:
        return Spec(dtype, node.declared_shape(0))
    proto = node.attrs["value"].tensor
    shape = shape_from_proto(proto.tensor_shape)
    if dtype not in _FOLLOWED or (element_count(shape) or 0) > MOST_ELEMENTS:
        return Spec(dtype, shape)
    return array_spec(tf.make_ndarray(proto), dtype)


def placeholder_spec(node: Node) -> Spec:
    if dtype_attr(node, "dtype") in _OPAQUE:  # a handle's shape is not that of its contents
        return Spec(dtype_attr(node, "dtype"))
    declared = node.declared_shape(0)  # set_shape may have told more than the attribute does
    return Spec(dtype_attr(node, "dtype"), node.attr("shape") if declared is None else declared)


class ShapeFunctions:
    """Calls shape functions in a scratch graph of placeholders and small constants."""

    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._names = itertools.count()
        self._tensors: dict[Spec, Any] = {}

    def __call__(
        self, op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Spec]
    ) -> list[Spec] | None:
        """Returns the outputs, or None for an op that cannot be built here with any shapes."""
        try:
            return self._build(op_type, attrs, inputs)
        except (ValueError, TypeError, RuntimeError, tf.errors.OpError) as error:
            blind = [Spec(spec.dtype) for spec in inputs]
            if blind == list(inputs) or self(op_type, attrs, blind) is None:
                return None
            raise ShapeFailure(first_sentence(str(error))) from None

    def _build(self, op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Spec]) -> list[Spec]:
        public = {name: attrs[name] for name in attrs if not name.startswith("_")}
        tensors = [self._tensor(spec) for spec in inputs]
        return [_spec_of(tensor) for tensor in self._op(op_type, public, tensors).outputs]

    def _op(self, op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Any] = ()) -> Any:
        """Adds an op in half the time that ``Graph.create_op`` takes."""
        node_def = tf.NodeDef(name=f"op{next(self._names)}", op=op_type, attr=attrs)
        return tf.Operation.from_node_def(node_def, self._graph, list(inputs))

    def _tensor(self, spec: Spec) -> Any:
        if spec not in self._tensors:
            with self._graph.as_default():
                self._tensors[spec] = self._make(spec)
        return self._tensors[spec]

    def _make(self, spec: Spec) -> Any:
        dtype, shape, const, items = spec
        if dtype is None:
            raise TypeError("the input comes from an unknown op")
        if dtype in _OPAQUE or items is not None:
            return tf.placeholder(dtype)
        if const is not None and None not in const:
            return tf.constant(np.array(const, dtype).reshape(known(shape) or ()))
        if const is not None and shape is not None and len(shape) == 1:
            # Shape functions read a partly known shape when it is packed from scalars.
            parts = [Spec(dtype, (), None if part is None else (part,)) for part in const]
            return tf.stack([self._tensor(part) for part in parts])
        attrs = tensor_attrs(tf.as_dtype(dtype), tf.TensorShape(shape))
        return self._op("Placeholder", attrs).outputs[0]


def _spec_of(tensor: Any) -> Spec:
    dtype = tensor.dtype.base_dtype.name
    if dtype in _OPAQUE or tensor.shape.rank is None:
        return Spec(dtype)
    return Spec(dtype, tuple(tensor.shape.as_list()))
