"""Runs a graph symbolically at a batch size that no other size in it is a multiple of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from tfspark.compiler.partitioner.placements import Split
from tfspark.compiler.partitioner.walk import (
    SELECTING,
    BatchWalk,
    Selections,
    is_padded_result,
    origin,
)
from tfspark.graph.op_types import IDENTITIES, RESHAPES
from tfspark.graph.symbolic.feeds import Feeds
from tfspark.graph.symbolic.interpreter import Interpreter
from tfspark.graph.symbolic.nodes import Graph, Node
from tfspark.graph.symbolic.sizes import OPEN_SIZE, distinct_primes
from tfspark.graph.symbolic.values import OpResult, Spec, SymbolicRun, Value

# These ops only move elements, so an unknown element cannot hide a use of the batch size.
_MOVES = IDENTITIES | {"ConcatV2", "GatherV2", "Pack", "Slice", "StridedSlice", "Unpack"}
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
        is_edited: bool = False,
    ) -> None:
        """``inputs`` are the nodes that records feed, and ``constants`` those with fixed values.

        ``is_edited`` says that the caller will edit the graph. It then gets ``ENTRY`` ops, and
        must add the missing rows to the nodes in ``padded``.
        """
        self.graph, self._interpreter = graph, Interpreter(graph)
        self.feeds = feeds = Feeds(
            {node: inputs[node.name] for node in graph.nodes if node.name in inputs},
            {node: constants[node.name] for node in graph.nodes if node.name in constants},
        )
        self._is_edited, run = is_edited, cache(self._run)
        self.rows = feeds.fixed_rows or next(distinct_primes(run(2)))
        self.is_built_in = bool(feeds.fixed_rows or run(self.rows).certain)
        if self.is_built_in:
            self.rows = feeds.fixed_rows or built_in_rows
        self.run = self.unfilled = run(self.rows)
        self.has_open_sizes = any(map(feeds.open_axes, feeds.inputs)) or any(
            map(is_padded_result, self.run.ops)
        )
        open_size = None
        if self.has_open_sizes and not run(self.rows, OPEN_SIZE).certain:
            self.run, open_size = run(self.rows, OPEN_SIZE), OPEN_SIZE
        self.padded: set[Node] = set()
        primes = distinct_primes(self.run)
        self._selections = Selections(self.rows, primes, self.padded if is_edited else None)
        if any(op.type in SELECTING for op in self.run.ops):
            self.run = self._with_selections(open_size)

    def _with_selections(self, open_size: int | None) -> SymbolicRun:
        """The graph may rely on a selection's true size, as when it reshapes it to N rows."""
        selections = self._selections
        while True:
            run = self._run(self.rows, open_size, selections)
            sizes = (n for op in run.certain for v in op.inputs for n in (*v.dims, *_numbers(v)))
            if len(run.certain) <= len(self.run.certain):
                return run
            unfit = set(filter(None, map(selections.prime_in, sizes))) - selections.unfit
            if not unfit:
                selections.primes.clear()
                return self.run
            selections.unfit |= unfit

    def _run(
        self, rows: int, open_size: int | None = None, selections: Selections | None = None
    ) -> SymbolicRun:
        feeds = self.feeds.at(rows, open_size)
        return BatchWalk(self._interpreter, feeds, open_size, selections, self._is_edited).run(rows)

    def degree(self, number: Any) -> int:
        """The power of the batch size to which an integer is proportional."""
        if self.is_built_in:
            return int(self.is_selected(number))
        degree = 0
        while type(number) is int and number and number % self.rows == 0:
            number, degree = number // self.rows, degree + 1
        return degree

    def degrees(self, value: Value) -> list[int]:
        """``degree`` of each element of a small tensor, or of those that a tensor list holds."""
        return list(map(self.degree, _numbers(value)))

    def batch_axes(self, value: Value) -> list[int]:
        """The axes that grow with the batch. One that holds every pair of records comes twice."""
        return [axis for axis, size in enumerate(value.dims) for _ in range(self.degree(size))]

    def by_record(self, value: Value) -> Split | None:
        """The split that gives each record one stretch of the tensor's only batch axis."""
        axes = self.batch_axes(value)
        return Split(axes[0], (value.dims[axes[0]] or 0) // self.rows) if len(axes) == 1 else None

    def is_selected(self, number: Any) -> bool:
        """Whether a size or a stride stands in for one that the data decides."""
        return self._selections.prime_in(number) is not None

    def is_distinct(self, number: Any) -> bool:
        """Whether it stands in for a number of distinct ids, which workers cannot add up."""
        return self._selections.prime_in(number) in self._selections.distinct

    def has_selection(self, value: Value) -> bool:
        """Whether the tensor has such a size, or holds one."""
        return any(map(self.is_selected, (*value.dims, *_numbers(value))))

    def is_regular(self, split: Split) -> bool:
        """Whether a tensor can be cut into such a split, and gathered from it."""
        return split.parts is None and not self.is_selected(split.stride)

    def is_proportional(self, op: OpResult, sizes: Sequence[bool]) -> bool:
        """Whether an op on the inputs flagged in ``sizes`` gives sizes for any number of rows.

        It holds if scaling the batch size in the inputs scales it alike in the outputs.
        """
        consts = [value.spec.const for value in op.outputs]
        if any(not (value.spec.dtype or "").startswith(("int", "bool")) for value in op.outputs):
            return False
        if any(const is None or None in const for const in consts):
            return op.type in _MOVES
        numbers = {n for value in op.inputs for n in value.spec.const or () if type(n) is int}
        # One row changes which axes are broadcast, but summing over an axis of size 1 is harmless.
        least = 2 if op.type == "BroadcastGradientArgs" else 1
        probes = [(n, n) for n in {*_PROBES, *numbers} if n >= least and not self.degree(n)]
        if any(map(self.is_selected, numbers)):  # a selection may be empty, or larger than N
            probes += [(3, 2), (2, 3), *[(2, 0)] * (least == 1)]
        for probe in probes:
            inputs = [
                self._at(probe, value.spec) if is_size else value.spec
                for value, is_size in zip(op.inputs, sizes, strict=True)
            ]
            found, _ = self._interpreter.evaluate_op(op.node, inputs)
            if [s.const for s in found] != [self._at(probe, v.spec).const for v in op.outputs]:
                return False
        return True

    def hidden_nodes(self) -> Iterable[Node]:
        """The nodes of branches that the run skips only because it fills in sizes."""
        seen = {op.node for op in self.run.ops}
        return (owner(op) for op in self.unfilled.ops if op.node not in seen)

    def scaled(self, number: Any, rows: int, selected: int | None = None) -> Any:
        """What a size is in a batch of so many rows, of which a selection has ``selected``."""
        if (prime := self._selections.prime_in(number)) and number % (prime * self.rows) == 0:
            rest = self.scaled(number // (prime * self.rows), rows, selected)
            return None if selected is None else rest * selected
        degree = self.degree(number)
        return number // self.rows**degree * rows**degree if degree else number

    def _at(self, probe: tuple[int, int], spec: Spec) -> Spec:
        const = spec.const and tuple(self.scaled(n, *probe) for n in spec.const)
        return spec._replace(const=const)


def _numbers(value: Value) -> Sequence[Any]:
    spec = value.spec
    return (spec.items.const if spec.items else spec.const) or ()


def owner(op: OpResult) -> Node:
    """The node of the top-level graph that the op is, or that calls the function that has it."""
    return next((part for part in op.scope if isinstance(part, Node)), op.node)


def is_zeros(value: Value) -> bool:
    """Whether the tensor is all zeros or the list is empty, so that any placement describes it."""
    if value.spec.items is not None and not value.spec.items.written:
        return True
    op = origin(value).op
    if op.type in RESHAPES | {"BroadcastTo", "Cast"}:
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
