"""The driver's side of one launch: a job of workers, until they finish or one fails."""

import math
import queue
import time
from collections.abc import Callable

import tensorflow as tf
from pyspark import cloudpickle

from tfspark.distributed import messages
from tfspark.distributed.control_server import Event
from tfspark.distributed.rpc import CoordinatorAddress, Role
from tfspark.errors import ClusterError, DataError, TFSparkError
from tfspark.log import logger, worker_logger
from tfspark.settings import HEARTBEAT_TIMEOUT
from tfspark.spark import memory
from tfspark.spark.backend import Partitions
from tfspark.spark.jobs import SparkFailure
from tfspark.spark.resizing import Resize, ResizeWatch
from tfspark.spark.shards import Shards
from tfspark.spark.slots import SlotSearch, SlotShortage
from tfspark.spark.task_group import TaskGroup
from tfspark.worker.config import WorkerConfig
from tfspark.worker.main import LaunchConfig
from tfspark.worker.output import OutputLog

_TICK_SECONDS = 0.2
_CHECK_SECONDS = 0.5
_JOB_SECONDS = 1.0  # how long a job takes to fail once its tasks have gone
_CAUSE_SECONDS = 3.0  # how long to wait for the root cause after the first failure
_REMOVAL_SECONDS = 20.0  # how long Spark may take to learn why it has lost an executor
_CONCLUSIVE = 5  # the priority of an event that is certainly the root cause
# The messages that are still handled while the root cause is awaited.
_STILL_HANDLED = (
    messages.Failed,
    messages.ShardChanged,
    messages.Report,
    messages.Output,
    messages.Traceback,
)


class WorkerLost(ClusterError):
    """A worker or its executor went away. A relaunch may succeed."""


class StaleRecords(Exception):
    """Spark computed some records again, and they came out different."""


class _ShardGone(Exception):
    """A task found no kept shard on its host."""


class WorkerError(Exception):
    """A worker reported ``error``; ``detail`` may name the op that failed."""

    def __init__(self, error: TFSparkError, detail: str) -> None:
        self.error, self.detail = error, detail


