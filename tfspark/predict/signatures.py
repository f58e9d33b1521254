"""Loads a SavedModel's signature, with each sparse or ragged input rebuilt from a record's parts.

TensorFlow feeds such an input as several tensors, of which none has a row for each record.
"""

from __future__ import annotations

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2, struct_pb2
from tensorflow.python.saved_model import nested_structure_coder

from tfspark.data.schema import FieldSpec
from tfspark.frontends.base import input_spec
from tfspark.graph import placeholders
from tfspark.graph.graph_defs import node_name
from tfspark.graph.placeholders import Placeholders

FILES = "saved_model.pb", "saved_model.pbtxt"


class _Composite(NamedTuple):
    spec: tf.SparseTensorSpec | tf.RaggedTensorSpec
    components: Sequence[str]  # tensor names, in the order of ``tf.nest.flatten``


def load_signature(
    session: tf.Session, folder: str, tags: Sequence[str], key: str, wanted: Sequence[str] | None
) -> tuple[tf.MetaGraphDef, dict[str, tf.Tensor]]:
    """Load the model into the session. Also return a placeholder for each input of ``key``.

    An input stays in its components if ``wanted``, the inputs that the user named, has those.
    """
    composites: dict[str, _Composite] = {}
    for stored in _meta_graphs(folder):
        if set(stored.meta_info_def.tags) == set(tags) and key in stored.signature_def:
            inputs = stored.signature_def[key].inputs
            composites = dict(
                [*_declared(inputs), *_by_suffix(inputs), *_flattened(stored, inputs)]
            )
    with session.graph.as_default():
        fed, replaced = {}, dict[str, tf.Tensor]()
        for name, (spec, components) in composites.items():
            if wanted is not None and (name not in wanted or f"{name}_1" in wanted):
                continue
            fed[name], built = _from_records(name, spec)
            parts = tf.nest.flatten(built, expand_composites=True)
            replaced |= dict(zip(components, parts, strict=True))
        meta_graph = tf.saved_model.load(session, tags, folder, input_map=replaced or None)
    signatures = meta_graph.signature_def
    for name, info in signatures[key].inputs.items() if key in signatures else ():
        if name not in fed and info.name and info.name not in replaced:
            fed[name] = session.graph.get_tensor_by_name(info.name)
    return meta_graph, dict(sorted(fed.items()))


def output_tensor(graph: tf.Graph, info: tf.TensorInfo) -> Any:
    """A sparse output, or one with a ragged axis, is made dense."""
    if info.name:
        return graph.get_tensor_by_name(info.name)
    ((_, (spec, names)),) = _declared({"": info})
    with graph.as_default():
        parts = list(map(graph.get_tensor_by_name, names))
        built = tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
        if isinstance(built, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(built))
        return built.to_tensor() if built.ragged_rank == 1 else built


def _meta_graphs(folder: str) -> Sequence[tf.MetaGraphDef]:
    (binary, text), model = (Path(folder, name) for name in FILES), saved_model_pb2.SavedModel()
    if binary.exists():
        return model.FromString(binary.read_bytes()).meta_graphs
    return text_format.Parse(text.read_text(), model).meta_graphs


def _declared(infos: Mapping[str, tf.TensorInfo]) -> Iterator[tuple[str, _Composite]]:
    """The composite tensors that a signature declares as such, as TensorFlow 1 has it do."""
    for name, info in infos.items():
        if info.HasField("coo_sparse"):
            own = info.coo_sparse
            names = own.indices_tensor_name, own.values_tensor_name, own.dense_shape_tensor_name
            yield name, _Composite(tf.SparseTensorSpec(info.tensor_shape, info.dtype), names)
        elif info.HasField("composite_tensor"):
            spec = struct_pb2.StructuredValue(type_spec_value=info.composite_tensor.type_spec)
            components = [each.name for each in info.composite_tensor.components]
            yield name, _Composite(_decoded(spec), components)


