"""Reads and writes a graph's weights and lookup tables on the driver."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Protocol

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.graph.session import make_callable, new_session
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, unfed
from tfspark.graph.variables import all_variables


class VariableStore(Protocol):
    """Holds the values of variables and tables, by the names of their ops."""

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]: ...

    def write(self, values: Mapping[str, np.ndarray]) -> None: ...

    def borrow(self, name: str) -> np.ndarray:
        """Return the value as an array that may be written, if possible the variable's own memory.

        Only a ``write`` of the array makes sure that the variable has its changes.
        """
        return self.read([name])[name]

    def holds(self, name: str, array: np.ndarray) -> bool:
        """Whether the array is known to be the variable's memory."""
        return False

    def table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's keys and values, so that only the driver needs a vocabulary file."""


class SessionStore(VariableStore):
    """The ``VariableStore`` of a TF 1 session."""

    def __init__(self, session: tf.Session) -> None:
        self.session = session
        self._assigner = lru_cache(4)(lambda feeds, ops: make_callable(session, feeds, [], ops))

    @classmethod
    def initialised(
        cls, graph: tf.Graph, feed: Mapping[tf.Tensor, np.ndarray], config: tf.ConfigProto | None
    ) -> SessionStore:
        """Open a session, and run the variable and table initializers that need only ``feed``."""
        for op in graph.get_operations():
            if op.device and tf.DeviceSpec.from_string(op.device).job not in (None, "localhost"):
                raise TrainingError(
                    f"{op.name!r} is placed on {op.device!r}, but tfspark has no parameter servers "
                    f"or other jobs; remove that tf.device{where(op)}"
                )
        session = new_session(graph, config)
        variables = [variable.initializer for variable in all_variables(graph)]
        for initializers in (variables, _table_initializers(graph)):
            if unfed(ancestors(initializers, list(feed)), list(feed)):
                initializers = [op for op in initializers if not unfed(ancestors([op]), list(feed))]
            session.run(initializers, feed)
        return cls(session)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        known = self._variables()
        fetches = {name: known[name] if name in known else self._unlisted(name) for name in names}
        try:
            return {name: np.asarray(value) for name, value in self.session.run(fetches).items()}
        except tf.errors.FailedPreconditionError:
            missing = [name for name, fetch in fetches.items() if not self._is_initialised(fetch)]
            if not missing:
                raise
        more = f" and {len(missing) - 1} more are" if len(missing) > 1 else " is"
        raise TrainingError(
            f"the variable {missing[0]!r}{more} not initialised in the session; run "
            "tf.global_variables_initializer() or restore a checkpoint first"
            + where(self.session.graph.get_operation_by_name(missing[0]))
        )

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        known = self._variables()
        self.assign([known[name] for name in values], values.values())

    def assign(self, variables: Iterable[tf.Variable], values: Iterable[np.ndarray]) -> None:
        """Feed each value to its variable's initializer, which adds no op to the graph."""
        # ``init_from_checkpoint`` and ``warm_start`` may leave an op's output as the initializer.
        initializers = (getattr(each.initializer, "op", each.initializer) for each in variables)
        waiting = list(zip(initializers, values, strict=True))
        while waiting:
            ops, feed, later = [], {}, []
            for initializer, value in waiting:
                # Variables may share an initial-value tensor, which takes one value per run.
                if initializer.inputs[1].name in feed:
                    later.append((initializer, value))
                else:
                    ops.append(initializer.name)
                    feed[initializer.inputs[1].name] = np.asarray(value, order="C")
            # Not ``session.run``, which refuses to feed a constant that shape inference has used.
            self._assigner(tuple(feed), tuple(ops))(*feed.values())
            waiting = later

    def borrow(self, name: str) -> np.ndarray:
        """A resource variable takes an aligned array in place of its own memory."""
        variable, graph = self._variables()[name], self.session.graph
        if graph.finalized or variable.op.type != "VarHandleOp":
            return self.read([name])[name]
        with graph.as_default(), graph.control_dependencies(None):
            copy = tf.raw_ops.DeepCopy(x=self._unlisted(name))  # a fetch of it is not copied again
        try:
            array = self.session.run(copy)
        except tf.errors.FailedPreconditionError:
            return self.read([name])[name]  # which explains the error
        self.write({name: array})
        return array

    def table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        op = self.session.graph.get_operation_by_name(name)
        handle = op.outputs[0]
        export = next((o for o in handle.consumers() if o.type == "LookupTableExportV2"), None)
        if export is None:
            keys, values = op.get_attr("key_dtype"), op.get_attr("value_dtype")
            with op.graph.as_default():
                export = tf.raw_ops.LookupTableExportV2(
                    table_handle=handle, Tkeys=keys, Tvalues=values
                )[0].op
        try:
            return self.session.run(tuple(export.outputs))
        except (tf.errors.AbortedError, tf.errors.FailedPreconditionError):
            initializers = _table_initializers(op.graph)
            self.session.run([each for each in initializers if op in ancestors([each])])
            return self.session.run(tuple(export.outputs))

    def _variables(self) -> dict[str, tf.Variable]:
        return {variable.op.name: variable for variable in all_variables(self.session.graph)}

    def _unlisted(self, name: str) -> tf.Tensor:
        """Read a variable that is in no collection, such as one of a TF 2 SavedModel."""
        op = self.session.graph.get_operation_by_name(name)
        if op.type != "VarHandleOp":
            return op.outputs[0]
        with op.graph.as_default():
            return tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=op.get_attr("dtype"))

    def _is_initialised(self, fetch: tf.Variable | tf.Tensor) -> bool:
        try:
            self.session.run(fetch)
        except tf.errors.FailedPreconditionError:
            return False
        return True


def _table_initializers(graph: tf.Graph) -> list[tf.Operation]:
    """A table that was made in eager mode leaves None in the default graph's collection."""
    return [op for op in graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS) if op is not None]
