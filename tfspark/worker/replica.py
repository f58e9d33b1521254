"""One worker's copy of the model: a TensorFlow session over the step graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.step_spec import WeightExchange
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import InitialState
from tfspark.graph import op_libraries
from tfspark.graph.devices import require_gpu
from tfspark.graph.random_seeds import reseed, state_for
from tfspark.graph.session import Run, make_callable, worker_config
from tfspark.graph.variable_specs import VariableSpec
from tfspark.worker.config import WorkerConfig
from tfspark.worker.graph_calls import GraphCalls
from tfspark.worker.sharded_weights import ShardedWeights
from tfspark.worker.table_shards import TableShards


class Replica:
    def __init__(
        self,
        config: WorkerConfig,
        initial_state: InitialState,
        communicator: Communicator,
        driver: DriverClient,
    ) -> None:
        step_spec, self.program = config.step_spec, initial_state.program
        self.training_constants = initial_state.training_constants
        self.validation_constants = initial_state.validation_constants
        graph_def, rank = tf.GraphDef.FromString(initial_state.graph_def), communicator.rank
        op_libraries.load(graph_def)
        self.calls = GraphCalls(graph_def, [*self.program.calls, *step_spec.split.calls])
        reseed(graph_def, config.seed, config.position.steps, rank if self.program.parts else 0)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        session_config = worker_config(config.threads)
        session_config.MergeFromString(config.session_config)
        self._session = tf.Session(graph=graph, config=session_config)
        if session_config.device_count.get("GPU") != 0:  # otherwise the user has chosen the CPU
            require_gpu(self._session, config.gpus)

        self._assigner = lru_cache(4)(lambda feeds, assigns: self.callable(feeds, [], assigns))
        self._stored, self._rank = {stored.name: stored for stored in step_spec.stored}, rank
        #: By the number of the stage that updates them.
        self.sharded = {
            number: ShardedWeights(
                stage.exchange,
                self._stored,
                communicator,
                self._session,
                ends_step=stage is self.program.stages[-1],
            )
            for number, stage in enumerate(self.program.stages)
            if isinstance(stage.exchange, WeightExchange)
        }
        self._holders = {name: each for each in self.sharded.values() for name in each.parts}
        fills = [table.fill for table in step_spec.tables]
        self.callable(initial_state.feeds, [], fills)(*initial_state.feeds.values())
        values = initial_state.values
        self.assign(
            {
                name: values[name] if name in values else np.full(s.shape, s.initial, s.dtype)
                for name, s in self._stored.items()
            }
        )
        self.tables = TableShards(step_spec.split, self.callable, communicator, driver)
        self._changing = [stored.name for stored in step_spec.stored if stored.changes]
        self._reader = lru_cache(4)(lambda reads: self.callable([], reads))

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        pieces: list[tuple[VariableSpec, np.ndarray]] = []
        self._finish_exchanges()
        for name, given in values.items():
            spec, value = self._stored[name], np.asarray(given)
            if spec.is_seed and self.program.parts is not None:
                value = state_for(self._rank, value)
            holder = self._holders.get(name)
            pieces += [(spec, value)] if holder is None else holder.pieces(spec, value)
        feeds, assigns = tuple(s.feed for s, _ in pieces), tuple(s.assign for s, _ in pieces)
        self._assigner(feeds, assigns)(*(value for _, value in pieces))

    def callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str] = ()
    ) -> Run:
        """A run outside the step. It first waits for any weights that are still on their way."""
        run = self.calls.guarded(make_callable(self._session, feeds, fetches, targets))

        def with_new_weights(*arrays: np.ndarray) -> list[np.ndarray]:
            self._finish_exchanges()
            return run(*arrays)

        return with_new_weights if self.sharded else run

    def stage_callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str]
    ) -> Run:
        """A stage of the step, which waits for weights where it uses them."""
        return self.calls.guarded(make_callable(self._session, feeds, fetches, targets))

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """This worker's values. Of a sharded optimizer slot, that is its part."""
        specs = (self._holders[n].parts[n] if self._is_slot(n) else self._stored[n] for n in names)
        values = self._reader(tuple(spec.read for spec in specs))()
        return dict(zip(names, map(np.asarray, values), strict=True))

    def gather_state(self) -> Mapping[str, np.ndarray]:
        """On worker 0, all the variables that training changes. All workers must call this.

        The rows of split tables go straight to the driver.
        """
        self.tables.send_changes()
        slots = list(filter(self._is_slot, self._changing))
        values = self.read(self._changing if self._rank == 0 else slots)
        for name in slots:
            whole = self._holders[name].gather(self._stored[name], values.pop(name))
            if self._rank == 0:
                values[name] = whole
        return values

    def _is_slot(self, name: str) -> bool:
        return name in self._holders and self._holders[name].parts[name].slot_of != name

    def _finish_exchanges(self) -> None:
        for each in self.sharded.values():
            each.finish()
