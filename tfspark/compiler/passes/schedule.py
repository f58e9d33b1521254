"""Gives each of the partitioner's collectives a place: a call from the graph, or an exchange."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import Rider, RunCollectives
from tfspark.graph.node_index import NodeIndex, reachable


def schedule_collectives(program: Program) -> Program:
    """Collectives that do not depend on one another share a call, and the calls form a chain.

    All workers therefore run them in one order. A collective that neither the gradients nor
    another collective waits for, such as a metric's sum, rides with the gradients.
    """
    graph, pending = program.graph, dict(program.marks)
    exchanges, calls = program.gradient_exchanges, dict(program.calls)

    def call_from_graph(marks: Sequence[str]) -> None:
        for group in _by_depth(graph, marks):
            assert program.layout is not None
            inputs, types = [graph[n].input[0] for n in group], list(map(graph.dtype, group))
            name = f"tfspark_collectives_{len(calls)}"
            graph.add_call(name, [program.layout, *inputs], types)
            graph.wait(name, list(calls)[-1:])
            calls[name] = RunCollectives(tuple(map(pending.pop, group)))
            for number, mark in enumerate(group):
                graph[mark].input[0] = f"{name}:{number}"

    def rider(mark: str) -> Rider:
        dtype = graph.dtype(mark)
        local = graph.add(f"{mark}/local", "Identity", graph[mark].input, T=dtype)
        graph.add(mark, "Placeholder", dtype=dtype)
        return Rider(f"{local.name}:0", f"{mark}:0", pending.pop(mark))

    for number, exchange in enumerate(exchanges):
        later = graph.descendants(name for each in exchanges[number:] for name in each.feeds)
        ready = [mark for mark in pending if mark not in later]
        awaited = graph.ancestors([*local_results([exchange]), *(graph[n].input[0] for n in ready)])
        call_from_graph([mark for mark in ready if mark in awaited])
        exchanges[number] = replace(exchange, riders=tuple(rider(n) for n in ready if n in pending))
    call_from_graph(list(pending))
    return replace(program, exchanges=exchanges, marks={}, calls=calls)


def _by_depth(graph: NodeIndex, marks: Sequence[str]) -> Iterator[list[str]]:
    """Group the marks by the most marks on any path to them. No loop has one, so this ends."""
    users = graph.users() if marks else {}
    while marks:
        later = reachable((user for mark in marks for user in users[mark]), users.__getitem__)
        yield [name for name in marks if name not in later]
        marks = [name for name in marks if name in later]
