"""Copies the user's graph, so that gradients can be added without changing the original.

Differentiating a ``tf.cond``, a ``tf.while_loop`` or a function call rewrites that op. Done in the
user's graph, this would break every session that has already run it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import meta_graph, ops

from tfspark.errors import TrainingError
from tfspark.graph import devices, op_libraries
from tfspark.graph.op_types import CALLS
from tfspark.graph.source_map import where
from tfspark.graph.traversal import nested_ops

_GRAPH_BYTES = 2_000_000_000  # protobuf's limit, less some room for the ops
_GRADIENT = "_gradient_op_type"
_CUSTOM = b"CustomGradient-"
_ORIGINAL = "_tfspark_custom_gradient"
_BRIDGE = "TFSparkBridgedGradient"
_CALL_BRIDGE = "TFSparkCallGradient"


class GraphCopy(tf.Graph):
    """A graph with the original's ops under the same names, and their inferred shapes."""

    def __init__(self, original: tf.Graph) -> None:
        require_small_enough(original)
        super().__init__()
        marked = (op for op in nested_ops(original) if op.type == "IdentityN")
        #: The original's ops, by the name under which each one's gradient is registered.
        self.custom_gradient_ops = {op.node_def.attr[_GRADIENT].s: op for op in marked}
        #: The gradient of each ``tf.function``, by its name.
        self.call_gradients = _call_gradients(original)
        graph_def = original.as_graph_def(add_shapes=True)
        bodies = [function.node_def for function in graph_def.library.function]
        for node in (node for nodes in (graph_def.node, *bodies) for node in nodes):
            if _GRADIENT in node.attr and node.attr[_GRADIENT].s.startswith(_CUSTOM):
                node.attr[_ORIGINAL].s = node.attr[_GRADIENT].s
                node.attr[_GRADIENT].s = _BRIDGE.encode()
            elif node.op in CALLS and node.attr["f"].func.name in self.call_gradients:
                node.attr[_GRADIENT].s = _CALL_BRIDGE.encode()
        _import_with_contexts(graph_def, original, self)

    def lookup(self, element: Any) -> Any:
        """The copy of a tensor or an op of the original."""
        return self.as_graph_element(element.name)


def pruned(graph: tf.Graph, ops: Iterable[tf.Operation], add_shapes: bool = False) -> tf.GraphDef:
    """Serialize only ``ops``, for another machine. This drops initializers, which may be large."""
    names = {op.name for op in ops}
    whole = graph.as_graph_def(add_shapes=add_shapes)
    kept = tf.GraphDef(versions=whole.versions, library=whole.library)
    kept.node.extend(node for node in whole.node if node.name in names)
    devices.make_portable(kept)
    op_libraries.record(kept)
    return kept


def require_small_enough(graph: tf.Graph) -> None:
    constants = [op for op in nested_ops(graph) if op.type == "Const"]
    total = sum(map(_constant_bytes, constants))
    if total > _GRAPH_BYTES:
        largest = max(constants, key=_constant_bytes)
        raise TrainingError(
            f"the graph's constants take {total / 1e9:.1f} GB, and a graph over 2 GB cannot be "
            f"sent to the workers; the largest is {largest.name!r} "
            f"({_constant_bytes(largest) / 1e9:.1f} GB). Make it a variable that starts at zero, "
            f"and fill that with variable.load(array, optimizer.sess){where(largest)}"
        )


def _constant_bytes(op: tf.Operation) -> int:
    (value,) = op.outputs
    size = (value.shape.num_elements() or 0) * value.dtype.size
    # A constant of one repeated number stores it once, so a large one has to be measured.
    return op.node_def.ByteSize() if size > 1 << 20 else size


def _import_with_contexts(graph_def: tf.GraphDef, original: tf.Graph, copy: tf.Graph) -> None:
    """Import the ops with their TF 1 control-flow contexts, which ``tf.gradients`` needs.

    Uses a private TensorFlow API: ``tf.train.import_meta_graph`` would log, in a notebook, that
    the graph has no variables to restore.
    """
    contexts = [tf.GraphKeys.COND_CONTEXT, tf.GraphKeys.WHILE_CONTEXT]
    bundle = tf.train.export_meta_graph(
        graph_def=graph_def, graph=original, collection_list=contexts
    )
    with copy.as_default():
        meta_graph.import_scoped_meta_graph(bundle)


def _call_gradients(graph: tf.Graph) -> dict[str, Callable[..., Any]]:
    """Uses a private TensorFlow API: a call's gradient is a Python attribute, which no copy has.

    TensorFlow would fall back on a gradient that lacks most ops, and that runs the function again,
    with other random numbers.
    """
    calls = (op for op in nested_ops(graph) if op.type in CALLS and op._gradient_function)
    return {op.get_attr("f").name: op._gradient_function for op in calls}


def _copy_of(op: tf.Operation) -> GraphCopy:
    graph = op.graph
    while not isinstance(graph, GraphCopy):
        graph = graph.outer_graph
    return graph


@tf.RegisterGradient(_CALL_BRIDGE)
def _call_gradient(op: tf.Operation, *incoming: Any) -> Any:
    """The gradient makes the op call another function, which has the same gradient."""
    gradients = _copy_of(op).call_gradients
    gradient = gradients[op.get_attr("f").name]
    found = gradient(op, *incoming)
    gradients[op.get_attr("f").name] = gradient
    return found


@tf.RegisterGradient(_BRIDGE)
def _bridged_gradient(op: tf.Operation, *incoming: Any) -> Any:
    """The gradient of a ``tf.custom_gradient``, such as ``tf.nn.swish``, in the copy.

    The user's gradient function closes over tensors of the original graph. It is traced there,
    which adds no op, and the trace is called here on the copies of those tensors. Uses private
    TensorFlow APIs: no public one looks up a gradient function or calls a trace on other captures.
    """
    original = _copy_of(op).custom_gradient_ops[op.get_attr(_ORIGINAL)]
    given = {n: tf.convert_to_tensor(part) for n, part in enumerate(incoming) if part is not None}

    def gradient(*parts: tf.Tensor) -> Any:
        known = dict(zip(given, parts, strict=True))
        function = ops.get_gradient_function(original)
        return function(original, *map(known.get, range(len(incoming))))

    def lookup(tensor: tf.Tensor) -> tf.Tensor:
        source, target = original.graph, op.graph
        while tensor.graph is not source:
            source, target = source.outer_graph, target.outer_graph
        for number, argument in enumerate(getattr(source, "inputs", ())):
            if argument is tensor:
                return target.inputs[number]
        return target.get_tensor_by_name(tensor.name)

    with original.graph.as_default():
        specs = [tf.TensorSpec(part.shape, part.dtype) for part in given.values()]
        trace = tf.function(gradient, autograph=False).get_concrete_function(*specs)
    return trace._call_flat(list(given.values()), list(map(lookup, trace.captured_inputs)))
