"""The names by which a worker runs tables that are split by rows. Needs no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tfspark.graph.variable_specs import VariableSpec


class Place(NamedTuple):
    """Where a table lies. Tables whose updates are the same lie end to end, in one stack."""

    stack: int
    first: int  # the stack's row that is the table's first
    rows: int


@dataclass(frozen=True)
class ShardSpec:
    """A worker's rows of a table, or of one of its optimizer slots."""

    whole: VariableSpec
    place: Place
    ids: str  # the placeholder for the worker's rows of the stack to ``read`` or ``write``
    read: str
    feed: str
    write: str
    allocate: str  # makes the stack's rows, by tiling one that is fed as ``ids`` says
    is_trained: bool
    is_updated_whole: bool  # so a step may change rows that have no gradient


@dataclass(frozen=True)
class Lookups:
    """Two calls from the graph, which serve all the lookups of a run.

    ``request`` takes each lookup's ``ids``, and gives the rows of each stack that others want from
    this worker. ``deliver`` takes those rows, and gives each lookup's result.
    """

    request: str
    deliver: str
    ids: tuple[str, ...]
    id_types: tuple[str, ...]
    places: tuple[Place, ...]  # of each lookup's table
    nodes: tuple[str, ...]  # that each lookup has replaced, for an error message


@dataclass(frozen=True)
class SplitTables:
    weights: tuple[VariableSpec, ...] = ()
    stacks: tuple[VariableSpec, ...] = ()  # each has the name of its first table
    shards: tuple[ShardSpec, ...] = ()
    training: Lookups | None = None
    validation: Lookups | None = None

    @property
    def calls(self) -> list[str]:
        both = filter(None, (self.training, self.validation))
        return [name for each in both for name in (each.request, each.deliver)]

    @property
    def names(self) -> set[str]:
        return {each.whole.name for each in self.shards}


NO_SPLIT_TABLES = SplitTables()
