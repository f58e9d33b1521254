"""The symbolic run's own form of a graph: nodes, and the functions that they call."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tfspark.tracebacks import SourceLine, frames_of, user_line

Shape = tuple[int | None, ...] | None  # None is an unknown size or an unknown rank
Edge = tuple["Node", int]  # a node and the index of one of its outputs

Site = tuple[SourceLine | None, object]  # a line of the user's, and a key for one call on that line
# Given an op and the user's line in its traceback, this may return a site that serves better.
Relocate = Callable[[Any, SourceLine | None], Site | None]

MOST_ELEMENTS = 64  # larger constants are known by shape alone
_LOSS_SCOPE = re.compile(r".*?(cross_?entropy|logistic_loss)[^/]*(?=/)", re.IGNORECASE)


def shape_from_proto(proto: Any) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


@dataclass(eq=False, repr=False)
class Node:
    """One op of the graph. ``live`` is its ``tf.Operation``, if it has one."""

    name: str
    type: str
    attrs: Mapping[str, Any]  # AttrValue protos
    live: Any = None
    inputs: list[Edge] = field(default_factory=list)
    controls: list[Node] = field(default_factory=list)
    relocate: Relocate | None = None
    fed: Any = None  # the tensor whose fed value this placeholder stands for

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"

    def attr(self, name: str, default: Any = None) -> Any:
        """Returns an attribute as a Python value. Stored graphs may omit default attributes."""
        if name not in self.attrs:
            return default
        proto = self.attrs[name]
        match kind := proto.WhichOneof("value"):
            case "list":
                return list(proto.list.i) or [func.name for func in proto.list.func]
            case "shape":
                return shape_from_proto(proto.shape)
            case "func":
                return proto.func.name
            case "s":
                return proto.s.decode(errors="replace")
        return getattr(proto, kind) if kind else default

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """A key that is equal for two nodes that compute the same from the same inputs."""
        public = sorted(name for name in self.attrs if not name.startswith("_"))
        return (self.type, *((name, self.attrs[name].SerializeToString()) for name in public))

    def declared_shape(self, index: int) -> Shape:
        """Returns the static shape that an output was given when the graph was built."""
        if self.live is not None and index < len(self.live.outputs):
            shape = self.live.outputs[index].shape
            return None if shape.rank is None else tuple(shape.as_list())
        stored = self.attrs["_output_shapes"].list.shape if "_output_shapes" in self.attrs else ()
        return shape_from_proto(stored[index]) if index < len(stored) else None

    @cached_property
    def frames(self) -> list[Any]:
        """The calls that made the op, outermost first."""
        return frames_of(self.live) if self.live is not None else []

    @property
    def line(self) -> SourceLine | None:
        return self._site[0]

    @property
    def call(self) -> object:
        """A key that is equal for all nodes made by one call from the user's code to a library."""
        return self._site

    @cached_property
    def _site(self) -> Site:
        line = user_line(self.frames)
        if self.relocate and self.live is not None and (site := self.relocate(self.live, line)):
            return site
        if line is None:  # a stored graph has no tracebacks, so the name scope stands in
            scope = _LOSS_SCOPE.match(self.name)
            return None, scope[0] if scope else os.path.dirname(self.name) or self.name
        places = [(frame.filename, frame.lineno) for frame in self.frames]
        below = self.frames[len(places) - places[::-1].index((line.filename, line.line)) :]
        entries = (frame.name for frame in below if frame.name not in _WRAPPERS)
        return line, next(entries, self.name)


# These decorators of TensorFlow stand between the user's line and the function that it called.
_WRAPPERS = {"error_handler", "op_dispatch_handler", "new_func", "wrapper", "func_with_args"}


@dataclass(frozen=True, eq=False)
class Function:
    """The body of a call, a branch or a loop."""

    arguments: Sequence[Node]
    results: Sequence[Edge]
    effects: Sequence[Node]  # these run for their side effects, as asserts do


@dataclass(frozen=True, eq=False)
class Graph:
    """The part of a TensorFlow graph that computes some results."""

    results: Sequence[Edge]  # the loss, when rules are to check the graph
    nodes: Sequence[Node]  # the nodes that the results depend on
    function: Callable[[str], Function | None]
    frozen: frozenset[str] = frozenset()  # names of the weights that are not trained
    path: str | None = None  # the file that a stored graph came from
    metrics: Sequence[Edge] = ()  # tensors that are computed beside the loss, and not trained on
