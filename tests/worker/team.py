"""Runs the real step loop on several workers, each a thread of this process, with no Spark."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tests.partitioner.threads import ThreadCommunicator, on_threads
from tests.worker.solo import Driver
from tfspark import EveryEpoch, MaxEpoch
from tfspark.compiler.batch_sizes import BatchSizes
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.loss_reduction import Batching
from tfspark.compiler.model_spec import EvalSpec, ModelSpec
from tfspark.compiler.step_spec import ProgramSpec, StepSpec
from tfspark.compiler.train_step import compile_train_step
from tfspark.data import shard_files
from tfspark.data.blocks import to_blocks
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import FieldSpec, Schema, Split
from tfspark.distributed.messages import InitialState
from tfspark.frontends.keras.converter import Workers
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.frontends.train_op import with_train_op
from tfspark.graph.placeholders import Placeholders
from tfspark.graph.variable_store import SessionStore
from tfspark.optim.clipping import Clipping
from tfspark.train.table_rows import TableRows
from tfspark.training_progress import TrainingProgress
from tfspark.worker.config import WorkerConfig
from tfspark.worker.loop import TrainingLoop


class Job(NamedTuple):
    schema: Schema
    records: list
    batch_size: int = 8
    workers: int = 3
    epochs: int = 2
    clipping: Clipping = Clipping()
    compresses: bool = False

    @classmethod
    def of(cls, arrays, **options):
        specs = (
            FieldSpec(f"input{number}", array.shape[1:], array.dtype.name, is_named=False)
            for number, array in enumerate(arrays)
        )
        return cls(Schema(tuple(specs)), list(zip(*arrays, strict=True)), **options)


class Plan(NamedTuple):
    """How the workers ran the step."""

    step: StepSpec
    program: ProgramSpec

    @property
    def sharded(self):
        exchanges = (stage.exchange for stage in self.program.stages if stage.exchange)
        buckets = (each for exchange in exchanges for each in exchange.buckets if each.is_sharded)
        return {gradient.variable for each in buckets for gradient in each.gradients}

    @property
    def sparse(self):
        """The variables of whose gradients each worker computes only its own rows."""
        exchange = self.program.stages[0].exchange
        return {each.variable for each in exchange.sparse + exchange.routed if not each.is_whole}

    @property
    def split(self):
        return {each.name for each in self.step.split.weights}


def train_keras(model, job, method=None):
    """Trains the model in place, and returns the ``Plan``."""
    converter = KerasFrontend(model, None).converter(job.schema, Workers(have_gpus=False))
    return train(converter.training(EvalSpec(), None, method is None), job, method)[1]


def train_graph(make_loss, job, method=None, minimize=None):
    """``make_loss`` takes the ``Placeholders``. Returns the weights, and the ``Plan``."""
    with tf.Graph().as_default() as graph:
        placeholders = Placeholders(job.schema.specs, None)
        model = ModelSpec(
            loss=(loss := make_loss(placeholders)),
            inputs=placeholders.numbered,
            open_store=lambda: SessionStore.initialised(graph, {}, None),
        )
        names = [variable.op.name for variable in tf.global_variables()]
        if minimize is not None:
            model = with_train_op(model, minimize(loss))
    weights, plan = train(model, job, method)
    return {name: weights[name] for name in names}, plan


def train(model, job, method):
    batch_sizes = BatchSizes(model, job.batch_size, job.workers, job.workers)
    batch_sizes.preflight(())
    batching = Batching(job.schema, job.batch_size, batch_sizes.full_sizes[0])
    parallel = DataParallel(
        batching,
        job.workers == 1,
        True,
        ["repeated-step"],
        batch_sizes.is_open,
        batch_sizes.takes_one_row,
    )
    step = compile_train_step(model, method, parallel)
    store = model.open_store()
    weights = store.read(model.variables)
    sampler = BatchSampler(len(job.records), job.batch_size, job.workers)
    padded_sizes = batch_sizes.for_launch(step, Split.TRAINING, sampler, True)
    graph_def, program = step.for_launch(
        job.workers, job.workers > 1 and not ThreadCommunicator.is_one_host
    )
    config = WorkerConfig(
        step_spec=(step_spec := step.spec_for(job.workers)),
        schema=job.schema,
        samplers={Split.TRAINING: sampler},
        padded_sizes={Split.TRAINING: padded_sizes},
        methods=step.methods,
        clipping=job.clipping,
        metrics={},
        position=TrainingProgress(),
        end_trigger=MaxEpoch(job.epochs),
        checkpoint_trigger=EveryEpoch(),
        saves_checkpoints=False,
        log_triggers={},
        seed=0,
        threads=1,
        session_config=b"",
        compress_gradients=job.compresses,
    )
    (block,) = to_blocks(job.schema, job.records, np.inf)
    indices = sampler.indices(np.arange(block.rows))

    held = {name: np.array(each) for name, each in (weights | step.initial_state).items()}
    tables = TableRows([each.whole for each in step_spec.split.shards], held.get)

    def work(communicator):
        rows = np.flatnonzero(sampler.owners(indices) == communicator.rank)
        with tempfile.TemporaryDirectory() as folder:
            shard_files.append(Path(folder), Split.TRAINING, indices[rows], block.take(rows))
            shards = config.open_shards(Path(folder), communicator.rank)
        # A session may keep the memory that it is fed, so each worker gets its own.
        values = {name: each.copy() for name, each in (weights | step.initial_state).items()}
        state = InitialState(graph_def, program, values, {}, {}, {})
        own = Driver(tables) if communicator.rank else driver
        TrainingLoop(config, state, shards, communicator, own).run()

    driver = Driver(tables)
    try:
        on_threads(job.workers, work)
    finally:  # as the driver does, also after an error
        for snapshot in driver.snapshots:
            held |= snapshot | tables.next_snapshot(in_place=True)
            tables.apply()
        store.write(weights := {name: held[name] for name in weights})
    return weights, Plan(step_spec, program)
