"""Runs a contender in a process of its own, and samples what it and its descendants use."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

# The peers listen on every interface, so every job gets a network that is only loopback.
_ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SAMPLE_SECONDS, _MOST_SECONDS = 0.5, 1800


class Sample(NamedTuple):
    time: float
    processor_seconds: float  # of all the processes so far
    memory: int  # without libraries and other mapped files; shared memory counts for each user
    driver_memory: int  # of the first process alone
    disk: int  # in the scratch folder


def require_isolation() -> None:
    if subprocess.run([*_ISOLATED, "true"]).returncode:
        sys.exit("cannot make a network namespace: install iproute2, and allow user namespaces")


def run(command: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[Sample]]:
    """Returns the lines that the command printed. ``command`` starts with the Python to use."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as log,
    ):
        own = {
            "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
            "PYSPARK_PYTHON": command[0],
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": scratch,
            "TMPDIR": scratch,
        }
        job = psutil.Popen(
            [*_ISOLATED, *command], env=os.environ | own | environment, stdout=output, stderr=log
        )
        samples, pids, spent = [], {job.pid}, dict[int, float]()
        deadline = time.monotonic() + _MOST_SECONDS
        while job.poll() is None:
            if time.monotonic() > deadline:
                job.kill()
            pids = _with_children(pids)
            for pid in pids:
                with contextlib.suppress(psutil.Error):
                    spent[pid] = sum(psutil.Process(pid).cpu_times()[:2])
            memory = sum(map(_resident_bytes, pids)), _resident_bytes(job.pid)
            samples.append(Sample(time.time(), sum(spent.values()), *memory, _disk(scratch, pids)))
            time.sleep(_SAMPLE_SECONDS)
        _wait_for_exit(pids)
        output.seek(0)
        log.seek(0)
        if job.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
        return output.readlines(), samples


def _with_children(pids: set[int]) -> set[int]:
    """Those that still run, and their children. A fork server may outlive its parent."""
    running = psutil.process_iter(["ppid"])
    return {each.pid for each in running if each.pid in pids or each.info["ppid"] in pids}


def _wait_for_exit(pids: set[int]) -> None:
    """The JVM is still removing its files, and would slow the next contender."""
    psutil.wait_procs([each for each in psutil.process_iter() if each.pid in pids], timeout=5)


def _resident_bytes(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.M)))


def _disk(scratch: str, pids: set[int]) -> int:
    """Counts files that are open but have no name too, as a worker's shard is."""
    paths = [f"{folder}/{name}" for folder, _, names in os.walk(scratch) for name in names]
    for pid in pids:
        with contextlib.suppress(OSError):
            opened = Path(f"/proc/{pid}/fd").iterdir()
            paths += [str(each) for each in opened if os.readlink(each).startswith(scratch)]
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := os.stat(path)).st_mode):
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())
