"""Extracts an ``InferenceGraph`` from a ``ModelSpec``, and loads it into a session again."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.inference_graph import InferenceGraph, TensorInfo, table_weights
from tfspark.compiler.model_spec import ModelSpec, check_serializable
from tfspark.errors import TrainingError
from tfspark.graph import op_libraries
from tfspark.graph.clone import pruned, require_small_enough
from tfspark.graph.op_types import TABLES, VARIABLES
from tfspark.graph.session import make_callable, new_session
from tfspark.graph.source_map import where
from tfspark.graph.training_mode import value_inputs, warn_if_training
from tfspark.graph.traversal import ancestors
from tfspark.graph.variable_store import SessionStore
from tfspark.graph.variables import VariableHandle, add_table_initializer

_REFERENCE_WRITES = ("Assign", "AssignAdd", "AssignSub")


def extract(model: ModelSpec, keeps_positions: bool = False) -> InferenceGraph:
    """The part of the graph that the model's outputs need, with the weights as they are now.

    With ``keeps_positions``, an input that they do not need stays if a later one is needed.
    """
    graph, fed, constants = model.graph, model.fed, model.eval_feeds
    fetches, variable_store = tf.nest.flatten(model.outputs), model.open_store()
    ops = ancestors(fetches, fed)
    if keeps_positions:
        last = max((n for n, tensor in model.inputs.items() if tensor.op in ops), default=0)
        ops |= {t.op for n, t in model.inputs.items() if n < min(last, len(model.input_names))}
    check_serializable(ops, fed, "feed_dict={placeholder: value}")
    require_small_enough(graph)
    warn_if_training(ops, constants)
    inputs = {number: tensor for number, tensor in model.inputs.items() if tensor.op in ops}
    graph_def = pruned(graph, ops, add_shapes=True)
    nodes = {node.name: node for node in graph_def.node}
    for tensor in inputs.values():
        _replace_node(
            nodes, tensor, "Placeholder", shape=tf.AttrValue(shape=tensor.shape.as_proto())
        )
    for tensor, value in constants.items():
        if tensor.op in ops and tensor.name not in {each.name for each in inputs.values()}:
            constant = tf.make_tensor_proto(value, tensor.dtype)
            _replace_node(nodes, tensor, "Const", value=tf.AttrValue(tensor=constant))

    variables = sorted(op.name for op in ops if op.type in VARIABLES)
    _refuse_lost_state(ops, fetches)
    handles = _as_resources(graph_def, variables)
    weights = {handles[name]: value for name, value in variable_store.read(variables).items()}
    tables = sorted(op.name for op in ops if op.type in TABLES)
    for name in tables:
        # Eager TensorFlow shares a table among all the models that use one name for theirs.
        nodes[name].attr["shared_name"].s = f"table-{uuid.uuid4().hex}".encode()
        weights.update(zip(table_weights(name), variable_store.table(name), strict=True))
    outputs = list(map(_tensor_info, fetches))
    for number, tensor in enumerate(fetches):
        if any(tensor is each for each in inputs.values()):  # no run may feed and fetch one tensor
            name = f"{tensor.op.name}/.output{number}"
            kind = tf.AttrValue(type=tensor.dtype.as_datatype_enum)
            graph_def.node.add(name=name, op="Identity", input=[tensor.name], attr={"T": kind})
            outputs[number] = replace(outputs[number], name=f"{name}:0")
    return InferenceGraph(
        graph_def.SerializeToString(),
        {number: _tensor_info(tensor) for number, tensor in inputs.items()},
        tuple(outputs),
        _plain(tf.nest.pack_sequence_as(model.outputs, list(range(len(fetches))))),
        tuple(handles.values()),
        tuple(tables),
        weights,
    )


def load_graph(net: InferenceGraph, device: str = "") -> tuple[tf.Graph, list[VariableHandle]]:
    """``device`` is for the ops that are not pinned to the CPU."""
    graph_def = tf.GraphDef.FromString(net.graph_def)
    op_libraries.load(graph_def)
    for node in graph_def.node if device else ():
        node.device = node.device or device
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    handles = map(graph.get_operation_by_name, net.variables)
    return graph, [
        VariableHandle(op.name, op.outputs[0], net.weights[op.name].shape, op.get_attr("dtype"))
        for op in handles
    ]


def as_model(net: InferenceGraph) -> ModelSpec:
    """A stage's graph as a model again, with its outputs flat."""
    tensor = load_graph(net)[0].get_tensor_by_name
    return ModelSpec(
        inputs={number: tensor(info.name) for number, info in net.inputs.items()},
        outputs=[tensor(info.name) for info in net.outputs],
        open_store=lambda: SessionStore(open_session(net)),
    )


