"""Connects the ``PyFunc`` nodes of a program to the worker's functions."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.distributed.communicator import CollectiveError
from tfspark.graph.session import Run


class GraphCalls:
    """Edits these ``nodes`` of ``graph_def``. They call ``functions`` while this object lives."""

    def __init__(self, graph_def: tf.GraphDef, nodes: Collection[str]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self._error: Exception | None = None
        self._has_calls = bool(nodes)
        # A Python function is known to TensorFlow by a token, for as long as this graph exists.
        with tf.Graph().as_default() as self._registered:
            for node in graph_def.node if nodes else ():
                if node.name in nodes:
                    call = tf.numpy_function(partial(self._call, node.name), [], [])
                    node.attr["token"].s = call.get_attr("token")

    def guarded(self, run: Run) -> Run:
        """Have a run raise what a function has raised, and not the failure of its node."""

        def call(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                return run(*arrays)
            except tf.errors.OpError:
                if self._error is None:
                    raise
                raise self._error from None

        return call if self._has_calls else run

    def _call(self, node: str, *arrays: np.ndarray) -> Any:
        try:
            return self.functions[node](*arrays)
        except (CollectiveError, tf.errors.OpError) as error:
            self._error = error
            raise
