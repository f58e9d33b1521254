"""Builds ops for a ``GraphDef`` with TensorFlow's Python API, without importing that graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf


class GraphEditor:
    """Ops are made in a scratch graph, where placeholders stand for the edited graph's tensors."""

    def __init__(self, scope: str) -> None:
        self._graph, self._scope = tf.Graph(), f"{scope}/"
        self._outside: dict[str, str] = {}  # the tensor that each placeholder stands for

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self._graph.as_default(), self._graph.name_scope(self._scope):
            yield

    def tensor(self, name: str, dtype: Any, rank: int | None = None) -> tf.Tensor:
        """A stand-in for the edited graph's tensor with this name."""
        with self.building():
            stand_in = tf.placeholder(dtype, None if rank is None else [None] * rank)
        self._outside[stand_in.op.name] = name
        return stand_in

    def name(self, tensor: tf.Tensor) -> str:
        """The name by which a node of the edited graph takes this tensor."""
        return self._outside.get(tensor.op.name, tensor.name)

    def nodes(self) -> Iterator[tf.NodeDef]:
        for node in self._graph.as_graph_def().node:
            if node.name not in self._outside:
                node.input[:] = [self._outside.get(name, name) for name in node.input]
                yield node

    def functions(self) -> Iterable[Any]:
        """The ``FunctionDef`` of each function that the nodes call."""
        return self._graph.as_graph_def().library.function
