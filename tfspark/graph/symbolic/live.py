"""Reads the ops behind some tensors of a ``tf.Graph``."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph.symbolic.nodes import MOST_ELEMENTS, Function, Graph, Node, Relocate
from tfspark.graph.symbolic.stored import read_function, untrained
from tfspark.tracebacks import frames_of


def read_live(
    fetches: Sequence[Any],
    *,
    metrics: Sequence[Any] = (),
    trained: Sequence[tf.Variable] | None = None,
    relocate: Relocate | None = None,
    fed: Collection[Any] = (),
) -> Graph:
    """Returns the part of a graph that ``fetches`` and ``metrics``, tensors or ops, depend on.

    In a ``tf.function``, ``trained`` lists the variables that get a gradient. By default the
    trainable ones do. Each of the ``fed`` tensors becomes a placeholder.
    """
    graph = [*fetches, *metrics][0].graph
    roots = [
        fetch if isinstance(fetch, tf.Operation) else fetch.op for fetch in (*fetches, *metrics)
    ]
    nodes = {op: _node(op, relocate) for op in roots}
    pending = list(nodes)
    while pending:
        op = pending.pop()
        sources = [(t, 0) if fed and t in fed else (t.op, t.value_index) for t in op.inputs]
        controls = op.control_inputs
        for other in [source for source, _ in sources] + controls:
            if other not in nodes and isinstance(other, tf.Operation):
                nodes[other] = _node(other, relocate)
                pending.append(other)
            elif other not in nodes:
                name, attrs = other.name.removesuffix(":0"), tensor_attrs(other.dtype, other.shape)
                nodes[other] = Node(name, "Placeholder", attrs, fed=other)
                nodes[other].frames = frames_of(other.op)
        nodes[op].inputs = [(nodes[source], index) for source, index in sources]
        nodes[op].controls = [nodes[control] for control in controls]

    edges = [
        (nodes[op], getattr(fetch, "value_index", 0))
        for op, fetch in zip(roots, (*fetches, *metrics), strict=True)
    ]
    frozen = untrained(lambda key: (variable.name for variable in graph.get_collection(key)))
    frozen |= _resolve_captures(graph, nodes, trained)
    results, beside = edges[: len(fetches)], edges[len(fetches) :]
    function = function_reader(graph, relocate)
    return Graph(results, list(nodes.values()), function, frozen, metrics=beside)


def function_reader(
    graph: Any, relocate: Relocate | None = None
) -> Callable[[str], Function | None]:
    """Returns a function that reads one of a graph's functions, by its name."""

    @cache
    def function(name: str) -> Function | None:
        proto, body = registered_function(graph, name)
        ops = {op.name: op for op in body.get_operations()} if body is not None else {}
        ops = {f"{own}_0": op for own, op in ops.items()} | ops  # if an output has taken its name
        return read_function(proto, ops.get, relocate) if proto is not None else None

    return function


def variable_updates(graph: Any) -> list[Any]:
    """Returns the values that a graph assigns or adds to variables, as metrics do."""
    updates = ("AssignAddVariableOp", "AssignVariableOp")
    return [op.inputs[1] for op in graph.get_operations() if op.type in updates]


def tensor_attrs(dtype: tf.DType, shape: tf.TensorShape) -> dict[str, Any]:
    """Returns the attributes of a variable or a placeholder."""
    return {
        "dtype": tf.AttrValue(type=dtype.base_dtype.as_datatype_enum),
        "shape": tf.AttrValue(shape=shape.as_proto()),
    }


def _resolve_captures(
    graph: Any, nodes: dict[Any, Node], trained: Sequence[tf.Variable] | None
) -> set[str]:
    """Turns the placeholders for what a function captured back into variables and constants.

    Returns the names of the variables that are not trained.
    """
    # A function that is still being traced does not list its variables yet.
    known = (*getattr(graph, "variables", ()), *(trained or ()))
    variables = {id(variable.handle): variable for variable in known}
    if trained is None:
        trained = [variable for variable in variables.values() if variable.trainable]
    learning = {id(variable.handle) for variable in trained}
    frozen: set[str] = set()
    for outside, placeholder in getattr(graph, "captures", ()):
        node, variable = nodes.get(placeholder.op), variables.get(id(outside))
        if node is None:
            continue
        if variable is not None:
            node.type, node.attrs = "VarHandleOp", tensor_attrs(variable.dtype, variable.shape)
            frozen.update(() if id(outside) in learning else [node.name])
        elif outside.dtype == tf.resource and learning:
            frozen.add(node.name)
        elif outside.dtype not in (tf.resource, tf.variant) and not tf.is_symbolic_tensor(outside):
            node.type = "Const"
    return frozen


def registered_function(graph: Any, name: str) -> tuple[Any, Any]:
    """Returns a function's FunctionDef and the graph that it was traced in; either may be None.

    Private API: ``Graph._get_function``. The public way, ``as_graph_def().library``, copies the
    whole graph, fails above 2 GB, and loses the tracebacks that lead to the user's line.
    """
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            # In eager mode, reading an imported function would also register it there.
            with tf.Graph().as_default():
                return function.cached_definition, getattr(function, "_cached_graph", None)
        graph = getattr(graph, "outer_graph", None)
    return None, None


def _node(op: Any, relocate: Relocate | None) -> Node:
    if op.type == "Const" and op.outputs[0].shape.num_elements() > MOST_ELEMENTS:
        # Only its type and shape matter, and reading the attributes would copy the whole value.
        attrs = {"dtype": tf.AttrValue(type=op.outputs[0].dtype.as_datatype_enum)}
    else:
        attrs = op.node_def.attr
    return Node(op.name, op.type, attrs, op, relocate=relocate)
