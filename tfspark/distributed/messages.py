"""Every message between the driver, the supervisors (Spark tasks) and the workers.

A launch runs in this order:

1. Each supervisor sends ``TaskStarted`` and is ``Admitted``. It writes its shard to disk, and sends
   ``WorkerStarted``.
2. Each worker sends ``Hello`` and gets the ``Topology``. On several hosts, each then sends
   ``Listening`` and gets its ``Peers``.
3. Worker 0 gets the ``InitialState``, and broadcasts it to the others. Each worker asks for its own
   ``Rows`` of the split tables.
4. Worker 0 sends a ``Report`` for whatever happens in training. After a ``Snapshot`` with a
   ``pause`` it gets a ``Resume``, which it broadcasts too. Before a ``Snapshot``, each worker sends
   its ``ChangedRows``.
5. Each worker sends ``Done``, and the driver closes every connection.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, dataclass_transform

import numpy as np

from tfspark import errors
from tfspark.compiler.step_spec import PROGRAM_TYPES, ProgramSpec
from tfspark.training_progress import EvalResult

Arrays = Mapping[str, np.ndarray]
BEFORE_VALIDATION, AFTER_STEP = "before validation", "after step"  # where the workers may pause

#: The only classes that a receiver constructs, by name.
TYPES: dict[str, type] = {kind.__name__: kind for kind in (EvalResult, *PROGRAM_TYPES)}


@dataclass_transform(frozen_default=True)
class Message:
    """Each subclass is a frozen dataclass. See ``wire`` for the types that a field may have."""

    def __init_subclass__(cls) -> None:
        TYPES[cls.__name__] = dataclass(frozen=True)(cls)


# From a supervisor or a worker to the driver.


class Heartbeat(Message):
    """The sender is alive."""


class Failed(Message):
    """An error that a relaunch would not cure. ``detail`` may name the op that failed."""

    error_type: str  # a class of ``tfspark.errors``
    text: str
    detail: str = ""

    @classmethod
    def of(cls, error: errors.TFSparkError, detail: str = "") -> Failed:
        public = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(public.__name__, str(error), detail[-10_000:])

    def error(self) -> errors.TFSparkError:
        return getattr(errors, self.error_type)(self.text)


# From a supervisor to the driver.


class TaskStarted(Message):
    spark_host: str
    executor: str  # Spark's id for it


class ShardChanged(Message):
    """Spark recomputed some records, and they differ from those that were counted."""


class WorkerStarted(Message):
    """The worker process exists, so its ``Hello`` is due."""


class Output(Message):
    """The latest lines that the worker printed."""

    total: int  # lines so far, so that a line that is sent twice is logged once
    latest: tuple[str, ...]


class Stall(Message):
    warning: str | None  # None once the transform has moved on


class WorkerExited(Message):
    text: str
    is_root_cause: bool  # whether another worker's failure cannot have caused this


# From a worker to the driver.


class Hello(Message):
    host_id: str  # see ``network.host_identity``
    pid: int


class Listening(Message):
    """Where the other hosts can call this worker, which is the first on its host."""

    rank: int
    address: str
    port: int


class PeerLost(Message):
    """A collective failed, or another worker can no longer be reached."""

    text: str


class Traceback(Message):
    """For the debug log; it precedes ``Failed`` or ``PeerLost``."""

    text: str


class Done(Message):
    """The worker has finished training."""


class RowMessage(Message):
    """The base class of the messages that the driver answers as it reads them."""


class RowsWanted(RowMessage):
    """A slice of a split variable. The answer is ``Rows``."""

    name: str
    start: int
    stop: int
    step: int


class ChangedRows(RowMessage):
    snapshot: int  # how many the launch has had before the one that these belong to
    name: str
    ids: np.ndarray
    values: np.ndarray


class RowsSent(RowMessage):
    """Follows the last ``ChangedRows`` of a snapshot. The answer is ``RowsKept``."""


# From worker 0 to the driver.


class Report(Message):
    """The base class of the messages that the trainer handles."""


class StepReport(NamedTuple):
    """One row of ``Steps``."""

    step: float  # counted from 1
    epoch: float  # counted from 1
    loss: float
    records: float
    rate: float
    logged: float  # one bit for each of ``reporting.STEP_TAGS``
    wall_time: float
    input: float  # this and the rest are seconds
    compute: float
    all_reduce: float
    update: float
    logs: Mapping[str, float] = {}  # the epoch's loss and metrics so far, if a callback wants them

    @property
    def seconds(self) -> float:
        return self.input + self.compute + self.all_reduce + self.update


class Steps(Report):
    rows: np.ndarray  # a ``StepReport`` for each step since the last such message
    logs: tuple[Mapping[str, float], ...] = ()

    def reports(self) -> list[StepReport]:
        rows = self.rows.tolist()
        pairs = zip(rows, self.logs or [{}] * len(rows), strict=True)
        return [StepReport._make([*row, logs]) for row, logs in pairs]


class Timings(Report):
    """Where the workers' time went since the last such message."""

    step: int
    seconds: np.ndarray  # by worker, and by ``history.PHASES``


