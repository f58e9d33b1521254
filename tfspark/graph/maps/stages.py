"""The steps that take a record to a new one. Each works on the record's flattened parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

from tfspark.graph.graph_defs import fingerprint, reachable_nodes
from tfspark.graph.maps.draws import STATELESS, has_seeds
from tfspark.graph.maps.replay import Replay
from tfspark.graph.maps.resources import Capture, Kind, captures_of
from tfspark.graph.op_types import PYTHON_CALLS
from tfspark.tracebacks import frames_of, user_line


@dataclass
class Record:
    """What the stages of one record share while they are added to a graph."""

    #: Two: one for this epoch, and one for all epochs.
    keys: tf.Tensor = field(default_factory=lambda: tf.zeros([2], tf.int64))
    copies: Mapping[int, tf.Tensor] = field(default_factory=dict)  # by ``id`` of a captured tensor
    is_batch: bool = False  # the parts are those of many records, for maps that take any batch
    replay: Replay = field(default_factory=Replay)
    _generators: dict[int, tf.Tensor] = field(default_factory=dict)

    def captured(self, capture: Capture, key: tf.Tensor) -> tf.Tensor:
        own = id(capture.tensor)
        if capture.kind != Kind.GENERATOR:
            return self.copies.get(own, capture.tensor)
        if own not in self._generators:
            self._generators[own] = self.replay.streams.generator(key, *capture.values())
        return self._generators[own]


@dataclass(frozen=True, eq=False)
class Map:
    """A function as tf.data traces it.

    tf.data's wrapper and its flat form of an element are private. They alone give a function the
    arguments that ``Dataset.map`` gives it, and a pipeline's stages hold nothing else.
    """

    traced: Any
    captures: Sequence[Capture]
    is_random: bool
    has_hidden_state: bool  # it calls Python or changes a resource, so it may not repeat
    obstacle: str  # why the workers cannot run it, if they cannot
    rows: int = 0  # if it takes batches, how many copies of a record it is given
    is_cached: bool = False  # a ``cache()`` follows it, so it draws the same in every epoch

    @classmethod
    def trace(cls, function: Callable[..., Any], element: Any) -> Map:
        return cls.of(StructuredFunctionWrapper(function, "map", input_structure=element))

    @classmethod
    def of(cls, traced: Any) -> Map:
        graph = traced.function.graph
        graph_def = graph.as_graph_def()
        nodes, captures = list(reachable_nodes(graph_def)), list(captures_of(graph, graph_def))
        kinds = {each.kind for each in captures}
        random = {node.op for node in nodes if _draws(node)}
        has_python = any(node.op in PYTHON_CALLS for node in nodes)
        obstacles = {
            "calls Python, through py_function or numpy_function": has_python,
            "changes a variable or a table": Kind.CHANGED in kinds,
            "uses a resource that is no eager variable or lookup table": Kind.OTHER in kinds,
            "makes a tf.data dataset": any("Dataset" in node.op for node in nodes),
            **{f"uses {op}, which has no stateless form": True for op in random - STATELESS.keys()},
        }
        return cls(
            traced,
            captures,
            is_random=bool(random) or Kind.GENERATOR in kinds,
            has_hidden_state=has_python or Kind.CHANGED in kinds,
            obstacle=next((text for text, applies in obstacles.items() if applies), ""),
        )

    @property
    def input_spec(self) -> Any:
        return self.traced._input_structure

    @property
    def output_spec(self) -> Any:
        return self.traced.output_structure

    @property
    def takes_any_batch(self) -> bool:
        """Whether it was written for batches, and gives a record the same in any batch."""
        is_open = self.rows == 1 and all(
            s.shape[0] is None for s in tf.nest.flatten(self.input_spec)
        )
        return is_open and not self.is_random

    @property
    def where(self) -> str:
        """A suffix for an error message that shows a line of the function."""
        ops = self.traced.function.graph.get_operations()
        ordered = sorted(ops, key=lambda op: (op.type not in STATELESS, op.type == "Placeholder"))
        line = next(filter(None, (user_line(frames_of(op)) for op in ordered)), None)
        return f"\n  --> {line}" if line else ""

    def maps(self) -> Iterator[Map]:
        yield self

    def signature(self) -> Any:
        """Equal for two traces of one function."""
        captured = [
            each.values()[0].tobytes()
            if each.kind == Kind.CONSTANT and each.tensor.dtype != tf.string
            else id(each.tensor)
            for each in self.captures
        ]
        ops = fingerprint(self.traced.function.graph.as_graph_def())
        return ops, captured, self.rows, self.is_cached

    def cached(self) -> Map:
        return replace(self, is_cached=True)

    def apply(self, parts: Sequence[Any], record: Record) -> list[Any]:
        if not self.rows or record.is_batch:
            return self.call(parts, record)
        batch = [None if part is None else tf.stack([part] * self.rows) for part in parts]
        return [None if part is None else part[0] for part in self.call(batch, record)]

    def call(self, parts: Sequence[Any], record: Record) -> list[Any]:
        """Add the function's ops. A part that is None gives None for all that depends on it."""
        key, arguments = record.keys[int(self.is_cached)], list[Any]()
        for spec, part in zip(tf.nest.flatten(self.input_spec), parts, strict=True):
            arguments += (
                [None] * len(spec._flat_tensor_specs)
                if part is None
                else spec._to_tensor_list(cast_floats(part, getattr(spec, "dtype", None)))
            )
        arguments += [record.captured(each, key) for each in self.captures]
        results = iter(record.replay.function(self.traced.function.graph, arguments, key))
        outputs = []
        for spec in tf.nest.flatten(self.output_spec):
            own = list(islice(results, len(spec._flat_tensor_specs)))
            is_absent = any(each is None for each in own)
            outputs.append(None if is_absent else spec._from_compatible_tensor_list(own))
        return outputs


