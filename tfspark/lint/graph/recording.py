"""Records the ops under a ``GradientTape``, eager or traced, and reads them as a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.op_def_library import value_to_attr_value

from tfspark.graph.symbolic.live import function_reader, read_live, tensor_attrs
from tfspark.graph.symbolic.nodes import MOST_ELEMENTS, Edge, Function, Graph, Node, Site
from tfspark.graph.symbolic.schedule import needed_by
from tfspark.graph.symbolic.stored import op_definition
from tfspark.lint.graph.frames import StackFrame, frames_below_user, python_frames
from tfspark.tracebacks import SourceLine


class _EagerOp(NamedTuple):
    type: str
    inputs: Sequence[Any]
    attrs: Sequence[Any]  # names and values in turn
    outputs: Sequence[Any]
    frames: list[StackFrame]
    function: Any  # the traced function that the op calls, if it calls one


class Recording:
    """Holds the ops between ``start`` and ``stop``, and their tensors, so that ids stay unique.

    ``better_line`` may name a line for the op that is being made, in place of its caller's.

    Private API: ``op_callbacks``, on which ``tf.debugging.enable_check_numerics`` is built.
    TensorFlow has no public way to see the ops that a tape records.
    """

    def __init__(self, better_line: Callable[[], SourceLine | None]) -> None:
        self._better_line = better_line
        self._ops: list[_EagerOp] = []
        self._traced: dict[Any, SourceLine | None] = {}  # the ops of a tf.function
        self._graph = None if tf.executing_eagerly() else tf.get_default_graph()

    def start(self) -> None:
        op_callbacks.add_op_callback(self._record)

    def stop(self) -> None:
        op_callbacks.remove_op_callback(self._record)

    def shapes(self) -> frozenset[str]:
        """Returns the shapes that occur, which tell one batch size from another."""
        ops = (*self._ops, *self._traced)
        return frozenset(str(output.shape) for op in ops for output in op.outputs)

    def graph(self, loss: Any, trained: Sequence[tf.Variable]) -> Graph:
        """Returns the graph of a loss. An eager tensor from before the recording is a constant."""
        return self._read([loss], [], trained)

    def unfinished_graph(self) -> Graph | None:
        """Returns the graph of all that has been computed, as metrics with no loss."""
        ops = (*self._ops, *self._traced)
        read = {id(tensor) for op in ops for tensor in op.inputs}
        ends = [tensor for op in ops for tensor in op.outputs if id(tensor) not in read]
        return self._read([], ends, []) if ends else None

    def _read(self, losses: list[Any], metrics: list[Any], trained: Sequence[tf.Variable]) -> Graph:
        if any(map(tf.is_symbolic_tensor, (*losses, *metrics))):
            return read_live(losses, metrics=metrics, trained=trained, relocate=self._site)
        variables = {id(variable.handle): variable for variable in trained}
        edges: dict[int, Edge] = {}
        frozen = set()

        def edge(tensor: Any, frames: list[StackFrame]) -> Edge:
            if id(tensor) not in edges:
                node = _leaf(f"tensor_{len(edges)}", tensor, variables.get(id(tensor)))
                node.frames, edges[id(tensor)] = frames, (node, 0)
                if tensor.dtype == tf.resource and id(tensor) not in variables:
                    frozen.add(node.name)
            return edges[id(tensor)]

        for number, op in enumerate(self._ops):
            op_type = "StatefulPartitionedCall" if op.function else op.type
            node = Node(f"{op.type}_{number}", op_type, _attrs(op))
            node.frames, node.inputs = op.frames, [edge(tensor, op.frames) for tensor in op.inputs]
            for index, output in enumerate(op.outputs):
                edges[id(output)] = (node, index)
        results, beside = ([edge(tensor, []) for tensor in part] for part in (losses, metrics))
        nodes = needed_by(node for node, _ in (*results, *beside))
        function = _function_reader([op.function for op in self._ops if op.function])
        return Graph(results, nodes, function, frozenset(frozen), metrics=beside)

    def _site(self, op: Any, line: SourceLine | None) -> Site | None:
        better = self._traced.get(op)
        return (better, None) if better else None

    def _record(
        self, op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, *_: Any, **named: Any
    ) -> None:
        graph = named.get("graph")  # an eager op comes without one
        if graph is not self._graph or not outputs:
            return
        line = self._better_line()
        if graph is not None:
            self._traced[outputs[0].op] = line
            return
        frames = [frame for frame in frames_below_user() if frame.module != __name__]
        if line:
            frames[0] = StackFrame(line.filename, line.line, "", "")
        name = tf.compat.as_str(op_type)
        function = None if op_definition(name) else _running_function()
        self._ops.append(_EagerOp(name, [*inputs], attrs or (), [*outputs], frames, function))


def _running_function() -> Any:
    """Returns the traced function whose call is on the stack.

    Private API: ``AtomicFunction``. A callback gets only the name, and the definition under that
    name lacks the tracebacks that lead to the user's lines.
    """
    owners = (frame.f_locals.get("self") for frame in python_frames())
    return next((owner for owner in owners if type(owner).__name__ == "AtomicFunction"), None)


def _function_reader(called: Sequence[Any]) -> Callable[[str], Function | None]:
    """Returns a reader for the functions that were called eagerly, and for those that they call.

    Private API: ``Graph._add_function_recursive``, the counterpart of ``registered_function``.
    """
    scratch = tf.Graph()
    for function in called:
        scratch._add_function_recursive(function, overwrite=True)
    return function_reader(scratch)


def _leaf(name: str, tensor: Any, variable: tf.Variable | None) -> Node:
    if variable is not None:
        return Node(name, "VarHandleOp", tensor_attrs(variable.dtype, variable.shape))
    if tensor.dtype == tf.resource:
        return Node(name, "VarHandleOp", tensor_attrs(tf.float32, tf.TensorShape(None)))
    attrs = {"dtype": _attr("type", tensor.dtype), "_output_shapes": _shapes([tensor])}
    if tensor.dtype.is_numpy_compatible and tensor.shape.num_elements() <= MOST_ELEMENTS:
        attrs["value"] = tf.AttrValue(tensor=tf.make_tensor_proto(tensor.numpy(), tensor.dtype))
    return Node(name, "Const", attrs)


def _attrs(op: _EagerOp) -> dict[str, Any]:
    """Returns an op's attributes as protos."""
    given = dict(zip(op.attrs[::2], op.attrs[1::2], strict=True))
    attrs = {"_output_shapes": _shapes(op.outputs)}
    if op.function:
        attrs["f"] = tf.AttrValue(func=tf.NameAttrList(name=op.type))
    for declared in getattr(op_definition(op.type), "attr", ()):
        if given.get(declared.name) is not None:
            attrs[declared.name] = _attr(declared.type, given[declared.name])
    return attrs


def _shapes(tensors: Sequence[Any]) -> Any:
    return _attr("list(shape)", [tensor.shape for tensor in tensors])


def _attr(kind: str, value: Any) -> Any:
    """Private API: ``value_to_attr_value``, with which TensorFlow makes an op's attributes."""
    is_opaque = "func" in kind or "tensor" in kind  # which leaves the op unknown
    value = bool(value) if kind == "bool" else value  # an eager op takes any number
    return tf.AttrValue() if is_opaque else value_to_attr_value(value, kind, "")
