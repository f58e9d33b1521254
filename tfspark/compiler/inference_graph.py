"""A model for inference, as plain data that a process without TensorFlow can hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that is fed or fetched. ``shape`` has the batch axis, and is None if unknown."""

    name: str
    dtype: str  # TensorFlow's name
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True, eq=False)
class InferenceGraph:
    """``weights`` holds the values of the graph's tables and variables, all of them resources."""

    graph_def: bytes
    inputs: Mapping[int, TensorInfo]  # numbered as ``ModelSpec.inputs``
    outputs: tuple[TensorInfo, ...]
    structure: Any  # lists, tuples and dicts of the outputs' numbers
    variables: tuple[str, ...]  # op names, which are also their keys in ``weights``
    tables: tuple[str, ...]  # op names; ``table_weights`` gives their keys in ``weights``
    weights: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Tower:
    """A part of the model that turns inputs of varying shape into tensors of a fixed shape."""

    same_shape: tuple[int, ...]  # the fields whose shapes must agree in one of its runs
    inputs: tuple[int, ...]  # numbered as ``ModelSpec.inputs``
    outputs: tuple[str, ...]
    row_bytes: int  # of the outputs


@dataclass(frozen=True)
class BatchPlan:
    """Which records share a run of the model."""

    rows: int  # in a full batch
    padded_sizes: Mapping[int, int]  # see ``data.padding``
    same_shape: tuple[int, ...] = ()  # the fields whose shapes must agree, so that none is padded
    is_alone: bool = False  # no two records share a run
    #: If these run first and their outputs are fed, the shapes need not agree in the rest.
    towers: tuple[Tower, ...] = ()

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        step = 1 if self.is_alone else self.rows
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def filled(self, batch: np.ndarray) -> np.ndarray:
        """The batch, followed by repeats of its rows if the graph refuses its size."""
        size = self.padded_sizes.get(len(batch))
        return batch if size is None else np.resize(batch, size)


def table_weights(table: str) -> tuple[str, str]:
    return f"{table}/.keys", f"{table}/.values"


def nest(structure: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return outputs[structure]
    if isinstance(structure, Mapping):
        return {key: nest(part, outputs) for key, part in structure.items()}
    parts = [nest(part, outputs) for part in structure]
    return structure._make(parts) if hasattr(structure, "_make") else type(structure)(parts)
