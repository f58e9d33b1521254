"""Reads and restores what ``adapt`` sets in a layer: a vocabulary, moments or bin boundaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfspark.adapt.layers import keras_kind, was_given_state
from tfspark.adapt.steps import finalize, is_tf_keras

State = Mapping[str, np.ndarray]


def can_restore(layer: Any, state: State) -> bool:
    """A layer must keep what its constructor was given, and the size of its output."""
    if was_given_state(layer) or not state:
        return False
    if "mean" in state:
        return layer.built and state["mean"].size == _array(layer.adapt_mean).size
    if "boundaries" in state:
        return len(state["boundaries"]) < layer.num_bins
    size, now = len(state["tokens"]), int(layer.lookup_table.size())
    may_resize = layer.output_mode == "int" or layer.pad_to_max_tokens or not now
    fits = layer.vocabulary_size() - now + size <= (layer.max_tokens or np.inf)
    is_weighted = layer.output_mode == "tf_idf"
    return fits and (may_resize or size == now) and is_weighted == ("idf_weights" in state)


def is_unadapted(layer: Any) -> bool:
    """Keras 3 has no flag for it, and tf-keras's ignores loading."""
    state = read_state(layer)
    if "mean" in state:
        return not (was_given_state(layer) or state["mean"].any() or (state["variance"] != 1).any())
    return not len(state.get("tokens", state.get("boundaries", ())))


def read_state(layer: Any) -> State:
    kind = keras_kind(layer)
    if kind == "Normalization":
        if layer.input_mean is not None:
            return {"mean": _array(layer.input_mean), "variance": _array(layer.input_variance)}
        if not layer.built:
            return {}
        return {"mean": _array(layer.adapt_mean), "variance": _array(layer.adapt_variance)}
    if kind == "Discretization":
        boundaries = () if layer.bin_boundaries is None else layer.bin_boundaries
        state = {"boundaries": _array(list(boundaries))}
        # tf-keras saves only the summary of an adapted layer.
        is_summarized = is_tf_keras(layer) and not was_given_state(layer)
        return state | ({"summary": _array(layer.summary)} if is_summarized else {})
    if not layer.lookup_table.size():
        return {}
    tokens, ids = (each.numpy() for each in layer.lookup_table.export())
    tokens, ids = (ids, tokens) if layer.invert else (tokens, ids)
    state = {"tokens": tokens[np.argsort(ids)]}
    if layer.output_mode == "tf_idf":
        state["idf_weights"] = _array(layer.idf_weights_const)
    return state


def restore_state(layer: Any, state: State) -> None:
    kind = keras_kind(layer)
    if kind == "Normalization":
        for variable, name in ((layer.adapt_mean, "mean"), (layer.adapt_variance, "variance")):
            variable.assign(state[name].reshape(variable.shape))
        finalize(layer)
    elif kind == "Discretization":
        layer.bin_boundaries = state["boundaries"].tolist()
        if "summary" in state:
            layer.summary.assign(state["summary"])
    else:
        masks = [layer.mask_token] * (layer.mask_token is not None and layer.output_mode == "int")
        special = np.array(masks + [layer.oov_token] * layer.num_oov_indices, state["tokens"].dtype)
        vocabulary, weights = np.concatenate([special, state["tokens"]]), state.get("idf_weights")
        layer.set_vocabulary(vocabulary, None if weights is None else weights[: len(vocabulary)])


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
