"""Groups each exchange's dense gradients into buckets, each of which is summed as one buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import Bucket, GradientSpec
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import NodeIndex

# A bucket costs a few round trips, so it is at least this large, and there are about so many.
_LEAST_BYTES, _MOST_BUCKETS = 1 << 20, 16


def bucket_gradients(program: Program, shards: bool, overlaps: bool) -> Program:
    """The buckets follow from the graph alone, since they decide how the sums are rounded."""
    graph = program.graph
    sharded = {each.weight for each in program.elementwise if shards}
    exchanges = []
    for exchange in program.gradient_exchanges:
        dense = [each for each in exchange.gradients if not each.fetch_ids]
        size = sum(g.size * graph.dtype(g.feed).size for g in dense if not g.is_whole)
        least = None
        if overlaps and size >= _LEAST_BYTES:
            dense, least = (
                _in_backward_order(graph, dense),
                max(_LEAST_BYTES, size // _MOST_BUCKETS),
            )
        exchanges.append(replace(exchange, buckets=tuple(_buckets(graph, dense, sharded, least))))
    return replace(program, exchanges=exchanges)


def _buckets(
    graph: NodeIndex, gradients: Sequence[GradientSpec], sharded: Set[str], least: int | None
) -> Iterator[Bucket]:
    """A bucket that reaches ``least`` bytes is sent early. The rest go when all is computed.

    A gradient of that size goes alone, so that the smaller ones are computed while it travels.
    """
    filling: dict[tuple[bool, bool, bool], list[GradientSpec]] = {}
    for gradient in gradients:
        enough = math.inf if least is None else least / graph.dtype(gradient.feed).size
        is_sharded = gradient.variable in sharded
        kind = is_sharded, gradient.is_whole, gradient.size >= enough
        (own := filling.setdefault(kind, [])).append(gradient)
        if sum(each.size for each in own) >= enough and not gradient.is_whole:
            yield Bucket(tuple(filling.pop(kind)), is_sharded, is_sent_early=True)
    yield from (Bucket(tuple(own), is_sharded) for (is_sharded, *_), own in filling.items())


def _in_backward_order(graph: NodeIndex, gradients: Sequence[GradientSpec]) -> list[GradientSpec]:
    """By the length of the longest path to each, where a loop counts as one iteration."""
    depths: dict[str, int] = {}
    waiting = [(node_name(each.fetch), False) for each in gradients]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            depths[name] = 1 + max(map(depths.__getitem__, graph.sources(name)), default=0)
        elif name not in depths:
            depths[name] = 0
            waiting += [(name, True), *((each, False) for each in graph.sources(name))]
    return sorted(gradients, key=lambda each: depths[node_name(each.fetch)])
