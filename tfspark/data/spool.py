"""A worker's records on local disk: appended as they arrive, then memory-mapped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from tfspark.data.blocks import Block
from tfspark.data.buckets import Plan
from tfspark.data.column import Column
from tfspark.data.spec import InputSpec

TRAINING, VALIDATION = "training", "validation"


def append(folder: Path, split: str, slots: np.ndarray, block: Block) -> None:
    planes = {"slots": slots.astype(np.int64, copy=False)}
    for index, column in enumerate(block.columns):
        planes |= {f"{index}.{name}": plane for name, plane in column.planes.items()}
    for name, plane in planes.items():
        with open(folder / f"{split}.{name}", "ab") as file:
            file.write(np.ascontiguousarray(plane).data)


class Shard:
    """One worker's part of a split. It stays readable after its files are removed."""

    def __init__(
        self, folder: Path, split: str, specs: Sequence[InputSpec], plan: Plan, rank: int
    ) -> None:
        self.plan, self._rank = plan, rank
        self._by_slot = np.argsort(_map(folder / f"{split}.slots", np.dtype(np.int64)))
        self.columns = [
            Column(
                spec,
                {
                    name: _map(folder / f"{split}.{index}.{name}", dtype)
                    for name, dtype in Column.plane_types(spec).items()
                },
            )
            for index, spec in enumerate(specs)
        ]

    def epoch(self, number: int, first_step: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """For each step, the size of the whole batch, and this worker's rows of ``columns``.

        A worker may have no rows in a step.
        """
        order = self._by_slot[self.plan.epoch_order(self._rank, number)]
        for batch_rows, span in islice(self.plan.schedule(self._rank, number), first_step, None):
            yield batch_rows, order[span]


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.exists() or not path.stat().st_size:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
