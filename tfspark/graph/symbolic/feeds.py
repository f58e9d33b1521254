"""Decides which tensors are fed with records, and which with a fixed value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfspark.graph.op_types import PLACEHOLDERS
from tfspark.graph.symbolic.nodes import Graph, Node
from tfspark.graph.symbolic.tf_shapes import array_spec, dtype_attr
from tfspark.graph.symbolic.values import Spec


@dataclass(frozen=True)
class Feeds:
    """What a run feeds. Inputs have the batch on their first axis, unless ``axes`` says not."""

    inputs: Mapping[Node, Spec]
    constants: Mapping[Node, Spec]
    unfed: Sequence[Node] = ()
    axes: Mapping[Node, int | None] = field(default_factory=dict)  # None: it has its own row count
    data: Mapping[Node, np.ndarray] = field(default_factory=dict)  # the values that inputs get
    guessed: bool = False  # nothing but the graph says that the inputs share one batch
    assumed: frozenset[Node] = frozenset()  # these declare no shape, and were given a likely one

    def batch_axis(self, node: Node) -> int | None:
        spec = self.inputs.get(node)
        return self.axes.get(node, 0) if spec and spec.shape else None

    @property
    def fixed_rows(self) -> int | None:
        """The batch size, if the inputs' shapes declare one."""
        sizes = {
            spec.shape[axis]
            for node, spec in self.inputs.items()
            if spec.shape and (axis := self.batch_axis(node)) is not None
        }
        return sizes.pop() if len(sizes) == 1 else None

    def open_axes(self, node: Node) -> int:
        """Returns how many sizes an input leaves open, besides its number of rows."""
        shape = self.inputs[node].shape if node in self.inputs else None
        rows_at = self.batch_axis(node) or 0
        return sum(size is None and at != rows_at for at, size in enumerate(shape or ()))

    def at(self, rows: int, open_size: int | None = None) -> dict[Node, Spec]:
        """Returns what is fed for ``rows`` records, with ``open_size`` for each open size."""
        feeds = dict(self.constants)
        for node, spec in self.inputs.items():
            if spec.shape:
                shape = [open_size if size is None else size for size in spec.shape]
                axis = self.batch_axis(node)
                shape[axis or 0] = spec.shape[0] if axis is None else rows
                spec = spec._replace(shape=tuple(shape))
            feeds[node] = spec
        return feeds

    def with_own_rows(self, nodes: Iterable[Node]) -> Feeds:
        """Returns these feeds with some inputs freed from the batch size."""
        return replace(self, axes={**self.axes, **dict.fromkeys(nodes)})

    def time_major(self) -> Feeds | None:
        """Returns these feeds with the batch on each second axis that is open, if there is one."""
        axes = {n: 1 for n, spec in self.inputs.items() if (spec.shape or ())[1:2] == (None,)}
        return replace(self, axes=axes) if axes else None


def given_feeds(graph: Graph, inputs: Sequence[Any], constants: Mapping[Any, Any]) -> Feeds:
    """Returns the feeds of a live graph, given the tensors that training feeds."""
    nodes = {node.live: node for node in graph.nodes}
    records = {
        nodes[tensor.op]: Spec(tensor.dtype.name, nodes[tensor.op].declared_shape(0))
        for tensor in inputs
        if tensor.op in nodes
    }
    values = {
        nodes[tensor.op]: array_spec(value, tensor.dtype.name)
        for tensor, value in constants.items()
        if tensor.op in nodes
    }
    unfed = [node for node in placeholders(graph) if node not in records and node not in values]
    return Feeds(records, values, unfed)


def observed_feeds(
    graph: Graph, arrays: Mapping[Node, np.ndarray], batch_axis: int
) -> tuple[Feeds, int]:
    """Returns the feeds of a run that was given these arrays, and the run's batch size.

    The batch lies on ``batch_axis`` where an array has that axis and may vary along it, and else
    on the first axis that its placeholder leaves open. Most arrays have the batch size there.
    """
    specs = {n: array_spec(array, dtype_attr(n, "dtype")) for n, array in arrays.items()}
    axes = {n: _likely_axis(n, array.ndim, batch_axis) for n, array in arrays.items() if array.ndim}
    counts = {node: arrays[node].shape[axis] for node, axis in axes.items()}
    largest_first = sorted(counts, key=lambda node: -arrays[node].size)
    rows = max(
        (counts[node] for node in largest_first),
        key=lambda size: sum(size in array.shape for array in arrays.values()),
        default=1,
    )
    batch = {node: axes[node] if count == rows else None for node, count in counts.items()}
    # With one row nothing can go wrong between records, so no other batch size is tried.
    is_open = rows > 1 and not any(
        axis is not None and (declared := node.attr("shape")) and declared[axis]
        for node, axis in batch.items()
    )
    inputs = {}
    for node, axis in batch.items():
        shape = tuple(
            None if at == axis and is_open else n for at, n in enumerate(arrays[node].shape)
        )
        inputs[node] = specs[node] if axis is None else Spec(specs[node].dtype, shape)
    constants = {node: spec for node, spec in specs.items() if node not in inputs}
    unfed = [node for node in placeholders(graph) if node not in arrays and node.live]
    return Feeds(inputs, constants, unfed, batch, arrays), rows


def _likely_axis(node: Node, rank: int, preferred: int) -> int:
    declared = node.attr("shape") or (None,) * rank
    free = [axis for axis, size in enumerate(declared[:2]) if size is None or None not in declared]
    return preferred if preferred in free else next(iter(free), 0)


def placeholders(graph: Graph) -> list[Node]:
    """Returns the placeholders, except those that stand for a function's captured variables."""
    return [
        node
        for node in graph.nodes
        if node.type in PLACEHOLDERS and dtype_attr(node, "dtype") != "resource"
    ]
