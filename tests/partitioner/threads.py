"""Runs a partitioned graph with one thread for each worker, and no Spark or MPI."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.partition import Results, partition
from tfspark.compiler.passes.schedule import schedule_collectives
from tfspark.compiler.program import Program
from tfspark.distributed.collectives import Collectives
from tfspark.distributed.communicator import Communicator
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.random_seeds import reseed
from tfspark.graph.session import make_callable
from tfspark.graph.symbolic.tf_shapes import array_spec
from tfspark.graph.symbolic.values import Spec
from tfspark.worker.graph_calls import GraphCalls

# Unoptimised sessions start several times faster, and these run only once or twice.
CONFIG = tf.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True


class ThreadCommunicator(Communicator):
    is_one_host = False  # so the workers share no buffer

    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def _exchange(self, array):
        self.background.finish()
        self._board[self.rank] = array.copy()
        self._barrier.wait(60)
        everyone = list(self._board)
        self._barrier.wait(60)
        return everyone

    def barrier(self):
        self.background.finish()
        self._barrier.wait(60)

    def all_reduce(self, buffer):
        buffer[...] = sum(self._exchange(buffer))

    def all_gather(self, array, lengths=None):
        return np.concatenate(self._exchange(array))


def on_threads(workers, work):
    board, barrier = [None] * workers, threading.Barrier(workers)

    def run(rank):
        try:
            return work(ThreadCommunicator(rank, board, barrier))
        except threading.BrokenBarrierError:
            return None
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(run, rank) for rank in range(workers)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "BrokenBarrier" in str(error))
    return [future.result() for future in futures]


class Trial:
    """The loss that ``build`` makes of these arrays' placeholders, and its gradients.

    A gradient that has rows stays rows. The graph's ``UPDATE_OPS`` are compared too.
    """

    def __init__(self, build, arrays, constants=lambda: {}, open_axes=(), **options):
        with tf.Graph().as_default() as self.graph:
            shapes = [[None, *array.shape[1:]] for array in arrays]
            for axis in open_axes:  # of the first input
                shapes[0][axis] = None
            types = [tf.string if a.dtype == object else a.dtype for a in arrays]
            self.inputs = list(map(tf.placeholder, types, shapes))
            self.constants = constants()
            loss = build(*self.inputs, *self.constants)
            weights = tf.trainable_variables()
            pairs = zip(tf.gradients(loss, weights), weights, strict=True)
            gradients = [(each, w.shape) for each, w in pairs if each is not None]
            sliced = [(each, s) for each, s in gradients if isinstance(each, tf.IndexedSlices)]
            dense = [each for each, _ in gradients if isinstance(each, tf.Tensor)]
            self.summed = [tf.identity(each).name for each in (loss, *dense)]
            self.rows = [
                (tf.identity(g.values).name, tf.identity(g.indices).name) for g, _ in sliced
            ]
            self.tables = [shape for _, shape in sliced]
            updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
            with tf.control_dependencies(updates):
                state = [v for v in tf.global_variables() if updates and not v.trainable]
                self.state = [tf.identity(each.read_value()).name for each in state]
            self.initializer = tf.group(tf.global_variables_initializer(), tf.tables_initializer())
        self.fetches = [*self.summed, *self.state, *(name for pair in self.rows for name in pair)]
        self.arrays, self.graph_def = arrays, self.graph.as_graph_def(add_shapes=True)
        self.partition = partition(
            self.graph_def,
            {t.op.name: Spec(t.dtype.name, tuple(t.shape.as_list())) for t in self.inputs},
            {t.op.name: array_spec(value, t.dtype.name) for t, value in self.constants.items()},
            Results(self.state, self.summed[:1], self.summed[1:], self.rows),
            len(arrays[0]),
            **options,
        )

    @property
    def awaited(self):
        """The collectives that the gradients wait for."""
        gradients = [*self.summed[1:], *(name for pair in self.rows for name in pair)]
        needed = NodeIndex(self.graph_def).ancestors(gradients)
        return [kind for name, kind in self.partition.marks.items() if name in needed]

    def _terms(self, fetched, workers=1):
        """The loss, the dense gradients, the state and the tables' gradients, each as a term."""
        found = dict(zip(self.fetches, fetched, strict=True))
        whole = {*self.state, *self.partition.whole}
        found = {n: value / workers if n in whole else value for n, value in found.items()}
        terms = [found[name] for name in (*self.summed, *self.state)]
        for (values, ids), shape in zip(self.rows, self.tables, strict=True):
            terms.append(np.zeros(shape))
            np.add.at(terms[-1], found[ids], found[values])
        return terms

    @property
    def gathered(self):
        return [each.shape for each in self.partition.collectives if each.kind == "all-gather"]

    def in_one_process(self, rows):
        """``rows`` is a number or a slice."""
        rows = rows if isinstance(rows, slice) else slice(rows)
        with tf.Session(graph=self.graph, config=CONFIG) as session:
            session.run(self.initializer)
            feed = {t: array[rows] for t, array in zip(self.inputs, self.arrays, strict=True)}
            return self._terms(session.run(self.fetches, feed | self.constants))

    def by_worker(self, rows, workers):
        found, names = self.partition, [t.name for t in (*self.inputs, *self.constants)]
        constants = [np.array(value, t.dtype.name) for t, value in self.constants.items()]
        is_split = rows // workers >= found.min_rows
        graph = NodeIndex(tf.GraphDef.FromString(self.graph_def.SerializeToString()))
        program = Program(graph, [], {}, [], "", "", [], layout=found.layout, marks=found.marks)
        program = schedule_collectives(program) if is_split else program

        def work(communicator):
            graph_def = tf.GraphDef.FromString(graph.graph_def.SerializeToString())
            reseed(graph_def, 0, 0)
            calls, collectives = GraphCalls(graph_def, program.calls), Collectives(communicator)
            for name, call in program.calls.items():
                calls.functions[name] = lambda layout, *arrays, call=call: collectives.run(
                    call.collectives, int(layout[2]), arrays
                )
            with tf.Graph().as_default() as imported:
                tf.import_graph_def(graph_def, name="")
            place = (communicator.rank, workers) if is_split else (0, 1)
            own = [array[place[0] : rows : place[1]].copy() for array in self.arrays]
            layout = np.array([*place, len(own[0]), rows], np.int32)
            with tf.Session(graph=imported, config=CONFIG) as session:
                session.run(self.initializer.name)
                run = make_callable(session, [*names, found.layout], self.fetches)
                terms = self._terms(run(*own, *constants, layout), workers if is_split else 1)
                return terms if is_split else [value / workers for value in terms]

        return on_threads(workers, work)

    def totals(self, rows, workers):
        return [sum(parts) for parts in zip(*self.by_worker(rows, workers), strict=True)]

    def check(self, *cases, tolerance=2e-4):
        """Compare with one process, for each pair of batch size and worker count."""
        for rows, workers in cases or [(len(self.arrays[0]), 3)]:
            assert_close(self.totals(rows, workers), self.in_one_process(rows), tolerance)
        return self


def assert_close(totals, answers, tolerance=2e-4):
    for found, expected in zip(totals, answers, strict=True):
        assert np.isfinite(expected).all()
        scale = max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


@contextlib.contextmanager
def control_flow(version):
    (tf.disable_control_flow_v2 if version == 1 else tf.enable_control_flow_v2)()
    try:
        yield
    finally:
        tf.enable_control_flow_v2()


def seeded(build):
    """Gives the variables that ``build`` gets by name the same start in every session."""

    def start(shape, **_):
        return np.random.default_rng(0).normal(size=shape).astype(np.float32) / 2

    def with_seed(*inputs):
        with tf.variable_scope("net", initializer=start):
            return build(*inputs)

    return with_seed
