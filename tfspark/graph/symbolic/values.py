"""Defines what is known of each tensor, and the record of one symbolic run."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tfspark.graph.symbolic.nodes import Node, Shape

T = TypeVar("T")


class Items(NamedTuple):
    """The contents of a TensorArray or tensor list."""

    length: int | None
    element: Shape
    written: bool = True  # False while ``element`` is only a hint
    const: tuple[Any, ...] | None = None  # the value that all the elements have, if they have one
    inner: Items | None = None  # the contents of the elements, if they are lists themselves


class Spec(NamedTuple):
    """What is known of a tensor. A variable's handle has the shape of the variable."""

    dtype: str | None = None
    shape: Shape = None
    const: tuple[Any, ...] | None = None  # the elements in order, with None for an unknown one
    items: Items | None = None


class ShapeFailure(Exception):
    """An op certainly fails on these inputs."""


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One output of an evaluated op."""

    spec: Spec
    op: OpResult
    index: int = 0

    @property
    def dtype(self) -> str:
        """The name of the type, or an empty string if it is unknown."""
        return self.spec.dtype or ""

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dims(self) -> tuple[int | None, ...]:
        """The shape, or an empty tuple if even the rank is unknown."""
        return self.spec.shape or ()

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, else None."""
        const = self.spec.const
        return const[0] if const is not None and len(const) == 1 else None

    def behind(self, types: Container[str]) -> Value:
        """Returns the value as it was before any ops of these types."""
        while self.op.type in types and self.op.inputs:
            self = self.op.inputs[0]
        return self

    def __repr__(self) -> str:
        return f"<{self.op.node.name}:{self.index} {self.shape}>"


Guard = tuple[Value, int]  # a condition of unknown value, and the branch that it takes


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class OpResult:
    """One evaluation of a node. Calls are inlined and loops unrolled, so the results form a DAG.

    Control flow appears as ``Identity`` ops, and as ``Merge`` where one of several values arrives.
    """

    node: Node
    type: str
    inputs: Sequence[Value]
    scope: tuple[Any, ...]  # the calls and iterations that lead here
    outputs: list[Value] = field(default_factory=list)
    error: str | None = None  # why this op fails, unless an earlier op already has
    failures: frozenset[OpResult] = frozenset()  # the failing ops that it depends on
    guards: frozenset[Guard] = frozenset()

    @property
    def call_site(self) -> Node:
        """The node itself, or the innermost call around it that has a line of the user's."""
        calls = (part for part in (self.node, *self.scope[::-1]) if isinstance(part, Node))
        return next((node for node in calls if node.line), self.node)

    def __repr__(self) -> str:
        return f"<{self.type} {self.node.name!r}>"


@dataclass(eq=False)
class SymbolicRun:
    """The result of one walk through the graph with ``rows`` records."""

    rows: int
    ops: list[OpResult]
    results: list[Value]
    metrics: list[Value]
    certain: list[OpResult]  # these ops fail
    possible: list[OpResult]  # these ops fail if the data chooses their branch
    outputs: Mapping[Node, Sequence[Value | None]]  # by top-level node
    conditions: Mapping[Node, Sequence[Value]]  # what decides each branch or loop, known or not


def known(dims: Iterable[Any] | None) -> list[int] | None:
    """Returns the sizes or elements as a list if all of them are known, else None."""
    if dims is None:
        return None
    sizes = list(dims)
    return None if None in sizes else sizes


def as_shape(vector: Spec) -> Shape:
    """Returns the shape that a vector of sizes names, in which -1 is an unknown size."""
    if vector.const is None or vector.shape == ():
        return None
    return tuple(size if size is not None and size >= 0 else None for size in vector.const)


def element_count(shape: Shape) -> int | None:
    sizes = known(shape)
    return None if sizes is None else math.prod(sizes)


def join_shapes(first: Shape, second: Shape) -> Shape:
    """Returns what is known of a shape that is either ``first`` or ``second``."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def upstream(
    starts: Iterable[OpResult], follow: Callable[[OpResult], Iterable[Value]] = lambda op: op.inputs
) -> Iterator[OpResult]:
    """Yields these ops and the ops that feed them, nearest first."""
    return nearest_first(starts, lambda op: [value.op for value in follow(op)])


def nearest_first(starts: Iterable[T], follow: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields each place that a breadth-first walk reaches."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for other in follow(item):
            if other not in seen:
                seen.add(other)
                queue.append(other)
