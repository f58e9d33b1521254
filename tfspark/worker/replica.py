"""One worker's copy of the model: a TensorFlow session over the step graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.program.callables import Run, make_callable
from tfspark.program.seeding import reseed
from tfspark.worker.assignment import Assignment, Cargo


class Replica:
    def __init__(self, assignment: Assignment, cargo: Cargo, rank: int) -> None:
        self._program = program = assignment.program
        self.training_constants = cargo.training_constants
        self.validation_constants = cargo.validation_constants
        graph_def = tf.GraphDef.FromString(cargo.graph_def)
        reseed(graph_def, assignment.seed, rank, assignment.position.steps)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        self._session = tf.Session(graph=graph, config=_config(assignment))

        feeds = dict(cargo.feeds)
        for stored in program.stored:
            if stored.name in cargo.values:
                feeds[stored.feed] = cargo.values[stored.name]
            else:
                feeds[stored.feed] = np.full(stored.shape, stored.initial, stored.dtype)
        targets = [*(s.assign for s in program.stored), *(table.fill for table in program.tables)]
        self.callable(feeds, [], targets)(*feeds.values())
        self._changing = [stored for stored in program.stored if stored.changes]
        self._read = self.callable([], [stored.read for stored in self._changing])

    def callable(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Sequence[str] = ()
    ) -> Run:
        return make_callable(self._session, feeds, fetches, targets)

    def changing_values(self) -> Mapping[str, np.ndarray]:
        """The weights and optimizer state that training changes."""
        pairs = zip(self._changing, self._read(), strict=True)
        return {stored.name: np.asarray(value) for stored, value in pairs}


def _config(assignment: Assignment) -> tf.ConfigProto:
    # With one thread, -1 runs the ops on the caller's own, which saves a hand-over for each run.
    config = tf.ConfigProto(
        intra_op_parallelism_threads=assignment.threads,
        inter_op_parallelism_threads=-1 if assignment.threads == 1 else 2,
        allow_soft_placement=True,
    )
    config.MergeFromString(assignment.session_config)
    return config
