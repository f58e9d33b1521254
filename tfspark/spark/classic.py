"""The back end of a classic session, which has a SparkContext and RDDs."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyspark
from pyspark import InheritableThread, StorageLevel
from pyspark.sql import DataFrame

from tfspark.errors import ClusterError
from tfspark.spark import disks, jvm, py_files
from tfspark.spark.backend import Backend
from tfspark.spark.byte_rdds import ByteCache, ClassicFramePartitions
from tfspark.spark.core import RDD, Broadcast, SparkContext


def use_own_python(context: SparkContext) -> None:
    """On one machine, run tasks in this interpreter, not in whichever ``python3`` is on PATH."""
    unset = "PYSPARK_PYTHON" not in os.environ and context.pythonExec == "python3"
    if unset and str(context.master).startswith("local"):
        context.pythonExec = sys.executable


class ClassicBackend(Backend):
    is_reachable = True  # Spark itself needs that
    reads_ahead = True

    def __init__(self, context: SparkContext) -> None:
        self._context = context
        self._has_sent_code = False

    def conf(self) -> dict[str, str]:
        return dict(self._context.getConf().getAll())

    @property
    def master(self) -> str:
        return str(self._context.master)

    @property
    def python(self) -> str:
        return self._context.pythonExec

    def is_stopped(self) -> bool:
        return jvm.is_stopped(self._context)

    def require_running(self) -> None:
        if self.is_stopped():
            raise ClusterError(jvm.STOPPED) from None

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
        with disks.explained("the driver's disk", "sending data to the executors"):
            return jvm.broadcast(self._context, value)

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
        return jvm.without_locality(shuffled)

    def cache(self, partitions: Any, summary: type, level: StorageLevel | None) -> ByteCache:
        return ByteCache(self._context, partitions, summary, level)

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

    def running_tasks(self, tag: str) -> int:
        return sum(stage.numActiveTasks for stage in jvm.stages(self._context, tag))

    def task_progress(self, tag: str) -> tuple[int, int]:
        stages = jvm.stages(self._context, tag)
        return sum(each.numCompletedTasks for each in stages), sum(each.numTasks for each in stages)

    def is_decommissioned(self, executor: str) -> bool:
        return jvm.is_decommissioned(self._context, executor)
