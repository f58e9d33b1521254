"""Jobs that run ahead of the call that needs them, while the driver compiles a model."""

import atexit
from typing import Any

from tfspark.spark.jobs import Job
from tfspark.waiting import Wait

_GRACE_SECONDS = 2.0  # a cancelled job fills the log, so a short one may finish
_jobs: list[Job] = []


def start(partitions: Any, doing: str) -> Job:
    job = Job(partitions, doing)
    _jobs[:] = [*(other for other in _jobs if not other.ended.is_set()), job]
    return job


def stop(job: Job) -> None:
    job.ended.wait(_GRACE_SECONDS)
    job.cancel()


def wait_while_running() -> None:
    """Waits for these jobs, so that their task slots count as free, unless they have none."""
    for job in list(_jobs):
        with Wait(job.doing, job.progress):
            while not job.ended.wait(_GRACE_SECONDS) and job.running_tasks():
                pass


@atexit.register
def _stop_all() -> None:
    for job in _jobs:
        stop(job)
