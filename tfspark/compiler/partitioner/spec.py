"""The collectives of a partitioned graph, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class AllReduce:
    op: str  # the type of a reduction, such as Sum
    is_always: bool = False  # needed even if the batch is not split, as over a table's rows


@dataclass(frozen=True)
class AllGather:
    """``stride`` is as in ``Split``, or None if each record has one stretch of the axis."""

    axis: int
    stride: int | None


Collective: TypeAlias = AllReduce | AllGather
