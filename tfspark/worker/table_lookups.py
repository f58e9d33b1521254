"""A worker's end of the two calls by which a run looks up rows in split tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.table_specs import Lookups
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.row_routing import RowRequest, RowRouter
from tfspark.graph.variable_specs import VariableSpec


class TableLookups:
    def __init__(
        self, spec: Lookups, stacks: Sequence[VariableSpec], communicator: Communicator
    ) -> None:
        self._spec, used = spec, sorted({each.stack for each in spec.places})
        self._router = RowRouter(communicator, {number: stacks[number] for number in used})
        self._lookups = [[n for n, at in enumerate(spec.places) if at.stack == s] for s in used]
        # For each stack, its lookups' first rows and numbers of rows.
        self._places = [np.array(spec.places, np.int64)[own, 1:].T for own in self._lookups]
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
        self._ids = tuple(map(np.asarray, ids))
        if not self._is_idle:
            rows = list(map(self._rows_of_stack, self._lookups, self._places))
            self._request = self._router.request(rows)
        assert self._request is not None
        return self._request.wanted

    def _rows_of_stack(self, lookups: list[int], places: np.ndarray) -> np.ndarray:
        parts = [self._ids[number] for number in lookups]
        ids = np.concatenate(parts, axis=None, dtype=np.int64)
        firsts, rows = places.repeat([part.size for part in parts], axis=1)
        if np.count_nonzero((ids < 0) | (ids >= rows)):
            self._refuse(lookups)
        return ids + firsts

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

    def _refuse(self, lookups: Sequence[int]) -> None:
        """Fail as TensorFlow's gather does, so that the driver names the layer and the column."""
        for number in lookups:
            ids, node = self._ids[number], self._spec.nodes[number]
            rows = self._spec.places[number].rows
            for place in np.argwhere((ids < 0) | (ids >= rows))[:1].tolist():
                text = f"indices{place} = {ids[tuple(place)]} is not in [0, {rows})"
                raise tf.errors.InvalidArgumentError(None, None, f"{text}\n[[{{{{node {node}}}}}]]")
