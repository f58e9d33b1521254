"""Groups the nodes that no collective can come between: loops, branches and calls."""

from __future__ import annotations

from collections.abc import Sequence

from tfspark.graph.op_types import FUNCTION_CALLS
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.schedule import ENTER, EXIT, MERGE, NEXT, SWITCH, WhileFrame, schedule

_HANDLES = ("StackV2", "TensorArrayGradV3", "TensorArrayV3")


def regions(nodes: Sequence[Node]) -> tuple[dict[Node, Node], set[Node]]:
    """The node that stands for each node's region, and the nodes whose outputs stay inside one.

    A TF 2 loop, branch or call is one node. TF 1 spreads one over many, whose tensors may be dead
    or exist once for each iteration, and which share stacks and arrays with their gradient's.
    """
    parents = {node: node for node in nodes if node.type in FUNCTION_CALLS}

    def find(node: Node) -> Node:
        while (parent := parents.setdefault(node, node)) is not node:
            parents[node], node = parents[parent], parent
        return node

    def join(first: Node, second: Node) -> None:
        parents[find(first)] = find(second)

    depths: dict[Node, int] = {}  # of the TF 1 branches and loops around each node's outputs
    for node in _in_order(schedule(nodes)):
        sources = [*(source for source, _ in node.inputs), *node.controls]
        depth = max((depths.get(source, 0) for source in sources), default=0)
        is_loop_entry = any(source.type in NEXT for source in sources)
        if node.type in SWITCH | ENTER:
            depth += 1
        elif node.type in EXIT or (node.type in MERGE and not is_loop_entry):
            depth = max(0, depth - 1 - (node.type in EXIT))
        depths[node] = depth
        if depth:
            find(node)
        for source in sources:
            if depths.get(source, source.type in NEXT) or source.type in _HANDLES:
                join(node, source)
    return {node: find(node) for node in list(parents)}, {n for n in depths if depths[n]}


def _in_order(units: Sequence[Node | WhileFrame]) -> list[Node]:
    nodes = []
    for unit in units:
        if isinstance(unit, WhileFrame):
            nodes += [*unit.merges, *_in_order(unit.body), *unit.exits]
        else:
            nodes.append(unit)
    return nodes
