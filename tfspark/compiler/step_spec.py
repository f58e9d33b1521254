"""The names of the tensors and ops by which a worker runs a step. Needs no TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tfspark.compiler.partitioner.spec import AllGather, AllReduce, Collective
from tfspark.compiler.table_specs import NO_SPLIT_TABLES, SplitTables
from tfspark.graph.variable_specs import TableSpec, VariableSpec
from tfspark.metrics.specs import ValidationSpec

#: A placeholder for how often each record is in the batch, if the program has that.
COPIES = "tfspark_copies_of_a_record:0"


@dataclass(frozen=True)
class GradientSpec:
    """One variable's gradient: ``fetch`` gives a worker's, and ``feed`` takes the whole batch's.

    A sparse gradient also has ``fetch_ids`` and ``feed_ids``, for the indices of its rows.
    """

    variable: str
    shape: tuple[int, ...]
    fetch: str
    feed: str
    fetch_ids: str | None = None
    feed_ids: str | None = None
    sums_duplicates: bool = False  # so a worker may add up its rows of one id before sending them
    is_whole: bool = False  # ``fetch`` is the whole batch's already
    is_half: bool = False  # it is float16 on both sides of the exchange
    stack: int | None = None  # of split tables, whose rows go only to their owners
    has_squares: bool = False  # on axis 1, each id has the sum of its rows and of their squares

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Dense gradients that are summed as one buffer."""

    gradients: tuple[GradientSpec, ...]
    is_sharded: bool = False  # each worker gets only the sums of its shard
    is_sent_early: bool = False  # by a ``SendBucket``, while the graph goes on


@dataclass(frozen=True)
class Rider:
    """A collective that nothing waits for, so that it can travel with the gradients."""

    fetch: str
    feed: str
    collective: Collective


@dataclass(frozen=True)
class GradientExchange:
    """Sums, checks and clips the gradients that one call of an optimizer applies."""

    gradients: tuple[GradientSpec, ...]
    loss: str | None = None  # a worker's term of the step's loss
    loss_scale: str | None = None  # by which the optimizer is going to divide the gradients
    may_overflow: bool = False  # the optimizer skips gradients that are not finite
    riders: tuple[Rider, ...] = ()
    buckets: tuple[Bucket, ...] = ()

    @property
    def sparse(self) -> list[GradientSpec]:
        return [each for each in self.gradients if each.fetch_ids and each.stack is None]

    @property
    def routed(self) -> list[GradientSpec]:
        return [each for each in self.gradients if each.stack is not None]

    @property
    def fetches(self) -> list[str]:
        """The dense gradients, each sparse one's ids and rows, the riders, the loss, the scale."""
        dense = (g.fetch for each in self.buckets if not each.is_sent_early for g in each.gradients)
        sparse = (
            name for each in self.sparse + self.routed for name in (each.fetch_ids, each.fetch)
        )
        riders = (each.fetch for each in self.riders)
        return list(filter(None, (*dense, *sparse, *riders, self.loss, self.loss_scale)))

    @property
    def feeds(self) -> list[str]:
        totals = (name for each in self.gradients for name in (each.feed, each.feed_ids) if name)
        return [*totals, *(each.feed for each in self.riders)]


@dataclass(frozen=True)
class WeightExchange:
    """Gives every worker the new weights, of which each has updated a shard."""

    buckets: tuple[Bucket, ...]  # in the order in which a forward pass needs them
    # The variables that hold a worker's parts of the weights and of the optimizer's state. Each
    # has the name of the whole variable, and is a ``slot_of`` the weight.
    parts: tuple[VariableSpec, ...]
    fetches: tuple[str, ...]  # the updated parts of the buckets' weights
    is_awaited_in_graph: bool = False  # by a ``ReceiveWeights`` before their first use


@dataclass(frozen=True)
class RunCollectives:
    """A call from the graph. It takes the layout, and then one tensor for each collective."""

    collectives: tuple[Collective, ...]


@dataclass(frozen=True)
class SendBucket:
    """A call from the graph, which starts the sum of a bucket."""

    stage: int
    bucket: int


@dataclass(frozen=True)
class ReceiveWeights:
    """A call from the graph, which waits for a bucket of the weights that a stage updates."""

    stage: int
    bucket: int


@dataclass(frozen=True)
class Stage:
    """One session call, and what the workers then exchange."""

    feeds: tuple[str, ...]
    targets: tuple[str, ...]
    exchange: GradientExchange | WeightExchange | None


@dataclass(frozen=True)
class PartsSpec:
    """For a graph that has its number of rows built in, and so takes a batch in several runs."""

    weight: str | None  # what the loss is divided by in a run, unless that is the rows
    divisors: Mapping[str, str]  # for ``GlobalCounts``
    summed: tuple[str, ...]  # the variables whose changes are added up, and not averaged


@dataclass(frozen=True)
class ProgramSpec:
    """The step as one launch runs it."""

    stages: tuple[Stage, ...]
    calls: Mapping[str, RunCollectives | SendBucket | ReceiveWeights]  # by PyFunc node
    written_early: tuple[str, ...]  # the variables that the first stage changes
    layout: str | None  # the partitioner's placeholder
    parts: PartsSpec | None


@dataclass(frozen=True)
class StepSpec:
    """What holds for the step on any number of workers, but for ``split``."""

    dtype: str  # of the gradients that are exchanged
    inputs: Mapping[int, str]  # placeholders, by ``Part.number``
    trained: tuple[tuple[str, ...], ...]  # the names of the variables of each optim method
    coefficients: str  # one step's numbers for each of those variables in turn, as one vector
    # A vector: the rate of the graph's own optimizer or NaN, then the metrics of the epoch so far.
    figures: str
    log_names: tuple[str, ...]
    reset: str  # of those metrics, before each epoch
    weights: tuple[str, ...]  # the variables that are trained
    stored: tuple[VariableSpec, ...]
    tables: tuple[TableSpec, ...]
    validation: ValidationSpec | None
    updated_whole: tuple[str, ...] = ()  # large tables that move whole, although a batch uses rows
    min_rows: int = 1  # a batch is split only if every worker gets so many rows
    gathers_rows: bool = False  # so all workers must pad their records alike
    split: SplitTables = NO_SPLIT_TABLES  # their variables are not among those above


#: The classes that a ``ProgramSpec`` is made of, for sending it.
PROGRAM_TYPES = (
    *(ProgramSpec, PartsSpec, Stage, GradientExchange, WeightExchange, Bucket, GradientSpec, Rider),
    *(RunCollectives, SendBucket, ReceiveWeights, AllReduce, AllGather, VariableSpec),
)
