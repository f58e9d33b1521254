"""TFPark's export folder: a frozen graph, and a JSON file that names its inputs and outputs."""

import json
import os
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler import extraction
from tfspark.frontends import tensor_args
from tfspark.frontends.tensors import export_spec
from tfspark.graph.session import new_session
from tfspark.storage import locate

_GRAPH, _NAMES = "frozen_inference_graph.pb", "graph_meta.json"


def export_tf(
    sess: tf.Session,
    folder: str | os.PathLike[str],
    inputs: Any,
    outputs: Any,
    generate_backward: bool = False,
    allow_non_differentiable_input: bool = True,
) -> None:
    fetched = list(tensor_args.named("outputs", outputs, sess.graph).values())
    model = export_spec(sess, inputs, fetched)
    net = extraction.extract(model, keeps_positions=True)
    if generate_backward or net.tables:
        raise ValueError(
            "a frozen graph holds neither gradients nor lookup tables; use "
            "optimizer.export_saved_model"
        )
    with extraction.open_session(net) as session:
        for name in net.variables:  # TensorFlow's converter reads each under this name
            handle = session.graph.get_operation_by_name(name)
            tf.raw_ops.ReadVariableOp(
                resource=handle.outputs[0],
                dtype=handle.get_attr("dtype"),
                name=f"{name}/Read/ReadVariableOp",
            )
        ops = [info.name.partition(":")[0] for info in (*net.outputs, *net.inputs.values())]
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ops)
    names = {
        "input_names": [info.name for info in net.inputs.values()],
        "output_names": [info.name for info in net.outputs],
    }
    with locate(folder).writing() as local:
        Path(local).mkdir(exist_ok=True)
        Path(local, _GRAPH).write_bytes(frozen.SerializeToString())
        Path(local, _NAMES).write_text(json.dumps(names))


def open_frozen(
    path: str | os.PathLike[str], inputs: Any, outputs: Any, config: tf.ConfigProto | None
) -> tuple[tf.Session, list[tf.Tensor], list[tf.Tensor]]:
    """Open an export folder, or a frozen graph's file if the tensors' names are given."""
    file = locate(path)
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist; check the path")
    if file.is_folder():
        names = json.loads((file / _NAMES).read_bytes().decode("utf-8-sig"))
        inputs, outputs = inputs or names["input_names"], outputs or names["output_names"]
        file /= _GRAPH
    if not (inputs and outputs):
        raise ValueError("a frozen graph's file needs input_names and output_names")
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.GraphDef.FromString(file.read_bytes()), name="")
    fed, fetched = (
        [graph.get_tensor_by_name(name) for name in tf.nest.flatten(each)]
        for each in (inputs, outputs)
    )
    return new_session(graph, config), fed, fetched
