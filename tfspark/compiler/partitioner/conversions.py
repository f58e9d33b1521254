"""Builds the ops that convert a tensor from one placement to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.spec import AllGather, Collective
from tfspark.graph.graph_editor import GraphEditor


class Conversions:
    """Each method takes a tensor's name and dtype, and returns the name of the result."""

    def __init__(self, scope: str) -> None:
        self._editor, self._scope = GraphEditor(scope), scope
        self.collectives: dict[str, Collective] = {}  # by the Identity node that marks each one
        with self._editor.building():
            self.layout = tf.placeholder(tf.int32, [4], "layout")
            self._rank, self._workers, self._rows, self._batch_rows = tf.unstack(self.layout)
            self._share = self._rows / self._batch_rows

    def collective(self, name: str, dtype: str, collective: Collective) -> str:
        with self._editor.building():
            mark = tf.identity(self._editor.tensor(name, dtype), type(collective).__name__)
        self.collectives[mark.op.name] = collective
        return mark.name

    def share(self, name: str, dtype: str) -> str:
        with self._editor.building():
            return (self._editor.tensor(name, dtype) * tf.cast(self._share, dtype)).name

    def own_rows(self, name: str, dtype: str, along: AllGather) -> str:
        """The inverse of that all-gather."""
        with self._editor.building():
            tensor = self._editor.tensor(name, dtype)
            shape = (
                [1, self._batch_rows, -1]
                if along.stride is None
                else [-1, self._batch_rows, along.stride]
            )
            places = tf.reshape(tf.range(tf.shape(tensor)[along.axis]), shape)
            own = tf.reshape(places[:, self._rank :: self._workers], [-1])
            return tf.gather(tensor, own, axis=along.axis).name

    def rescale(
        self, name: str, dtype: str, degrees: Sequence[int], shape: Sequence[int], to_whole: bool
    ) -> str:
        """Turn sizes for the worker's rows into sizes for the whole batch, or the reverse."""
        with self._editor.building():
            powers = tf.constant(degrees, dtype, shape)
            own, whole = (tf.cast(rows, dtype) ** powers for rows in (self._rows, self._batch_rows))
            old, new = (own, whole) if to_whole else (whole, own)
            return (self._editor.tensor(name, dtype) // old * new).name

    def salted(self, name: str, dtype: str) -> str:
        """A stateless random op's seed or key, made different on each worker."""
        with self._editor.building():
            salt = tf.cast(self._rank * 2**16, dtype)
            return tf.bitwise.bitwise_xor(self._editor.tensor(name, dtype), salt).name

    def nodes(self) -> Iterator[tf.NodeDef]:
        return self._editor.nodes()
