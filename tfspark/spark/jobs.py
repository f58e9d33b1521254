"""Runs a Spark job so that it can be cancelled, and so that its failure reads as one line."""

import math
import re
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from tfspark.data.watchdog import SPARK_CRASH_LOG, STALL_REMEDY, CrashLog
from tfspark.errors import ClusterError, DataError, TFSparkError
from tfspark.settings import SLOT_TIMEOUT
from tfspark.spark import backends, disks, memory
from tfspark.spark.backend import Cache, Partitions, TaskCounts
from tfspark.waiting import Wait

_POLL_SECONDS = 0.5
_CANCEL_SECONDS = 10


class SparkFailure(ClusterError):
    """Spark aborted a job for a reason outside the task's code, such as a lost executor."""

    @property
    def was_cancelled(self) -> bool:
        return re.search(r"\bJob \d+ cancelled|OPERATION_CANCELED", str(self)) is not None


class Job:
    """Collects partitions in the background. In the foreground, Ctrl-C leaves tasks running.

    A job that is submitted while its context stops never ends, so each wait also watches that.
    """

    def __init__(
        self, partitions: Partitions | Cache, doing: str, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._backend = backends.of(partitions)
        self._backend.require_running()
        self._partitions, self.doing, self._on_end = partitions, doing, on_end
        self._tag = f"tfspark-{uuid.uuid4().hex}"
        self.ended = threading.Event()
        self.result: list[Any] = []
        self.error: TFSparkError | None = None
        self._backend.start_thread(self._run)

    def running_tasks(self) -> int:
        return self._task_counts().running

    def progress(self) -> tuple[int, int]:
        """How many of its tasks have ended, and how many it is known to have."""
        return self._task_counts()[1:]

    def cancel(self) -> None:
        # Repeated, because a cancel that arrives before the job is submitted is lost.
        for _ in range(_CANCEL_SECONDS * 5):
            if self.ended.is_set() or self._backend.is_stopped():
                return
            self._backend.cancel(self._tag)
            self.ended.wait(0.2)

    def wait(self, timeout: float | None = None) -> list[Any]:
        """Returns the result, or raises an error that a task returned to avoid Spark's retries.

        ``timeout`` is for a short job, which would wait for ever if Spark had no executor.
        """
        deadline = time.monotonic() + (timeout or math.inf)
        try:
            with Wait(self.doing, self.progress):
                while not self.ended.wait(_POLL_SECONDS):
                    self._backend.require_running()
                    if time.monotonic() >= deadline:
                        raise no_slot(timeout)
        finally:
            self.cancel()
        if self.error is not None:
            self._backend.require_running()
            raise self.error
        for result in self.result:
            if isinstance(result, TFSparkError):
                raise result
        return self.result

    def _task_counts(self) -> TaskCounts:
        return TaskCounts() if self._backend.is_stopped() else self._backend.task_counts(self._tag)

    def _run(self) -> None:
        try:
            self.result = self._backend.collect(self._partitions, self._tag, self.doing)
        except Exception as error:
            self.error = explain(self.doing, str(error), self._backend.python)
        finally:
            self.ended.set()
            self._on_end()


def collect(partitions: Partitions, doing: str, timeout: float | None = None) -> list[Any]:
    return Job(partitions, doing).wait(timeout)


def no_slot(seconds: float | None) -> ClusterError:
    return ClusterError(
        f"Spark has no task slot{f' free after {seconds:g} s' if seconds else ''}; let other jobs "
        "finish, check that the cluster can grant the executors' cores and memory, or raise "
        + SLOT_TIMEOUT
    )


def _explain_crash(doing: str, report: str) -> SparkFailure:
    """Spark's report quotes the crash log once for each time that it repeats the exception."""
    died = f"Spark failed while {doing}: a Python worker exited unexpectedly"
    quoted = report.partition("Python worker exited unexpectedly")[2].partition("\n\tat ")[0]
    if log := CrashLog.parse(quoted):
        remedy = f"\n{STALL_REMEDY}" if log.is_stall else ""
        return SparkFailure(f"{died} while the transform was on {log.record}{log.stack}{remedy}")
    if quoted.startswith(" (crashed):"):
        return SparkFailure(f"{died} ({' '.join(quoted.split()[1:]):.400})".removesuffix(" ()"))
    return SparkFailure(f"{died}; to see where, and on which record, set {SPARK_CRASH_LOG}=true")


def explain(doing: str, report: str, python: str) -> TFSparkError:
    """A short error from Spark's report of a failed job, which has hundreds of lines."""
    if killed := memory.kill_error("an executor", report):
        return killed
    if "Python worker exited unexpectedly" in report:
        return _explain_crash(doing, report)
    if "java.nio.DirectByteBuffer.<init>(long, int) not available" in report:
        return ClusterError(
            f"Spark's Arrow library failed while {doing}, as that of Spark 3.5 does on Java 21 "
            "and newer; point JAVA_HOME at Java 17 on the driver and the executors"
        )
    raised = re.findall(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+(.+)", report)
    if missing := re.search(r"ModuleNotFoundError: No module named '([\w.]+)'", report):
        return ClusterError(
            f"the executors' Python ({python}) has no module {missing[1]!r}; install it there, "
            "or point PYSPARK_PYTHON at an environment that has it"
        )
    if error := disks.disk_error("an executor's disk", doing, report):
        return error
    file = re.search(r"reading file (\S+?)\.? ", report)
    if codec := re.search(r"Class [\w.]*\.(\w+)Codec was not found", report):
        return DataError(
            f"{f'the file {file[1]}' if file else 'a file'} is compressed with {codec[1]}, which "
            "Spark cannot read; write it with Snappy, Zstandard or GZIP"
        )
    if "java.lang.OutOfMemoryError" in report and "ExecutorLostFailure" not in report:
        return ClusterError(
            f"Spark's JVM ran out of memory while {doing}; raise spark.executor.memory (in local "
            "mode, spark.driver.memory), or make the records or the files' row groups smaller"
        )
    if raised:
        module, _, message = raised[-1].partition(": ")
        if module == "tfspark.errors.ClusterError":
            return ClusterError(message)
        kind = ClusterError if "PYTHON_VERSION_MISMATCH" in message else DataError
        return kind(f"{doing} failed with {raised[-1]}")
    lines = [line for line in report.splitlines() if line.strip()] or ["no reason given"]
    cause = next((line for line in lines if line.startswith(": ")), lines[0])
    cause = re.sub(r"^.*most recent failure: Lost task .*?\): ", "", cause)
    cause = re.sub(r"^: (org\.apache\.spark\.\w+: )?|^\(org\.apache\.[\w.]+\) ", "", cause)
    return SparkFailure(f"Spark failed while {doing}: {cause[:400]}")
