"""Copies a traced function's ops into the default graph, for one record.

The copy has its calls inlined, its random ops stateless, and nothing that needs an absent input.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from tfspark.graph.maps.draws import STATELESS, Streams, streams_of
from tfspark.graph.maps.runner import LINE_MARK
from tfspark.graph.traversal import bodies
from tfspark.tracebacks import SourceLine, frames_of, user_line

#: None stands for an input that the records lack, and for whatever is computed from one.
Value: TypeAlias = tf.Tensor | None

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ITERATION_STRIDE = 0x1E3779B97F4A7C15  # odd, so that no two iterations of a loop have one key


class Replay:
    """Copies the functions that one record passes through."""

    def __init__(self) -> None:
        self.streams = Streams()
        self.lines: list[SourceLine] = []

    def function(self, graph: Any, arguments: Sequence[Value], key: tf.Tensor) -> list[Value]:
        """Return the outputs of a function's ``graph``. ``arguments`` end with its captures."""
        values: dict[str, Value] = dict(
            zip((each.name for each in graph.inputs), arguments, strict=True)
        )
        ops = [
            op for op in graph.get_operations() if not (op.outputs and op.outputs[0].name in values)
        ]
        streams, copies = streams_of(ops), dict[tf.Operation, tf.Operation]()
        for op in ops:
            inputs = [values[each.name] for each in op.inputs]
            outputs: Sequence[Value] = [None] * len(op.outputs)
            with tf.control_dependencies([copies[c] for c in op.control_inputs if c in copies]):
                if op.type in _CALLS:
                    outputs = self.function(_callee(op, op.get_attr("f")), inputs, key)
                elif any(each is None for each in inputs):
                    pass
                elif op in streams:
                    seed = self.streams.seed(key, streams[op])
                    outputs = tf.nest.flatten(STATELESS[op.type](op, seed, *inputs))
                elif _has_random_ops(op):
                    outputs = self._control_flow(op, inputs, key)
                else:
                    copies[op] = self._copy(op, inputs)
                    outputs = copies[op].outputs
            values |= zip((each.name for each in op.outputs), outputs, strict=True)
        return [values[each.name] for each in graph.outputs]

    def _copy(self, op: tf.Operation, inputs: Sequence[Value]) -> tf.Operation:
        graph, name = tf.compat.v1.get_default_graph(), op.type.replace(">", "")
        for function in _functions(op.node_def):
            _add_function(graph, op.graph, function.name)
        if line := user_line(frames_of(op)):
            name += f"{LINE_MARK}{len(self.lines)}"
            self.lines.append(line)
        # Of the private attributes, the others describe the old graph's shapes and placements.
        attrs = {
            key: value
            for key, value in op.node_def.attr.items()
            if key not in ("_class", "_output_shapes")
        }
        if "output_shapes" in attrs and op.type.endswith(("If", "Case")):
            del attrs["output_shapes"]
        dtypes = [each.dtype for each in op.outputs]
        copy = graph.create_op(op.type, list(inputs), dtypes, name=name, attrs=attrs)
        if op.type == "LookupTableFindV2" and op.inputs[2].shape.rank == 0:  # the default value
            copy.outputs[0].set_shape(copy.inputs[1].shape)  # as the table's Python class does
        return copy

    def _control_flow(self, op: tf.Operation, inputs: list[Any], key: tf.Tensor) -> list[Value]:
        graphs = bodies(op) or [_callee(op, each) for each in _functions(op.node_def)]
        if op.type.endswith("While"):
            return self._loop(graphs[0], graphs[1], inputs, key)
        branches = [partial(self.function, graph, inputs[1:], key) for graph in graphs]
        if op.type.endswith("If"):
            return tf.nest.flatten(tf.cond(tf.cast(inputs[0], tf.bool), *branches))
        return tf.nest.flatten(tf.switch_case(inputs[0], branches))

    def _loop(self, test: Any, body: Any, inputs: list[Any], key: tf.Tensor) -> list[Value]:
        changing = [n for n, each in enumerate(inputs) if each.dtype != tf.resource]

        def all_inputs(state: Sequence[tf.Tensor]) -> list[Value]:
            by_number = dict(zip(changing, state, strict=True))
            return [by_number.get(number, each) for number, each in enumerate(inputs)]

        def goes_on(key: tf.Tensor, *state: tf.Tensor) -> Value:
            return self.function(test, all_inputs(state), key)[0]

        def step(key: tf.Tensor, *state: tf.Tensor) -> list[Value]:
            outputs = self.function(body, all_inputs(state), key)
            return [key + _ITERATION_STRIDE, *(outputs[number] for number in changing)]

        # Multiplied, so that an inner loop's keys are not those of the outer loop's later turns.
        start = [key * _ITERATION_STRIDE, *(inputs[number] for number in changing)]
        shapes = [key.shape, *[tf.TensorShape(None)] * len(changing)]
        return all_inputs(tf.while_loop(goes_on, step, start, shapes)[1:])


def _functions(node: Any) -> list[Any]:
    """The functions in the node's attributes, in the order of ``bodies``."""
    attrs = sorted(node.attr.items(), reverse=True)  # then, else; cond, body
    return [f for _, own in attrs for f in ([own.func] if own.func.name else own.list.func)]


def _has_random_ops(op: tf.Operation) -> bool:
    waiting = _functions(op.node_def)
    while waiting:
        for node in _definition(op.graph, waiting.pop().name).node_def:
            if node.op in STATELESS:
                return True
            waiting += _functions(node)
    return False


# TensorFlow has no public way to reach the functions that a graph's ops call, or to copy them.


def _definition(graph: Any, name: str) -> Any:
    return graph._get_function(name).cached_definition


def _add_function(graph: Any, source: Any, name: str) -> None:
    graph._add_function_recursive(source._get_function(name))


def _callee(op: tf.Operation, function: Any) -> Any:
    with op.graph.as_default():  # which has the functions that this one calls
        return function_def_to_graph(
            _definition(op.graph, function.name), include_library_functions=True
        )
