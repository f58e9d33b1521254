"""Inlines calls, and the branch that a fed flag, such as ``is_training``, is known to take.

No collective can run inside a function, so batch norm or a masked mean in one could not stay split.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set

import tensorflow.compat.v1 as tf

from tfspark.graph import op_types
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.schedule import needed_by
from tfspark.graph.symbolic.stored import read_function

_IFS = ("If", "StatelessIf")
_ASSERT_GUARD = re.compile(r"(^|/)AssertGuard(_\d+)?(/(Assert/)?Switch(_\d+)?)?$")
_MERGES = ("Merge", "RefMerge")


def inline(graph_def: tf.GraphDef, inputs: Iterable[str], flags: Mapping[str, bool]) -> None:
    """``inputs`` are the nodes that records feed. ``flags`` has the fed booleans' values."""
    graph = NodeIndex(graph_def)
    kept = {node.name for node in graph_def.node} - graph.descendants(inputs)
    copy = _Copy(graph_def, flags, kept)
    if any(copy.is_call(node) or copy.predicate(node) is not None for node in graph_def.node):
        for node in graph_def.node:
            copy.add(node, node.name, node.input)
        live = copy.without_branches()
        del graph_def.node[:]
        graph_def.node.extend(live)


class _Copy:
    def __init__(self, graph_def: tf.GraphDef, flags: Mapping[str, bool], kept: Set[str]) -> None:
        self._kept = kept  # the calls among these take no records, and so stay calls
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._nodes, self._flags = {node.name: node for node in graph_def.node}, flags
        self._added: list[tf.NodeDef] = []
        self._aliases: dict[str, str] = {}  # the tensor that stands for a removed output

    def add(self, node: tf.NodeDef, name: str, inputs: Iterable[str]) -> None:
        made = tf.NodeDef(name=name, op=node.op, input=inputs, device=node.device, attr=node.attr)
        made.attr.pop("_class", None)  # colocation hints, which name nodes as a function does
        self._nodes[name] = made
        self._added.append(made)

    def resolved(self, source: str) -> str:
        return self.resolved(self._aliases[source]) if source in self._aliases else source

    def predicate(self, node: tf.NodeDef) -> bool | None:
        """The branch that the node takes, if it is a conditional and that is known."""
        if node.op not in _IFS and node.op not in op_types.SWITCHES:
            return None
        # The branch that guards an assertion only saves time: the op tests its condition again.
        is_guard = _ASSERT_GUARD.search(node.name) is not None
        return False if is_guard else self._value(node.input[node.op not in _IFS])

    def is_call(self, node: tf.NodeDef) -> bool:
        """A call that XLA compiles stays one."""
        if node.op not in op_types.CALLS or node.name in self._kept:
            return False
        attrs = (node.attr, self._functions[node.attr["f"].func.name].attr)
        return not any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in attrs)

    def without_branches(self) -> list[tf.NodeDef]:
        untaken = []
        for node in self._added:  # which grows, so that nested branches are inlined too
            if self.is_call(node):
                self._inline(node, "f", node.input)
            elif (is_true := self.predicate(node)) is not None and node.op in _IFS:
                self._inline(node, "then_branch" if is_true else "else_branch", node.input[1:])
            elif is_true is not None:
                untaken.append(f"{node.name}:{int(not is_true)}")
        dead = self._dead(untaken)
        for output in untaken:
            switch = self._nodes[node_name(output)]
            if output.endswith(":0"):
                self._aliases[f"{switch.name}:1"] = switch.name
            _to_identity(switch, switch.input[0], switch.input[2:])
        live = [node for node in self._added if node.name not in dead]
        for node in live:
            if node.op in _MERGES:
                self._merge_live(node, dead)
        for node in live:
            node.input[:] = map(self.resolved, node.input)
        for node in live:
            if node.op == "OptionalGetValue":
                self._unwrap(node)
        return live

    def _value(self, source: str) -> bool | None:
        node = self._nodes[node_name(self.resolved(source))]
        if _ASSERT_GUARD.search(node.name):
            return None
        if (flag := self._flags.get(node.name)) is not None:
            return flag
        if node.op == "LogicalNot" and (inner := self._value(node.input[0])) is not None:
            return not inner
        is_passed = node.op in ("Identity", "Squeeze") or self.predicate(node) is not None
        return self._value(node.input[0]) if is_passed and node.op not in _IFS else None

    def _inline(self, node: tf.NodeDef, attr: str, given: Iterable[str]) -> None:
        """The node itself becomes the op that waits for the function's side effects."""
        proto = self._functions[node.attr[attr].func.name]
        body, protos = read_function(proto), {each.name: each for each in proto.node_def}
        controls = [source for source in node.input if source.startswith("^")]
        arguments = dict(zip(body.arguments, given, strict=False))

        def name(inner: Node, index: int) -> str:
            return arguments.get(inner) or f"{node.name}/inlined/{inner.name}:{index}"

        for inner in needed_by([*(each for each, _ in body.results), *body.effects]):
            if inner not in arguments:
                waits = (f"^{node_name(name(each, 0))}" for each in inner.controls)
                inputs = [*(name(*edge) for edge in inner.inputs), *waits, *controls]
                self.add(protos[inner.name], f"{node.name}/inlined/{inner.name}", inputs)
        for number, (edge, dtype) in enumerate(
            zip(body.results, node.attr["Tout"].list.type, strict=True)
        ):
            output = tf.NodeDef(op="Identity", attr={"T": tf.AttrValue(type=dtype)})
            self.add(output, f"{node.name}/inlined_output_{number}", [name(*edge), f"^{node.name}"])
            for spelling in {f"{node.name}:{number}", *[node.name] * (number == 0)}:
                self._aliases[spelling] = f"{node.name}/inlined_output_{number}"
        node.op = "NoOp"
        node.ClearField("attr")
        node.input[:] = [*controls, *(f"^{node.name}/inlined/{each.name}" for each in body.effects)]

    def _dead(self, untaken: Iterable[str]) -> set[str]:
        """Those outputs of TF 1's switches, and the names of the nodes that never run."""
        users = defaultdict(list)
        for node in self._added:
            for source in node.input:
                users[node_name(source)].append(node)
        dead = set(untaken)
        waiting = [user for output in dead for user in users[node_name(output)]]
        while waiting:
            node = waiting.pop()
            # A loop's merge runs if its first input does, which enters the loop.
            inputs = (s for s in node.input if "NextIteration" not in self._nodes[node_name(s)].op)
            data = [s for s in inputs if not (node.op in _MERGES and s.startswith("^"))]
            is_dead = (all if node.op in _MERGES else any)(_is_in(s, dead) for s in data)
            if is_dead and node.name not in dead:
                dead.add(node.name)
                waiting += users[node.name]
        return dead

    def _merge_live(self, merge: tf.NodeDef, dead: Collection[str]) -> None:
        live = [source for source in merge.input if not _is_in(source, dead)]
        data = [source for source in live if not source.startswith("^")]
        if len(data) == 1:
            _to_identity(merge, data[0], live[1:])
        else:
            merge.input[:], merge.attr["N"].i = live, len(data)

    def _unwrap(self, node: tf.NodeDef) -> None:
        """A branch hands its gradient the tensors that it computed in an optional."""
        source = self._nodes[node_name(node.input[0])]
        while source.op == "Identity":
            source = self._nodes[node_name(source.input[0])]
        if (
            source.op == "OptionalFromValue"
            and len(types := node.attr["output_types"].list.type) == 1
        ):
            node.attr["T"].type = types[0]
            _to_identity(node, source.input[0], node.input[1:])


def _is_in(source: str, dead: Collection[str]) -> bool:
    is_first_output = ":" not in source and not source.startswith("^")
    return node_name(source) in dead or (f"{source}:0" if is_first_output else source) in dead


def _to_identity(node: tf.NodeDef, source: str, controls: Iterable[str]) -> None:
    dtype, node.op = node.attr["T"].type, "RefIdentity" if node.op.startswith("Ref") else "Identity"
    node.input[:] = [source, *controls]
    node.ClearField("attr")
    node.attr["T"].type = dtype
