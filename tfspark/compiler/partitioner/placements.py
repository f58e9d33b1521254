"""How the workers' copies of a tensor relate to the tensor that one process would compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias


@dataclass(frozen=True)
class Split:
    """Each worker has its own records. Index i of ``axis`` belongs to record ``i // stride % N``.

    Flattening [N, T] gives stride T. Flattening [T, N], or concatenating batches, gives stride 1.
    """

    axis: int
    stride: int = 1


@dataclass(frozen=True)
class Partial:
    """The tensor is the workers' copies combined by ``op``, the type of a reduction."""

    op: str = "Sum"


class Kind(Enum):
    REPLICATED = auto()  # every worker has the whole tensor
    # Integers that grow with the batch size. A worker has them for its own rows, which suits the
    # shape of a split tensor. Any other use gets them for the whole batch.
    SIZE = auto()
    # Each worker has what its records selected, in an order that cannot be gathered.
    RAGGED = auto()


class Use(Enum):
    """The form in which an op takes an input. A ``Split`` means the worker's rows of the whole."""

    LOCAL = auto()  # the worker's copy
    WHOLE = auto()  # the tensor of one process
    SHARE = auto()  # a replicated tensor times the worker's share of the rows, to add to a Partial


Placement: TypeAlias = Split | Partial | Kind
REPLICATED, SIZE, RAGGED = Kind.REPLICATED, Kind.SIZE, Kind.RAGGED


@dataclass(frozen=True)
class Plan:
    """How the workers run one op."""

    uses: Sequence[Use | Split]
    outputs: Sequence[Placement]
    is_mean: bool = False  # a mean over the batch, whose local value counts by the worker's share
    draws_per_record: bool = False  # a random op that needs another stream on each worker
