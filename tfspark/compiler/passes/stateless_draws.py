"""Makes TensorFlow's stateful random ops draw the same numbers on one worker as on several."""

from dataclasses import replace

from tfspark.compiler.partitioner.stateless import make_draws_stateless
from tfspark.compiler.program import Program
from tfspark.graph.node_index import NodeIndex


def with_stateless_draws(program: Program) -> Program:
    make_draws_stateless(program.graph.graph_def)
    return replace(program, graph=NodeIndex(program.graph.graph_def))
