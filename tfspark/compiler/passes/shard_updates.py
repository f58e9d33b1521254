"""Makes each worker update one shard of the weights, and hold only that shard's optimizer state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.compiler.program import ElementwiseUpdate, Program
from tfspark.compiler.step_spec import GradientExchange, WeightExchange
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import ANY_SHAPE, NodeIndex
from tfspark.graph.op_types import is_write
from tfspark.graph.variable_specs import VariableSpec

_PART = "/tfspark_part"  # a suffix, so that an error in such a node still leads to the user's op


def shard_updates(program: Program) -> Program:
    """The updates of the sharded buckets get flat variables, whose size each worker chooses.

    A ``WeightExchange`` follows each such update, and precedes every later use of its weights.
    """
    graph, updates = program.graph, {each.weight: each for each in program.elementwise}
    exchanges: list[GradientExchange | WeightExchange] = []
    for exchange in program.gradient_exchanges:
        exchanges.append(exchange)
        if not (buckets := tuple(each for each in exchange.buckets[::-1] if each.is_sharded)):
            continue
        own = [updates[each.variable] for bucket in buckets for each in bucket.gradients]
        parts = tuple(part for each in own for part in _shard(graph, each))
        fetches = [graph.add_read(f"{u.weight}{_PART}/updated", u.weight + _PART) for u in own]
        for fetch, update in zip(fetches, own, strict=True):
            graph.wait(fetch, sorted(name for name in update.nodes if is_write(graph[name].op)))
        exchanges.append(WeightExchange(buckets, parts, tuple(fetches)))
    return replace(program, exchanges=exchanges)


def _shard(graph: NodeIndex, update: ElementwiseUpdate) -> Iterator[VariableSpec]:
    """Edit one update, and yield the variables that it now has."""
    copied = {*update.copied, *update.variables}
    for name in sorted(copied):
        graph.add(name + _PART, graph[name].op, graph[name].input, **graph[name].attr)
    for name in update.nodes:
        node = graph[name + _PART * (name in copied)]
        for index, source in enumerate(node.input):
            if (own := node_name(source)) in copied:
                node.input[index] = source.replace(own, own + _PART, 1)
        node.attr.pop("_output_shapes", None)
        if "shape" in node.attr:  # of a variable or a placeholder
            node.attr["shape"].CopyFrom(ANY_SHAPE)
    for name, whole in update.variables.items():
        part = name + _PART
        graph[part].attr["shared_name"].s = part.encode()
        feed = graph.add(f"{part}/feed", "Placeholder", dtype=tf.as_dtype(whole.dtype))
        read = graph.add_read(f"{part}/read", part)
        assign = graph.add_assign(f"{part}/assign", part, feed.name)
        yield replace(whole, read=read, feed=f"{feed.name}:0", assign=assign, slot_of=update.weight)
