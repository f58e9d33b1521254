"""One worker's copy of the model: a TensorFlow session over the step graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.distributed.buckets import Bucket, is_worth_overlapping, split_into_buckets
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.messages import InitialState
from tfspark.graph import op_libraries
from tfspark.graph.devices import require_gpu
from tfspark.graph.onednn import pad_small_feature_maps, separate_bias_gradients
from tfspark.graph.random_seeds import reseed, state_for
from tfspark.graph.session import Run, make_callable, worker_config
from tfspark.graph.variable_specs import VariableSpec
from tfspark.worker.config import WorkerConfig
from tfspark.worker.overlap import OverlappedGraph
from tfspark.worker.partitioned_graph import PartitionedGraph
from tfspark.worker.sharded_update import ShardedUpdate


class Replica:
    def __init__(
        self, config: WorkerConfig, initial_state: InitialState, communicator: Communicator
    ) -> None:
        step_spec = config.step_spec
        self.training_constants = initial_state.training_constants
        self.validation_constants = initial_state.validation_constants
        graph_def = tf.GraphDef.FromString(initial_state.graph_def)
        op_libraries.load(graph_def)
        self.partitioned, rank = None, communicator.rank
        if step_spec.partition is not None and communicator.size > 1:
            self.partitioned = PartitionedGraph(graph_def, step_spec.partition, communicator)
        reseed(graph_def, config.seed, rank, config.position.steps, self.partitioned is not None)
        separate_bias_gradients(graph_def)
        self._plan_exchanges(graph_def, config, communicator)
        pad_small_feature_maps(graph_def)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        session_config = worker_config(config.threads)
        session_config.MergeFromString(config.session_config)
        self._session = tf.Session(graph=graph, config=session_config)
        if session_config.device_count.get("GPU") != 0:  # otherwise the user has chosen the CPU
            require_gpu(self._session, config.gpus)
        if self.sharded is not None:
            self.sharded.bind(self._session)

        self._assigner = lru_cache(4)(lambda feeds, assigns: self.callable(feeds, [], assigns))
        self._stored, self._rank = {stored.name: stored for stored in step_spec.stored}, rank
        if fills := [table.fill for table in step_spec.tables]:
            self.callable(initial_state.feeds, [], fills)(*initial_state.feeds.values())
        values = initial_state.values
        self.assign(
            {
                name: values[name] if name in values else np.full(s.shape, s.initial, s.dtype)
                for name, s in self._stored.items()
            }
        )
        self._changing = [stored.name for stored in step_spec.stored if stored.changes]
        self._reader = lru_cache(4)(
            lambda names: self.callable([], [self._stored[name].read for name in names])
        )

    def _plan_exchanges(
        self, graph_def: tf.GraphDef, config: WorkerConfig, communicator: Communicator
    ) -> None:
        """Choose the buckets, and edit the graph for the sharded update and for overlapping."""
        step, dtype = config.step_spec, np.dtype(config.step_spec.dtype)
        dense = [each for each in step.gradients if each.fetch_ids is None]
        # Weights are never sent rounded, so sharding would undo half of what compression saves.
        shards = communicator.size > 1 and not config.compress_gradients
        sharded = {each.weight for each in step.elementwise if shards}
        # The choice must not depend on timing, since the buckets decide how the sums are rounded.
        overlaps = config.overlaps and not communicator.is_one_host and self.partitioned is None
        self.overlapped, self.sharded, self.buckets = None, None, list[Bucket]()
        if overlaps and is_worth_overlapping(dense, dtype):
            self.overlapped = OverlappedGraph(graph_def, step)
            in_order = self.overlapped.in_backward_order(dense)
            self.buckets = split_into_buckets(in_order, sharded, dtype, communicator)
        elif sharded:
            gradients = [each for each in dense if each.variable in sharded]
            self.buckets = [Bucket.sharded(gradients, dtype, communicator)]
        if sharded:
            overlaps = self.overlapped is not None
            self.sharded = ShardedUpdate(graph_def, step, self.buckets, communicator, overlaps)
        if self.overlapped is not None:
            self.overlapped.connect(self.buckets, self.sharded.arriving if self.sharded else ())

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        pieces: list[tuple[VariableSpec, np.ndarray]] = []
        for name, given in values.items():
            spec, value = self._stored[name], np.asarray(given)
            if spec.is_seed and self.partitioned is None:
                value = state_for(self._rank, value)
            pieces += [(spec, value)] if self.sharded is None else self.sharded.pieces(spec, value)
        feeds, assigns = tuple(s.feed for s, _ in pieces), tuple(s.assign for s, _ in pieces)
        self._assigner(feeds, assigns)(*(value for _, value in pieces))
        if self.sharded is not None:
            self.sharded.note_assigned(values)

    def callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str] = ()
    ) -> Run:
        run, sharded = make_callable(self._session, feeds, fetches, targets), self.sharded
        if self.overlapped is None or sharded is None:
            return run

        def with_new_weights(*arrays: np.ndarray) -> list[np.ndarray]:
            sharded.finish()
            return run(*arrays)

        return with_new_weights

    def gradient_callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str] = ()
    ) -> Run:
        """The same for the step's first run. If that is overlapped, it hands over the buckets."""
        if (overlapped := self.overlapped) is not None:
            fetches = map(overlapped.name, fetches)
            targets = list(map(overlapped.name, [*targets, *overlapped.targets]))
        return make_callable(self._session, feeds, fetches, targets)

    def partitioned_callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str] = ()
    ) -> Run:
        """The same for the partitioned step. The result takes the batch's size before the feeds."""
        assert self.partitioned is not None
        spec = self.partitioned.spec
        fetches, targets = ([spec.names[name] for name in own] for own in (fetches, targets))
        return self.partitioned.with_layout(self.callable([*feeds, spec.layout], fetches, targets))

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """This worker's values. Of a sharded optimizer slot, that is its part."""
        return dict(zip(names, map(np.asarray, self._reader(tuple(names))()), strict=True))

    def gather_state(self) -> Mapping[str, np.ndarray]:
        """On worker 0, all the variables that training changes. All workers must call this."""
        sharded = [name for name in self._changing if self.sharded and name in self.sharded.slots]
        values = self.read(self._changing) if self._rank == 0 else {}
        if self.sharded is not None and sharded:
            parts = values or self.read(sharded)
            for name in sharded:
                whole = self.sharded.gather(self._stored[name], parts[name])
                if self._rank == 0:
                    values[name] = whole
        return values
