"""The pass itself: from a graph for one machine to one for every worker."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.batch_norm import synchronize_batch_norms
from tfspark.compiler.partitioner.inlining import inline
from tfspark.compiler.partitioner.own_statistics import statistics
from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    Partial,
    Placement,
    Split,
    SumsById,
    Use,
    split_of,
)
from tfspark.compiler.partitioner.planning import Demand, Planning
from tfspark.compiler.partitioner.rewriting import rewrite
from tfspark.compiler.partitioner.spec import AllGather, Collective
from tfspark.compiler.partitioner.stateless import make_draws_stateless
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.compiler.partitioner.walk import origin
from tfspark.graph import op_types
from tfspark.graph.graph_defs import node_name
from tfspark.graph.symbolic.stored import read_graph_def
from tfspark.graph.symbolic.values import OpResult, Spec, Value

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
    *,
    workers: int = 2,
    sync_batch_norm: bool = True,
) -> Partition:
    """Edit ``graph_def``, so that it takes one worker's records.

    ``inputs`` are the nodes that records feed, and ``constants`` those that are fed fixed values.
    ``batch_size`` serves to report sizes, and for a graph that has it built in. ``workers``
    only chooses the quicker of two ways to draw random numbers: the graph is right for any number.
    Without ``sync_batch_norm``, batch norm takes its statistics from the worker's own rows.
    """
    flags = {
        n: s.const[0]
        for n, s in constants.items()
        if s.dtype == "bool" and s.shape == () and s.const
    }
    make_draws_stateless(graph_def)
    inline(graph_def, inputs, flags)
    if sync_batch_norm:
        synchronize_batch_norms(graph_def)
    pairs = (name for pair in results.rows for name in pair)
    roots = (*results.whole, *results.summed, *results.gradients, *pairs, *results.ops)
    graph_def.node.add(name=_ROOT, op="NoOp", input=[f"^{node_name(name)}" for name in roots])
    graph = read_graph_def(graph_def, _ROOT, "")
    batch = SymbolicBatch(graph, inputs, constants, batch_size, is_edited=True)
    nodes = {node.name: node for node in graph.nodes}

    def op_of(name: str) -> OpResult:
        (value,) = batch.run.outputs[nodes[node_name(name)]]
        assert value is not None
        return value.op

    demands: dict[OpResult, Demand] = {op_of(name): lambda _: Use.WHOLE for name in results.whole}
    for names, otherwise in (results.summed, Use.SHARE), (results.gradients, Use.WHOLE):
        demands |= {op: partial(_as_terms, op.inputs[0], otherwise) for op in map(op_of, names)}
    for pair in results.rows:
        ops = list(map(op_of, pair))
        demand = partial(_as_rows, batch, ops[0].inputs[0], ops[1].inputs[0])
        demands |= dict.fromkeys(ops, demand)
    own_statistics = set() if sync_batch_norm else statistics(batch.run.ops)
    gradients = (*results.gradients, *(values for values, _ in results.rows))
    planning = Planning(batch, demands, map(op_of, gradients), own_statistics, workers)
    layout, marks = rewrite(graph_def, graph, planning.edits)
    whole = {name for name in gradients if planning.plans[op_of(name)].uses[0] is Use.WHOLE}
    infos = [
        CollectiveInfo(
            "all-gather" if isinstance(collective, AllGather) else "all-reduce",
            source,
            tuple(batch.scaled(size, batch_size) for size in dims),
        )
        for collective, source, dims in marks.values()
    ]
    collectives = {name: mark.collective for name, mark in marks.items()}
    repeated = 1 if batch.is_built_in else _repeated_share(planning)
    return Partition(layout, collectives, whole, _min_rows(planning), infos, repeated)


def _as_terms(value: Value, otherwise: Use, placement: Callable[[Value], Placement]) -> Use:
    return Use.LOCAL if placement(value) == Partial() else otherwise


def _as_rows(
    batch: SymbolicBatch, values: Value, ids: Value, placement: Callable[[Value], Placement]
) -> Use | Split:
    """A row never comes in parts, since Keras's Adagrad squares each row that it is given.

    The exception is ids that were made distinct, whose rows are summed again after the exchange.
    """
    found = placement(values), placement(ids)
    if isinstance(found[0], SumsById):
        source = origin(ids)
        while source.op.type in ("Cast", "Reshape"):
            source = origin(source.op.inputs[0])
        is_distinct = source.op.type in ("Unique", *op_types.SPARSE_ROW_GRADIENTS)
        return Use.LOCAL if is_distinct and found[0].split == found[1] else Use.WHOLE
    splits = [own for own in found if isinstance(own, Split) and not own.axis]
    if not splits or batch.is_distinct(splits[0].stride):
        return Use.WHOLE
    return splits[0] if found[0] == found[1] or batch.is_regular(splits[0]) else Use.WHOLE


def _min_rows(planning: Planning) -> int:
    """``tf.squeeze`` without an axis would remove the batch axis of a single row."""
    bare = (
        op for op in planning.plans if op.type == "Squeeze" and not op.node.attr("squeeze_dims")
    )
    return 1 + any(split_of(planning.placement(op.inputs[0])) for op in bare)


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
