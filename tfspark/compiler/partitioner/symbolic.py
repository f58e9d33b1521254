"""Runs a graph symbolically at a batch size that no other size in it is a multiple of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from tfspark.graph.op_types import IDENTITIES, RESHAPES
from tfspark.graph.symbolic.feeds import Feeds
from tfspark.graph.symbolic.interpreter import Interpreter
from tfspark.graph.symbolic.nodes import Graph, Node
from tfspark.graph.symbolic.sizes import OPEN_SIZE, distinct_rows
from tfspark.graph.symbolic.values import OpResult, Spec, SymbolicRun, Value

# These ops only move elements, so an unknown element cannot hide a use of the batch size.
_SELECTIONS = IDENTITIES | {"ConcatV2", "GatherV2", "Pack", "Slice", "StridedSlice", "Unpack"}
_PROBES = (1, 2, 4099)


class SymbolicBatch:
    """The symbolic run of a graph on ``rows`` records.

    A graph that has its batch size built in is run at ``built_in_rows``. Its constants then hide
    which sizes are the batch's, so it can be analysed but not split.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Spec],
        constants: Mapping[str, Spec],
        built_in_rows: int = 2,
    ) -> None:
        """``inputs`` are the nodes that records feed, and ``constants`` those with fixed values."""
        self.graph, self._interpreter = graph, Interpreter(graph)
        self.feeds = feeds = Feeds(
            {node: inputs[node.name] for node in graph.nodes if node.name in inputs},
            {node: constants[node.name] for node in graph.nodes if node.name in constants},
        )

        @cache
        def run(rows: int, open_size: int | None = None) -> SymbolicRun:
            return self._interpreter.run(rows, feeds.at(rows, open_size))

        self.rows = feeds.fixed_rows or distinct_rows(run(2))
        self.is_built_in = bool(feeds.fixed_rows or run(self.rows).certain)
        if self.is_built_in:
            self.rows = feeds.fixed_rows or built_in_rows
        self.run = self.unfilled = run(self.rows)
        self.has_open_sizes = any(map(feeds.open_axes, feeds.inputs))
        if self.has_open_sizes and not run(self.rows, OPEN_SIZE).certain:
            self.run = run(self.rows, OPEN_SIZE)

    def degree(self, number: Any) -> int:
        """The power of the batch size to which an integer is proportional."""
        degree = 0
        while type(number) is int and number and not self.is_built_in and number % self.rows == 0:
            number, degree = number // self.rows, degree + 1
        return degree

    def degrees(self, value: Value) -> list[int]:
        """``degree`` of each element of a small tensor, or of those that a tensor list holds."""
        spec = value.spec
        return list(map(self.degree, (spec.items.const if spec.items else spec.const) or ()))

    def batch_axes(self, value: Value) -> list[int]:
        """The axes that grow with the batch. One that holds every pair of records comes twice."""
        return [axis for axis, size in enumerate(value.dims) for _ in range(self.degree(size))]

    def is_proportional(self, op: OpResult, sizes: Sequence[bool]) -> bool:
        """Whether an op on the inputs flagged in ``sizes`` gives sizes for any number of rows.

        It holds if scaling the batch size in the inputs scales it alike in the outputs.
        """
        consts = [value.spec.const for value in op.outputs]
        if any(not (value.spec.dtype or "").startswith(("int", "bool")) for value in op.outputs):
            return False
        if any(const is None or None in const for const in consts):
            return op.type in _SELECTIONS
        numbers = {n for value in op.inputs for n in value.spec.const or () if type(n) is int}
        # One row changes which axes are broadcast, but summing over an axis of size 1 is harmless.
        least = 2 if op.type == "BroadcastGradientArgs" else 1
        for rows in (n for n in {*_PROBES, *numbers} if n >= least and not self.degree(n)):
            inputs = [
                self._at(rows, value.spec) if is_size else value.spec
                for value, is_size in zip(op.inputs, sizes, strict=True)
            ]
            found, _ = self._interpreter.evaluate_op(op.node, inputs)
            if [s.const for s in found] != [self._at(rows, v.spec).const for v in op.outputs]:
                return False
        return True

    def hidden_nodes(self) -> Iterable[Node]:
        """The nodes of branches that the run skips only because it fills in the open sizes."""
        seen = {op.node for op in self.run.ops}
        return (owner(op) for op in self.unfilled.ops if op.node not in seen)

    def scaled(self, number: Any, rows: int) -> Any:
        """What a size is in a batch of so many rows."""
        degree = self.degree(number)
        return number // self.rows**degree * rows**degree if degree else number

    def _at(self, rows: int, spec: Spec) -> Spec:
        return spec._replace(const=spec.const and tuple(self.scaled(n, rows) for n in spec.const))


def owner(op: OpResult) -> Node:
    """The node of the top-level graph that the op is, or that calls the function that has it."""
    return next((part for part in op.scope if isinstance(part, Node)), op.node)


def is_zeros(value: Value) -> bool:
    """Whether the tensor is all zeros or the list is empty, so that any placement describes it."""
    op, items = value.op, value.spec.items
    if items is not None and not items.written:
        return True
    if op.type in IDENTITIES | RESHAPES | {"BroadcastTo", "Cast"} and op.inputs:
        return is_zeros(op.inputs[0])
    if op.type == "Const":
        proto = (op.node.attrs if op.node.live is None else op.node.live.node_def.attr)[
            "value"
        ].tensor
        numbers = (*proto.float_val, *proto.double_val, *proto.half_val, *proto.int_val)
        others = (*proto.int64_val, *proto.bool_val, *proto.string_val, *proto.scomplex_val)
        return not (any(numbers) or any(others) or proto.tensor_content.strip(b"\0"))
    return op.type == "ZerosLike" or (op.type == "Fill" and is_zeros(op.inputs[1]))


def is_float(value: Value) -> bool:
    return "float" in (value.spec.dtype or "")
