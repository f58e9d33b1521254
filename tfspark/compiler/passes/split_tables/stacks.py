"""Finds the tables that can lie end to end in one variable, because their updates are the same.

A wide model has dozens of tables. Stacked, they share each lookup's gather and one update.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache

from tfspark.compiler.passes.split_tables.proof import Table, data_inputs
from tfspark.compiler.program import Program
from tfspark.graph import op_libraries
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import reachable
from tfspark.graph.op_types import PLACEHOLDERS

_MOST_ROWS = 2**31  # an update may hold its ids as int32
_DEPTH = 12  # so far back are the scalars of two updates compared; beyond, they must be one node


def find_stacks(
    program: Program, tables: Sequence[Table], equal: Mapping[str, Hashable]
) -> list[list[Table]]:
    """Tensors that have the same key in ``equal`` are known to have the same value."""
    updates, stacks = _Updates(program, equal), defaultdict[Hashable, list[list[Table]]](list)
    for table in tables:
        alike = stacks[updates.key(table)]
        if not alike or sum(each.rows for each in alike[-1]) + table.rows > _MOST_ROWS:
            alike.append([])
        alike[-1].append(table)
    return [stack for alike in stacks.values() for stack in alike]


class _Updates:
    """Gives equal numbers to the tensors that are computed alike, each from its own table."""

    def __init__(self, program: Program, equal: Mapping[str, Hashable]) -> None:
        self._program, self._graph, self._equal = program, program.graph, equal
        self._writers, self._numbers = program.writers(), dict[Hashable, int]()
        users = self._graph.users()
        self._later = cache(lambda name: reachable(users[name], users.__getitem__))

    def key(self, table: Table) -> Hashable:
        """A table that may not be stacked gets a key of its own."""
        graph, specs = self._graph, [self._program.variables[name] for name in table.variables]
        gradients = [
            (number, each)
            for number, exchange in enumerate(self._program.gradient_exchanges)
            for each in exchange.gradients
            if each.variable == table.variables[0]
        ]
        if (
            table.is_updated_whole(graph)  # its temporary tensors would be as large as the stack
            or table.reductions
            or table.sized
            or any(graph[name].op == "Switch" for name in table.nodes)
            or any(graph[name].op != "VarHandleOp" for name in table.variables)
            or not all(each.feed_ids for _, each in gradients)
        ):
            return table.variables[0]
        own: dict[str, Hashable] = {f"{name}:0": n for n, name in enumerate(table.variables)}
        for number, each in gradients:
            own |= {each.feed: ("rows", number), str(each.feed_ids): ("ids", number)}

        @cache
        def number_of(tensor: str, depth: int = _DEPTH) -> int:
            name, node = node_name(tensor), graph[tensor]
            if tensor in own or tensor in self._equal:
                return self._number((own.get(tensor), self._equal.get(tensor)))
            if name in nodes:
                depth = _DEPTH
            elif not depth or node.op in PLACEHOLDERS or _has_state(node.op):
                return self._number(tensor)
            inputs = tuple(number_of(each, depth - 1) for each in data_inputs(node))
            writes = (w for each in graph.sources(name, False) for w in self._writers.get(each, ()))
            earlier = frozenset(number_of(f"{w}:0") for w in writes if name in self._later(w))
            attrs = frozenset(
                (key, value.SerializeToString(deterministic=True))
                for key, value in node.attr.items()
                if key[0] != "_"
            )
            return self._number((node.op, tensor.removeprefix(name), attrs, inputs, earlier))

        nodes = set(table.nodes)
        return (
            tuple((each.shape[1:], each.dtype, each.initial, each.changes) for each in specs),
            tuple((n, each.sums_duplicates, each.is_whole, each.is_half) for n, each in gradients),
            tuple(sorted(number_of(f"{name}:0") for name in table.writes(graph))),
        )

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _has_state(op: str) -> bool:
    """A read is told apart by its variable and the writes that it follows."""
    return op != "ReadVariableOp" and op_libraries.definition(op).is_stateful
