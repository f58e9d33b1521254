"""A dataset's maps, and the graph that runs them on each record of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from tfspark.data.processor import TracedMaps
from tfspark.data.schema import FieldSpec, Schema
from tfspark.data.transform import Transform
from tfspark.graph import op_libraries
from tfspark.graph.clone import require_small_enough
from tfspark.graph.maps.resources import Capture, copies_of
from tfspark.graph.maps.runner import MapRunner, Program
from tfspark.graph.maps.stages import (
    Map,
    Record,
    Stage,
    Zip,
    apply,
    cast_floats,
    is_random,
    maps_in,
)
from tfspark.graph.maps.vectorizing import vectorized
from tfspark.graph.traversal import ancestors
from tfspark.tracebacks import SourceLine


class Rows(NamedTuple):
    """One input of a batch. ``shapes`` has each record's shape, if that varies."""

    values: tf.Tensor  # given as a padded batch; returned, if the shape varies, flat and joined
    shapes: tf.Tensor | None = None


class Mapped(NamedTuple):
    outputs: list[Rows]
    fills: list[tf.Operation]  # of the tables and variables, to run once
    lines: list[SourceLine]  # see ``runner.LINE_MARK``


@dataclass(frozen=True, eq=False)
class Maps(TracedMaps):
    """Takes records of the schema ``given`` to ``schema``, after any Python ``transform``."""

    stages: tuple[Stage, ...]
    given: Schema
    schema: Schema
    transform: Callable[[Any], Any] | None = None
    #: The leading stages that are a tf.data pipeline's. Its elements are the dataset's records.
    pipeline: Maps | None = None

    def after_pipeline(self) -> Maps | None:
        """The maps that records from elsewhere go through, if there are any."""
        if self.pipeline is None:
            return self
        stages = self.stages[len(self.pipeline.stages) :]
        return Maps(stages, self.pipeline.schema, self.schema) if stages else None

    @cached_property
    def traced(self) -> tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]:
        """The inputs and the outputs of one record, in a function's graph of their own."""

        def record(*parts: tf.Tensor) -> None:
            found.append((parts, self._record(parts, Record())))

        found: list[tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]] = []
        specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in self.given.specs]
        with tf.__internal__.eager_context.eager_mode():
            tf.function(record, autograph=False).get_concrete_function(*specs)
        return found[-1]

    @cached_property
    def lineage(self) -> list[set[int]]:
        """For each output, the numbers of the inputs that it is computed from."""
        parts, outputs = self.traced
        behind = (ancestors([output], follow=lambda op: op.inputs) for output in outputs)
        return [{n for n, part in enumerate(parts) if part.op in ops} for ops in behind]

    def needs(self, outputs: Sequence[int]) -> tuple[int, ...]:
        """The inputs that these outputs need. There is at least one, to count the records by."""
        return tuple(sorted({each for number in outputs for each in self.lineage[number]})) or (0,)

    def signature(self) -> Any:
        """Equal for two traces of the same functions."""
        return [each.signature() if isinstance(each, Map | Zip) else each for each in self.stages]

    @property
    def is_random(self) -> bool:
        return is_random(self.stages)

    def captures(self) -> list[Capture]:
        captures = (each for own in maps_in(self.stages) for each in own.captures)
        return list({id(each.tensor): each for each in captures}.values())

    def add_to_graph(
        self, inputs: Mapping[int, Rows], keys: tf.Tensor, outputs: Sequence[int]
    ) -> Mapped:
        """Add the maps of a batch to the default graph. ``keys`` has two for each record."""
        (copies, fills), lines = copies_of(self.captures()), list[SourceLine]()
        specs = [self.schema.specs[number] for number in outputs]

        def mapped(parts: Mapping[int, Any], row: Any = 0, is_batch: bool = False) -> list[Any]:
            record = Record(keys[row], copies, is_batch)
            results = self._record(list(map(parts.get, range(len(self.given.specs)))), record)
            lines[:] = record.replay.lines
            return [results[number] for number in outputs]

        def step(row: tf.Tensor, arrays: list[list[tf.TensorArray]]) -> tuple[Any, Any]:
            parts = {n: _row(self.given.specs[n], rows, row) for n, rows in inputs.items()}
            pairs = zip(specs, arrays, mapped(parts, row), strict=True)
            return row + 1, [_written(spec, own, row, result) for spec, own, result in pairs]

        @tf.function(autograph=False)  # which keeps the order of ops on a generator's state
        def loop() -> list[Rows]:
            count = tf.shape(keys)[0]
            start = (tf.constant(0), [_arrays(spec, count) for spec in specs])
            _, arrays = tf.while_loop(
                lambda row, _: row < count, step, start, parallel_iterations=1
            )
            return [
                Rows(own[0].concat(), own[1].stack()) if spec.varies else Rows(own[0].stack())
                for spec, own in zip(specs, arrays, strict=True)
            ]

        batch, results = {number: rows.values for number, rows in inputs.items()}, None
        if not any(spec.varies for spec in (*self.given.specs, *self.schema.specs)):
            if all(isinstance(each, Map) and each.takes_any_batch for each in self.stages):
                results = tf.function(lambda: mapped(batch, is_batch=True), autograph=False)()
            elif not self.is_random:
                results = vectorized(mapped, batch)
        if results is None:
            return Mapped(loop(), fills, lines)
        shapes = ([None, *spec.shape] for spec in specs)
        return Mapped(list(map(Rows, map(tf.ensure_shape, results, shapes))), fills, lines)

    def runner(
        self,
        split: str | None,
        transform: Transform | None,
        threads: int,
        outputs: Sequence[int] | None = None,
    ) -> MapRunner:
        """Compile the maps, with their variables and tables as they are now.

        With ``outputs``, the runner computes only those, and takes only what it ``needs``.
        """
        numbers = range(len(self.given.specs)) if outputs is None else self.needs(outputs)
        outputs = range(len(self.schema.specs)) if outputs is None else outputs
        with tf.Graph().as_default():
            keys = tf.compat.v1.placeholder(tf.int64, [None, 2])
            inputs = {number: _placeholders(self.given.specs[number]) for number in numbers}
            mapped = self.add_to_graph(inputs, keys, outputs)
        program = compiled([keys, *inputs.values()], mapped)
        specs = [self.schema.specs[number] for number in outputs]
        stored = self.given if transform is None else transform.stored
        return MapRunner(program, specs, self.given, stored, transform, split, threads)

    def with_stages(self, stages: Sequence[Stage], schema: Schema) -> Maps:
        """Doubles stay doubles, although ``schema`` narrows them: a model may yet ask for them."""
        return replace(self, stages=(*self.stages, *stages), schema=schema.with_doubles())

    def _record(self, parts: Sequence[Any], record: Record) -> list[Any]:
        """Stages flatten a dict by its sorted keys, and a schema in the order that it has."""
        results = apply(self.stages, tf.nest.flatten(self.given.nest(parts)), record)
        ordered = self.schema.parts(tf.nest.pack_sequence_as(self.schema.tree, results))
        return list(map(cast_floats, ordered, (spec.dtype for spec in self.schema.specs)))