@dataclass(frozen=True, eq=False)
class Zip:
    """The branches of ``Dataset.zip``: each one's number of parts, and its stages."""

    branches: Sequence[tuple[int, Sequence[Map | Zip]]]

    def maps(self) -> Iterator[Map]:
        return (each for _, stages in self.branches for each in maps_in(stages))

    def signature(self) -> Any:
        return [(count, [each.signature() for each in own]) for count, own in self.branches]

    def cached(self) -> Zip:
        return Zip([(count, [each.cached() for each in own]) for count, own in self.branches])

    def apply(self, parts: Sequence[Any], record: Record) -> list[Any]:
        rest = iter(parts)
        return [
            part
            for count, stages in self.branches
            for part in apply(stages, list(islice(rest, count)), record)
        ]


class Branch(NamedTuple):
    """One dataset's stages in a ``Switch``, and where its parts are, with their shapes."""

    parts: Sequence[tuple[int, Sequence[int | None]]]
    stages: Sequence[Stage]


@dataclass(frozen=True, eq=False)
class Switch:
    """Runs the branch whose number is a record's first part. All return these ``dtypes``."""

    branches: Sequence[Branch]
    dtypes: Sequence[str]

    def maps(self) -> Iterator[Map]:
        return (each for branch in self.branches for each in maps_in(branch.stages))

    def apply(self, parts: Sequence[Any], record: Record) -> list[Any]:
        def run(branch: Branch) -> list[Any]:
            own = [tf.ensure_shape(parts[number], shape) for number, shape in branch.parts]
            return list(map(tf.cast, apply(branch.stages, own, record), self.dtypes))

        for own in self.maps():  # a later stage may use a generator too, so it is made out here
            for capture in own.captures:
                record.captured(capture, record.keys[int(own.is_cached)])
        return tf.nest.flatten(tf.switch_case(parts[0], [partial(run, b) for b in self.branches]))


class Stage(Protocol):
    def maps(self) -> Iterator[Map]: ...

    def apply(self, parts: Sequence[Any], record: Record) -> list[Any]: ...


def apply(stages: Sequence[Stage], parts: Sequence[Any], record: Record) -> list[Any]:
    for stage in stages:
        parts = stage.apply(parts, record)
    return list(parts)


def cast_floats(part: Any, dtype: Any) -> Any:
    """One map may take as float32 the doubles that another returns."""
    is_float = isinstance(part, tf.Tensor) and part.dtype.is_floating
    return tf.cast(part, dtype) if is_float else part


def is_random(stages: Sequence[Stage]) -> bool:
    return any(each.is_random for each in maps_in(stages))


def maps_in(stages: Sequence[Stage]) -> list[Map]:
    return [each for stage in stages for each in stage.maps()]


def _draws(node: Any) -> bool:
    return has_seeds(node) or node.op.startswith(("ShuffleDataset", "RandomDataset"))
