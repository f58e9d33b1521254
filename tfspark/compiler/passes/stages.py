"""Cuts the program into stages: one session call before each exchange, and one after the last.

An exchange could also be a call from the graph, but TensorFlow copies what it passes to Python.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import GradientExchange, Stage, WeightExchange
from tfspark.errors import TrainingError
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import ANY_SHAPE, NodeIndex, reachable, tensor_name
from tfspark.graph.op_types import PLACEHOLDERS


def cut_into_stages(program: Program) -> Program:
    """A node runs as late as it can, so that a step that is not finite has changed little.

    A tensor that a later stage needs gets there in a scratch variable, without a copy.
    """
    graph, done, final = program.graph, set[str](), [program.effects, *program.figures]
    region_of, members = program.regions()[0], defaultdict(list)
    for name, region in region_of.items():
        members[region].append(name)

    def needs(name: str) -> list[str]:
        """No stage ends inside a TF 1 loop or branch."""
        return (
            [] if name in done else graph.sources(name) + members.pop(region_of.get(name, ""), [])
        )

    exchanges: list[GradientExchange | WeightExchange | None] = list(program.exchanges)
    if not _ends_with_weights(program):
        exchanges.append(None)
    nodes, feeds = list[set[str]](), list[tuple[str, ...]]()
    for number, exchange in enumerate(exchanges):
        roots = local_results([exchange] if exchange else [])
        roots += final if number == len(exchanges) - 1 else []
        roots += [program.parts.weight] if program.parts and program.parts.weight else []
        found = reachable(roots, needs) - done
        feeds.append(tuple(f"{name}:0" for name in sorted(found) if graph[name].op in PLACEHOLDERS))
        _require_known(feeds[-1], program.exchanges[number:])
        nodes.append({name for name in found if graph[name].input})
        done |= nodes[-1]
    targets = _connect(graph, nodes)
    targets[-1].append(program.effects)
    stages = list(map(Stage, feeds, map(tuple, targets), exchanges))
    return replace(program, stages=stages, stage_nodes=nodes)


def _ends_with_weights(program: Program) -> bool:
    """Whether nothing in the step needs what the last exchange gives."""
    if not isinstance(last := program.exchanges[-1], WeightExchange):
        return False
    weights = {part.name for part in last.parts}
    return not any(each.later_readers for each in program.elementwise if each.weight in weights)


def _require_known(
    feeds: Iterable[str], later: Iterable[GradientExchange | WeightExchange]
) -> None:
    totals = {name for each in later if isinstance(each, GradientExchange) for name in each.feeds}
    if totals.intersection(feeds):
        raise TrainingError(
            "a TensorFlow 1 loop or branch both computes gradients and applies them; call the "
            "optimizer outside tf.cond and tf.while_loop"
        )


def _connect(graph: NodeIndex, stages: Sequence[set[str]]) -> list[list[str]]:
    """Remove the edges between stages. Return the nodes that each must run for the later ones."""
    stage_of = {name: number for number, nodes in enumerate(stages) for name in nodes}
    targets: list[dict[str, None]] = [{} for _ in stages]
    for number, nodes in enumerate(stages[1:], 1):
        for name in sorted(nodes):
            inputs = []
            for source in map(tensor_name, graph[name].input):
                if (earlier := stage_of.get(node_name(source), number)) == number:
                    inputs.append(source)
                elif source[0] == "^":
                    targets[earlier][source[1:]] = None
                else:
                    scratch = source.replace(":", "/tfspark_kept_")
                    if scratch not in graph:
                        dtype, shared_name = graph.dtype(source), scratch.encode()
                        graph.add(
                            scratch,
                            "VarHandleOp",
                            dtype=dtype,
                            shape=ANY_SHAPE,
                            shared_name=shared_name,
                        )
                        targets[earlier][graph.add_assign(f"{scratch}/put", scratch, source)] = None
                        graph.add_read(f"{scratch}/get", scratch)
                    inputs.append(f"{scratch}/get")
            graph[name].input[:] = inputs
    return list(map(list, targets))
