"""The tensors, variables, tables and random generators that a map's function captures."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.errors import TrainingError
from tfspark.graph.graph_defs import ResourceUses
from tfspark.graph.op_types import is_draw, is_write


class Kind(Enum):
    CONSTANT = auto()
    VARIABLE = auto()
    TABLE = auto()
    GENERATOR = auto()  # the state of a Keras ``SeedGenerator`` or a ``tf.random.Generator``
    CHANGED = auto()  # a variable or a table that the function writes
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Capture:
    tensor: Any  # the user's
    kind: Kind
    dtypes: tuple[tf.DType, ...] = ()  # of a variable, or of a table's keys and values

    def values(self) -> list[np.ndarray]:
        """What it holds now."""
        with tf.__internal__.eager_context.eager_mode():  # the caller may be building a graph
            if self.kind == Kind.CONSTANT:
                found = [self.tensor]
            elif self.kind == Kind.TABLE:
                found = self._table()
            else:
                found = [tf.raw_ops.ReadVariableOp(resource=self.tensor, dtype=self.dtypes[0])]
        return [np.asarray(each.numpy()) for each in found]

    def copy(self) -> tuple[tf.Tensor, list[tf.Operation]]:
        """Add a copy to the default graph. Return it, and the ops that fill it."""
        dtypes = self.dtypes or [self.tensor.dtype]
        first, *others = map(tf.constant, self.values(), dtypes)
        name = f"map-{uuid.uuid4().hex}"  # eager TensorFlow shares resources that have one name
        if self.kind == Kind.CONSTANT:
            return first, []
        if self.kind == Kind.VARIABLE:
            handle = tf.raw_ops.VarHandleOp(dtype=first.dtype, shape=first.shape, shared_name=name)
            return handle, [tf.raw_ops.AssignVariableOp(resource=handle, value=first)]
        table = tf.raw_ops.HashTableV2(key_dtype=dtypes[0], value_dtype=dtypes[1], shared_name=name)
        fill = tf.raw_ops.LookupTableImportV2(table_handle=table, keys=first, values=others[0])
        return table, [fill]

    def _table(self) -> Any:
        keys, values = self.dtypes
        try:
            return tf.raw_ops.LookupTableExportV2(
                table_handle=self.tensor, Tkeys=keys, Tvalues=values
            )
        except (tf.errors.AbortedError, tf.errors.FailedPreconditionError):
            raise TrainingError(
                "a map uses a lookup layer that had no vocabulary when the map was traced; call "
                "dataset.adapt(layer, input) before map"
            ) from None


def copies_of(captures: Iterable[Capture]) -> tuple[dict[int, tf.Tensor], list[tf.Operation]]:
    """Add copies to the default graph. Return them by ``id`` of the originals, and their fills."""
    copies, fills = {}, []
    for capture in captures:
        if capture.kind != Kind.GENERATOR:  # of which each record has its own
            copies[id(capture.tensor)], own = capture.copy()
            fills += own
    return copies, fills


def captures_of(graph: Any, graph_def: Any) -> Iterator[Capture]:
    """Yield the captures of a function's ``graph``, in the order of its inputs."""
    uses = ResourceUses(graph_def)
    variables = {id(each.handle): each for each in graph.variables}
    for outer, inner in zip(graph.external_captures, graph.internal_captures, strict=True):
        if tf.is_symbolic_tensor(outer):  # only a session of the user's graph has its value
            yield Capture(outer, Kind.OTHER)
        elif outer.dtype not in (tf.resource, tf.variant):
            yield Capture(outer, Kind.CONSTANT)
        else:
            users = [path[-1] for path in uses.of(inner.op.name)]
            yield _resource(outer, users, variables.get(id(outer)))


def _resource(handle: Any, users: list[Any], variable: Any) -> Capture:
    is_written = any(is_write(node.op) for node in users)
    if any(is_draw(node.op) for node in users):
        return Capture(handle, Kind.GENERATOR, (tf.int64,))
    if variable is not None and "seed_generator_state" in variable.name:
        return Capture(handle, Kind.GENERATOR, (variable.dtype,))
    if is_written:
        return Capture(handle, Kind.CHANGED)
    for node in users:
        if node.op in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"):
            return Capture(handle, Kind.VARIABLE, (tf.as_dtype(node.attr["dtype"].type),))
        if node.op == "LookupTableFindV2":
            types = (tf.as_dtype(node.attr[name].type) for name in ("Tin", "Tout"))
            return Capture(handle, Kind.TABLE, tuple(types))
    return Capture(handle, Kind.OTHER)
