"""Builds a graph from traces of a Keras model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tfspark.frontends.captures import CaptureStore, Owner
from tfspark.frontends.keras import optimizers
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.patching import with_attributes
from tfspark.frontends.keras.variable_names import variable_names
from tfspark.graph.per_record import per_record

_PER_RECORD_LAYERS = {
    *("CategoryEncoding", "Discretization", "HashedCrossing", "Hashing"),
    *("IntegerLookup", "StringLookup", "TextVectorization"),
}


class KerasGraphBuilder(CaptureStore):
    def __init__(self, adapter: KerasAdapter) -> None:
        super().__init__(adapter)
        self.adapter = adapter

    def owner(self) -> Owner:
        adapter = self.adapter
        others = [each for _, each in adapter.other_optimizers()]
        return Owner(
            names=variable_names(adapter, self.idle),
            variables=[
                *adapter.optimizer_variables(),
                *(v for each in others for v in optimizers.state_of(each)),
            ],
            trained=adapter.model.trainable_weights,
            holders=adapter.layers(),
            optimizers=[each for each in (adapter.optimizer, *others) if each is not None],
        )


@contextlib.contextmanager
def patched_layers(adapter: KerasAdapter, has_gpus: bool) -> Iterator[None]:
    """Mark the calls of Keras's own text and category layers as keeping records apart.

    Unless the trace ``has_gpus``, also stop Keras 3 from tracing cuDNN's GPU-only ops, as it does
    if this process has a GPU.
    """

    def marked(call: Any) -> Any:
        return lambda inputs, *others, **options: (
            call(inputs, *others, **options)
            if others or any(each is not None for each in options.values())
            else per_record(call, inputs)
        )

    with contextlib.ExitStack() as stack:
        for layer in adapter.layers():
            if type(layer).__name__ in _PER_RECORD_LAYERS and not adapter.is_custom(type(layer)):
                stack.enter_context(with_attributes(layer, {"call": marked(layer.call)}))
            if not has_gpus and getattr(layer, "use_cudnn", False):
                stack.enter_context(with_attributes(layer, {"use_cudnn": False}))
        yield