def open_session(
    net: InferenceGraph, config: tf.ConfigProto | None = None, device: str = ""
) -> tf.Session:
    """Open a session on a new graph. On a CPU its variables use aligned weights in place."""
    graph_def = tf.GraphDef.FromString(net.graph_def)
    _gather_without_copying(graph_def)
    graph, handles = load_graph(replace(net, graph_def=graph_def.SerializeToString()), device)
    with graph.as_default():
        stored = [handle.stored(changes=False) for handle in handles]
        tables = [add_table_initializer(graph.get_operation_by_name(name)) for name in net.tables]
    feeds = {each.feed: net.weights[each.name] for each in stored}
    for table in tables:
        keys, values = table_weights(table.name)
        feeds |= {table.keys: net.weights[keys], table.values: net.weights[values]}
    session = new_session(graph, config)
    targets = [*(each.assign for each in stored), *(table.fill for table in tables)]
    make_callable(session, feeds, [], targets)(*feeds.values())
    return session


def _gather_without_copying(graph_def: tf.GraphDef) -> None:
    """``ResourceGather`` first copies a variable whose memory is not TensorFlow's own."""
    bodies = ((each.node_def, ":value:0", ":output:0") for each in graph_def.library.function)
    for nodes, of_read, of_constant in [(graph_def.node, "", ""), *bodies]:
        for node in [node for node in nodes if node.op == "ResourceGather"]:
            (handle, ids, *waits), dtype = node.input, node.attr["dtype"]
            batch_dims = tf.AttrValue(i=node.attr["batch_dims"].i)  # a SavedModel leaves out a 0
            axis = tf.make_tensor_proto(batch_dims.i, tf.int32)
            int32 = tf.AttrValue(type=axis.dtype)
            read = nodes.add(name=f"{node.name}/.read", op="ReadVariableOp", attr={"dtype": dtype})
            read.input[:] = [handle, *waits]
            attrs = {"dtype": int32, "value": tf.AttrValue(tensor=axis)}
            # In a TF 1 loop, a constant needs an edge from within the loop.
            constant = nodes.add(
                name=f"{node.name}/.axis", op="Const", input=[f"^{read.name}"], attr=attrs
            )
            attrs = {"Tindices": node.attr["Tindices"], "batch_dims": batch_dims}
            attrs |= {"Tparams": dtype, "Taxis": int32}
            sources = [read.name + of_read, ids, constant.name + of_constant]
            node.CopyFrom(tf.NodeDef(name=node.name, op="GatherV2", input=sources, attr=attrs))


def _tensor_info(tensor: tf.Tensor) -> TensorInfo:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return TensorInfo(tensor.name, tensor.dtype.base_dtype.name, shape)


def _plain(structure: Any) -> Any:
    """Keras wraps lists and dicts in classes that only it can unpickle."""
    if isinstance(structure, Mapping):
        return {key: _plain(part) for key, part in structure.items()}
    if isinstance(structure, int):
        return structure
    parts = list(map(_plain, structure))
    if hasattr(structure, "_make"):
        return structure._make(parts)
    return tuple(parts) if isinstance(structure, tuple) else parts


def _replace_node(
    nodes: Mapping[str, Any], tensor: tf.Tensor, kind: str, **attrs: tf.AttrValue
) -> None:
    if len(tensor.op.outputs) > 1:
        raise ValueError(f"{tensor.name!r} is one of several outputs; feed a tf.identity of it")
    attrs["dtype"] = tf.AttrValue(type=tensor.dtype.as_datatype_enum)
    nodes[tensor.op.name].CopyFrom(tf.NodeDef(name=tensor.op.name, op=kind, attr=attrs))


def _as_resources(graph_def: tf.GraphDef, variables: Iterable[str]) -> dict[str, str]:
    """Turn reference variables into reads of resources, which TF 2 loads. Return the handles."""
    handles = {name: name for name in variables}
    for node in list(graph_def.node):
        if node.op in ("Variable", "VariableV2"):
            handles[node.name] = name = f"{node.name}/.handle"
            attrs = {key: node.attr[key] for key in ("dtype", "shape")}
            handle = graph_def.node.add(name=name, op="VarHandleOp", attr=attrs)
            handle.attr["shared_name"].s = name.encode()
            read = {"dtype": node.attr["dtype"]}
            node.CopyFrom(tf.NodeDef(name=node.name, op="ReadVariableOp", input=[name], attr=read))
        elif node.op.startswith("Ref"):
            node.op = node.op.removeprefix("Ref")
        elif node.op in _REFERENCE_WRITES:  # inference changes nothing
            kept = {"T": node.attr["T"]}
            waits = [
                name if name[0] == "^" else f"^{name.partition(':')[0]}" for name in node.input
            ]
            sources = [node.input[0], *waits[1:]]
            node.CopyFrom(tf.NodeDef(name=node.name, op="Identity", input=sources, attr=kept))
    return handles


def _refuse_lost_state(ops: Set[tf.Operation], fetches: Iterable[tf.Tensor]) -> None:
    """``_as_resources`` drops the writes to reference variables, so no output may need one."""
    read = ancestors(fetches, follow=lambda op: value_inputs(op) if op in ops else ())
    for op in sorted((op for op in ops if op.type in _REFERENCE_WRITES), key=lambda op: op.name):
        if (variable := op.inputs[0].op) in read and variable.type in VARIABLES:
            raise TrainingError(
                f"the model is stateful: computing its outputs changes {variable.name!r}, and a "
                "copy of the graph cannot write a reference variable; make it with "
                f"use_resource=True, or take the state as an input{where(op)}"
            )
