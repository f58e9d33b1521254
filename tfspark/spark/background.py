"""Jobs that run ahead of the call that needs them, while the driver compiles a model."""

import atexit
from typing import Any

from tfspark.spark.jobs import Job
from tfspark.waiting import Wait

_GRACE_SECONDS = 2.0  # a cancelled job fills the log, so a short one may finish
_jobs: dict[Any, Job] = {}  # by the partitions that they collect


def start(partitions: Any, doing: str) -> None:
    if partitions not in _jobs:
        _jobs[partitions] = Job(partitions, doing)


def collect(partitions: Any, doing: str) -> list[Any]:
    """Waits for the job that ``start`` has started, or else runs one."""
    return (_jobs.pop(partitions, None) or Job(partitions, doing)).wait()


def stop(partitions: Any) -> None:
    if job := _jobs.get(partitions):
        job.ended.wait(_GRACE_SECONDS)
        job.cancel()
        _jobs.pop(partitions, None)


def wait_while_running() -> None:
    """Waits for these jobs, so that their task slots count as free, unless they have none."""
    for job in list(_jobs.values()):
        with Wait(job.doing, job.progress):
            while not job.ended.wait(_GRACE_SECONDS) and job.running_tasks():
                pass


@atexit.register
def _stop_all() -> None:
    for partitions in list(_jobs):
        stop(partitions)
