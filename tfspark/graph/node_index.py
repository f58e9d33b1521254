"""Walks and edits a ``GraphDef`` by the names of its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph import op_libraries
from tfspark.graph.graph_defs import node_name

ANY_SHAPE = tf.AttrValue(shape=tf.TensorShape(None).as_proto())


def tensor_name(source: str) -> str:
    """The one spelling of a node's data input. A control input stays as it is."""
    return source if ":" in source or source[0] == "^" else f"{source}:0"


def reachable(roots: Iterable[str], follow: Callable[[str], Iterable[str]]) -> set[str]:
    found, waiting = set(), list(map(node_name, roots))
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += follow(name)
    return found


class NodeIndex:
    """With ``controls=False``, a walk follows values, and not what a node merely waits for."""

    def __init__(self, graph_def: tf.GraphDef) -> None:
        self.graph_def = graph_def
        self._nodes: dict[str, tf.NodeDef] = {node.name: node for node in graph_def.node}

    def __getitem__(self, name: str) -> tf.NodeDef:
        """The node of this name, or the one that makes this tensor."""
        return self._nodes[node_name(name)]

    def __contains__(self, name: str) -> bool:
        return node_name(name) in self._nodes

    def sources(self, name: str, controls: bool = True) -> list[str]:
        return [node_name(each) for each in self._nodes[name].input if controls or each[0] != "^"]

    def users(self, controls: bool = True) -> Mapping[str, list[str]]:
        """The nodes that take each node's outputs, as the graph is now."""
        found = defaultdict(list)
        for name in self._nodes:
            for source in self.sources(name, controls):
                found[source].append(name)
        return found

    def ancestors(self, roots: Iterable[str], controls: bool = True) -> set[str]:
        return reachable(roots, lambda name: self.sources(name, controls))

    def descendants(self, roots: Iterable[str], controls: bool = True) -> set[str]:
        return reachable(roots, self.users(controls).__getitem__)

    def dtype(self, tensor: str) -> tf.DType:
        node, types = self[tensor], list[int]()
        for output in op_libraries.definition(node.op).output_arg:
            if output.type_list_attr:
                types += node.attr[output.type_list_attr].list.type
            else:
                count = node.attr[output.number_attr].i if output.number_attr else 1
                types += [output.type or node.attr[output.type_attr].type] * count
        return tf.as_dtype(types[int(tensor.partition(":")[2] or 0)])

    def add(self, name: str, op: str, inputs: Iterable[str] = (), **attrs: Any) -> tf.NodeDef:
        """Add a node, or replace the one of this name. An attribute may be a dtype or bytes."""
        made = tf.NodeDef(name=name, op=op, input=list(inputs))
        for key, value in attrs.items():
            if isinstance(value, tf.DType):
                value = tf.AttrValue(type=value.as_datatype_enum)
            made.attr[key].CopyFrom(tf.AttrValue(s=value) if isinstance(value, bytes) else value)
        self.extend([made])
        return self._nodes[name]

    def extend(self, nodes: Iterable[tf.NodeDef]) -> None:
        """Add copies of the nodes, each in the place of any that has its name."""
        for node in nodes:
            if node.name not in self._nodes:
                self._nodes[node.name] = self.graph_def.node.add()
            self._nodes[node.name].CopyFrom(node)

    def add_read(self, name: str, variable: str) -> str:
        """Add a read of a resource or reference variable, and return its tensor."""
        dtype = self[variable].attr["dtype"]
        if self[variable].op == "VarHandleOp":
            self.add(name, "ReadVariableOp", [variable], dtype=dtype)
        else:
            self.add(name, "Identity", [variable], T=dtype)
        return f"{name}:0"

    def add_assign(self, name: str, variable: str, value: str) -> str:
        """Add an assignment, which may change the variable's shape."""
        dtype = self[variable].attr["dtype"]
        if self[variable].op == "VarHandleOp":
            self.add(name, "AssignVariableOp", [variable, value], dtype=dtype)
        else:
            self.add(
                name, "Assign", [variable, value], T=dtype, validate_shape=tf.AttrValue(b=False)
            )
        return name

    def add_call(self, name: str, inputs: Iterable[str], outputs: Iterable[tf.DType] = ()) -> str:
        """Add a node that calls Python. Whoever runs the graph must give it a function."""
        node = self.add(name, "PyFunc", inputs, token=b"")
        node.attr["Tin"].list.type[:] = [self.dtype(each).as_datatype_enum for each in node.input]
        node.attr["Tout"].list.type[:] = [each.as_datatype_enum for each in outputs]
        return name

    def wait(self, name: str, awaited: Iterable[str]) -> None:
        """Make a node run after others."""
        self[name].input.extend(f"^{node_name(each)}" for each in awaited)

    def keep(self, names: Collection[str]) -> None:
        self.graph_def.node.sort(key=lambda node: node.name not in names)
        del self.graph_def.node[len(names) :]
        self._nodes = {node.name: node for node in self.graph_def.node}
