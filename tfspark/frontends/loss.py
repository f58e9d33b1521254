"""The front end for a loss tensor: training with an optim method, or with the user's train op."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import EvalSpec, Gradients, ModelSpec, as_ops
from tfspark.dataset import TFDataset, distributed
from tfspark.frontends import tensor_args
from tfspark.frontends.graph_inputs import GraphInputs, datasets_under
from tfspark.graph.placeholders import placeholders_of
from tfspark.graph.traversal import ancestors, descendants, unfed
from tfspark.graph.variable_store import SessionStore


def dataset_of(loss: tf.Tensor) -> TFDataset:
    datasets = datasets_under([loss])
    if len(datasets) != 1:
        raise ValueError(
            f"the loss is built on {len(datasets)} datasets; build it on one dataset's .tensors "
            "(in a notebook, run the model's cell again after the dataset's)"
            if datasets
            else "the loss depends on no dataset; build it on dataset.tensors, or pass "
            "dataset= and, as inputs=, the placeholders for it to feed"
        )
    return datasets[0]


def loss_spec(
    loss: tf.Tensor,
    dataset: TFDataset,
    *,
    evaluation: EvalSpec,
    sess: tf.Session | None,
    session_config: tf.ConfigProto | None,
    inputs: Any,
    variables: Any,
    grads: Sequence[Any] | None,
    updates: Any,
    tensor_with_value: Mapping[tf.Tensor, Any] | None,
) -> ModelSpec:
    """Check these arguments of ``TFOptimizer``, and describe the model that they define."""
    graph = loss.graph
    if sess is not None and getattr(sess, "graph", None) is not graph:
        raise ValueError("sess must be a session on the graph of the loss")
    if inputs is None and dataset not in placeholders_of(graph):
        raise ValueError(
            "the loss is not built on dataset.tensors; pass its placeholders as inputs="
        )
    bound = GraphInputs(graph, dataset, inputs).bind_all(distributed(dataset).schema)
    train_feeds, eval_feeds = _feeds(tensor_with_value or {}, graph)
    roots = [loss, *evaluation.means.values(), *evaluation.outputs]
    collected = collected_updates(roots, [*bound.values(), *train_feeds])

    gradients = None if grads is None else _gradients(grads, tensor_args.listed(variables))
    # The user may have changed the gradients, as clipping does, in a way that averaging spoils.
    values = (getattr(each, "values", each) for each in (gradients or {}).values())
    changed = [each for each in values if not re.search(r"(^|/)gradients(_\d+)?/", each.name)]

    def open_store() -> SessionStore:
        if sess is None:
            return SessionStore.initialised(graph, train_feeds, session_config)
        return SessionStore(sess)

    return ModelSpec(
        inputs=bound,
        open_store=open_store,
        train_feeds=train_feeds,
        eval_feeds=eval_feeds,
        evaluation=evaluation,
        loss=loss,
        updates=as_ops(graph, [*collected, *tensor_args.listed(updates)]),
        var_list=None if variables is None else tensor_args.listed(variables),
        gradients=gradients,
        objectives=changed,
    )


def collected_updates(roots: Sequence[tf.Tensor], fed: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """The graph's UPDATE_OPS, except those of another model, as a rerun notebook cell leaves.

    Another model's ops need other inputs, or use trainable variables but none that ``roots`` use.
    """
    graph = roots[0].graph
    updates = as_ops(graph, graph.get_collection(tf.GraphKeys.UPDATE_OPS))
    needed = ancestors(updates, fed)
    trainable = {v.op for v in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)} & needed
    own = descendants(trainable & ancestors(roots, fed), needed, controlled=True)
    foreign = descendants(trainable, needed, controlled=True) - own
    foreign |= descendants(unfed(needed, fed), needed, controlled=True)
    return [op for op in updates if op not in foreign]


def _gradients(grads: Sequence[Any], variables: Sequence[tf.Variable]) -> Gradients:
    if len(grads) != len(variables):
        raise ValueError("grads needs variables=, with one variable for each gradient")
    pairs = zip(variables, grads, strict=True)
    return {variable.op.name: gradient for variable, gradient in pairs if gradient is not None}


def _feeds(
    tensor_with_value: Mapping[tf.Tensor, Any], graph: tf.Graph
) -> tuple[dict[tf.Tensor, np.ndarray], dict[tf.Tensor, np.ndarray]]:
    """The values for training, and those for validation."""
    training, validation = {}, {}
    for tensor, pair in tensor_with_value.items():
        tensor_args.graph_tensor("each key of tensor_with_value", tensor, graph)
        try:
            training[tensor], validation[tensor] = (tensor_args.feed_value(tensor, v) for v in pair)
        except (TypeError, ValueError):
            raise ValueError(
                f"tensor_with_value needs (training value, validation value) for {tensor.op.name!r}"
                f", each {tensor.dtype.name} {tensor.shape}, not {pair!r:.80}"
            ) from None
    return training, validation
