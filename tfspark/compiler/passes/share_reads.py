"""Reads a scalar variable once, where several nodes would read it at the same point of the step.

Keras's optimizers read their count of steps and their rate again for each weight. TensorFlow never
merges reads, so it would also repeat all that is computed from them, such as Adam's corrections.
"""

from __future__ import annotations

from tfspark.compiler.program import Program
from tfspark.graph.graph_defs import node_name


def share_scalar_reads(program: Program) -> Program:
    """A larger variable is left alone, since a write would copy it while a read is still held."""
    graph = program.graph
    scalars = {name for name, spec in program.variables.items() if not spec.shape}
    for nodes in program.stage_nodes:
        firsts: dict[frozenset[str], str] = {}
        for node in map(graph.__getitem__, sorted(nodes)):
            if node.op == "ReadVariableOp" and node_name(node.input[0]) in scalars:
                first = firsts.setdefault(frozenset(node.input), node.name)
                if first != node.name:
                    graph.add(node.name, "Identity", [first], T=graph.dtype(first))
    return program
