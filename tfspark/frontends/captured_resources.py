"""Rebuilds a traced function's lookup tables and tokenizers in the graph that the workers get."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfspark.errors import TrainingError
from tfspark.graph.op_types import CACHE_TABLE, is_write
from tfspark.graph.source_map import where

_Resource = tf.saved_model.experimental.TrackableResource


def rebuild(
    handle: Any, users: Sequence[tf.NodeDef], layers: Iterable[Any], first: tf.Operation
) -> tf.Tensor:
    """Create a copy of a table or another non-variable resource in the default graph.

    ``users`` are the nodes that use ``handle``, and ``first`` is the op to point at in an error.
    """
    owned = (pair for pair in _held(layers, _Resource) if pair[1].resource_handle is handle)
    holder, resource = next(owned, (None, None))
    lookup = next((node for node in users if node.op == "LookupTableFindV2"), None)
    if lookup is None:
        if (created := _recreated(resource)) is None:
            raise TrainingError(
                f"the model uses a resource in {first.type} that is neither a variable nor a table "
                "that it looks keys up in, so it cannot be serialized for the workers; take that "
                f"op out of the model{where(first)}"
            )
        return created
    is_written = any(is_write(node.op) for node in users)
    # KerasHub's byte-pair tokenizer only caches in its table, so each worker can keep its own.
    if is_written and type(holder).__name__ != "BytePairTokenizerCache":
        raise TrainingError(
            "the model is stateful: a call changes a lookup table, which the workers cannot "
            f"share; fill the table beforehand, or use a Hashing layer{where(first)}"
        )
    make = tf.raw_ops.MutableHashTableV2 if is_written else tf.raw_ops.HashTableV2
    kind = CACHE_TABLE if is_written else "table"
    name = tf.compat.v1.get_default_graph().unique_name(kind, mark_as_used=False)
    types = {"key_dtype": lookup.attr["Tin"].type, "value_dtype": lookup.attr["Tout"].type}
    return make(**types, shared_name=name, name=kind)


def generator_states(layers: Iterable[Any]) -> list[tf.Variable]:
    """The state of each ``tf.random.Generator`` in the layers, such as tf-keras's RandomFlip."""
    return [generator.state for _, generator in _held(layers, tf.random.Generator)]


def _held(holders: Iterable[Any], kind: type) -> Iterator[tuple[Any, Any]]:
    """Yield each ``kind`` among the attributes of the layers and their modules, with its holder.

    Uses an internal TensorFlow class: tf-keras keeps a layer's generator in a trackable object
    that is not a ``tf.Module``.
    """
    waiting, seen = list(holders), set()
    while waiting:
        holder = waiting.pop()
        for value in vars(holder).values():
            if isinstance(value, kind):
                yield holder, value
            elif (
                isinstance(value, tf.__internal__.tracking.AutoTrackable) and id(value) not in seen
            ):
                seen.add(id(value))
                waiting.append(value)


def _recreated(resource: Any) -> tf.Tensor | None:
    """Create again a resource that needs no initializer, such as a SentencePiece model.

    Uses the two private methods by which a SavedModel creates and initializes a resource.
    """
    if resource is None or type(resource)._initialize is not _Resource._initialize:
        return None
    return resource._create_resource()
