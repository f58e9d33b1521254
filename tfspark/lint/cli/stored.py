"""Checks a SavedModel, a MetaGraph or a GraphDef. It reads no weights and executes nothing."""

import difflib
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from google.protobuf import message, text_format
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfspark.graph.op_types import VARIABLES
from tfspark.graph.symbolic.stored import output_count, read_graph_def, untrained
from tfspark.lint.checker import check_unfed
from tfspark.lint.cli.targets import Target
from tfspark.lint.findings import Finding
from tfspark.lint.scripts.script_run import CannotCheck


def check_stored(target: Target) -> list[Finding]:
    metas = _meta_graphs(target.path)
    if target.loss is None:
        raise CannotCheck(f"name the loss with --loss NAME{_suggestions('loss', metas)}")
    for meta in metas:
        if tensor := _tensor_name(target.loss, meta):
            try:
                graph = read_graph_def(meta.graph_def, tensor, target.path, _frozen(meta))
            except KeyError as error:
                raise CannotCheck(f"the graph is damaged: it lacks node {error}") from None
            node, index = graph.results[0]
            if index >= (output_count(node) or index + 1):
                break
            summed = ["loss-not-scalar"] if "train_op" in meta.collection_def else []  # by minimize
            return check_unfed(graph, target.batch_sizes, [*target.ignore, *summed])
    raise CannotCheck(f"the graph has no tensor {target.loss!r}{_suggestions(target.loss, metas)}")


def _meta_graphs(path: str) -> list[Any]:
    """Returns a file's MetaGraphs. A .pb may hold any of three protos, which are tried in turn."""
    content = Path(path).read_bytes()
    kinds = [tf.GraphDef, tf.MetaGraphDef, SavedModel]
    if Path(path).stem == "saved_model":
        kinds.insert(0, SavedModel)
    elif path.endswith(".meta"):
        kinds.insert(0, tf.MetaGraphDef)
    for kind in dict.fromkeys(kinds):
        proto = _parsed(kind, content)
        if isinstance(proto, tf.GraphDef):
            proto = tf.MetaGraphDef(graph_def=proto)
        metas = [] if proto is None else getattr(proto, "meta_graphs", [proto])
        if found := [m for m in metas if m.graph_def.node and all(n.op for n in m.graph_def.node)]:
            return found
    raise CannotCheck("the file holds no TensorFlow graph")


def _parsed(kind: Any, content: bytes) -> Any:
    try:
        return text_format.Parse(content.decode("utf-8-sig"), kind())
    except (UnicodeDecodeError, text_format.ParseError):
        pass
    try:
        return kind.FromString(content)
    except (message.DecodeError, UnicodeDecodeError):
        return None


def _signature_outputs(meta: Any) -> dict[str, str]:
    """Returns each output's tensor name, under ``signature/key`` and under its key alone."""
    outputs: dict[str, str] = {}
    for name in sorted(meta.signature_def.keys() - {"__saved_model_init_op"}):
        for key, info in meta.signature_def[name].outputs.items():
            outputs[f"{name}/{key}"] = info.name
            outputs.setdefault(key, info.name)
    return outputs


def _tensor_name(name: str, meta: Any) -> str | None:
    name = _signature_outputs(meta).get(name, name)
    op, _, index = name.partition(":")
    node = next((node for node in meta.graph_def.node if node.name == op), None)
    if node is None or not (index or "0").isdecimal():
        return None
    if node.op == "NoOp":
        raise CannotCheck(f"{name!r} is an op with no value; name the loss tensor")
    return name


def _suggestions(wanted: str, metas: list[Any]) -> str:
    names = [key for meta in metas for key in _signature_outputs(meta)]
    for meta in metas:
        read = {name.partition(":")[0] for node in meta.graph_def.node for name in node.input}
        nodes = [node.name for node in meta.graph_def.node if "gradient" not in node.name]
        names += difflib.get_close_matches(wanted, nodes)
        names += [name for name in nodes if name not in read and "loss" in name.lower()]
    return f"; perhaps {', '.join(list(dict.fromkeys(names))[:6])}" if names else ""


def _frozen(meta: Any) -> frozenset[str]:
    nodes = meta.graph_def.node
    if not any(node.op in VARIABLES for node in nodes):
        # Freezing turned the weights into constants.
        values = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
        return frozenset(
            name
            for name, value in values.items()
            if len(value.tensor_shape.dim) > 1 and value.dtype == tf.float32.as_datatype_enum
        )

    def names(key: str) -> list[str]:
        stored = meta.collection_def[key].bytes_list.value
        return [VariableDef.FromString(variable).variable_name for variable in stored]

    objects = [node.variable for node in meta.object_graph_def.nodes if node.HasField("variable")]
    return untrained(names) | {variable.name for variable in objects if not variable.trainable}
