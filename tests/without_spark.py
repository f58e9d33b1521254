"""A back end whose tasks are threads of this process, for the tests that do not ask for ``sc``.

Everything past the tasks is real: the control channel, the fork server, the workers and MPI.
"""

import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

from pyspark import TaskContext, cloudpickle
from pyspark.sql import SparkSession

from tfspark.spark import backends, context
from tfspark.spark.backend import Backend, Cache, TaskCounts

SLOTS = 3
_task = threading.local()


class LazyPartitions:
    """``compute`` takes a partition's number, and gives its items."""

    def __init__(self, count, compute):
        self.count, self.compute = count, compute

    def mapPartitionsWithIndex(self, function):
        def compute(number):
            own = cloudpickle.loads(cloudpickle.dumps(function))  # as a task would get it
            return own(number, iter(self.compute(number)))

        return LazyPartitions(self.count, compute)

    def mapPartitions(self, function):
        return self.mapPartitionsWithIndex(lambda _, items: function(items))

    def partitionBy(self, count, choose):
        pairs = _once(self.collect)
        return LazyPartitions(count, lambda n: [p for p in pairs() if choose(p[0]) % count == n])

    def collect(self):
        def run(number):
            _task.context = SimpleNamespace(
                partitionId=lambda: number, attemptNumber=lambda: 0, resources=dict, cpus=lambda: 1
            )
            return list(self.compute(number))

        with ThreadPoolExecutor(SLOTS) as slots:
            return [item for items in slots.map(run, range(self.count)) for item in items]


class ListCache(Cache):
    def __init__(self, owner, partitions, summary, stores):
        self.owner, self._summary = owner, summary
        self._items = LazyPartitions(partitions.count, partitions.compute)
        if stores:
            self._items.compute = cache(lambda number: list(partitions.compute(number)))

    def items(self, most_partitions=None):
        return self._items

    def collect(self):
        return [item for item in self._items.collect() if isinstance(item, self._summary)]

    def unpersist(self):
        pass


class ThreadBackend(Backend):
    is_reachable, master, python = True, f"local[{SLOTS}]", "python"
    kind = "pool of threads"

    def __init__(self):
        self._running = Counter()

    def conf(self):
        return {}

    def is_stopped(self):
        return False

    def parallelism(self):
        return SLOTS

    def addresses(self):
        return "127.0.0.1", "127.0.0.1"

    def range(self, count):
        return LazyPartitions(count, lambda number: [number])

    def union(self, parts):
        places = [(part, number) for part in parts for number in range(part.count)]
        return LazyPartitions(len(places), lambda n: places[n][0].compute(places[n][1]))

    def broadcast(self, value):
        return SimpleNamespace(value=value)

    def distribute(self, groups):
        groups = list(groups)
        return LazyPartitions(len(groups), groups.__getitem__)

    def without_locality(self, shuffled):
        return shuffled

    def cache(self, partitions, summary, stores=True):
        return ListCache(self, partitions, summary, stores)

    def arrow_batches(self, frame):
        raise TypeError("a test with a DataFrame needs the fixture sc")

    def start_thread(self, target):
        threading.Thread(target=target, daemon=True).start()

    def collect(self, partitions, tag, doing):
        self._running[tag] = 1
        try:
            return partitions.collect()
        except Exception:
            raise RuntimeError(traceback.format_exc()) from None  # as Spark reports it
        finally:
            del self._running[tag]

    def task_counts(self, tag):
        return TaskCounts(self._running[tag])

    def _nothing(self, *_):
        pass

    prepare = delete_shuffle = cancel = _nothing


def _once(function):
    lock, cached = threading.Lock(), cache(function)

    def call():
        with lock:
            return cached()

    return call


_BACKEND = ThreadBackend()


def install(monkeypatch):
    def of(owner, real=backends.of):
        return _BACKEND if isinstance(owner, LazyPartitions | ListCache) else real(owner)

    def session(*_):
        raise TypeError("a test with a Spark session needs the fixture sc")

    monkeypatch.setattr(backends, "of", of)
    monkeypatch.setattr(backends, "current", lambda: _BACKEND)
    monkeypatch.setattr(backends, "running", lambda: _BACKEND)
    monkeypatch.setattr(backends, "session", session)
    monkeypatch.setattr(SparkSession.Builder, "getOrCreate", session)
    monkeypatch.setattr(context, "init_nncontext", session)
    monkeypatch.setattr(TaskContext, "get", lambda: getattr(_task, "context", None))
