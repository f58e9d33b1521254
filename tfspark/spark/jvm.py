"""Calls that PySpark does not offer. They use its private handles ``_jsc`` and ``_jvm``."""

import os
import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakKeyDictionary

from tfspark.errors import ClusterError
from tfspark.spark.core import RDD, Broadcast, Py4JJavaError, SparkContext

STOPPED = "the dataset's SparkContext has stopped; start another, and make the dataset again"
_trackers: WeakKeyDictionary[SparkContext, Any] = WeakKeyDictionary()


def _scala(context: SparkContext) -> Any:
    if (java := context._jsc) is None:
        raise ClusterError(STOPPED)
    return java.sc()


def is_stopped(context: SparkContext) -> bool:
    return (java := context._jsc) is None or java.sc().isStopped()


def java_version(context: SparkContext) -> int:
    """The major version of the driver's Java, such as 17."""
    system = context._jvm.System  # type: ignore[union-attr]
    return int(system.getProperty("java.specification.version").removeprefix("1."))


def temporary_folder(context: SparkContext) -> str:
    """Spark's scratch folder, where none is set."""
    return context._jvm.System.getProperty("java.io.tmpdir")  # type: ignore[union-attr]


def is_decommissioned(context: SparkContext, executor: str) -> bool:
    """Spark tells no task that its executor is being decommissioned."""
    return _scala(context).taskScheduler().getExecutorDecommissionState(executor).isDefined()


def removal_reason(context: SparkContext, executor: str) -> str | None:
    """Why Spark has lost an executor, or None while it has not."""
    try:
        reason = _scala(context).statusStore().executorSummary(executor).removeReason()
    except Py4JJavaError:  # Spark keeps only the latest of those that it has lost
        return ""
    return reason.get() if reason.isDefined() else None


def stages(context: SparkContext, tag: str) -> list[Any]:
    """Returns the ``SparkStageInfo`` of each stage of the jobs with this tag."""
    tracker = context.statusTracker()
    jobs = map(tracker.getJobInfo, _scala(context).statusTracker().getJobIdsForTag(tag))
    found = [tracker.getStageInfo(stage) for job in jobs if job for stage in job.stageIds]
    return list(filter(None, found))


def without_locality(rdd: RDD) -> RDD:
    """The same partitions, whose tasks prefer no host.

    Spark asks an RDD's parents for hosts only if the RDD names none itself, and it drops a null
    one. So this is the product with a single record that prefers a null host.
    """
    jvm: Any = rdd.context._jvm
    sequence, records = jvm.PythonUtils.toSeq, rdd._jrdd
    placed = sequence([jvm.scala.Tuple2(b"", sequence([None]))])
    nowhere = _scala(rdd.context).makeRDD(placed, records.classTag()).toJavaRDD()
    return RDD(records.cartesian(nowhere).keys(), rdd.context, rdd._jrdd_deserializer)


def are_scanned_from_parquet(frame: Any, names: Sequence[str]) -> bool:
    """Whether a DataFrame's columns come from Parquet files through projections and filters alone.

    Reads its plan through ``_jdf``. Under Spark Connect there is none to read.
    """
    if "_jdf" not in vars(frame):
        return False

    def kind(java: Any) -> str:
        return java.getClass().getSimpleName()

    def items(sequence: Any) -> list[str]:
        return sequence.mkString("\0").split("\0")

    plan = frame._jdf.queryExecution().withCachedData()
    # An attribute prints as its name and its id, and a changed column has a new id.
    wanted = {each for each in items(plan.output()) if each.rpartition("#")[0] in names}
    while kind(plan) in ("Filter", "Project"):
        plan = plan.child()
    if kind(plan) != "LogicalRelation" or plan.isStreaming() or plan.catalogTable().isDefined():
        return False
    if kind(files := plan.relation()) != "HadoopFsRelation":
        return False
    folders = {name.lower() for name in files.partitionSchema().fieldNames()}
    columns = {name.lower() for name in (*files.schema().fieldNames(), *frame.columns)}
    return (
        kind(files.fileFormat()) == "ParquetFileFormat"  # Delta's subclass changes what is read
        and len(wanted) == len(set(names))
        and wanted <= set(items(plan.output()))
        and not folders & set(map(str.lower, names))
        and "_metadata" not in columns
        and not any(word in files.options().toString().lower() for word in ("ignore", "fieldid"))
    )


class _Broadcast(Broadcast):
    def dump(self, value: Any, f: Any) -> None:
        """The stream with which PySpark encrypts a broadcast fails on a large array's buffer."""

        def write(part: Any) -> None:
            f.write(part.raw() if isinstance(part, pickle.PickleBuffer) else part)

        super().dump(value, cast(Any, SimpleNamespace(write=write, close=f.close)))


def broadcast(context: SparkContext, value: Any) -> Broadcast:
    """Broadcasts ``value``, and deletes its file on the driver when Spark frees its blocks.

    Spark frees the blocks when its JVM collects the broadcast, but leaves the file that PySpark
    wrote. This uses PySpark's private JVM handles, because a union or a DataFrame refers to its
    broadcasts only in the JVM, so Python cannot know when to delete the file.
    """
    jvm: Any = context._jvm
    if context not in _trackers:
        _trackers[context] = jvm.org.apache.commons.io.FileCleaningTracker()
    sent = _Broadcast.__new__(_Broadcast)  # as ``context.broadcast``, which loses a partial file
    try:
        Broadcast.__init__(sent, context, value, context._pickled_broadcast_vars)
    except BaseException:
        if path := getattr(sent, "_path", None):
            os.truncate(path, 0)  # PySpark has left it open
            os.remove(path)
        raise
    _trackers[context].track(sent._path, sent._jbroadcast)
    return sent