def _flattened(
    stored: tf.MetaGraphDef, infos: Mapping[str, tf.TensorInfo]
) -> Iterator[tuple[str, _Composite]]:
    """TensorFlow 2 lists the components as inputs, and only the function within knows better.

    The signature's function passes them on to that one. Each is named as its first component.
    """
    keys = {node_name(info.name): name for name, info in infos.items()}
    functions = {each.signature.name: each for each in stored.graph_def.library.function}
    for outer in stored.graph_def.node:
        if "f" not in outer.attr or not keys or not keys.keys() <= set(outer.input):
            continue
        wrapper = functions[outer.attr["f"].func.name]
        arguments = (argument.name for argument in wrapper.signature.input_arg)
        sources = dict(zip(arguments, outer.input, strict=False))
        for call in (node for node in wrapper.node_def if "f" in node.attr):
            nodes = [sources[name] for name in call.input if sources.get(name) in keys]
            given = [infos[keys[node]] for node in nodes]
            for spec in _argument_specs(stored, call.attr["f"].func.name, given):
                count = len(tf.nest.flatten(spec, expand_composites=True))
                own, nodes = nodes[:count], nodes[count:]
                if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
                    yield keys[own[0]], _Composite(spec, [f"{node}:0" for node in own])


def _argument_specs(
    stored: tf.MetaGraphDef, function: str, given: Sequence[tf.TensorInfo]
) -> list[tf.TypeSpec]:
    """Saving may trace a function again, and keep the types only under that trace's number."""
    traced, stem = stored.object_graph_def.concrete_functions, function.rstrip(string.digits)
    wanted = [tf.TensorSpec(info.tensor_shape, info.dtype) for info in given]
    for name in sorted(traced, key=lambda name: name != function):
        if name.rstrip(string.digits) == stem:
            arguments = tf.nest.flatten(_decoded(traced[name].canonicalized_input_signature))
            specs = [each for each in arguments if isinstance(each, tf.TypeSpec)]
            flat = tf.nest.flatten(specs, expand_composites=True)
            if len(flat) == len(wanted) and all(
                map(tf.TensorSpec.is_compatible_with, wanted, flat)
            ):
                return specs
    return []


def _by_suffix(infos: Mapping[str, tf.TensorInfo]) -> Iterator[tuple[str, _Composite]]:
    """A function that no saved object holds has lost its types. A sparse one's names show it."""
    for name in infos:
        own = [infos[key] for key in (name, f"{name}_1", f"{name}_2") if key in infos]
        shapes = [tf.TensorShape(info.tensor_shape) for info in own]
        rank = shapes[-1].num_elements()
        if rank and shapes == [[None, rank], [None], [rank]] and own[2].dtype == tf.int64:
            spec = tf.SparseTensorSpec([None] * rank, own[1].dtype)
            yield name, _Composite(spec, [info.name for info in own])


def _decoded(value: struct_pb2.StructuredValue) -> Any:
    """Uses a private TensorFlow API: the public way is to load the whole model a second time."""
    return nested_structure_coder.decode_proto(value)


def _from_records(name: str, spec: Any) -> tuple[tf.Tensor, Any]:
    """Return the placeholder that stands for the input, and the composite tensor."""
    is_ragged = isinstance(spec, tf.RaggedTensorSpec)
    shape = spec.shape
    if shape.rank is None:
        shape = tf.TensorShape([None] * (1 + (spec.ragged_rank if is_ragged else 1)))
    field = input_spec(name, tf.TensorSpec(shape, spec.dtype))
    with tf.name_scope("tfspark.inputs"):
        own = Placeholders([replace(field, name=f"tfspark.{name}")], shape.as_list()[0])
        placeholders.register(None, own)
        if not is_ragged:
            return own.inputs[0], _sparse(field, own)
        own.add_shapes()
        levels = spec.ragged_rank
        lists = replace(field, shape=(None,) * levels + (1,) * (len(field.shape) - levels))
        ragged = placeholders.unpadded(lists, own.inputs[0], own.shapes[0])
        return own.inputs[0], ragged.with_row_splits_dtype(spec.row_splits_dtype)


def _sparse(field: FieldSpec, own: Placeholders) -> tf.SparseTensor:
    """A record of fixed shape stores what is not zero. A list of ids stores its zeros too."""
    (dense,) = own.inputs
    if not field.varies:
        return own.sparse(0) if field.is_numeric_vector else tf.sparse.from_dense(dense)
    indices = tf.where_v2(tf.ones_like(dense, tf.bool))
    return tf.SparseTensor(indices, tf.gather_nd(dense, indices), tf.shape(dense, None, tf.int64))
