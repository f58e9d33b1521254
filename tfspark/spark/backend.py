"""What tfspark asks of Spark, which a classic session and Spark Connect each answer."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from pyspark.sql import DataFrame

from tfspark.data import limits
from tfspark.errors import ClusterError
from tfspark.settings import Settings, spark_bytes


class Partitions(Protocol):
    """The calls that tfspark makes on an RDD. Spark Connect has ``FramePartitions`` instead."""

    def mapPartitions(self, f: Callable[[Any], Iterable[Any]], /) -> Partitions: ...

    def mapPartitionsWithIndex(self, f: Callable[[int, Any], Iterable[Any]], /) -> Partitions: ...

    def partitionBy(self, count: int, choose: Callable[[Any], int], /) -> Partitions: ...

    def collect(self) -> list[Any]: ...


class Cache(ABC):
    """Partitions that Spark computes once. A few of their items are summaries of the others."""

    owner: Any  # the SparkContext or the Connect session

    @abstractmethod
    def items(self, most_partitions: int | None = None) -> Partitions:
        """All the items. With ``most_partitions``, whole partitions are joined in any order."""

    @abstractmethod
    def collect(self) -> list[Any]:
        """Computes the partitions, and returns the summaries. No other item leaves the JVM."""

    @abstractmethod
    def unpersist(self) -> None: ...


class Shared(Protocol):
    """A value that tasks can read, and that is not sent again with each of them."""

    @property
    def value(self) -> Any: ...


class TaskCounts(NamedTuple):
    running: int = 0
    ended: int = 0
    total: int = 0  # as far as Spark knows yet


class Backend(ABC):
    """One SparkContext or one Connect session. ``backends`` finds the right one."""

    #: What it stands for, in messages.
    kind: str
    #: How many free task slots were found at the last count.
    counted_slots: int | None = None
    #: Whether the executors can connect to this process; None until that has been tried.
    is_reachable: bool | None = None
    #: Whether a job may run before it is needed, which takes a prompt count of its running tasks.
    reads_ahead = False

    @abstractmethod
    def conf(self) -> dict[str, str]:
        """Spark's settings, as they are now."""

    def settings(self) -> Settings:
        return Settings.of(self.conf().items())

    @property
    @abstractmethod
    def master(self) -> str: ...

    @property
    def is_local(self) -> bool:
        """Whether tasks run inside the driver's JVM."""
        return re.fullmatch(r"local(\[.*\])?", self.master) is not None

    def task_attempts(self) -> int:
        """How often Spark tries a task before it aborts the job."""
        if self.is_local:
            match = re.search(r",\s*(\d+)", self.master)
            return int(match[1]) if match else 1
        return int(self.conf().get("spark.task.maxFailures", "4"))

    def record_limit(self) -> int:
        """The bytes of the largest record that the executors' JVMs can cache and shuffle."""
        heap = self.conf().get(f"spark.{'driver' if self.is_local else 'executor'}.memory", "1g")
        return limits.record_limit(spark_bytes(heap))

    @property
    @abstractmethod
    def python(self) -> str:
        """The executors' Python, for messages."""

    @abstractmethod
    def is_stopped(self) -> bool: ...

    def require_running(self) -> None:
        if self.is_stopped():
            raise self._stopped_error() from None

    @abstractmethod
    def prepare(self) -> None:
        """Make sure that the executors can import tfspark."""

    @abstractmethod
    def parallelism(self) -> int:
        """Spark's default parallelism: the executors' cores, unless the user has set it."""

    @abstractmethod
    def addresses(self) -> tuple[str, str]:
        """The address for this process to listen on, and the one that executors know it by."""

    # Records.

    @abstractmethod
    def range(self, count: int) -> Partitions:
        """So many partitions, each of which holds its own number."""

    def tasks(self, count: int, task: Callable[[int], Any]) -> Partitions:
        """So many partitions, each of which holds the result of ``task`` for its number."""
        # Spark reuses only a Python worker that has read all its input.
        return self.range(count).mapPartitions(lambda own: map(task, list(own)))

    @abstractmethod
    def union(self, parts: Sequence[Any]) -> Partitions: ...

    @abstractmethod
    def broadcast(self, value: Any) -> Shared: ...

    @abstractmethod
    def distribute(self, groups: Iterable[list[Any]]) -> Partitions:
        """A partition for each group. The groups are not put into the tasks or the JVM's heap."""

    @abstractmethod
    def delete_shuffle(self, shuffled: Any) -> None:
        """Free the files behind the result of ``partitionBy``, whose input is still cached."""

    @abstractmethod
    def without_locality(self, shuffled: Any) -> Partitions:
        """The result of ``partitionBy``, for tasks that must all start at once, on any host.

        Spark would keep each task waiting for the hosts that hold most of its input.
        """

    @abstractmethod
    def cache(self, partitions: Any, summary: type, stores: bool = True) -> Cache:
        """Summaries are the items of the type ``summary``. It ``stores`` on executors' disks."""

    @abstractmethod
    def arrow_batches(self, frame: DataFrame) -> Partitions:
        """The frame's partitions as Arrow record batches."""

    # Jobs.

    @abstractmethod
    def start_thread(self, target: Callable[[], None]) -> None:
        """Start a daemon thread whose jobs inherit this thread's job group and tags."""

    @abstractmethod
    def collect(self, partitions: Any, tag: str, doing: str) -> list[Any]:
        """Run a job that ``cancel`` and ``task_counts`` find by ``tag``."""

    @abstractmethod
    def cancel(self, tag: str) -> None: ...

    @abstractmethod
    def task_counts(self, tag: str) -> TaskCounts: ...

    def is_decommissioned(self, executor: str) -> bool:
        """Whether Spark is known to be waiting for this executor's tasks, to shut it down."""
        return False

    def removal_reason(self, executor: str) -> str | None:
        """Why Spark has lost an executor; None while it has not, and '' if it cannot say."""
        return ""

    def _stopped_error(self) -> ClusterError:
        return ClusterError(
            f"the dataset's {self.kind} has stopped; start another, and make the dataset again"
        )
