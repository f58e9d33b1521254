"""The batches that the workers' real input pipelines make of a dataset, with no model."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.partitioner.threads import on_threads
from tfspark.data import shard_files
from tfspark.data.schema import Split
from tfspark.dataset import distributed
from tfspark.worker.config import WorkerConfig
from tfspark.worker.input_pipeline import InputPipeline


def epochs_of(dataset, epochs=(0,), workers=2, split=Split.TRAINING, first_step=0):
    """For each epoch, its batches, each nested as ``dataset.tensors`` is."""
    records = distributed(dataset)
    is_shuffled = dataset.shuffle and split == Split.TRAINING
    plan = records.epoch_plan(split, workers, dataset.seed if is_shuffled else None)
    config = SimpleNamespace(
        schema=records.schema,
        samplers={split: plan.sampler},
        padded_sizes={split: {}},
        transforms=records.transforms(),
        seed=dataset.seed,
        epoch_plan=lambda _: plan,
    )
    chunks = records.splits[split].sharded(plan.sampler).collect()

    def work(communicator):
        with tempfile.TemporaryDirectory() as folder:
            for chunk in (chunk for worker, chunk in chunks if worker == communicator.rank):
                shard_files.append(Path(folder), split, chunk.indices, chunk.block)
            shard = WorkerConfig.open_shards(config, Path(folder), communicator.rank)[split]
        inputs = dict(enumerate(records.schema.names))
        pipeline = InputPipeline(config, split, shard, inputs, {}, communicator)
        return [
            [next(feeds).arrays for _, feeds in pipeline.steps([n], first_step, lambda _: False)]
            for n in epochs
        ]

    return [list(map(records.schema.nest, epoch)) for epoch in on_threads(workers, work)[0]]


def joined(batches, part=0):
    return np.concatenate([batch[part] for batch in batches])
