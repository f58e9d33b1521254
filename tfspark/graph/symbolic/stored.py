"""Reads GraphDef and FunctionDef protos. Their ops need not be registered in this process."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import takewhile
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph.symbolic.nodes import Edge, Function, Graph, Node, Relocate
from tfspark.graph.symbolic.schedule import needed_by


def read_graph_def(
    graph_def: Any, tensor_name: str, path: str, frozen: frozenset[str] = frozenset()
) -> Graph:
    """Returns the part of a GraphDef that computes a tensor; a missing node raises KeyError."""
    nodes = {proto.name: Node(proto.name, proto.op, proto.attr) for proto in graph_def.node}

    def edge(name: str) -> Edge:
        node, _, index = name.partition(":")
        return nodes[node], int(index or 0)

    _connect(graph_def.node, nodes, edge)
    library = {proto.signature.name: proto for proto in graph_def.library.function}

    @cache
    def function(name: str) -> Function | None:
        return read_function(library[name]) if name in library else None

    result = edge(tensor_name)
    return Graph([result], needed_by([result[0]]), function, frozen, path)


def read_function(
    proto: Any, live_op: Callable[[str], Any] = lambda name: None, relocate: Relocate | None = None
) -> Function:
    """Reads a FunctionDef. ``live_op`` finds a node's ``tf.Operation`` by its name."""
    nodes = {
        n.name: Node(n.name, n.op, n.attr, live_op(n.name), relocate=relocate)
        for n in proto.node_def
    }
    arguments = {arg.name: Node(arg.name, "_Arg", {}) for arg in proto.signature.input_arg}

    def edge(name: str) -> Edge:
        if ":" not in name:
            return arguments[name], 0
        node, output, index = name.split(":")
        return nodes[node], _first_index(nodes[node], output) + int(index)

    _connect(proto.node_def, arguments | nodes, edge)
    results = [edge(proto.ret[arg.name]) for arg in proto.signature.output_arg]
    effects = [nodes[name] for name in sorted(proto.control_ret.values())]
    return Function(list(arguments.values()), results, effects)


def _connect(protos: Iterable[Any], nodes: dict[str, Node], edge: Callable[[str], Edge]) -> None:
    for proto in protos:
        node = nodes[proto.name]
        node.inputs = [edge(name) for name in proto.input if not name.startswith("^")]
        node.controls = [nodes[name[1:]] for name in proto.input if name.startswith("^")]


def untrained(collection: Callable[[str], Iterable[str]]) -> frozenset[str]:
    """Returns the ops of the variables that are not trainable, given each collection's names."""
    keys = tf.GraphKeys
    known = {*collection(keys.GLOBAL_VARIABLES), *collection(keys.LOCAL_VARIABLES)}
    frozen = known.difference(collection(keys.TRAINABLE_VARIABLES))
    return frozenset(name.partition(":")[0] for name in frozen)


def output_count(node: Node) -> int | None:
    """Returns the number of outputs, or None for an op that is not registered here."""
    return sum(output_widths(node).values()) or None


def _first_index(node: Node, output: str) -> int:
    """Returns where a named output starts: functions say ``node:output:i`` for ``node:i``."""
    widths = output_widths(node)
    return sum(widths[name] for name in takewhile(output.__ne__, widths))


def output_widths(node: Node) -> dict[str, int]:
    return {
        arg.name: len(node.attrs[arg.type_list_attr].list.type)
        if arg.type_list_attr
        else node.attr(arg.number_attr, 1)
        for arg in getattr(op_definition(node.type), "output_arg", ())
    }


@cache
def op_definition(op_type: str) -> Any:
    """Returns an op's OpDef, or None for an op that is not registered here."""
    try:
        return tf.Graph().op_def_for_type(op_type)
    except (RuntimeError, tf.errors.NotFoundError):
        return None
