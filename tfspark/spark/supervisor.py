"""A worker's Spark task: it writes one worker's shard to disk, starts the worker and monitors it.

The task reports a failure to the driver and then returns normally. An exception would make Spark
log a Java stack trace, so the task raises only if it cannot reach the driver.
"""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from pyspark import TaskContext

from tfspark.data import shard_files
from tfspark.data.bucket_sampler import Sampler
from tfspark.data.shard_cipher import KEY_BYTES
from tfspark.data.sharding import ShardChunk, require_complete
from tfspark.data.watchdog import stall_warning
from tfspark.distributed import messages
from tfspark.errors import ClusterError
from tfspark.settings import StallLimits
from tfspark.spark import disks
from tfspark.spark.executor import TaskConnection
from tfspark.spark.executor_env import visible_gpus
from tfspark.spark.worker_process import WorkerProcess
from tfspark.worker.main import LaunchConfig, WorkerContext
from tfspark.worker.output import OutputBuffer
from tfspark.worker.shard_keeper import Keepers

_Chunks: TypeAlias = Iterable[tuple[int, ShardChunk]]
#: Puts a shard into the worker's folder. Returns False if the records differ from those counted.
_Fill: TypeAlias = Callable[[WorkerContext, threading.Event], bool]
_Result: TypeAlias = tuple[int, messages.Output] | None


@dataclass(frozen=True)
class ShardPlan:
    """What the tasks that write the shards need to know."""

    samplers: Mapping[str, Sampler]
    keepers: Keepers | None  # if the shards are to be kept for a later launch
    outdated: Keepers | None  # of the same records' earlier shards


def supervise(launch: LaunchConfig, plan: ShardPlan, rank: int, chunks: _Chunks) -> list[_Result]:
    key = secrets.token_bytes(KEY_BYTES) if launch.settings.encrypts_disks else b""
    with contextlib.ExitStack() as lease:

        def fill(worker: WorkerContext, closed: threading.Event) -> bool:
            if plan.outdated is not None:
                plan.outdated.drop()
            is_same = _write_shard(require_complete(plan.samplers, rank, chunks), worker, closed)
            if is_same and plan.keepers is not None and not closed.is_set():
                lease.enter_context(plan.keepers.keep(rank, worker.shard_folder, key))
            return is_same

        return [_supervise(launch, rank, key, fill)]


def supervise_kept(launch: LaunchConfig, keepers: Keepers, _: int) -> _Result:
    """Becomes the task of any worker whose shard is kept on this host, or else returns at once."""
    with keepers.borrow() as kept:
        if kept is None:
            return None

        def fill(worker: WorkerContext, _: threading.Event) -> bool:
            kept.link_into(worker.shard_folder)
            return True

        return _supervise(launch, kept.rank, kept.key, fill)


def _supervise(launch: LaunchConfig, rank: int, key: bytes, fill: _Fill) -> _Result:
    """Returns the worker's last output, since the driver may disconnect before that is sent."""
    if sys.platform != "linux":
        raise ClusterError(f"workers need Linux, but {socket.gethostname()} runs {sys.platform}")
    output = OutputBuffer(launch.settings.output_lines)
    with contextlib.closing(TaskConnection(launch.coordinator, rank)) as driver:
        if not driver.wait_for_admission():
            return None
        disk = _local_disk(rank)
        try:
            with tempfile.TemporaryDirectory(prefix="tfspark-", dir=disk) as folder:
                worker = WorkerContext(rank, driver.host, Path(folder), key)
                with contextlib.closing(WorkerProcess(worker, output)) as child:
                    _run(launch, fill, child, driver)
        except ClusterError as error:
            driver.send(messages.Failed.of(error))
        except Exception as error:
            where, doing = f"the disk under {disk} on {driver.host}", "writing a worker's records"
            if failure := disks.disk_error(where, doing, str(error)):
                driver.send(messages.Failed.of(failure))
            else:  # Spark would retry the task alone, and never report the cause
                text = f"the task of worker {rank} on {driver.host} failed with {error!r:.300}"
                driver.send(messages.WorkerExited(text, is_root_cause=False))
        driver.closed.wait()
    return rank, output.finish()


def _run(launch: LaunchConfig, fill: _Fill, child: WorkerProcess, driver: TaskConnection) -> None:
    context = TaskContext.get()
    assert context is not None
    if not fill(child.worker, driver.closed):
        driver.send(messages.ShardChanged())
    elif not driver.closed.is_set():
        child.start(launch, visible_gpus(context.resources(), os.environ))
        driver.send(messages.WorkerStarted())
        _watch(child, driver, launch.settings.stall_limits)


def _local_disk(rank: int) -> Path:
    """One of Spark's scratch folders, which it removes when the executor stops."""
    folders = os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(",")
    return Path(folders[rank % len(folders)])


def _write_shard(chunks: _Chunks, worker: WorkerContext, closed: threading.Event) -> bool:
    for _, chunk in chunks:
        if chunk.block is None:
            return False
        if closed.is_set():
            break
        shard_files.append(
            worker.shard_folder, chunk.split, chunk.indices, chunk.block, worker.shard_key
        )
    return True


def _watch(child: WorkerProcess, driver: TaskConnection, limits: StallLimits) -> None:
    stalled_record = None
    while not driver.closed.is_set():
        exit_message = child.wait(0.1)
        if lines := child.output.take():
            driver.send(lines)
        if exit_message:
            return driver.send(exit_message)
        log = child.crash_log()
        if log is None or not log.is_stall:
            if stalled_record is not None:
                driver.send(messages.Stall(None))
            stalled_record = None
        elif log.record != stalled_record:
            stalled_record, warning = log.record, stall_warning(log.record, log.stack, limits)
            driver.send(messages.Stall(f"in {child.worker.name}, {warning}"))
