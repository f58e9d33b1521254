"""Turns an op's plan into the conversions that its node needs before and after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfspark.compiler.partitioner import draws
from tfspark.compiler.partitioner.conversions import Conversions
from tfspark.compiler.partitioner.placements import (
    OFFSETS,
    OWN,
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
    split_of,
)
from tfspark.compiler.partitioner.propagation import SIZE_READERS
from tfspark.compiler.partitioner.spec import AllGather, AllReduce
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, owner
from tfspark.graph.op_types import CALLS
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known


class Site(NamedTuple):
    """Where a node runs. The turns of a loop share a site."""

    context: tuple[Any, ...]  # TF 1 loops, and each calling node with its function
    node: Node
    type: str


def site_of(op: OpResult) -> Site:
    return Site(tuple(part for part in op.scope if not isinstance(part, int)), op.node, op.type)


class Step(NamedTuple):
    method: Callable[..., Any]  # of ``Conversions``
    dtype: str
    arguments: tuple[Any, ...] = ()

    @property
    def communicates(self) -> bool:
        return self.method in (Conversions.collective, Conversions.total_sizes)


@dataclass(frozen=True)
class Edit:
    inputs: tuple[tuple[Step, ...], ...] = ()
    outputs: tuple[tuple[Step, ...], ...] = ()
    draws_by_rows: bool = False
    counts: bool = False  # a mean over a selection, which needs all workers' count

    def __bool__(self) -> bool:
        return any(self.inputs) or any(self.outputs) or self.draws_by_rows or self.counts

    @property
    def communicates(self) -> bool:
        return self.counts or any(step.communicates for steps in self.inputs for step in steps)


_NO_EDIT = Edit()


class Edits:
    def __init__(self, batch: SymbolicBatch, workers: int) -> None:
        self._batch, self._workers = batch, workers

    def can_make_whole(self, value: Value, placement: Placement) -> bool:
        batch, spec = self._batch, value.spec
        if placement is REPLICATED:
            return True
        if spec.items or spec.dtype in ("variant", None):
            return False
        if placement is SIZE and batch.has_selection(value):
            is_distinct = any(map(batch.is_distinct, spec.const or ()))
            return not is_distinct and max(batch.degrees(value)) == 1
        if isinstance(placement, Split):
            return batch.is_regular(placement)
        return (
            placement is SIZE
            or isinstance(placement, Partial)
            or (placement is OWN and is_float(value))
        )

    def of(self, op: OpResult, plan: Plan, placements: Sequence[Placement]) -> Edit:
        """``placements`` are those in which the inputs are made."""
        inputs = list(map(self._converting, op.inputs, placements, plan.uses))
        outputs: list[tuple[Step, ...]] = [()] * len(op.outputs)
        stream, counts = None, plan.is_mean and self._batch.has_selection(op.inputs[0])
        if plan.is_mean and not counts:
            outputs = [(_step(Conversions.share, op.outputs[0]),)]
        elif plan.scales:
            outputs = [(_step(Conversions.rescale, op.outputs[0], (1,), (), True),)]
        elif plan.draws_per_record:
            stream = self._stream(op, plan.outputs[0])
            if stream is draws.Stream.WHOLE and (split := split_of(plan.outputs[0])):
                inputs[0] += self._for_whole_draw(op.inputs[0], placements[0], plan.uses[0])
                outputs = [(self._cut(op.outputs[0], split),)]
            elif stream is draws.Stream.OWN:
                inputs[1] += (_step(Conversions.own_key, op.inputs[1]),)
        elif op.node in self._batch.padded and plan.outputs[0] == Split(0):
            outputs = [(_step(Conversions.with_all_rows, op.outputs[0]),)]
        elif op.type in SIZE_READERS:  # the shape of a replicated tensor is not the worker's own
            outputs = [
                (self._rescale(value, False),) if own is SIZE and _is_whole(source) else ()
                for value, own, source in zip(op.outputs, plan.outputs, placements, strict=False)
            ]
        return Edit(tuple(inputs), tuple(outputs), stream is draws.Stream.ROWS, counts) or _NO_EDIT

    def _converting(self, value: Value, placement: Placement, use: Use | Split) -> tuple[Step, ...]:
        if use is Use.LOCAL:
            return ()
        steps = self._making_whole(value, placement)
        if use is Use.SHARE:
            return (*steps, _step(Conversions.share, value))
        return (*steps, self._cut(value, use)) if isinstance(use, Split) else steps

    def _making_whole(self, value: Value, placement: Placement) -> tuple[Step, ...]:
        def collective(kind: AllReduce | AllGather) -> Step:
            return _step(Conversions.collective, value, kind, value.dims)

        if isinstance(placement, Partial):
            return (collective(AllReduce(placement.op)),)
        if isinstance(placement, Split):
            return (collective(self._along(value, placement)),)
        if placement is OWN:
            return _step(Conversions.share, value), collective(AllReduce("Sum"))
        return (self._rescale(value, True),) if placement is SIZE else ()

    def _along(self, value: Value, split: Split) -> AllGather:
        is_one_stretch = not value.dims or value.dims[split.axis] == split.stride * self._batch.rows
        return AllGather(split.axis, None if is_one_stretch else split.stride)

    def _cut(self, value: Value, split: Split) -> Step:
        is_rows = value.dims[split.axis] == self._batch.rows
        return _step(Conversions.own_rows, value, self._along(value, split), is_rows)

    def _rescale(self, value: Value, to_whole: bool) -> Step:
        degrees, shape = tuple(self._batch.degrees(value)), tuple(known(value.shape) or ())
        if self._batch.has_selection(value):
            return _step(Conversions.total_sizes, value, degrees, shape)
        return _step(Conversions.rescale, value, degrees, shape, to_whole)

    def _stream(self, op: OpResult, placement: Placement) -> draws.Stream:
        if not (isinstance(placement, Split) and self._batch.is_regular(placement)):
            return draws.Stream.OWN
        is_rows = self._along(op.outputs[0], placement) == AllGather(0, None)
        # A call that was not inlined is compiled by XLA, which counts its numbers otherwise.
        is_rows &= owner(op).type not in CALLS
        numbers = (element_count(op.outputs[0].shape) or 0) // self._batch.rows
        return draws.stream_for(op.type, numbers * is_rows, self._workers)

    def _for_whole_draw(
        self, value: Value, placement: Placement, use: Use | Split
    ) -> tuple[Step, ...]:
        """The first input is a shape, or a row of logits for each record."""
        if placement is SIZE and use is Use.LOCAL:
            return (self._rescale(value, True),)
        return (_step(Conversions.in_own_places, value),)


def _is_whole(placement: Placement) -> bool:
    return placement is not OFFSETS and split_of(placement) is None


def _step(method: Callable[..., Any], value: Value, *arguments: Any) -> Step:
    return Step(method, value.spec.dtype or "", arguments)
