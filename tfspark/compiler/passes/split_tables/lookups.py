"""Replaces the lookups in split tables by two calls, between which the owners gather rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow.compat.v1 as tf

from tfspark.compiler.passes.split_tables.proof import (
    SPARSE_PRODUCT,
    SPARSE_SEGMENTS,
    data_inputs,
)
from tfspark.compiler.table_specs import Lookups, Place
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.variable_specs import VariableSpec


def ids_of(lookup: tf.NodeDef) -> str:
    """The input that says which rows are needed."""
    return data_inputs(lookup)[0 if lookup.op == SPARSE_PRODUCT else 1]


def serve(
    graph: NodeIndex,
    editor: GraphEditor,
    scope: str,
    stacks: Sequence[VariableSpec],
    lookups: Sequence[tuple[Place, str]],
    shape_of: Callable[[str], tf.TensorShape],
) -> Lookups | None:
    """``lookups`` has the place of the table, and the node, for each lookup of one kind of run."""
    if not lookups:
        return None
    places, nodes = zip(*lookups, strict=True)
    numbers = [each.stack for each in places]
    ids = [_add_ids(graph, f"{scope}/ids_{n}", graph[name]) for n, name in enumerate(nodes)]
    used = sorted(set(numbers))
    request = graph.add_call(f"{scope}/request", ids, [tf.int64] * len(used))
    owned = [
        add_gather(graph, f"{scope}/owned_{place}", stacks[number].name, f"{request}:{place}")
        for place, number in enumerate(used)
    ]
    types = [graph.dtype(owned[used.index(number)]) for number in numbers]
    deliver = graph.add_call(f"{scope}/deliver", owned, types)
    for place, name in enumerate(nodes):
        node, dtype = graph[name], graph.dtype(name)
        rows = tf.cast(editor.tensor(f"{deliver}:{place}", types[place]), dtype)
        if node.op in SPARSE_SEGMENTS:
            chosen = editor.tensor(ids[place], graph.dtype(ids[place]))
            node.input[0] = editor.name(rows)
            node.input[1] = tf.range(tf.size(chosen, out_type=chosen.dtype)).name
            continue
        if node.op == SPARSE_PRODUCT:
            indices, values, shape = (editor.tensor(n, graph.dtype(n)) for n in node.input[:3])
            rows = tf.unsorted_segment_sum(values[:, None] * rows, indices[:, 0], shape[0])
        rank, row = shape_of(f"{name}:0").rank, stacks[numbers[place]].shape[1:]
        known = None if rank is None else [*[None] * (rank - len(row)), *row]
        replace_node(graph, name, tf.ensure_shape(rows, known).name)
    id_types = tuple(graph.dtype(each).name for each in ids)
    return Lookups(request, deliver, tuple(ids), id_types, places, nodes)


def add_gather(graph: NodeIndex, name: str, variable: str, ids: str) -> str:
    """After a ``ResourceGather``, each update of all rows would copy the variable."""
    source = variable
    if graph[variable].op == "VarHandleOp":
        source = graph.add_read(f"{name}/value", variable)
        graph.wait(source, [graph.add(f"{name}/in_place", "DisableCopyOnRead", [variable]).name])
    dtype = graph[variable].attr["dtype"]
    return f"{graph.add(name, 'Gather', [source, ids], Tparams=dtype, Tindices=tf.int64).name}:0"


def replace_node(graph: NodeIndex, name: str, value: str) -> None:
    """Make a node pass on another tensor, and still wait for what it waited for."""
    node = graph[name]
    waits = [each for each in node.input if each[0] == "^"]
    graph.add(node.name, "Identity", [value, *waits], T=graph.dtype(name))


def _add_ids(graph: NodeIndex, name: str, lookup: tf.NodeDef) -> str:
    """A node of its own, so that a worker that only serves the others can feed it."""
    source = ids_of(lookup)
    dtype = graph.dtype(source)
    if lookup.op != SPARSE_PRODUCT:
        return f"{graph.add(name, 'Identity', [source], T=dtype).name}:0"
    graph.add(name, "Unpack", [source], T=dtype, num=tf.AttrValue(i=2), axis=tf.AttrValue(i=1))
    return f"{name}:1"
