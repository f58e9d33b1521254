"""Edits the nodes of a graph or of a function alike, and passes a tensor into loops and calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.op_types import LOOPS
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.schedule import WhileFrame
from tfspark.graph.symbolic.stored import op_definition, output_widths

_INT32 = tf.int32.as_datatype_enum
_ARGUMENT = "partitioned_layout"


class Body:
    """The top level of ``graph_def``, or one of its functions."""

    def __init__(self, graph_def: tf.GraphDef, function: Any = None) -> None:
        self._graph_def, self._function = graph_def, function
        self._nodes = graph_def.node if function is None else function.node_def
        self._by_name = {node.name: node for node in self._nodes}

    def __getitem__(self, name: str) -> tf.NodeDef:
        return self._by_name[name]

    def __iter__(self) -> Iterator[tf.NodeDef]:
        return iter(self._nodes)

    def output(self, node: tf.NodeDef, index: int) -> str:
        """A function says ``node:output:i`` where a graph says ``node:i``."""
        if self._function is None:
            return f"{node.name}:{index}"
        widths = output_widths(Node(node.name, node.op, node.attr))
        names = [f"{name}:{i}" for name, width in widths.items() for i in range(width)]
        return f"{node.name}:{names[index]}"

    def canonical(self, source: str) -> str:
        is_bare = self._function is None and ":" not in source and source[0] != "^"
        return f"{source}:0" if is_bare else source

    def input_types(self, node: tf.NodeDef) -> list[int]:
        """Of an op that takes no lists."""
        definition = op_definition(node.op)
        defaults = {each.name: each.default_value for each in definition.attr}
        attrs = defaults | dict(node.attr)
        return [each.type or attrs[each.type_attr].type for each in definition.input_arg]

    def redirect(self, names: Mapping[str, str]) -> None:
        """Make the users of these tensors take others."""
        for node in self._nodes if names else ():
            for number, source in enumerate(node.input):
                if other := names.get(self.canonical(source)):
                    node.input[number] = other
        for result, source in dict(self._function.ret if self._function else {}).items():
            self._function.ret[result] = names.get(source, source)

    def add(self, editor: GraphEditor, pivot: str | None) -> None:
        """Add the editor's nodes and functions. Nodes without inputs wait for any ``pivot``."""
        added = {node.name: node for node in editor.nodes()}
        for node in added.values():
            for number, source in enumerate(node.input):
                name, _, index = source.partition(":")
                if name in added and ":" not in index:
                    node.input[number] = self.output(added[name], int(index or 0))
            node.input.extend([f"^{pivot}"] * bool(pivot and not node.input))
        self._nodes.extend(added.values())
        library = self._graph_def.library.function
        known = {each.signature.name for each in library}
        library.extend(each for each in editor.functions() if each.signature.name not in known)

    def enter(self, loop: WhileFrame, source: str) -> str:
        """Pass an int32 tensor into a TF 1 loop, and return its name there."""
        model = self[loop.enters[0].name]
        node = self._nodes.add(name=f"{model.name}/{_ARGUMENT}", op="Enter", input=[source])
        for name in {"frame_name", "parallel_iterations"}.intersection(model.attr):
            node.attr[name].CopyFrom(model.attr[name])
        node.attr["T"].type, node.attr["is_constant"].b = _INT32, True
        return f"{node.name}:0"

    def pass_in(self, caller: Node, source: str) -> dict[str, tuple[Body, str]]:
        """Give a loop, a branch or a call its own copies of its functions, with one more int32.

        Return each copy with its name for that tensor, by the name of the original.
        """
        node, is_loop, found = self[caller.name], caller.type in LOOPS, {}
        node.input.insert(len(caller.inputs), source)
        node.attr["T" if is_loop else "Tin"].list.type.append(_INT32)
        node.attr.pop("_output_shapes", None)
        node.ClearField("experimental_type")
        if is_loop and node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.add().dim.add(size=4)
        library = self._graph_def.library.function
        for key in sorted(node.attr):
            attr = node.attr[key]
            for callee in [attr.func] if attr.HasField("func") else attr.list.func:
                if callee.name not in found:
                    copy = library.add()
                    copy.CopyFrom(next(f for f in library if f.signature.name == callee.name))
                    _add_argument(copy, f"partitioned{len(library)}", returns=key == "body")
                    found[callee.name] = Body(self._graph_def, copy), _ARGUMENT
                callee.name = found[callee.name][0]._function.signature.name
        return found


def _add_argument(function: Any, suffix: str, returns: bool) -> None:
    function.signature.name += f"_{suffix}"
    function.signature.input_arg.add(name=_ARGUMENT, type=_INT32)
    function.attr.pop("_input_shapes", None)
    if returns:
        function.signature.output_arg.add(name=f"{_ARGUMENT}_out", type=_INT32)
        function.ret[f"{_ARGUMENT}_out"] = _ARGUMENT
