"""Orders nodes for evaluation, and gathers each TF 1 ``while_loop`` into one unit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import T

ENTER = {"Enter", "RefEnter"}
EXIT = {"Exit", "RefExit"}
MERGE = {"Merge", "RefMerge"}
NEXT = {"NextIteration", "RefNextIteration"}
SWITCH = {"Switch", "RefSwitch"}


@dataclass(eq=False)
class WhileFrame:
    """The nodes of a TF 1 loop. A variable passes Enter, Merge, Switch, then Exit or the body."""

    parent: WhileFrame | None
    enters: list[Node] = field(default_factory=list)
    merges: list[Node] = field(default_factory=list)
    exits: list[Node] = field(default_factory=list)
    condition: Node | None = None
    body: list[Node | WhileFrame] = field(default_factory=list)


def needed_by(roots: Iterable[Node]) -> list[Node]:
    """Returns the roots and all the nodes that they depend on, through loops too."""
    return _in_order(roots, lambda node: [source for source, _ in node.inputs] + node.controls)


def schedule(nodes: Sequence[Node]) -> list[Node | WhileFrame]:
    """Returns the outermost loops and the nodes outside loops, in order of dependency."""
    ordered = _in_order(nodes, _earlier)
    if not any(node.type in ENTER for node in ordered):
        return list(ordered)

    loops: dict[str, WhileFrame] = {}
    home: dict[Node, WhileFrame | None] = {}  # the frame that evaluates a node
    lands: dict[Node, WhileFrame | None] = {}  # the frame that sees its outputs
    members: dict[WhileFrame | None, list[Node | WhileFrame]] = {None: []}
    for node in ordered:
        frame = next((lands[other] for other in _earlier(node) if lands[other]), None)
        home[node] = lands[node] = frame
        if node.type in ENTER:
            name = node.attr("frame_name")
            if name not in loops:
                loops[name] = WhileFrame(frame)
                members[loops[name]] = []
                members[frame].append(loops[name])
            lands[node] = loops[name]
            loops[name].enters.append(node)
        elif frame and node.type in EXIT:
            lands[node] = frame.parent
            frame.exits.append(node)
            continue
        elif frame and node.type in MERGE and any(other.type in NEXT for other, _ in node.inputs):
            frame.merges.append(node)
            continue
        elif frame and node.type == "LoopCond":
            frame.condition = node
        members[frame].append(node)

    def units(frame: WhileFrame | None) -> list[Node | WhileFrame]:
        own = set(members[frame])

        def before(unit: Node | WhileFrame) -> list[Node | WhileFrame]:
            sources = unit.enters if isinstance(unit, WhileFrame) else _earlier(unit)
            found = (home[node] if node.type in EXIT else node for node in sources)
            return [other for other in found if other is not None and other in own]

        return _in_order(members[frame], before)

    for loop in loops.values():
        loop.body = units(loop)
    return units(None)


def _earlier(node: Node) -> list[Node]:
    return [source for source, _ in node.inputs if source.type not in NEXT] + node.controls


def _in_order(roots: Iterable[T], before: Callable[[T], list[T]]) -> list[T]:
    """Returns the depth-first post-order. It does not recurse, since graphs can be very deep."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(before(root)))]
        while stack:
            item, rest = stack[-1]
            following = next((other for other in rest if other not in seen), None)
            if following is None:
                order.append(item)
                stack.pop()
            else:
                seen.add(following)
                stack.append((following, iter(before(following))))
    return order
