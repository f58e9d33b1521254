"""The back end of a classic session, which has a SparkContext and RDDs.

For what PySpark does not offer, it uses the private handles ``_jsc`` and ``_jvm``.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import pyspark
from pyspark import InheritableThread
from pyspark.sql import DataFrame

from tfspark.spark import disks, py_files
from tfspark.spark.backend import Backend, TaskCounts
from tfspark.spark.byte_rdds import ByteCache, ClassicFramePartitions
from tfspark.spark.core import RDD, Broadcast, Py4JJavaError, SparkContext


def use_own_python(context: SparkContext) -> None:
    """On one machine, run tasks in this interpreter, not in whichever ``python3`` is on PATH."""
    unset = "PYSPARK_PYTHON" not in os.environ and context.pythonExec == "python3"
    if unset and str(context.master).startswith("local"):
        context.pythonExec = sys.executable


class _Broadcast(Broadcast):
    def dump(self, value: Any, f: Any) -> None:
        """The stream with which PySpark encrypts a broadcast fails on a large array's buffer."""

        def write(part: Any) -> None:
            f.write(part.raw() if isinstance(part, pickle.PickleBuffer) else part)

        super().dump(value, cast(Any, SimpleNamespace(write=write, close=f.close)))


class ClassicBackend(Backend):
    kind = "SparkContext"
    is_reachable = True  # Spark itself needs that
    reads_ahead = True

    def __init__(self, context: SparkContext) -> None:
        self._context = context
        self._has_sent_code = False
        self._file_tracker: Any = None

    def conf(self) -> dict[str, str]:
        return dict(self._context.getConf().getAll())

    @property
    def master(self) -> str:
        return str(self._context.master)

    @property
    def python(self) -> str:
        return self._context.pythonExec

    def is_stopped(self) -> bool:
        return (java := self._context._jsc) is None or java.sc().isStopped()

    def prepare(self) -> None:
        self.require_running()
        use_own_python(self._context)
        if not self._has_sent_code:
            # Replacement executors fetch the file later, so it must last as long as the context.
            folder = Path(pyspark.SparkFiles.getRootDirectory()) / "tfspark-source"
            with disks.explained("the driver's disk", "sending tfspark to the executors"):
                self._context.addPyFile(str(py_files.write_archive(folder)))
            self._has_sent_code = True

    def parallelism(self) -> int:
        return self._context.defaultParallelism

    def addresses(self) -> tuple[str, str]:
        if self.master.startswith("local"):
            return "127.0.0.1", "127.0.0.1"
        conf = self.conf()
        host = conf.get("spark.driver.host", "localhost").strip("[]")
        return conf.get("spark.driver.bindAddress", host).strip("[]"), host

    def range(self, count: int) -> RDD:
        return self._context.parallelize(range(count), count)

    def union(self, parts: Sequence[RDD]) -> RDD:
        return self._context.union(list(parts))

    def broadcast(self, value: Any) -> Broadcast:
        """Broadcasts ``value``, and deletes its file on the driver when Spark frees its blocks.

        Spark frees the blocks when its JVM collects the broadcast, but leaves the file that PySpark
        wrote. A union or a DataFrame refers to its broadcasts only in the JVM, so Python cannot
        know when to delete the file.
        """
        context: Any = self._context
        if self._file_tracker is None:
            self._file_tracker = context._jvm.org.apache.commons.io.FileCleaningTracker()
        sent = _Broadcast.__new__(_Broadcast)  # ``context.broadcast`` would lose a partial file
        with disks.explained("the driver's disk", "sending data to the executors"):
            try:
                Broadcast.__init__(sent, context, value, context._pickled_broadcast_vars)
            except BaseException:
                if path := getattr(sent, "_path", None):
                    os.truncate(path, 0)  # PySpark has left it open
                    os.remove(path)
                raise
        self._file_tracker.track(sent._path, sent._jbroadcast)
        return sent

    def distribute(self, groups: Iterable[list[Any]]) -> RDD:
        def partition(sent: Broadcast) -> RDD:
            return self.range(1).flatMap(lambda _: sent.value)

        parts = []
        with contextlib.ExitStack() as on_failure:
            for group in groups:
                sent = self.broadcast(group)
                on_failure.callback(sent.destroy, blocking=True)
                parts.append(partition(sent))
            on_failure.pop_all()
        return self.union(parts) if parts else self._context.emptyRDD()

    def delete_shuffle(self, shuffled: RDD) -> None:
        shuffled.cleanShuffleDependencies()

    def without_locality(self, shuffled: RDD) -> RDD:
        """The product with a single record that prefers a null host.

        Spark asks an RDD's parents for hosts only if the RDD names none, and it drops a null one.
        """
        jvm: Any = self._context._jvm
        sequence, records = jvm.PythonUtils.toSeq, shuffled._jrdd
        placed = sequence([jvm.scala.Tuple2(b"", sequence([None]))])
        nowhere = self._scala().makeRDD(placed, records.classTag()).toJavaRDD()
        return RDD(records.cartesian(nowhere).keys(), self._context, shuffled._jrdd_deserializer)

    def cache(self, partitions: Any, summary: type, stores: bool = True) -> ByteCache:
        return ByteCache(self._context, partitions, summary, stores)

    def arrow_batches(self, frame: DataFrame) -> ClassicFramePartitions:
        return ClassicFramePartitions(frame, is_pickled=False)

    def start_thread(self, target: Callable[[], None]) -> None:
        thread = InheritableThread(target)
        thread.daemon = True
        thread.start()

    def collect(self, partitions: RDD, tag: str, doing: str) -> list[Any]:
        self._context.addJobTag(tag)
        self._context.setJobDescription(f"tfspark: {doing}")
        return partitions.collect()

    def cancel(self, tag: str) -> None:
        self._context.cancelJobsWithTag(tag)

    def task_counts(self, tag: str) -> TaskCounts:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, self._scala().statusTracker().getJobIdsForTag(tag))
        stages = [tracker.getStageInfo(stage) for job in jobs if job for stage in job.stageIds]
        counts = [(s.numActiveTasks, s.numCompletedTasks, s.numTasks) for s in stages if s]
        return TaskCounts(*map(sum, zip(*counts, strict=True)))

    def is_decommissioned(self, executor: str) -> bool:
        """Spark tells no task that its executor is being decommissioned."""
        return self._scala().taskScheduler().getExecutorDecommissionState(executor).isDefined()

    def removal_reason(self, executor: str) -> str | None:
        try:
            reason = self._scala().statusStore().executorSummary(executor).removeReason()
        except Py4JJavaError:  # Spark keeps only the latest of those that it has lost
            return ""
        return reason.get() if reason.isDefined() else None

    def _scala(self) -> Any:
        if (java := self._context._jsc) is None:
            raise self._stopped_error()
        return java.sc()
