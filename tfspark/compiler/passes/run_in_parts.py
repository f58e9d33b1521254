"""Prepares a graph that has its number of rows built in, which no pass can split.

Each worker runs the first stage as it is, once for each part of the batch, and the results are
averaged. ``DataParallel`` has proved that to be the result of one process.
"""

from __future__ import annotations

from dataclasses import replace

from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import PartsSpec
from tfspark.graph.random_seeds import SHARED


def run_in_parts(program: Program, parts: PartsSpec) -> Program:
    graph, (exchange,) = program.graph, program.gradient_exchanges
    assert exchange.loss is not None
    graph.wait(exchange.loss, [program.side_effects])
    for name in graph.descendants(exchange.feeds):
        if "seed2" in graph[name].attr:  # or the workers' weights would drift apart
            graph[name].attr[SHARED].b = True
    return replace(program, parts=parts)
