"""Finds the state that a call of a Keras model changes, such as a stateful RNN's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.frontends.captures import is_seed
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.frontends.keras.variable_names import variable_names
from tfspark.graph.graph_defs import ResourceUses
from tfspark.graph.op_types import PLACEHOLDERS, TABLES, VARIABLES, is_random, is_write
from tfspark.graph.session import new_session
from tfspark.graph.tracing import Trace
from tfspark.graph.training_mode import value_inputs
from tfspark.graph.traversal import ancestors
from tfspark.graph.variable_store import SessionStore

_READ, _ASSIGN = "ReadVariableOp", "AssignVariableOp"


@dataclass(frozen=True, eq=False)
class Update:
    """A variable that a call writes."""

    name: str
    variable: tf.Variable
    ops: Sequence[tf.Operation]  # the trace's reads and writes of it, in order
    needed: Sequence[tf.Operation]  # the reads that the outputs depend on


def has_stateful_rnn(adapter: KerasAdapter) -> bool:
    recurrent = (layer for layer in adapter.layers() if hasattr(type(layer), "get_initial_state"))
    return any(getattr(layer, "stateful", False) for layer in recurrent)


def updates(adapter: KerasAdapter, trace: Trace, graph_def: tf.GraphDef) -> list[Update]:
    """List the variables that a trace writes, but for seeds. ``graph_def`` omits the metrics."""
    uses, names, found = ResourceUses(graph_def), variable_names(adapter), []
    handles = {id(outer): inner for outer, inner in trace.graph.captures}
    roots = filter(tf.is_tensor, tf.nest.flatten(trace.results, expand_composites=True))
    needed = ancestors(roots, follow=value_inputs)
    for variable in trace.graph.variables:
        if (key := id(variable.handle)) not in handles or is_seed(variable):
            continue
        paths = list(uses.of(handles[key].op.name))
        if any(is_write(path[-1].op) for path in paths):
            users = {path[0].name for path in paths}
            ops = [op for op in trace.graph.get_operations() if op.name in users]
            name = names.get(key, variable.name.partition(":")[0])
            found.append(Update(name, variable, ops, [op for op in ops if op in needed]))
    return found


def without_settled_writes(
    adapter: KerasAdapter, trace: Trace, graph_def: tf.GraphDef, found: Sequence[Update]
) -> tf.GraphDef | None:
    """A graph that only reads, if the writes are the same for every batch, as a kernel's mask is.

    Each read then takes the value of the write before it.
    """
    ops = [op for update in found for op in update.ops]
    if not {op.type for op in ops} <= {_READ, _ASSIGN}:
        return None
    pure = tf.GraphDef.FromString(graph_def.SerializeToString())
    nodes, latest = {node.name: node for node in pure.node}, []
    for update in found:
        value = None
        for op in update.ops:
            value, node = op.inputs[1] if op.type == _ASSIGN else value, nodes[op.name]
            if value is not None:
                node.CopyFrom(tf.NodeDef(name=op.name, op="Identity", input=[value.name]))
                node.attr["T"].type = value.dtype.as_datatype_enum
        latest.append(value)
    reads = [op.outputs[0] for update in found for op in update.needed]
    is_settled = _is_idempotent(adapter, Trace(trace.graph, [*latest, *reads]), pure, found)
    return pure if is_settled else None


def _is_idempotent(
    adapter: KerasAdapter, trace: Trace, graph_def: tf.GraphDef, found: Sequence[Update]
) -> bool:
    """Whether a second call repeats the results of a first, which starts from random values.

    The trace's first results are the variables' new values.
    """
    builder, random = KerasGraphBuilder(adapter), np.random.default_rng(0)
    results = builder.inline(trace, [], "call", graph_def).results
    names = [builder.name_of(update.variable) for update in found]
    ops = ancestors(results)
    if any(op.type in TABLES or op.type in PLACEHOLDERS or is_random(op.type) for op in ops):
        return False  # the values depend on the records, or on chance
    start = builder.read(op.name for op in ops if op.type in VARIABLES)
    for name in filter(start.__contains__, names):
        start[name] = np.asarray(random.normal(0, 3, start[name].shape)).astype(start[name].dtype)
    with new_session(builder.graph) as session:
        store = SessionStore(session)
        store.write(start)
        first = session.run(results)
        store.write({name: own for name, own in zip(names, first, strict=False) if name in start})
        return all(map(partial(np.allclose, atol=1e-6), first, session.run(results)))
