"""The pass itself: from a graph for one machine to one for every worker."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.batch_norm import unfuse_batch_norms
from tfspark.compiler.partitioner.known_branches import inline_known_branches
from tfspark.compiler.partitioner.placements import REPLICATED, Partial, Split, Use
from tfspark.compiler.partitioner.planning import Planning
from tfspark.compiler.partitioner.rewriting import Rewriter
from tfspark.compiler.partitioner.spec import AllGather, PartitionSpec
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.graph import op_types
from tfspark.graph.graph_defs import needed_nodes, node_name
from tfspark.graph.symbolic.nodes import Edge
from tfspark.graph.symbolic.stored import read_graph_def
from tfspark.graph.symbolic.values import Spec, Value

_ROOT = "partitioner_root"


@dataclass(frozen=True)
class Results:
    """The names of the tensors and ops to compute, by the form in which a worker is to get them."""

    whole: Sequence[str] = ()  # as one process computes them
    summed: Sequence[str] = ()  # as terms whose sum over the workers is that
    rows: Sequence[tuple[str, str]] = ()  # values and indices; all workers' rows make up the sum
    ops: Sequence[str] = ()


class CollectiveInfo(NamedTuple):
    kind: str  # "all-gather" or "all-reduce"
    node: str  # the name of the node that made the tensor
    shape: tuple[int | None, ...]  # for a full batch


@dataclass(frozen=True)
class Partition:
    spec: PartitionSpec
    collectives: Sequence[CollectiveInfo] = field(repr=False)
    repeated: float  # the part of the per-record arithmetic that every worker does for all records


def partition(
    graph_def: tf.GraphDef,
    inputs: Mapping[str, Spec],
    constants: Mapping[str, Spec],
    results: Results,
    batch_size: int,
) -> Partition:
    """Add the partitioned computation to ``graph_def``, which still computes what it did.

    ``inputs`` are the nodes that records feed, and ``constants`` those that are fed fixed values.
    ``batch_size`` serves to report sizes, and for a graph that has it built in.
    """
    originals = [node.name for node in graph_def.node]
    tensors = [*results.whole, *results.summed, *(name for pair in results.rows for name in pair)]
    flags = {
        n: s.const[0]
        for n, s in constants.items()
        if s.dtype == "bool" and s.shape == () and s.const
    }
    fed, ops = {*inputs, *constants}, [f"^{name}" for name in results.ops]
    inlined = inline_known_branches(graph_def, [*tensors, *ops], fed, flags)
    unfuse_batch_norms(graph_def)
    roots = set(map(node_name, inlined.values()))
    graph_def.node.add(name=_ROOT, op="NoOp", input=[f"^{name}" for name in sorted(roots)])
    graph = read_graph_def(graph_def, _ROOT, "")
    nodes = {node.name: node for node in graph.nodes}
    batch = SymbolicBatch(graph, inputs, constants, batch_size)
    planning = Planning(batch)
    rewriter = Rewriter(planning)

    def edge(name: str) -> Edge:
        node, _, index = inlined[name].partition(":")
        return nodes[node], int(index or 0)

    def summed(name: str) -> str:
        is_partial = rewriter.placement(edge(name)) == Partial()
        return rewriter.convert(edge(name), Use.LOCAL if is_partial else Use.SHARE)

    names = {name: rewriter.convert(edge(name), Use.WHOLE) for name in results.whole}
    names |= {name: summed(name) for name in results.summed}
    names |= {name: rewriter.name(nodes[inlined[f"^{name}"][1:]]) for name in results.ops}
    for values, indices in results.rows:
        found = (rewriter.placement(edge(name)) for name in (values, indices))
        if split := next((own for own in found if isinstance(own, Split) and not own.axis), None):
            names |= {name: rewriter.convert(edge(name), split) for name in (values, indices)}
        else:  # not in parts, since Keras's Adagrad squares each row that it is given
            names[indices] = rewriter.convert(edge(indices), Use.WHOLE)
            names[values] = rewriter.convert(edge(values), Use.ONCE)
    graph_def.node.extend(rewriter.copies({node.name: node for node in graph_def.node}))
    fused, layout = rewriter.conversions.add_to(graph_def), rewriter.conversions.layout.name
    used = {
        node.name for node in needed_nodes(graph_def, [*originals, *names.values(), *fused, layout])
    }
    graph_def.node.sort(key=lambda node: node.name not in used)
    del graph_def.node[len(used) :]

    def shape(value: Value) -> tuple[int | None, ...]:
        return tuple(batch.scaled(size, batch_size) for size in value.dims)

    spec = PartitionSpec(names, layout, fused, _min_rows(planning))
    infos = [
        CollectiveInfo(
            "all-gather" if isinstance(kind, AllGather) else "all-reduce", node.name, shape(value)
        )
        for kind, node, value in rewriter.inserted
    ]
    return Partition(spec, infos, 1 if batch.is_built_in else _repeated_share(planning))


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
