"""Adapts a ``StringLookup``, an ``IntegerLookup`` or a ``TextVectorization``."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tfspark.adapt.inputs import Input, names_of
from tfspark.adapt.steps import Steps, finalize, no_values, prepare, require_type
from tfspark.adapt.token_counts import TokenCounts, ranked
from tfspark.adapt.tokenizer import trace_tokenizer
from tfspark.data.schema import Split
from tfspark.graph.maps.runner import Program
from tfspark.spark.distributed_dataset import DistributedDataset

_SPECIAL_TOKENS = 2  # the mask and the OOV token, which Keras removes from the counts


def lookup_of(layer: Any) -> Any:
    """Returns the layer that has the tables. A ``TextVectorization`` keeps its own private."""
    return getattr(layer, "_lookup_layer", layer)


def adapt_vocabulary(layer: Any, inputs: Sequence[Input], dataset: DistributedDataset) -> Steps:
    lookup = lookup_of(layer)
    require_type(layer, inputs, takes_strings=tf.as_dtype(lookup.vocabulary_dtype) == tf.string)
    tokenizer = None if lookup is layer else _tokenizer(layer, inputs)
    is_tf_idf, threads = lookup.output_mode == "tf_idf", dataset.backend.settings().task_cpus
    limit = lookup.max_tokens and lookup.max_tokens + _SPECIAL_TOKENS
    statistic = TokenCounts(inputs, tokenizer, threads, is_tf_idf, limit)
    counts = statistic.prune((yield statistic))
    if not len(counts):
        raise no_values(layer, inputs)
    prepare(layer, inputs[0].spec.shape)
    lookup.reset_state()
    if is_tf_idf:  # Keras computes the weights from the counts in the layer's own tables
        tokens = tf.constant(counts["key"].to_numpy(), lookup.vocabulary_dtype)
        lookup.token_counts.insert(tokens, counts["count"].to_numpy())
        lookup.token_document_counts.insert(tokens, counts["documents"].to_numpy())
        lookup.num_documents.assign(dataset.count(Split.TRAINING))
    else:
        _set_tokens(lookup, counts)
    finalize(layer)


def _tokenizer(layer: Any, inputs: Sequence[Input]) -> Program:
    spec = inputs[0].spec
    splits = layer._split is not None  # ``get_config`` refuses some callables
    if len(inputs) > 1 or len(spec.shape) > 1 or (splits and spec.shape not in ((), (1,))):
        raise ValueError(
            f"the layer {layer.name!r} takes one text in each record, or with split=None one list "
            f"of tokens, but {names_of(inputs)} holds more; join the texts, as concat_ws does"
        )
    return trace_tokenizer(layer, spec)


def _set_tokens(lookup: Any, counts: pa.Table) -> None:
    """Does what ``finalize_state`` does with counts, whose sort of Python strings is far slower.

    Uses private Keras APIs, since ``set_vocabulary`` checks each token in Python too.
    """
    special = [token for token in (lookup.mask_token, lookup.oov_token) if token is not None]
    is_special = pc.is_in(counts["key"], pa.array(special, counts["key"].type))
    limit = lookup.max_tokens - lookup._token_start_index() if lookup.max_tokens else None
    keys = ranked(counts.filter(pc.invert(is_special)), limit)["key"].to_numpy()
    tokens = tf.constant(keys, lookup.vocabulary_dtype)
    lookup.lookup_table = lookup._lookup_table_from_tokens(tokens)
