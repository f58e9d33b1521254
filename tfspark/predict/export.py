"""Writes a model as a SavedModel."""

import os
import shutil
import uuid

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import TensorInfo, table_weights
from tfspark.compiler.model_spec import ModelSpec
from tfspark.graph.session import new_session
from tfspark.graph.variable_store import SessionStore
from tfspark.graph.variables import VariableHandle, fed_variable
from tfspark.storage import DRAFT, Location, PathLike, locate

_INPUT_ORDER = "tfspark_input_order"  # a collection, since a signature's inputs have no order


def write_saved_model(path: PathLike, model: ModelSpec) -> None:
    """``model.outputs`` is a flat dict. Nothing loads from the folder until it is complete."""
    net, input_names = extraction.extract(model, keeps_positions=True), model.input_names
    folder = locate(path)
    if _is_taken(folder):
        raise FileExistsError(f"{folder} is not empty; remove it, or export to a new folder")
    graph, handles = extraction.load_graph(net)
    with graph.as_default(), new_session(graph) as session, folder.writing() as local:
        for number in net.inputs:
            tf.add_to_collection(_INPUT_ORDER, input_names[number])
        variables = {handle.name: _variable(handle) for handle in handles}
        fills = []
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
