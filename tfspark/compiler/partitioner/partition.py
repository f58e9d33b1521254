"""The pass itself: from a graph for one machine to one for every worker."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.batch_norm import unfuse_batch_norms
from tfspark.compiler.partitioner.known_branches import inline_known_branches
from tfspark.compiler.partitioner.placements import REPLICATED, Partial, Placement, Split, Use
from tfspark.compiler.partitioner.planning import Planning
from tfspark.compiler.partitioner.rewriting import Rewriter
from tfspark.compiler.partitioner.spec import AllGather, Collective
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.graph import op_types
from tfspark.graph.graph_defs import node_name
from tfspark.graph.symbolic.stored import read_graph_def
from tfspark.graph.symbolic.values import Spec, Value

_ROOT = "partitioner_root"


@dataclass(frozen=True)
class Results:
    """What to compute, by the form in which a worker is to get it. Each tensor is an Identity's."""

    whole: Sequence[str] = ()  # as one process computes them
    summed: Sequence[str] = ()  # as terms whose sum over the workers is that
    gradients: Sequence[str] = ()  # likewise, or whole if the workers have them so anyway
    # Values and indices. All workers' rows make up the sum, or else each worker has them all.
    rows: Sequence[tuple[str, str]] = ()
    ops: Sequence[str] = ()


class CollectiveInfo(NamedTuple):
    kind: str  # "all-gather" or "all-reduce"
    node: str  # the name of the node that made the tensor
    shape: tuple[int | None, ...]  # for a full batch


@dataclass(frozen=True)
class Partition:
    """Worker r of W is fed records r, r + W, r + 2 W, ... of the batch."""

    layout: str  # the placeholder for the int32s [rank, workers, own rows, batch rows]
    marks: Mapping[str, Collective]  # by the Identity node whose place each collective must take
    whole: Set[str]  # the gradients, and the values of rows, that every worker has whole
    min_rows: int  # the graph is right only if every worker has this many rows
    collectives: Sequence[CollectiveInfo] = field(repr=False)
    repeated: float  # the part of the per-record arithmetic that every worker does for all records


def partition(
    graph_def: tf.GraphDef,
    inputs: Mapping[str, Spec],
    constants: Mapping[str, Spec],
    results: Results,
    batch_size: int,
) -> Partition:
    """Edit ``graph_def``, so that it takes one worker's records.

    ``inputs`` are the nodes that records feed, and ``constants`` those that are fed fixed values.
    ``batch_size`` serves to report sizes, and for a graph that has it built in.
    """
    flags = {
        n: s.const[0]
        for n, s in constants.items()
        if s.dtype == "bool" and s.shape == () and s.const
    }
    inline_known_branches(graph_def, flags)
    unfuse_batch_norms(graph_def)
    pairs = (name for pair in results.rows for name in pair)
    roots = (*results.whole, *results.summed, *results.gradients, *pairs, *results.ops)
    graph_def.node.add(name=_ROOT, op="NoOp", input=[f"^{node_name(name)}" for name in roots])
    graph = read_graph_def(graph_def, _ROOT, "")
    nodes = {node.name: node for node in graph.nodes}
    protos = {node.name: node for node in graph_def.node}
    batch = SymbolicBatch(graph, inputs, constants, batch_size)
    planning = Planning(batch)
    rewriter = Rewriter(planning)
    rewriter.rewire(protos)
    whole = set()

    def placement(name: str) -> Placement:
        return rewriter.placement(nodes[node_name(name)].inputs[0])

    def give(name: str, use: Use | Split) -> None:
        protos[node_name(name)].input[0] = rewriter.convert(nodes[node_name(name)].inputs[0], use)
        whole.update([name] * (use is Use.WHOLE))

    for name in results.whole:
        give(name, Use.WHOLE)
    for names, otherwise in (results.summed, Use.SHARE), (results.gradients, Use.WHOLE):
        for name in names:
            give(name, Use.LOCAL if placement(name) == Partial() else otherwise)
    for pair in results.rows:
        splits = (own for own in map(placement, pair) if isinstance(own, Split) and not own.axis)
        # Never in parts, since Keras's Adagrad squares each row that it is given.
        use: Use | Split = next(splits, Use.WHOLE)
        for name in pair:
            give(name, use)
    conversions = rewriter.conversions
    graph_def.node.extend(conversions.nodes())

    def shape(value: Value) -> tuple[int | None, ...]:
        return tuple(batch.scaled(size, batch_size) for size in value.dims)

    infos = [
        CollectiveInfo(
            "all-gather" if isinstance(kind, AllGather) else "all-reduce", node.name, shape(value)
        )
        for kind, node, value in rewriter.inserted
    ]
    repeated = 1 if batch.is_built_in else _repeated_share(planning)
    layout, marks = conversions.layout.name, conversions.collectives
    return Partition(layout, marks, whole, _min_rows(planning), infos, repeated)


def _min_rows(planning: Planning) -> int:
    """``tf.squeeze`` without an axis would remove the batch axis of a single row."""
    bare = (
        op for op in planning.plans if op.type == "Squeeze" and not op.node.attr("squeeze_dims")
    )
    return 1 + any(isinstance(planning.placement(op.inputs[0]), Split) for op in bare)


def _repeated_share(planning: Planning) -> float:
    """Products and convolutions stand for the work. Those over pairs of records are left out."""

    def cost(values: Iterable[Value]) -> float:
        return math.sqrt(math.prod(size or 1 for value in values for size in value.dims))

    total = repeated = 0.0
    for op, plan in planning.plans.items():
        if op.type in op_types.MATMULS or op.type.startswith(("Conv", "DepthwiseConv", "Einsum")):
            operands = [value for value in (*op.inputs, *op.outputs) if len(value.dims) > 1]
            axes = max((len(planning.batch.batch_axes(value)) for value in operands), default=0)
            is_lost = any(not value.dims or value.dims[0] is None for value in op.inputs[:2])
            if axes == 1 or is_lost:  # the batch axis may be one whose size is not known
                total += cost(operands)
                repeated += cost(operands) * all(each is REPLICATED for each in plan.outputs)
    return repeated / (total or 1)
