"""How the workers' copies of a tensor relate to the tensor that one process would compute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias


@dataclass(frozen=True)
class Split:
    """Each worker has its own records. Index i of ``axis`` belongs to record ``i // stride % N``.

    Flattening [N, T] gives stride T. Flattening [T, N], or concatenating batches, gives stride 1.
    A selection, such as a ragged tensor's values, has a stride that only stands in for the number
    of elements in a record. It cannot be gathered, and neither can an axis that has ``parts``.
    """

    axis: int
    stride: int = 1
    parts: Hashable = None  # what the axis was concatenated from, if their strides differ


@dataclass(frozen=True)
class Partial:
    """The tensor is the workers' copies combined by ``op``, the type of a reduction."""

    op: str = "Sum"


@dataclass(frozen=True)
class Positions:
    """Integers, laid out as ``split``, that index a worker's part of a tensor split as ``target``.

    With a ``column``, only that one of the last axis does, as in a sparse tensor's indices.
    """

    split: Split
    target: Split
    column: int | None = None


@dataclass(frozen=True)
class SumsById:
    """A row for each distinct id of the worker's. Other workers have further terms for that id."""

    split: Split


class Kind(Enum):
    REPLICATED = auto()  # every worker has the whole tensor
    # Integers that grow with the batch size. A worker has them for its own rows, which suits the
    # shape of a split tensor. Any other use gets them for the whole batch.
    SIZE = auto()
    # Integers such as a ragged tensor's row splits, which only TensorFlow's ragged ops may read.
    OFFSETS = auto()
    # It comes from the statistics of the worker's own rows. Other uses get the average by rows.
    OWN = auto()


class Use(Enum):
    """The form in which an op takes an input. A ``Split`` means the worker's rows of the whole."""

    LOCAL = auto()  # the worker's copy
    WHOLE = auto()  # the tensor of one process
    SHARE = auto()  # a replicated tensor times the worker's share of the rows, to add to a Partial


Placement: TypeAlias = Split | Partial | Positions | SumsById | Kind
REPLICATED, SIZE, OFFSETS, OWN = Kind.REPLICATED, Kind.SIZE, Kind.OFFSETS, Kind.OWN


@dataclass(frozen=True)
class Plan:
    """How the workers run one op."""

    uses: Sequence[Use | Split]
    outputs: Sequence[Placement]
    is_mean: bool = False  # a mean over the batch, whose local value counts by the worker's share
    draws_per_record: bool = False  # a random op of which a worker needs only its own rows
    scales: bool = False  # a sum that is the same for each record, so it grows with the rows


def split_of(placement: Placement) -> Split | None:
    """How the tensor's elements are laid out, whatever they mean."""
    if isinstance(placement, Positions | SumsById):
        return placement.split
    return placement if isinstance(placement, Split) else None


def keeps_split(plan: Plan, inputs: Sequence[Placement]) -> bool:
    """Whether the plan needs no other worker's rows."""
    pairs = zip(plan.uses, inputs, strict=True)
    return all(use in (Use.LOCAL, own) for use, own in pairs if split_of(own) or own is OFFSETS)
