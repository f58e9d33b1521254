"""Broadcasts an ``InferenceGraph`` to Spark's Python workers, which share its weights."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pyspark import TaskContext

from tfspark.compiler.inference_graph import InferenceGraph
from tfspark.data.blocks import group_by_size
from tfspark.data.feeds import MakeRun, Run
from tfspark.graph.preload import import_tensorflow
from tfspark.spark.backend import Backend, Shared
from tfspark.spark.executor_env import visible_gpus
from tfspark.spark.scoring.shared_weights import ArrayChunk, ArraySpecs, map_arrays

# Spark's default 1 GB heap can serve any number of broadcasts of this size.
_CHUNK_BYTES = 16 << 20
_GRAPH = ""  # the name under which the GraphDef is sent along with the weights
_CACHED_MODELS = 2  # so that a query with two models does not reload them by turns
_loaded: dict[str, LoadedModel] = {}


class LoadedModel(NamedTuple):
    graph: Any  # a tf.Graph, which this module cannot name without importing TensorFlow
    make_run: MakeRun


@dataclass(frozen=True, eq=False)
class _BroadcastArrays:
    specs: ArraySpecs
    groups: Sequence[Shared]

    @classmethod
    def create(cls, backend: Backend, arrays: Mapping[str, np.ndarray]) -> _BroadcastArrays:
        specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        return cls(specs, list(map(backend.broadcast, chunk_arrays(arrays))))

    def chunks(self) -> Iterator[ArrayChunk]:
        return (chunk for group in self.groups for chunk in _read_uncached(group))

    def joined(self) -> dict[str, np.ndarray]:
        arrays = {name: np.empty(*spec) for name, spec in self.specs.items()}
        for name, start, elements in self.chunks():
            arrays[name].reshape(-1)[start : start + len(elements)] = elements
        return arrays

    def mapped(self, token: str) -> dict[str, np.ndarray]:
        if not hasattr(os, "memfd_create"):  # some builds of Python lack it
            return self.joined()
        return map_arrays(token, self.specs, self.chunks)


@dataclass(frozen=True, eq=False)
class BroadcastModel:
    net: InferenceGraph  # without its graph and weights
    token: str  # identifies the model in a worker's cache
    numbers: _BroadcastArrays
    strings: _BroadcastArrays  # Python's objects, which processes cannot share

    @classmethod
    def create(cls, backend: Backend, net: InferenceGraph) -> BroadcastModel:
        backend.prepare()
        arrays = {_GRAPH: np.frombuffer(net.graph_def, np.uint8), **net.weights}
        strings = {name: arrays.pop(name) for name in net.weights if arrays[name].dtype == object}
        return cls(
            replace(net, graph_def=b"", weights={}),
            uuid.uuid4().hex,
            _BroadcastArrays.create(backend, arrays),
            _BroadcastArrays.create(backend, strings),
        )

    def callable(self, feeds: Iterable[str], fetches: Iterable[str]) -> Run:
        return self.load().make_run(tuple(feeds), tuple(fetches))

    def load(self) -> LoadedModel:
        """Return the model in this task, from the process's cache if it is there."""
        task = TaskContext.get()
        assert task is not None
        gpu = visible_gpus(task.resources(), os.environ).partition(",")[0]
        key = self.token + gpu  # Spark may give this process's next task another GPU
        loaded = _loaded.pop(key, None)
        while len(_loaded) >= _CACHED_MODELS:
            del _loaded[next(iter(_loaded))]
        _loaded[key] = loaded or self._open(task.cpus(), gpu)
        return _loaded[key]

    def _open(self, threads: int, gpu: str) -> LoadedModel:
        import_tensorflow()
        from tfspark.graph.session import make_callable
        from tfspark.spark.scoring.gpus import open_session_on

        arrays = self.numbers.mapped(self.token) | self.strings.joined()
        net = replace(self.net, graph_def=arrays.pop(_GRAPH).tobytes(), weights=arrays)
        session = open_session_on(gpu, net, threads)
        return LoadedModel(session.graph, cache(partial(make_callable, session)))


def chunk_arrays(arrays: Mapping[str, np.ndarray]) -> Iterator[list[ArrayChunk]]:
    """Split the arrays into groups of chunks, each small enough for one broadcast."""
    chunks = (chunk for name, array in arrays.items() for chunk in _chunks(name, array))
    return group_by_size(chunks, lambda chunk: chunk[2].nbytes, _CHUNK_BYTES)


def _chunks(name: str, array: np.ndarray) -> list[ArrayChunk]:
    flat, step = array.reshape(-1), _CHUNK_BYTES // array.itemsize
    return [(name, start, flat[start : start + step]) for start in range(0, flat.size, step)]


def _read_uncached(group: Shared) -> Any:
    """Read a broadcast without leaving its value cached, which would double the model's memory.

    Uses private PySpark attributes, since a task has no public way to drop the cached value.
    """
    value = group.value
    if "_path" in vars(group):  # with encryption there is no file to read it from again
        vars(group).pop("_value", None)
    return value