class Coordinator:
    def __init__(
        self,
        shards: Shards,
        search: SlotSearch,
        config: WorkerConfig,
        initial_state: Callable[[bool], messages.InitialState],
        on_report: Callable[[messages.Report], messages.Resume | None],
        answer_rows: Callable[[messages.RowMessage], messages.Message | None],
        wants_stop: Callable[[], bool],
    ) -> None:
        self._shards, self._search, self._config = shards, search, config
        self._initial_state = initial_state  # given whether all workers are on one host
        self._on_report, self._wants_stop = on_report, wants_stop
        self._answer_rows, self._backend = answer_rows, search.backend
        self._settings = self._backend.settings()
        self.workers = shards.workers
        self._hello_due: dict[int, float] = {}  # infinite once the worker has sent Hello
        self._done: set[int] = set()
        self._stalls: dict[int, str | None] = {}  # each worker's current stall warning
        self._output = OutputLog()
        self._is_training = False
        self._resize: Resize | None = None

    def run(self) -> Resize | None:
        """Returns when the workers have finished, or have stopped as ``wants_stop`` asked.

        If they have stopped so that other workers can go on, the result says why.
        """
        memory.warn_if_short(self._backend, self.workers, self._config.step_spec)
        try:
            try:
                self._run()
            except _ShardGone:
                self._shards.drop_kept()
                self._hello_due.clear()
                self._run()
        except Exception:
            self._backend.require_running()  # a stopped context is the real cause
            raise
        return self._resize

    def _run(self) -> None:
        self._group = group = TaskGroup(self._backend, self.workers, self._tasks, "training")
        self._server, self._job = group.server, group.job
        self._server.answer_rows = self._answer_rows
        self._watch = ResizeWatch(self._search, group)
        try:
            self._event_loop()
        finally:
            try:
                self._watch.close()  # first, or its scouts would take the workers' slots
            finally:
                group.close()
            for rank, lines in filter(None, self._job.result):
                self._output.add(rank, lines)

    def _tasks(self, address: CoordinatorAddress) -> Partitions:
        config = cloudpickle.dumps(self._config)
        launch = LaunchConfig(address, self._settings, tf.__version__, config)
        return self._shards.tasks(launch)

    def _event_loop(self) -> None:
        next_tick, patience = time.monotonic(), self._search.patience()
        stop_sent = False
        while len(self._done) < self.workers:
            if self._wants_stop() and not stop_sent:
                if not self._is_training:
                    return
                self._server.send(0, messages.Stop())
                logger.info("stopping after this step; press Ctrl-C again to stop at once")
                stop_sent = True
            if stop_sent and any(self._stalls.values()):
                logger.warning("the step is stalled, so training stops at the last snapshot")
                return
            try:
                event = self._server.events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                pass
            else:
                if event is None or _priority(event):
                    self._require_kept_shards()
                    raise self._root_cause(event)
                self._handle(event)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _CHECK_SECONDS
                if not self._is_training:
                    self._check_start(patience)
                elif not (stop_sent or self._resize) and (resize := self._watch.poll()):
                    self._server.send(0, messages.Stop(is_resize=True))
                    self._resize = resize

    def _handle(self, event: Event) -> None:
        rank, message, timeout = event.rank, event.message, self._settings.heartbeat_timeout
        match message:
            case messages.TaskStarted(spark_host, executor):
                self._group.add(rank, spark_host, executor)
                if len(self._group.arrived) == self.workers:
                    self._search.restart()
            case messages.WorkerStarted():
                self._hello_due.setdefault(rank, time.monotonic() + timeout)
            case messages.Hello() | messages.Listening():
                if isinstance(message, messages.Hello):
                    worker_logger.debug("%s is process %d", self._name(rank), message.pid)
                    self._hello_due[rank] = math.inf
                if self._server.introduce(rank, message):
                    self._server.send(0, self._initial_state(isinstance(message, messages.Hello)))
            case messages.Output():
                self._output.add(rank, message)
            case messages.Traceback(text):
                worker_logger.debug("[worker %d] %s", rank, text)
            case messages.Stall(warning):
                self._stalls[rank] = warning
                if warning:
                    logger.warning("%s", warning)
            case messages.ShardChanged():
                raise StaleRecords
            case messages.Failed():
                raise WorkerError(message.error(), message.detail)
            case messages.Done():
                self._done.add(rank)
            case messages.Report():
                self._is_training = True
                self._shards.note_written()
                reply = self._on_report(message)
                if isinstance(message, messages.Snapshot):
                    self._server.send(0, messages.SnapshotAck())
                if reply is not None:
                    self._server.send(0, reply)

    def _check_start(self, patience: float) -> None:
        """Time the start out: Spark waits for ever for busy slots, and a process may freeze."""
        self._require_kept_shards()
        for rank, due in self._hello_due.items():
            if time.monotonic() > due:
                raise WorkerLost(f"{self._name(rank)} never called the driver")
        if self._backend.is_stopped():
            raise WorkerLost("Spark has stopped")
        if (found := len(self._group.arrived)) < self.workers:
            self._search.check(found, self._group.waited_seconds(), patience)

    def _require_kept_shards(self) -> None:
        is_looking = self._shards.are_kept and len(self._group.arrived) < self.workers
        if is_looking and (self._job.ended.is_set() or self._job.progress()[0]):
            raise _ShardGone

    def _root_cause(self, first: Event | None) -> Exception:
        """One failure causes others. Collect them for a few seconds, and return the root cause."""
        failures = [first]
        deadline = time.monotonic() + _CAUSE_SECONDS
        while _priority(failures[-1]) < _CONCLUSIVE and (left := deadline - time.monotonic()) > 0:
            try:
                event = self._server.events.get(timeout=left)
            except queue.Empty:
                break
            if event is None or _priority(event):
                failures.append(event)
            elif isinstance(event.message, _STILL_HANDLED):
                self._handle(event)
        cause = max(failures, key=_priority)
        if cause is None:
            return self._job_failure()
        if isinstance(cause.message, messages.WorkerExited | messages.PeerLost):
            return WorkerLost(cause.message.text)
        if isinstance(cause.message, messages.TimedOut):
            stall = self._stalls.get(cause.rank)
            return WorkerLost(
                f"{self._name(cause.rank)} sent no heartbeat for "
                f"{self._settings.heartbeat_timeout:g} s ({HEARTBEAT_TIMEOUT})"
                + (f"; {stall}" if stall else "")
            )
        if self._job.ended.wait(_JOB_SECONDS):
            failure = self._job_failure()
            if self._job.error is not None and not isinstance(failure, WorkerLost | DataError):
                return failure
        if cause.role is not Role.SUPERVISOR:
            return WorkerLost(f"{self._name(cause.rank)} went away")
        if cause.rank in self._group.arrived:
            _, executor = self._group.arrived[cause.rank]
            memory.require_no_kill(self._backend, [executor], _REMOVAL_SECONDS)
        return WorkerLost(f"the executor of {self._name(cause.rank)} went away")

    def _job_failure(self) -> Exception:
        if (error := self._job.error) is None:
            if len(self._group.arrived) < self.workers:  # the tasks left no slot for a courier
                return SlotShortage(len(self._group.arrived), self._settings.slot_timeout)
            return WorkerLost("the workers lost their connection to the driver")
        is_transient = isinstance(error, SparkFailure) and not error.was_cancelled
        return WorkerLost(str(error)) if is_transient else error

    def _name(self, rank: int) -> str:
        return f"worker {rank} on {self._group.arrived.get(rank, ['an unknown host'])[0]}"


def _priority(event: Event | None) -> int:
    """How likely an event is to be the root cause of a failure; 0 if it is no failure."""
    if event is None:  # the Spark job has ended
        return 4
    match event.message:
        case messages.TimedOut():
            return _CONCLUSIVE
        case messages.WorkerExited(is_root_cause=is_root_cause):
            return _CONCLUSIVE if is_root_cause else 3
        case messages.Disconnected():
            return _CONCLUSIVE if event.role is Role.SUPERVISOR else 1
        case messages.PeerLost():
            return 2
    return 0