class Profile(Report):
    """A serialized ``XSpace`` of TensorFlow's profiler."""

    content: bytes


class Diverged(Report):
    """The next step was not finite. ``Failed`` follows."""

    inputs: tuple[int, ...] = ()  # the numbers of those in which its batch has NaN or infinity


class Evaluated(Report):
    """An epoch has ended, validation has run, or both."""

    result: EvalResult
    training_metrics: Mapping[str, float]


class MetricSums(Report):
    """The state of Keras's metrics after an epoch's validation."""

    sums: np.ndarray | None


class Histograms(Report):
    step: int
    by_variable: Arrays  # min, max, count, sum, sum of squares, the bins' limits, their counts


class Snapshot(Report):
    """The training state after a step. The next one waits for ``SnapshotAck``."""

    counters: Mapping[str, float]  # of ``TrainingProgress``
    eval_results: tuple[EvalResult, ...]  # since the previous snapshot
    values: Arrays  # the weights and optimizer state that training changes
    save: bool  # whether a checkpoint is due
    is_best: bool  # whether early stopping may restore these weights
    # Whether the workers wait for a ``Resume``. No relaunch can start from ``BEFORE_VALIDATION``.
    pause: str | None = None
    is_last: bool = False  # at a pause: no step follows


# From the driver to a supervisor.


class Admitted(Message):
    """No other copy of the task is connected."""


# From the driver to a worker.


class Topology(Message):
    hosts: tuple[int, ...]  # the number of each worker's host, in the order of their first workers


class Peers(Message):
    listeners: tuple[Listening, ...]  # each host's first worker


class InitialState(Message):
    """The graph and its values, which are too large to go with the Spark task."""

    graph_def: bytes
    program: ProgramSpec
    values: Arrays  # of the step's variables, by name
    feeds: Arrays  # the tables' keys and values, by tensor name
    training_constants: Arrays
    validation_constants: Arrays


class Stop(Message):
    """Stop training after the current step."""

    is_resize: bool = False  # whether other workers will go on from there


class Resume(Message):
    """Ends a pause."""

    changed: Arrays  # the variables that callbacks changed
    stop: bool
    validates: bool = False  # before stopping in the middle of an epoch, as Keras's ``fit`` does
    changed_tables: tuple[str, ...] = ()  # of which each worker must ask for its rows again


class Rows(Message):
    values: np.ndarray | None  # None for optimizer state that has its initial value


class RowsKept(Message):
    """The driver has all the rows that the worker has sent."""


class SnapshotAck(Message):
    """The driver has handled the last ``Snapshot``."""


# Between a courier and the relay.


class Segment(Message):
    """The next bytes of a connection. With no content it closes one, or with a caller opens one."""

    stream: int
    content: bytes
    caller: tuple[int, int] | None = None  # the role and the rank


class Exchange(Message):
    """The driver's segments, or the relay's reply with its own."""

    number: int
    segments: tuple[Segment, ...]
    seconds: float = 0.0  # how long the relay may wait before it replies
    lingers: bool = False  # whether it waits that long even if it has segments
    is_last: bool = False


# Never sent: the driver's server reports the end of a connection with these.


class Disconnected(Message):
    """The connection was closed."""


class TimedOut(Message):
    """Nothing arrived for the heartbeat timeout."""
