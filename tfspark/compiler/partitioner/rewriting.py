"""Edits a graph, so that it computes its results from each worker's own records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.conversions import Conversions
from tfspark.compiler.partitioner.placements import REPLICATED, SIZE, Partial, Placement, Split, Use
from tfspark.compiler.partitioner.planning import Planning
from tfspark.compiler.partitioner.spec import AllGather, AllReduce, Collective
from tfspark.graph.random_seeds import PER_WORKER
from tfspark.graph.symbolic.nodes import Edge, Node
from tfspark.graph.symbolic.values import Value, known


class Inserted(NamedTuple):
    collective: Collective
    node: Node  # that made the tensor
    value: Value


class Rewriter:
    """Gives each node its inputs in the form that its plan asks for."""

    def __init__(self, planning: Planning) -> None:
        self._planning, self._batch = planning, planning.batch
        self.conversions = Conversions("tfspark_partition")
        self.inserted: list[Inserted] = []
        self._ops = {
            op.node: op for op in planning.plans if not op.scope and op.node not in planning.regions
        }
        self.convert = cache(self._convert)

    def rewire(self, protos: Mapping[str, tf.NodeDef]) -> None:
        for node in self._batch.graph.nodes:
            proto = protos[node.name]
            proto.input[: len(node.inputs)] = map(self.convert, node.inputs, self._uses(node))
            if node in self._ops and self._planning.plans[self._ops[node]].draws_per_record:
                self._salt(node, proto)

    def placement(self, edge: Edge) -> Placement:
        value = self._value(edge)
        return REPLICATED if value is None else self._planning.placement(value)

    def _convert(self, edge: Edge, use: Use | Split) -> str:
        """The name of the tensor in that form."""
        value, placement = self._value(edge), self.placement(edge)
        if use is Use.LOCAL or value is None:
            return self._local(edge)
        if use == placement or (use is Use.WHOLE and placement is REPLICATED):
            return self.convert(edge, Use.LOCAL)
        dtype, conversions = value.spec.dtype or "", self.conversions
        if use is Use.SHARE:
            return conversions.share(self.convert(edge, Use.WHOLE), dtype)
        if isinstance(use, Split):
            return conversions.own_rows(
                self.convert(edge, Use.WHOLE), dtype, self._along(value, use)
            )
        if placement is SIZE:
            return self._rescale(self.convert(edge, Use.LOCAL), value, to_whole=True)
        return self._collective(edge, value, self.convert(edge, Use.LOCAL), placement)

    def _local(self, edge: Edge) -> str:
        (node, index), value = edge, self._value(edge)
        name, op = f"{node.name}:{index}", self._ops.get(node)
        if value is None:
            return name
        made = self._planning.made_as(value)
        if op is not None and self._planning.plans[op].is_mean:
            name = self.conversions.share(name, value.spec.dtype or "")
        if op is not None and made is SIZE and self._planning.rescales_size(op):
            name = self._rescale(name, value, to_whole=False)
        return name if made == self.placement(edge) else self._collective(edge, value, name, made)

    def _collective(self, edge: Edge, value: Value, name: str, placement: Placement) -> str:
        assert isinstance(placement, Partial | Split)
        collective = (
            AllReduce(placement.op)
            if isinstance(placement, Partial)
            else self._along(value, placement)
        )
        self.inserted.append(Inserted(collective, edge[0], value))
        return self.conversions.collective(name, value.spec.dtype or "", collective)

    def _along(self, value: Value, split: Split) -> AllGather:
        is_one_stretch = not value.dims or value.dims[split.axis] == split.stride * self._batch.rows
        return AllGather(split.axis, None if is_one_stretch else split.stride)

    def _rescale(self, name: str, value: Value, to_whole: bool) -> str:
        degrees, shape = self._batch.degrees(value), known(value.shape) or ()
        return self.conversions.rescale(name, value.spec.dtype or "", degrees, shape, to_whole)

    def _salt(self, node: Node, proto: tf.NodeDef) -> None:
        proto.attr[PER_WORKER].b = True
        for number, argument in enumerate(tf.Graph().op_def_for_type(node.type).input_arg):
            if argument.name in ("key", "seed"):
                dtype = self._ops[node].inputs[number].spec.dtype or ""
                proto.input[number] = self.conversions.salted(proto.input[number], dtype)

    def _value(self, edge: Edge) -> Value | None:
        """None for a tensor of a branch that is never taken."""
        outputs = self._batch.run.outputs.get(edge[0], ())
        return outputs[edge[1]] if edge[1] < len(outputs) else None

    def _uses(self, node: Node) -> Sequence[Use | Split]:
        if node in self._ops:
            return self._planning.plans[self._ops[node]].uses
        is_whole = self._planning.regions.get(node, node) in self._planning.whole
        return [Use.WHOLE if is_whole else Use.LOCAL] * len(node.inputs)
