"""Reads a dataset back the way that workers get it."""

import tempfile
from pathlib import Path

import numpy as np

from tfspark.data import shard_files
from tfspark.data.schema import Split
from tfspark.data.transform import POSITION
from tfspark.dataset import distributed


def read_back(dataset, split=Split.TRAINING, epoch=0):
    """The records of a split, unpadded and in order, in the structure of ``dataset.tensors``."""
    held, schema = distributed(dataset).splits[split], distributed(dataset).schema
    sampler, transform = distributed(dataset).sampler(split, 1, None), held.transform()
    with tempfile.TemporaryDirectory() as folder:
        for _, chunk in held.sharded(sampler).collect():
            shard_files.append(Path(folder), split, chunk.indices, chunk.block)
        specs = schema.specs if transform is None else [*held.stored.specs, POSITION]
        shard = shard_files.Shard(Path(folder), split, specs, sampler, 0)
    columns, rows = shard.columns, np.concatenate([rows for _, rows in shard.epoch(0)])
    if transform is not None:
        positions = columns[-1].batch(rows)
        block = transform.apply(schema, columns[:-1], rows, positions, dataset.seed, epoch)
        columns, rows = block.columns, np.arange(len(rows))
    values = [[_plain(value) for value in column.records(rows)] for column in columns]
    return [schema.nest(record) for record in zip(*values, strict=True)]


def _plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def declared(dataset):
    return {spec.name: str(spec) for spec in distributed(dataset).schema.specs}
