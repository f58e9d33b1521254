"""Checks the user's arguments that are tensors of a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.data.schema import unused_name


def graph_tensor(name: str, value: Any, graph: tf.Graph | None = None) -> tf.Tensor:
    if isinstance(value, tf.Variable) and graph is not None and not tf.executing_eagerly():
        value = graph.as_graph_element(value)
    if not isinstance(value, tf.Tensor) or not tf.is_symbolic_tensor(value):
        raise TypeError(
            f"{name} must be a tensor of a graph built on dataset.tensors, "
            f"not a {type(value).__name__}"
        )
    if graph is not None and value.graph is not graph:
        raise ValueError(f"{name} belongs to another graph than the rest of the model")
    return value


def tensors(name: str, given: Any, graph: tf.Graph | None = None) -> Any:
    """Check nested dense tensors. As in TFPark, a list of one tensor gives that tensor."""
    if given is None or not tf.nest.flatten(given):
        raise ValueError(f"{name} must be one or more tensors, not {given!r}")
    for part in tf.nest.flatten(given):
        if isinstance(part, tf.RaggedTensor | tf.SparseTensor):
            raise TypeError(f"{name} must be dense tensors; convert the {type(part).__name__}")
        graph_tensor(name, part, graph)
    return given[0] if type(given) is list and len(given) == 1 else given


def named(name: str, given: Any, graph: tf.Graph) -> dict[str, tf.Tensor]:
    """Flatten nested tensors in written order, each under its dict key or else its op's name."""
    taken: set[str] = set()

    def pairs(key: str | None, part: Any) -> list[tuple[str, tf.Tensor]]:
        if isinstance(part, Mapping):
            return [pair for inner, each in part.items() for pair in pairs(str(inner), each)]
        if isinstance(part, list | tuple):
            return [pair for each in part for pair in pairs(None, each)]
        return [(unused_name(key or part.op.name, taken), part)]

    return dict(pairs(None, tensors(name, given, graph)))


def keyed(outputs: Any, names: Sequence[str] = ()) -> Mapping[str, Any]:
    """A SavedModel's outputs: a flat dict as it is, or else under ``names`` or their numbers."""
    flat = tf.nest.flatten(outputs)
    if isinstance(outputs, Mapping) and len(outputs) == len(flat):
        return outputs
    if not len(names) == len(flat) > 1:
        names = [f"output_{number}" for number in range(len(flat))]
    return dict(zip(names, flat, strict=True))


def feed_value(tensor: tf.Tensor, value: Any) -> np.ndarray:
    """``value`` as an array of the tensor's dtype and shape."""
    if tensor.dtype == tf.string:
        array = np.vectorize(tf.compat.as_bytes, otypes=[object])(np.array(value, object))
    else:
        array = np.array(value, tensor.dtype.as_numpy_dtype)
        if not (tensor.dtype.is_floating or np.array_equal(array, value)):
            raise ValueError
    tensor.shape.assert_is_compatible_with(array.shape)
    return array


def listed(value: Any) -> list[Any]:
    return [] if value is None else tf.nest.flatten(value)
