"""Moves weights and lookup tables out of the user's session, and weights back into it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.program.ancestry import ancestors, unfed
from tfspark.program.callables import make_callable
from tfspark.program.model import Model, all_variables, where


def new_session(model: Model, config: tf.ConfigProto | None) -> tf.Session:
    """A session with every variable and table initialised whose initialiser needs no input."""
    if config is None:
        config = tf.ConfigProto(allow_soft_placement=True)
        config.gpu_options.allow_growth = True  # local workers share the driver's GPUs
    session = tf.Session(graph=model.graph, config=config)
    feed = {tensor: training for tensor, training, _ in model.constants}
    variables = [variable.initializer for variable in all_variables(model.graph)]
    for initializers in (variables, model.graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)):
        if unfed(ancestors(initializers, list(feed)), list(feed)):
            initializers = [op for op in initializers if not unfed(ancestors([op]), list(feed))]
        session.run(initializers, feed)
    return session


def read_variables(session: tf.Session, model: Model) -> dict[str, np.ndarray]:
    try:
        return {name: np.asarray(value) for name, value in session.run(model.variables).items()}
    except tf.errors.FailedPreconditionError:
        missing = [v for v in model.variables.values() if not _is_initialised(session, v)]
        if not missing:
            raise
    more = f" and {len(missing) - 1} more are" if len(missing) > 1 else " is"
    raise TrainingError(
        f"the variable {missing[0].op.name!r}{more} not initialised in the session; run "
        f"tf.global_variables_initializer() or restore a checkpoint first{where(missing[0].op)}"
    )


def write_variables(session: tf.Session, model: Model, values: Mapping[str, np.ndarray]) -> None:
    """Run each variable's initialiser on its new value, which adds nothing to the graph."""
    waiting = [(model.variables[name].initializer, v) for name, v in values.items()]
    while waiting:
        ops, feed, later = [], {}, []
        for initializer, value in waiting:
            # Variables made from one tensor share it, and it can be fed only one value at a time.
            if initializer.inputs[1].name in feed:
                later.append((initializer, value))
            else:
                ops.append(initializer)
                feed[initializer.inputs[1].name] = np.asarray(value, order="C")
        # Not ``session.run``, which refuses to feed a constant that shape inference has looked at.
        make_callable(session, list(feed), [], [op.name for op in ops])(*feed.values())
        waiting = later


def read_table(session: tf.Session, table: tf.Operation) -> tuple[np.ndarray, np.ndarray]:
    """The table's keys and values, so that a vocabulary file need exist only on the driver."""
    handle = table.outputs[0]
    export = next((op for op in handle.consumers() if op.type == "LookupTableExportV2"), None)
    if export is None:
        keys, values = table.get_attr("key_dtype"), table.get_attr("value_dtype")
        with table.graph.as_default():
            export = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=keys, Tvalues=values
            )[0].op
    try:
        return session.run(tuple(export.outputs))
    except (tf.errors.AbortedError, tf.errors.FailedPreconditionError):
        initializers = table.graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        session.run([op for op in initializers if table in ancestors([op])])
        return session.run(tuple(export.outputs))


def _is_initialised(session: tf.Session, variable: tf.Variable) -> bool:
    try:
        session.run(variable)
    except tf.errors.FailedPreconditionError:
        return False
    return True
