"""``Program``: the whole training step as a graph, which the passes edit in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.control_flow import regions
from tfspark.compiler.partitioner.spec import Collective
from tfspark.compiler.step_spec import (
    GradientExchange,
    PartsSpec,
    ReceiveWeights,
    RunCollectives,
    SendBucket,
    Stage,
    WeightExchange,
)
from tfspark.compiler.table_specs import NO_SPLIT_TABLES, SplitTables
from tfspark.graph.graph_defs import ResourceUses, node_name
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.op_types import SWITCHES, is_write
from tfspark.graph.symbolic.stored import read_graph_def
from tfspark.graph.variable_specs import VariableSpec


@dataclass(frozen=True)
class ElementwiseUpdate:
    """The nodes that update one weight. They would do the same on any part of its elements."""

    weight: str
    variables: Mapping[str, VariableSpec]  # the weight and its slots, by their nodes
    nodes: Set[str]
    copied: Set[str]  # those that the rest of the step needs too: the weight and its reads
    later_readers: Set[str]  # the nodes that use the whole weight after its update


@dataclass(frozen=True)
class Program:
    """Only variables, tables and constants are shared with validation, so any node may be edited.

    The graph is cut open at each exchange: an update takes its gradients from placeholders. A pass
    edits ``graph`` in place, and returns the program with the fields that describe the result.
    """

    graph: NodeIndex
    inputs: Sequence[str]  # the placeholders for the records
    variables: Mapping[str, VariableSpec]  # by their nodes
    exchanges: Sequence[GradientExchange | WeightExchange]  # in order
    effects: str  # the node that waits for all that the step changes
    side_effects: str  # the same, without the updates of the weights
    figures: Sequence[str]  # the tensors that a worker may fetch at the end

    # Validation, and the ops that load and save variables and tables.
    others: tf.GraphDef = field(default_factory=tf.GraphDef)
    split: SplitTables = NO_SPLIT_TABLES
    elementwise: Sequence[ElementwiseUpdate] = ()
    layout: str | None = None
    parts: PartsSpec | None = None
    marks: Mapping[str, Collective] = field(default_factory=dict)  # as in ``Partition``
    calls: Mapping[str, RunCollectives | SendBucket | ReceiveWeights] = field(default_factory=dict)
    stages: Sequence[Stage] = ()
    stage_nodes: Sequence[set[str]] = ()  # without those that have no inputs

    def copy(self) -> Program:
        graph_def = tf.GraphDef()
        graph_def.CopyFrom(self.graph.graph_def)
        return replace(self, graph=NodeIndex(graph_def))

    @property
    def gradient_exchanges(self) -> list[GradientExchange]:
        return [each for each in self.exchanges if isinstance(each, GradientExchange)]

    def writers(self) -> dict[str, set[str]]:
        """For each variable's node, the nodes that change it or call a function that does."""
        uses = ResourceUses(self.graph.graph_def)
        return {
            name: {path[0].name for path in uses.of(name) if is_write(path[-1].op)}
            for name in self.variables
        }

    def regions(self) -> tuple[dict[str, str], set[str]]:
        """As ``control_flow.regions``, for TF 1's loops and branches, and by the nodes' names."""
        graph = self.graph
        if not any(node.op in SWITCHES for node in graph.graph_def.node):
            return {}, set()
        roots = [self.effects, *self.figures, *local_results(self.exchanges)]
        root = graph.add("tfspark_roots", "NoOp", (f"^{node_name(each)}" for each in roots))
        found, inside = regions(read_graph_def(graph.graph_def, root.name, "").nodes)
        root.ClearField("input")
        return {node.name: own.name for node, own in found.items()}, {n.name for n in inside}


def local_results(exchanges: Iterable[GradientExchange | WeightExchange]) -> list[str]:
    """All that a worker computes for these exchanges."""
    names: list[str] = []
    for exchange in exchanges:
        names += exchange.fetches
        if isinstance(exchange, GradientExchange):
            names += (each.fetch for each in exchange.gradients)
    return names
