"""The rule for a TF 2 loop with a turn for each record, as ``tf.map_fn`` makes, and its gradient.

A worker runs such a loop for its own records, whatever the body computes of each one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from tfspark.compiler.partitioner.placements import (
    OFFSETS,
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Split,
    Use,
)
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, is_zeros
from tfspark.graph import op_types
from tfspark.graph.symbolic.nodes import Edge, Function, Node
from tfspark.graph.symbolic.schedule import needed_by
from tfspark.graph.symbolic.tf_shapes import const_spec
from tfspark.graph.symbolic.values import OpResult

_INDEXING = ("TensorListGetItem", "TensorListPushBack", "TensorListSetItem")
# A gradient reads these of a list, to make one like it.
_LIST_SIZES = ("TensorListElementShape", "TensorListLength")


class RecordLoop(NamedTuple):
    uses: Sequence[Use]
    results: Sequence[Placement]


class _Role(Enum):
    COUNTER = auto()  # it serves only as the index of lists
    UNREAD = auto()
    CONSTANT = auto()
    READ = auto()  # a list from which each turn takes its own element
    WRITTEN = auto()  # a list in which each turn sets its own element
    STACK = auto()  # for the gradient


def record_loop(
    batch: SymbolicBatch, entry: OpResult, inputs: Sequence[Placement]
) -> RecordLoop | None:
    """How to run the loop that ``entry`` begins, if each turn sees just its own record."""
    cond, body = (batch.graph.function(entry.node.attr(name)) for name in ("cond", "body"))
    if cond is None or body is None:
        return None
    if OFFSETS in inputs:
        return _gradient(entry, inputs)
    roles, bounds = _roles(body), _bounds(cond)
    if roles is None or not bounds:
        return None
    limits = {limit for _, limit in bounds}
    uses, results = [], list[Placement]()
    for number, (role, value, own) in enumerate(zip(roles, entry.inputs, inputs, strict=True)):
        is_fit = {
            _Role.COUNTER: value.scalar == 0,
            _Role.READ: own == Split(0) and value.dims[:1] == (batch.rows,),
            _Role.WRITTEN: own is SIZE and value.dims[:1] in ((batch.rows,), ()),
        }.get(role, True)
        if number in limits:
            is_fit = role is _Role.UNREAD and own is SIZE and value.scalar == batch.rows
        if not is_fit or (role is not _Role.COUNTER and any(number == n for n, _ in bounds)):
            return None
        uses.append(Use.WHOLE if role is _Role.CONSTANT else Use.LOCAL)
        found: dict[_Role, Placement] = {
            _Role.UNREAD: own,
            _Role.CONSTANT: REPLICATED,
            _Role.READ: Split(0),
            _Role.WRITTEN: Split(0),
        }
        results.append(found.get(role, OFFSETS))
    return RecordLoop(uses, results)


def _gradient(entry: OpResult, inputs: Sequence[Placement]) -> RecordLoop | None:
    """Only a gradient takes another loop's counter and stacks. It adds up the turns' terms."""
    pairs = list(zip(entry.inputs, inputs, strict=True))
    if "_grad" not in entry.node.attr("body") or inputs[2] is not OFFSETS:  # its number of turns
        return None
    uses, results = [], list[Placement]()
    for value, own in pairs:
        is_rows = value.spec.items is not None and own == Split(0)
        if value.spec.items and not (is_rows or own is OFFSETS):
            return None
        uses.append(Use.LOCAL if is_rows or own in (OFFSETS, SIZE) else Use.WHOLE)
        is_sum = is_float(value) and is_zeros(value)
        results.append(own if is_rows else Partial() if is_sum else OFFSETS)
    return RecordLoop(uses, results)


def _source(edge: Edge) -> Edge:
    while edge[0].type == "Identity":
        edge = edge[0].inputs[0]
    return edge


def _bounds(cond: Function) -> list[tuple[int, int]]:
    """The numbers of the loop variables in each test, if the condition is only ``i < n`` tests."""
    found, waiting = [], [_source(cond.results[0])[0]]
    while waiting:
        node = waiting.pop()
        sources = [_source(edge)[0] for edge in node.inputs]
        if node.type == "LogicalAnd":
            waiting += sources
        elif node.type == "Less" and all(each in cond.arguments for each in sources):
            found.append((cond.arguments.index(sources[0]), cond.arguments.index(sources[1])))
        else:
            return []
    return found


def _roles(body: Function) -> list[_Role] | None:
    """The role of each loop variable, or None if one carries something from turn to turn."""
    users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for node in needed_by([*(node for node, _ in body.results), *body.effects]):
        for number, edge in enumerate(node.inputs if node.type != "Identity" else ()):
            users[_source(edge)[0]].append((node, number))
    results = [_source(edge)[0] for edge in body.results]
    pairs = list(zip(body.arguments, results, strict=True))
    counters = {argument for argument, result in pairs if _adds_one(result, argument)}

    def is_at_counter(node: Node, kind: str) -> bool:
        return node.type == kind and _source(node.inputs[1])[0] in counters

    def role(argument: Node, result: Node) -> _Role | None:
        uses = users[argument]
        if argument in counters:
            is_index = all(
                node.type in _INDEXING and n == 1 and _source(node.inputs[0])[0] in body.arguments
                for node, n in uses
                if node is not result
            )
            return _Role.COUNTER if is_index and not users[result] else None
        if result is argument:
            is_read = [is_at_counter(node, "TensorListGetItem") for node, _ in uses]
            data = [node for node, _ in uses if node.type not in _LIST_SIZES]
            if any(is_read):
                return _Role.READ if sum(is_read) == len(data) else None
            return _Role.CONSTANT if uses else _Role.UNREAD
        if uses != [(result, 0)] or any(node.type not in _LIST_SIZES for node, _ in users[result]):
            return None
        if result.type == "TensorListPushBack":
            return _Role.STACK
        return _Role.WRITTEN if is_at_counter(result, "TensorListSetItem") else None

    roles = [role(*pair) for pair in pairs]
    return None if None in roles else [each for each in roles if each]


def _adds_one(node: Node, argument: Node) -> bool:
    if node.type not in op_types.ADDITIONS or _source(node.inputs[0])[0] is not argument:
        return False
    step = _source(node.inputs[1])[0]
    return step.type == "Const" and const_spec(step).const == (1,)
