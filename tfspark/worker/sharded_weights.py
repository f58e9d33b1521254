"""Runs a ``WeightExchange``: every worker gets the weights of which each has updated a shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.step_spec import WeightExchange
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.sum_buffer import ShardLayout, gather_buffer
from tfspark.graph.session import make_callable
from tfspark.graph.variable_specs import VariableSpec


class ShardedWeights:
    """Each bucket has a flat buffer, of which the workers of one host share a single copy.

    A variable takes its memory without a copy. So unless the exchange ``ends_step``, the variables
    get copies: a later stage may still use what an earlier one has read.
    """

    def __init__(
        self,
        spec: WeightExchange,
        stored: Mapping[str, VariableSpec],
        communicator: Communicator,
        session: tf.Session,
        ends_step: bool,
    ) -> None:
        self._spec, self._communicator, self._ends_step = spec, communicator, ends_step
        self.parts = {each.name: each for each in spec.parts}
        self._flats: list[np.ndarray] = []  # the buffers, unless all workers share them
        self._own: list[np.ndarray] = []  # this worker's part of each weight
        self._whole: dict[str, np.ndarray] = {}
        self._owned: dict[str | None, slice] = {}
        for bucket in spec.buckets:
            names = [each.variable for each in bucket.gradients]
            dtype = np.dtype(stored[names[0]].dtype)
            layout = ShardLayout([stored[name].shape for name in names], dtype, communicator)
            flat, is_shared = gather_buffer(layout, communicator)
            self._flats += [] if is_shared else [flat]
            self._own += layout.parts(flat)
            self._whole |= zip(names, layout.whole(flat), strict=True)
            self._owned |= zip(names, layout.owned, strict=True)
        weights = [stored[name] for name in self._whole]
        feeds, assigns = [each.feed for each in weights], [each.assign for each in weights]
        self._assign = make_callable(session, feeds, [], assigns)
        self._unassigned: dict[int, Future[None] | None] = {}

    def pieces(
        self, spec: VariableSpec, value: np.ndarray
    ) -> Iterator[tuple[VariableSpec, np.ndarray]]:
        """The variables to assign, and their values, when a variable is given ``value``."""
        part = self.parts[spec.name]
        if spec.name in self._whole:
            yield spec, value
            if self._spec.is_awaited_in_graph:  # each step assigns the buffers again
                self._whole[spec.name][...] = value
        # A copy, since a variable that is fed a view may keep the whole array alive.
        yield part, value.reshape(-1)[self._owned[part.slot_of]].copy()

    def gather(self, slot: VariableSpec, part: np.ndarray) -> np.ndarray:
        """The whole of a slot. All workers must call this together."""
        return self._communicator.all_gather(part).reshape(slot.shape)

    def exchange(self, updated: Sequence[np.ndarray], in_background: bool) -> None:
        """Give every worker the whole new weights. ``updated`` begins with the ``fetches``."""
        communicator = self._communicator
        if not self._flats:
            communicator.barrier()  # a slower worker may still be reading the old weights
        for part, value in zip(self._own, updated, strict=False):
            part[:] = value
        if not self._flats:
            communicator.barrier()
        self._unassigned = dict.fromkeys(range(len(self._spec.buckets)))
        for number, flat in enumerate(self._flats):
            gather = partial(communicator.all_gather_rows, flat.reshape(communicator.size, -1))
            if in_background and self._spec.is_awaited_in_graph:
                self._unassigned[number] = communicator.background.start(gather)
            else:
                gather()
        if not self._spec.is_awaited_in_graph:
            self.finish()

    def receive(self, number: int) -> list[np.ndarray]:
        """A bucket's weights, once they have arrived."""
        if (started := self._unassigned.get(number)) is not None:
            self._communicator.background.wait_for(started)
            started.result()
        return [self._value(each.variable) for each in self._spec.buckets[number].gradients]

    def finish(self) -> None:
        """Assign the new weights, if that has not been done since they were exchanged."""
        if self._unassigned:
            self._communicator.background.finish()
            self._unassigned = {}
            self._assign(*map(self._value, self._whole))

    def _value(self, name: str) -> np.ndarray:
        return self._whole[name] if self._ends_step else self._whole[name].copy()