def compiled(feeds: Sequence[Any], mapped: Mapped) -> Program:
    """The graph from ``feeds``, which are tensors and ``Rows``, to the outputs of ``mapped``."""
    require_small_enough(graph := feeds[0].graph)
    graph_def = graph.as_graph_def()
    op_libraries.record(graph_def)
    return Program(
        graph_def.SerializeToString(),
        feeds=_names(feeds),
        fetches=_names(mapped.outputs),
        fills=_names(mapped.fills),
        lines=list(map(str, mapped.lines)),
    )


def padded(spec: FieldSpec, rows: Rows) -> tf.Tensor:
    """An output of ``add_to_graph`` as a dense batch, padded as ``Column.batch`` pads it."""
    if rows.shapes is None:
        return rows.values
    longest = tf.maximum(tf.reduce_max(rows.shapes, 0), 0)
    is_value = tf.ones([tf.shape(rows.shapes)[0]], tf.bool)
    for axis in range(len(spec.shape)):
        inside = tf.sequence_mask(rows.shapes[:, axis], longest[axis])
        is_value = is_value[..., None] & inside[(slice(None), *[None] * axis)]
    values = tf.concat([tf.constant([spec.padding], spec.dtype), rows.values], 0)
    taken = tf.cast(tf.reshape(is_value, [-1]), tf.int64)
    batch = tf.reshape(tf.gather(values, tf.cumsum(taken) * taken), tf.shape(is_value))
    return tf.ensure_shape(batch, [None, *spec.shape])


def _placeholders(spec: FieldSpec) -> Rows:
    placeholder = tf.compat.v1.placeholder
    shapes = placeholder(tf.int64, [None, len(spec.shape)]) if spec.varies else None
    return Rows(placeholder(spec.dtype, [None, *spec.shape]), shapes)


def _names(nested: Any) -> list[str]:
    return [each.name for each in tf.nest.flatten(nested) if each is not None]


def _row(spec: FieldSpec, rows: Rows, row: tf.Tensor) -> tf.Tensor:
    value = tf.gather(rows.values, row)
    if rows.shapes is not None:
        value = tf.slice(value, tf.zeros([len(spec.shape)], tf.int64), rows.shapes[row])
    value.set_shape(spec.shape)
    return value


def _arrays(spec: FieldSpec, count: tf.Tensor) -> list[tf.TensorArray]:
    if not spec.varies:
        return [tf.TensorArray(spec.dtype, count, element_shape=spec.shape)]
    return [
        tf.TensorArray(spec.dtype, count, element_shape=[None], infer_shape=False),
        tf.TensorArray(tf.int64, count, element_shape=[len(spec.shape)]),
    ]


def _written(
    spec: FieldSpec, arrays: Sequence[tf.TensorArray], row: tf.Tensor, value: tf.Tensor
) -> list[tf.TensorArray]:
    if not spec.varies:
        return [arrays[0].write(row, value)]
    value = tf.ensure_shape(value, spec.shape)
    flat, shape = tf.reshape(value, [-1]), tf.shape(value, tf.int64)
    return [arrays[0].write(row, flat), arrays[1].write(row, shape)]
