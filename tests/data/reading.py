"""Reads a dataset back the way that workers get it."""

import tempfile
from pathlib import Path

import numpy as np

from tfspark.data import spool
from tfspark.data.transform import POSITION


def read_back(dataset, split=spool.TRAINING):
    """The records of a split, unpadded and in order, in the structure of ``dataset.tensors``."""
    held, layout = dataset._splits[split], dataset._layout
    plan, transform = dataset._plan(split, 1, None), held.transform()
    with tempfile.TemporaryDirectory() as folder:
        for _, piece in held.dealt(plan).collect():
            spool.append(Path(folder), split, piece.slots, piece.block)
        specs = layout.specs if transform is None else [*held.stored.specs, POSITION]
        shard = spool.Shard(Path(folder), split, specs, plan, 0)
    columns, rows = shard.columns, np.concatenate([rows for _, rows in shard.epoch(0)])
    if transform is not None:
        positions = columns[-1].batch(rows)
        outputs = transform.outputs(columns[:-1], rows, positions, dataset.seed, 0)
        columns, rows = transform.block(layout, outputs, positions).columns, np.arange(len(rows))
    values = [[_plain(value) for value in column.records(rows)] for column in columns]
    return [layout.nest(record) for record in zip(*values, strict=True)]


def _plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def declared(dataset):
    return {spec.name: str(spec) for spec in dataset._layout.specs}
