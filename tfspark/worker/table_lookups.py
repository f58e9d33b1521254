"""A worker's end of the two calls by which a run looks up rows in split tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.table_specs import Lookups
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.row_routing import Channel, RowRequest, RowRouter
from tfspark.graph.variable_specs import VariableSpec


class TableLookups:
    def __init__(
        self, spec: Lookups, weights: Sequence[VariableSpec], communicator: Communicator
    ) -> None:
        self._spec, used = spec, sorted(set(spec.tables))
        self._channels = [Channel(n, weights[n].shape, np.dtype(weights[n].dtype)) for n in used]
        self._router = RowRouter(communicator, self._channels)
        self._lookups = [[n for n, own in enumerate(spec.tables) if own == each] for each in used]
        self._request: RowRequest | None = None
        self._is_idle = False
        #: What the graph calls, by node.
        self.functions: dict[str, Callable[..., Any]] = {
            spec.request: self._ask,
            spec.deliver: self._deliver,
        }

    def serve_others(self, run: Callable[..., Any]) -> None:
        """Give rows to the workers that have more runs than this one, until all have called this.

        ``run`` takes the lookups' ids, and runs the two calls.
        """
        self._is_idle = True
        while (request := self._router.request(None)) is not None:
            self._request = request
            run(*(np.empty(0, dtype) for dtype in self._spec.id_types))
        self._is_idle = False

    def _ask(self, *ids: np.ndarray) -> list[np.ndarray]:
        self._ids = ids = tuple(map(np.asarray, ids))
        if not self._is_idle:
            joined = [np.concatenate([ids[n] for n in own], axis=None) for own in self._lookups]
            for flat, own, channel in zip(joined, self._lookups, self._channels, strict=True):
                if len(flat) and not 0 <= flat.min() <= flat.max() < channel.shape[0]:
                    self._refuse(own, channel.shape[0])
            self._request = self._router.request(joined)
        assert self._request is not None
        return self._request.wanted

    def _deliver(self, *owned: np.ndarray) -> list[np.ndarray]:
        assert self._request is not None
        found = {}
        for own, rows in zip(
            self._lookups, self._router.deliver(self._request, owned), strict=True
        ):
            start = 0
            for number in own:
                ids = self._ids[number]
                part = rows[start : (start := start + ids.size)]
                found[number] = part.reshape(ids.shape + rows.shape[1:])
        return [found[number] for number in range(len(found))]

    def _refuse(self, lookups: Sequence[int], rows: int) -> None:
        """Fail as TensorFlow's gather does, so that the driver names the layer and the column."""
        for number in lookups:
            ids, node = self._ids[number], self._spec.nodes[number]
            for place in np.argwhere((ids < 0) | (ids >= rows))[:1].tolist():
                text = f"indices{place} = {ids[tuple(place)]} is not in [0, {rows})"
                raise tf.errors.InvalidArgumentError(None, None, f"{text}\n[[{{{{node {node}}}}}]]")
