"""Runs the real step loop in this process, as the only worker, with no Spark."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark import MaxIteration, SeveralIteration
from tfspark.compiler.constraints import with_constraints
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.loss_reduction import Batching
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.train_step import compile_train_step
from tfspark.data import shard_files
from tfspark.data.blocks import to_blocks
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Split
from tfspark.distributed.communicator import Communicator
from tfspark.distributed.messages import InitialState, RowMessage, Snapshot
from tfspark.frontends.loss import collected_updates
from tfspark.graph.variable_store import SessionStore
from tfspark.optim.clipping import Clipping
from tfspark.spark.sources.schema_parsing import flat_schema
from tfspark.training_progress import TrainingProgress
from tfspark.worker.config import WorkerConfig
from tfspark.worker.loop import TrainingLoop


class Driver:
    wants_stop = False

    def __init__(self, tables=None):
        self.snapshots, self._tables, self._answers = [], tables, []

    def receive(self, expected):
        return self._answers.pop(0)

    def send(self, message):
        if isinstance(message, RowMessage):
            self._answers += filter(None, [self._tables.answer(message)])
        if isinstance(message, Snapshot):
            self.snapshots.append({name: value.copy() for name, value in message.values.items()})


def train_alone(make_loss, arrays, method, steps):
    """The variables that change, after each of ``steps`` steps on all of ``arrays``."""
    with tf.Graph().as_default() as graph:
        inputs = [tf.placeholder(array.dtype, [None, *array.shape[1:]]) for array in arrays]
        loss = make_loss(*inputs)
        model = ModelSpec(
            loss=loss,
            inputs=dict(enumerate(inputs)),
            updates=collected_updates([loss], inputs),
            open_store=lambda: SessionStore.initialised(graph, {}, None),
        )
    size = len(graph.get_operations())
    model = with_constraints(model)
    schema = flat_schema(None, [a.shape[1:] for a in arrays], [a.dtype for a in arrays])
    batching = Batching(schema, len(arrays[0]), len(arrays[0]))
    train_step = compile_train_step(model, method, DataParallel(batching, is_single=True))
    variable_store = model.open_store()
    with variable_store.session:
        weights = variable_store.read(model.variables)
    assert len(graph.get_operations()) == size, "the user's graph has grown"

    sampler = BatchSampler(len(arrays[0]), len(arrays[0]), 1)
    config = WorkerConfig(
        step_spec=train_step.step_spec,
        schema=schema,
        samplers={Split.TRAINING: sampler},
        padded_sizes={Split.TRAINING: {}},
        methods=train_step.methods,
        clipping=Clipping(),
        metrics={},
        position=TrainingProgress(),
        end_trigger=MaxIteration(steps),
        checkpoint_trigger=SeveralIteration(1),
        saves_checkpoints=True,
        log_triggers={},
        seed=0,
        threads=1,
        session_config=b"",
    )
    with tempfile.TemporaryDirectory() as folder:
        (block,) = to_blocks(schema, zip(*arrays, strict=True))
        shard_files.append(Path(folder), Split.TRAINING, np.arange(block.rows), block)
        shard = shard_files.Shard(Path(folder), Split.TRAINING, schema.specs, sampler, 0)
    initial_state = InitialState(
        *train_step.for_launch(1, False), {**weights, **train_step.initial_state}, {}, {}, {}
    )
    driver = Driver()
    TrainingLoop(config, initial_state, {Split.TRAINING: shard}, Communicator(), driver).run()
    return [
        {name: values[name] for name in weights if name in values} for values in driver.snapshots
    ]
