"""Writes a model as a SavedModel, with its dataset's maps in front."""

import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import InferenceGraph, TensorInfo, table_weights
from tfspark.compiler.model_spec import ModelSpec
from tfspark.graph.maps.program import Maps, Rows, padded
from tfspark.graph.maps.stages import cast_floats
from tfspark.graph.session import new_session
from tfspark.graph.variable_store import SessionStore
from tfspark.graph.variables import VariableHandle, fed_variable
from tfspark.log import warn
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.scoring.records import Records
from tfspark.storage import DRAFT, Location, PathLike, locate

_INPUT_ORDER = "tfspark_input_order"  # a collection, since a signature's inputs have no order
_MAPS = "tfspark_maps"


def write_saved_model(
    path: PathLike,
    model: ModelSpec,
    dataset: DistributedDataset | None = None,
    trained: Mapping[int, tf.Tensor] | None = None,
) -> None:
    """``model.outputs`` is a flat dict. Nothing loads from the folder until it is complete.

    The model's inputs have the names of the dataset's, or else are among the ``trained`` tensors.
    """
    folder = locate(path)
    if _is_taken(folder):
        raise FileExistsError(f"{folder} is not empty; remove it, or export to a new folder")
    fields, maps, transform = {}, None, None
    if dataset is not None and (fields := _fields(model, dataset.schema.names, trained)):
        records = Records.from_dataset(dataset).for_others()
        maps, transform = records.maps, records.transform
    net, input_names = extraction.extract(model, keeps_positions=not maps), model.input_names
    map_fills: list[str] = []
    if maps is not None:
        (net, map_fills), input_names = _behind_maps(net, maps, fields), maps.given.names
    if transform is not None:
        warn(
            "an export cannot hold the dataset's Python transform, so the exported model takes "
            "that transform's output; for it to take raw records, write the transform with "
            "TensorFlow's ops, and give it to dataset.map"
        )
    graph, handles = extraction.load_graph(net)
    with graph.as_default(), new_session(graph) as session, folder.writing() as local:
        for number in net.inputs:
            tf.add_to_collection(_INPUT_ORDER, input_names[number])
        variables = {handle.name: _variable(handle) for handle in handles}
        fills = list(map(graph.get_operation_by_name, map_fills))
        for name in net.tables:
            table = graph.get_operation_by_name(name)
            types = table.get_attr("key_dtype"), table.get_attr("value_dtype")
            for part, dtype in zip(table_weights(name), types, strict=True):
                variables[part] = fed_variable(part, net.weights[part].shape, dtype)
            keys, values = map(variables.get, table_weights(name))
            fills.append(
                tf.raw_ops.LookupTableImportV2(
                    table_handle=table.outputs[0], keys=keys, values=values
                )
            )
        values = {variable.op.name: net.weights[name] for name, variable in variables.items()}
        SessionStore(session).write(values)
        signature = tf.saved_model.build_signature_def(
            {input_names[number]: _as_proto(info) for number, info in net.inputs.items()},
            {name: _as_proto(net.outputs[number]) for name, number in net.structure.items()},
            tf.saved_model.PREDICT_METHOD_NAME,
        )
        draft = f"{local}.unfinished-{uuid.uuid4().hex[:8]}"
        try:
            builder = tf.saved_model.Builder(draft)
            builder.add_meta_graph_and_variables(
                session,
                [tf.saved_model.SERVING],
                {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
                main_op=tf.group(*fills) if fills else None,
            )
            builder.save()
            os.replace(draft, local)
        except tf.errors.OpError as error:
            raise OSError(f"cannot write {folder}: {error.message:.300}") from None
        finally:
            if os.path.exists(draft):
                shutil.rmtree(draft)


def _fields(
    model: ModelSpec, names: Sequence[str], trained: Mapping[int, tf.Tensor] | None
) -> dict[int, int]:
    """The dataset's field for each of the model's inputs that the dataset feeds."""
    if trained is None:
        return {number: names.index(name) for number, name in enumerate(model.input_names)}
    known = {tensor.op: number for number, tensor in trained.items() if number < len(names)}
    return {number: known[t.op] for number, t in model.inputs.items() if t.op in known}


def _behind_maps(
    net: InferenceGraph, maps: Maps, fields: Mapping[int, int]
) -> tuple[InferenceGraph, list[str]]:
    """The net with the maps' inputs as its own, and the ops that fill the maps' tables."""
    if others := [info.name for number, info in net.inputs.items() if number not in fields]:
        raise ValueError(
            f"the export runs the dataset's maps, which cannot feed {others[0]!r}; export only "
            "inputs from dataset.tensors, or none of those"
        )
    outputs, specs = [fields[number] for number in net.inputs], maps.given.specs
    with tf.Graph().as_default() as graph, tf.name_scope(_MAPS):
        raw = {
            n: tf.placeholder(specs[n].dtype, [None, *specs[n].shape]) for n in maps.needs(outputs)
        }
        keys = tf.zeros([tf.shape(next(iter(raw.values())))[0], 2], tf.int64)  # none is random
        mapped = maps.add_to_graph({n: Rows(tensor) for n, tensor in raw.items()}, keys, outputs)
        batches = [
            padded(maps.schema.specs[n], rows)
            for n, rows in zip(outputs, mapped.outputs, strict=True)
        ]
    graph_def = tf.GraphDef.FromString(net.graph_def)
    nodes = {f"{node.name}:0": node for node in graph_def.node}
    for info, batch in zip(net.inputs.values(), batches, strict=True):
        with graph.as_default(), tf.name_scope(f"{_MAPS}/"):
            batch = cast_floats(batch, info.dtype)
        node, attrs = nodes[info.name], {"T": tf.AttrValue(type=batch.dtype.as_datatype_enum)}
        node.CopyFrom(tf.NodeDef(name=node.name, op="Identity", input=[batch.name], attr=attrs))
    graph_def.MergeFrom(graph.as_graph_def())
    inputs = {n: TensorInfo(t.name, t.dtype.name, tuple(t.shape.as_list())) for n, t in raw.items()}
    net = replace(net, graph_def=graph_def.SerializeToString(), inputs=inputs)
    return net, [op.name for op in mapped.fills]


def recorded_input_order(meta_graph: tf.MetaGraphDef) -> list[str]:
    """The inputs' names in order if tfspark exported the model, and otherwise none."""
    return [name.decode() for name in meta_graph.collection_def[_INPUT_ORDER].bytes_list.value]


def _is_taken(folder: Location) -> bool:
    """What an upload that was cut short has left is no model, and may be replaced."""
    names = [child.name for child in folder.children()]
    if not folder.is_local:
        names = [name for name in names if name != "variables" and not name.startswith(DRAFT)]
    return bool(names) or (folder.exists() and not folder.is_folder())


def _as_proto(info: TensorInfo) -> tf.TensorInfo:
    dtype, shape = tf.as_dtype(info.dtype), tf.TensorShape(info.shape)
    return tf.TensorInfo(
        name=info.name, dtype=dtype.as_datatype_enum, tensor_shape=shape.as_proto()
    )


def _variable(handle: VariableHandle) -> tf.Variable:
    """Declare the handle a variable, so that it is saved and that TF 2 gives it its own memory."""
    stored = handle.stored(changes=False)
    declared = VariableDef(
        variable_name=handle.source.name,
        initializer_name=stored.assign,
        initial_value_name=stored.feed,
        snapshot_name=stored.read,
        is_resource=True,
    )
    variable = tf.Variable(variable_def=declared, use_resource=True)
    tf.add_to_collection(tf.GraphKeys.GLOBAL_VARIABLES, variable)
    return variable
