"""Reads a ``GraphDef`` together with the functions that its nodes call."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph.op_types import HANDLE_FORWARDERS, REF_FORWARDERS, is_write

# A node's outputs are not told apart here, and IdentityN has one for each input.
_FORWARDERS = (HANDLE_FORWARDERS | REF_FORWARDERS) - {"IdentityN"}
_NAME = re.compile(r"[^:^]+")  # of the node in an input such as "^node" or "node:1"
# These attributes differ between two traces of the same code.
_UNSTABLE_ATTRS = ("_class", "_gradient_op_type", "_user_specified_name", "seed", "seed2")


def node_name(source: str) -> str:
    """The node of a tensor's name, or of an input such as "^node"."""
    return source.lstrip("^").partition(":")[0]


def reachable_nodes(graph_def: tf.GraphDef) -> Iterator[tf.NodeDef]:
    """The graph's nodes, and those of every function that they call."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    waiting = [graph_def.node]
    while waiting:
        for node in waiting.pop():
            yield node
            if functions:
                called = (functions.pop(each.name, None) for each in _callees(node))
                waiting += [function.node_def for function in called if function is not None]


class ResourceUses:
    """Finds the ops that use a variable or a table, also inside loops, branches and calls."""

    def __init__(self, graph_def: tf.GraphDef) -> None:
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._consumers = {"": _consumers(graph_def.node)}

    def of(self, handle: str, scope: str = "") -> Iterator[tuple[tf.NodeDef, ...]]:
        """Yield a path for each use: the nodes that forward the handle, then the consumer."""
        if scope not in self._consumers:
            self._consumers[scope] = _consumers(self._functions[scope].node_def)
        for node, index in self._consumers[scope][handle]:
            onward = [(node.name, scope)] if node.op in _FORWARDERS else []
            for callee in _callees(node):
                # A branch's arguments are the node's last inputs: the predicate comes before them.
                arguments = self._functions[callee.name].signature.input_arg
                from_end = sum(not name.startswith("^") for name in node.input) - index
                if from_end <= len(arguments):
                    onward.append((arguments[-from_end].name, callee.name))
            if not onward and (index == 0 or not is_write(node.op)):
                yield (node,)
            for place in onward:
                yield from ((node, *path) for path in self.of(*place))


def fingerprint(graph_def: tf.GraphDef) -> bytes:
    """Hash the graph without its names, some of which TensorFlow renumbers in each trace."""
    functions = {function.signature.name: function for function in graph_def.library.function}

    def digest(nodes: Sequence[tf.NodeDef], arguments: Iterable[str] = ()) -> Any:
        named = chain(arguments, (node.name for node in nodes))
        numbers = {name: str(number) for number, name in enumerate(named)}
        total = hashlib.sha256()

        def renumber(match: re.Match[str]) -> str:
            return numbers[match[0]]

        for original in nodes:
            node = tf.NodeDef(op=original.op, device=original.device, attr=original.attr)
            node.input.extend(_NAME.sub(renumber, name, 1) for name in original.input)
            for name in _UNSTABLE_ATTRS:
                node.attr.pop(name, None)
            for callee in _callees(node):
                callee.name = of_function(callee.name)
            total.update(node.SerializeToString(deterministic=True))
        return total

    @cache
    def of_function(name: str) -> str:
        function, signature = functions[name], functions[name].signature
        total = digest(function.node_def, (argument.name for argument in signature.input_arg))
        total.update(repr([function.ret[each.name] for each in signature.output_arg]).encode())
        return total.hexdigest()

    return digest(graph_def.node).digest()


def _callees(node: tf.NodeDef) -> list[tf.NameAttrList]:
    values = node.attr.values()
    return [f for value in values for f in ([value.func] if value.func.name else value.list.func)]


def _consumers(nodes: Iterable[tf.NodeDef]) -> dict[str, list[tuple[tf.NodeDef, int]]]:
    found = defaultdict(list)
    for node in nodes:
        for index, source in enumerate(node.input):
            found[source.partition(":")[0]].append((node, index))
    return found
