"""Tells whether a Keras model has changed in a way that makes an earlier trace of it stale."""

from __future__ import annotations

from collections.abc import Sequence

from tfspark.frontends.captures import plain
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.frontends.keras.update_steps import members
from tfspark.graph.graph_defs import fingerprint
from tfspark.graph.tracing import Trace


class Signature:
    """Everything that a training step depends on, apart from the values of its variables.

    A layer may read any Python value, so only tracing shows every change. For Keras's own step,
    ``forward`` has no gradients and no update, which take most of the time of a whole trace.
    """

    def __init__(self, adapter: KerasAdapter, forward: Sequence[Trace]) -> None:
        optimizer = adapter.optimizer
        # Each adapter of a graph-mode model makes its own loss trackers, which are no change.
        metrics = [] if adapter.is_eager else adapter.metrics()
        remade = {id(variable.handle) for metric in metrics for variable in metric.variables}
        captured = [t for each in forward for t, _ in each.graph.captures if id(t) not in remade]
        weights = adapter.model.trainable_weights
        trained = [part for each in weights for part in (plain(each), each.constraint)]
        # These are kept so that their ``id`` is not reused.
        self._objects = [optimizer, *captured, *trained]
        settings = [
            {name: own for name, own in vars(each).items() if isinstance(own, int | float | str)}
            for each in members(optimizer)
            if each is not None
        ]
        graphs = [fingerprint(each.graph.as_graph_def()) for each in forward]
        names = [metric.name for metric in adapter.leaf_metrics()]
        self._key = graphs, settings, names, list(map(id, self._objects))

    def matches(self, other: Signature) -> bool:
        return self._key == other._key
