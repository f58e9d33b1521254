"""The back end of a Spark Connect session, whose client has no JVM."""

import contextlib
import hashlib
import ipaddress
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyspark
from pyspark import cloudpickle
from pyspark.sql import DataFrame

from tfspark.errors import ClusterError
from tfspark.spark import disks, py_files
from tfspark.spark.backend import Backend, TaskCounts
from tfspark.spark.connect.partitions import FrameCache, FramePartitions

_OLDEST = (4, 1)  # for ``repartitionById``
_MANY_ROWS = 1 << 16  # more than any cluster has cores


@dataclass(frozen=True)
class Artifact:
    """A pickled value in a file that the session has been given."""

    name: str

    @property
    def value(self) -> Any:
        return pickle.loads(Path(pyspark.SparkFiles.get(self.name)).read_bytes())


class ConnectBackend(Backend):
    kind = "Spark Connect session"
    python = "the Spark Connect server's PYSPARK_PYTHON"

    def __init__(self, session: Any) -> None:
        self._session = session
        self._sent: set[str] = set()
        self._sending = threading.Lock()
        self._is_prepared = False
        self._counts: dict[str, TaskCounts] = {}  # by the job's tag
        self._own = threading.local()

    def conf(self) -> dict[str, str]:
        self.require_running()
        return dict(self._session.conf.getAll)

    @cached_property
    def master(self) -> str:
        return self.conf().get("spark.master", "")

    def is_stopped(self) -> bool:
        return self._session.is_stopped

    def prepare(self) -> None:
        self.require_running()
        if self._is_prepared:
            return
        for side, version in [("client", pyspark.__version__), ("server", self._session.version)]:
            if tuple(map(int, version.split(".")[:2])) < _OLDEST:
                raise ClusterError(
                    f"the Spark Connect {side} has version {version}, and tfspark needs 4.1 or "
                    "newer; upgrade it, or use a classic session"
                )
        with tempfile.TemporaryDirectory() as folder:
            self._send(py_files.write_archive(Path(folder)), pyfile=True)
        self._session.registerProgressHandler(self._note_progress)
        self._is_prepared = True

    def parallelism(self) -> int:
        numbers = self._session.range(_MANY_ROWS).selectExpr("spark_partition_id() AS number")
        return numbers.tail(1)[0].number + 1

    def addresses(self) -> tuple[str, str]:
        """Both are this machine's address on its route to the server.

        A client may call the server on loopback, which executors on other hosts cannot. The route
        is then the one to the address by which they know the server.
        """
        own = _address_towards(self._session.client.host)
        if ipaddress.ip_address(own).is_loopback and not self.master.startswith("local"):
            own = _address_towards(self.conf().get("spark.driver.host", own))
        return own, own

    def range(self, count: int) -> FramePartitions:
        rows = FramePartitions(self._session.range(0, count, 1, max(1, count)), is_pickled=False)
        return rows.mapPartitions(lambda batches: [batch[0][0].as_py() for batch in batches])

    def union(self, parts: Sequence[FramePartitions]) -> FramePartitions:
        return FramePartitions.union(parts)

    def broadcast(self, value: Any) -> Artifact:
        content = cloudpickle.dumps(value)
        name = f"tfspark-{hashlib.sha256(content).hexdigest()[:32]}.pickle"
        with (
            disks.explained("the server's disk, or this process's TMPDIR,", "sending data"),
            tempfile.TemporaryDirectory() as folder,
        ):
            (path := Path(folder, name)).write_bytes(content)
            self._send(path, file=True)
        return Artifact(name)

    def distribute(self, groups: Iterable[list[Any]]) -> FramePartitions:
        sent = list(map(self.broadcast, groups))
        return self.range(len(sent)).mapPartitions(
            lambda numbers: (item for number in numbers for item in sent[number].value)
        )

    def delete_shuffle(self, shuffled: FramePartitions) -> None:
        """Each query shuffles anew, and the server frees its files."""

    def without_locality(self, shuffled: FramePartitions) -> FramePartitions:
        """The remedy needs more of the JVM's heap, so Spark's default wait is simply sat out."""
        return shuffled.spread() if self.settings().waits_for_locality else shuffled

    def cache(self, partitions: FramePartitions, summary: type, stores: bool = True) -> FrameCache:
        return FrameCache(partitions, summary, stores)

    def arrow_batches(self, frame: DataFrame) -> FramePartitions:
        return FramePartitions(frame, is_pickled=False)

    def start_thread(self, target: Callable[[], None]) -> None:
        tags = set(self._session.getTags())

        def run() -> None:
            for tag in tags:
                self._session.addTag(tag)
            target()

        threading.Thread(target=run, daemon=True).start()

    def collect(self, partitions: FramePartitions, tag: str, doing: str) -> list[Any]:
        self._session.addTag(tag)
        self._own.tag = tag
        try:
            return partitions.collect()
        finally:
            self._counts.pop(tag, None)

    def cancel(self, tag: str) -> None:
        """It does not wait, since the client retries a call to a lost server for minutes."""

        def interrupt() -> None:
            with contextlib.suppress(Exception):  # the query fails in the same way, and reports it
                self._session.interruptTag(tag)

        threading.Thread(target=interrupt, daemon=True).start()

    def task_counts(self, tag: str) -> TaskCounts:
        return self._counts.get(tag, TaskCounts())

    def _send(self, path: Path, **kind: bool) -> None:
        """The name holds a digest of the content, so no file is sent twice."""
        with self._sending:
            if path.name not in self._sent:
                self._session.addArtifacts(path.as_uri(), **kind)
                self._sent.add(path.name)

    def _note_progress(self, stages: Any, inflight_tasks: int, **_: Any) -> None:
        """PySpark calls this in the thread that runs the query."""
        if tag := getattr(self._own, "tag", None):
            ended = sum(stage.num_completed_tasks for stage in stages or ())
            total = sum(stage.num_tasks for stage in stages or ())
            self._counts[tag] = TaskCounts(inflight_tasks, ended, total)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # this sends nothing
        return route.getsockname()[0]
