"""Divides a ``tf.data`` pipeline into a source for the driver, and maps for the workers.

The plan is made from the last stage backwards. A stage that has no counterpart on the workers
becomes the source, together with all before it, and must then give the same records every time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from tfspark.graph.maps import batch_maps
from tfspark.graph.maps.stages import Map, Record, Zip, apply, is_random
from tfspark.log import warn
from tfspark.spark.sources import tf_data_stages as stages
from tfspark.spark.sources.tf_data_stages import inputs_of, kind_of, number

_unconverted = tf.autograph.experimental.do_not_convert


class Shuffle(NamedTuple):
    """Two equal ones reorder their elements alike."""

    of_batches: bool
    identity: Hashable


@dataclass(frozen=True)
class Plan:
    source: Any  # None in a branch of a zip that only repeats a constant
    stages: tuple[Map | Zip, ...] = ()
    holds_batches: bool = False  # the source's elements are batches, of sizes yet to be seen
    batch_size: int | None = None
    drops_remainder: bool = False
    pad_values: tuple[Any, ...] | None = None  # for each part of a record, if batches are padded
    shuffles: tuple[Shuffle, ...] = ()
    repeats: str = ""  # 'records' or 'batches', if those go on for ever
    ignores_errors: bool = False
    may_change: bool = False  # the source calls Python, so only reading it twice tells
    was_read: bool = False  # its first records, to try a map on

    def records(self) -> Any:
        """The single records that the plan gives, as a dataset of flat tuples."""

        def run(*element: Any) -> tuple[Any, ...]:
            return tuple(apply(self.stages, tf.nest.flatten(element), Record()))

        source = self.source.unbatch() if self.holds_batches else self.source
        return source.map(_unconverted(run))


@dataclass(frozen=True)
class Planner:
    argument: str  # for messages
    moves_maps: bool

    def plan(self, stage: Any, are_batches: bool) -> Plan:
        """``are_batches`` says that the stage's elements are batches of records."""
        kind = kind_of(stage)
        if kind == "Zip":
            return self._zip(stage, are_batches) or self._source(stage, are_batches)
        if kind == "Map":
            return self._map(stage, are_batches)
        if kind in ("Batch", "PaddedBatch"):
            return (are_batches and self._batch(stage)) or self._source(stage, are_batches)
        if kind == "Unbatch":
            return (not are_batches and self._unbatch(stage)) or self._source(stage, are_batches)
        return self._in_order(stage, are_batches) or self._source(stage, are_batches)

    def _source(self, stage: Any, are_batches: bool, reason: str = "") -> Plan:
        reason = reason or stages.why_on_driver(stage)
        stages.refuse_random(self.argument, stage, reason)
        if stages.is_endless(stage):
            raise endless(self.argument)
        found = list(stages.all_stages(stage))
        return Plan(
            stages.without_shuffles(self.argument, stage, reason),
            holds_batches=are_batches,
            shuffles=(Shuffle(are_batches, object()),)
            if any(map(stages.reshuffles, found))
            else (),
            may_change=any(f.has_hidden_state for s in found for f in stages.functions_of(s)),
        )

    def _in_order(self, stage: Any, are_batches: bool) -> Plan | None:
        """The stages that only choose, repeat or reorder their input's elements."""
        kind = kind_of(stage)
        is_known = kind in ("IgnoreErrors", "Repeat", "Restructured", "Skip", "Take")
        if not (is_known or kind in stages.PASS_THROUGH or stages.reshuffles(stage)):
            return None
        if kind in ("Skip", "Take") and stages.is_endless(inputs_of(stage)[0]):
            return None
        if kind == "Restructured" and not is_dense(stage.element_spec):
            return None
        plan = self.plan(inputs_of(stage)[0], are_batches)
        if kind == "Cache":
            return replace(plan, stages=tuple(each.cached() for each in plan.stages))
        if kind == "Shuffle":
            seeds = number(stage._seed), number(stage._seed2)
            alike = (*seeds, number(stage._buffer_size), number(plan.source.cardinality()))
            own = Shuffle(are_batches, alike if any(seeds) else object())
            return replace(plan, shuffles=(*plan.shuffles, own))
        if kind == "IgnoreErrors":
            source = plan.source.ignore_errors()
            return replace(plan, source=source, ignores_errors=bool(plan.stages))
        if kind not in ("Repeat", "Skip", "Take"):
            return plan
        if (count := number(stage._count)) == -1 and kind == "Repeat":
            return replace(plan, repeats=plan.repeats or ("batches" if are_batches else "records"))
        if count is None or plan.ignores_errors:
            return None
        if kind == "Repeat":
            return None if plan.batch_size else replace(plan, source=plan.source.repeat(count))
        if plan.shuffles:
            return None
        choose = plan.source.take if kind == "Take" else plan.source.skip
        return replace(plan, source=choose(max(-1, count * (plan.batch_size or 1))))

    def _map(self, stage: Any, are_batches: bool) -> Plan:
        (function,), (before,) = stages.functions_of(stage), inputs_of(stage)
        if not self.moves_maps:
            reason = "transform= takes the pipeline's elements; use dataset.map in its place"
            return self._source(stage, are_batches, reason)
        if function.obstacle:
            reason = (
                f"a map {function.obstacle}; write that map with TensorFlow's ops, or put it "
                "before batch() and all that is random"
            )
            return self._source(stage, are_batches, reason)
        plan = self.plan(before, are_batches)
        if not (plan.stages or is_dense(before.element_spec)):
            return self._source(stage, are_batches)
        if not are_batches:
            return replace(plan, stages=(*plan.stages, function))
        if plan.may_change and not (plan.shuffles or is_random([*plan.stages, function])):
            return self._source(stage, are_batches)  # a trial might use up a generator's records
        try:
            function, pad_values = self._for_records(function, plan, before.element_spec)
        except batch_maps.NeedsBatches as cause:
            reason = (
                f"a map after batch() {cause}; put a map of one record before batch(), and mix "
                "records in the model or its train_step"
            )
        else:
            moved = (*plan.stages, function)
            return replace(plan, stages=moved, pad_values=pad_values, was_read=True)
        return self._source(stage, are_batches, reason)

    def _for_records(self, function: Map, plan: Plan, batch: Any) -> tuple[Map, Any]:
        if not tf.executing_eagerly():
            raise batch_maps.NeedsBatches("can be tried only in eager mode")
        if not (is_dense(batch) and is_dense(function.output_spec)):
            raise batch_maps.NeedsBatches("takes or returns a tensor that is not dense")
        size = plan.batch_size or len(tf.nest.flatten(next(iter(plan.source), [[]]))[0])
        count = max(size, batch_maps.RECORDS)
        stride = max(1, number(plan.source.cardinality()) // count)  # the source may be sorted
        records = replace(plan, source=plan.source.shard(stride, 0)).records()
        records = records.ignore_errors().take(count).shuffle(count, seed=0)
        function, pad_values = batch_maps.for_records(function, records, size, plan.pad_values)
        if function.rows > 1:
            warn(
                f"a map of {self.argument} has the batch size built in, so each record costs as "
                f"much as a batch; put that map before batch(){function.where}"
            )
        return function, pad_values

    def _batch(self, stage: Any) -> Plan | None:
        (before,), size = inputs_of(stage), number(stage._batch_size)
        if size is None or not is_dense(stage.element_spec):
            return None
        plan = self.plan(before, False)
        plan = replace(plan, batch_size=size, drops_remainder=bool(number(stage._drop_remainder)))
        if kind_of(stage) == "Batch":
            return plan
        shapes = list(map(number, tf.nest.flatten(stage._padded_shapes)))
        values = tuple(map(number, tf.nest.flatten(stage._padding_values)))
        if None in shapes or None in values:
            return None
        specs = tf.nest.flatten(before.element_spec)
        pairs = zip(shapes, specs, strict=True)
        if any([None if n < 0 else n for n in own] != shape_of(spec) for own, spec in pairs):
            if not self.moves_maps:
                return None
            pad = Map.trace(_unconverted(partial(_padded, shapes, values)), before.element_spec)
            plan = replace(plan, stages=(*plan.stages, pad))
        return replace(plan, pad_values=values)

    def _unbatch(self, stage: Any) -> Plan | None:
        (before,) = inputs_of(stage)
        if not stages.is_batched(before):
            return None
        plan = self.plan(before, True)
        if plan.pad_values or plan.drops_remainder:  # the records depend on their batches
            return None
        source = plan.source.unbatch() if plan.holds_batches else plan.source
        return replace(
            plan,
            source=source,
            holds_batches=False,
            batch_size=None,
            shuffles=tuple(each._replace(of_batches=False) for each in plan.shuffles),
            repeats=plan.repeats and "records",
        )

    def _zip(self, stage: Any, are_batches: bool) -> Plan | None:
        branches = list(map(stages.unwrapped, tf.nest.flatten(stage._datasets)))
        constants = [None if are_batches else self._constant(each) for each in branches]
        read = [each for each, own in zip(branches, constants, strict=True) if own is None]
        if not read or any(map(stages.is_endless, read)):
            return None
        plans = [
            own or self.plan(each, are_batches)
            for each, own in zip(branches, constants, strict=True)
        ]
        sourced = [plan for plan in plans if plan.source is not None]
        if len({(p.batch_size, p.drops_remainder, p.shuffles) for p in sourced}) > 1:
            return None
        if any(
            p.holds_batches or p.ignores_errors or not is_dense(p.source.element_spec)
            for p in sourced
        ):
            return None
        moved: tuple[Zip, ...]
        if not any(plan.stages for plan in plans):  # so that the source is nested as the zip is
            sources, moved = (
                tf.nest.pack_sequence_as(stage._datasets, [p.source for p in plans]),
                (),
            )
        else:
            sources = tuple(plan.source for plan in sourced)
            moved = (Zip([(_parts(plan.source), plan.stages) for plan in plans]),)
        pad_values = [
            value
            for plan, each in zip(plans, branches, strict=True)
            for value in plan.pad_values or [None] * _parts(each)
        ]
        return replace(
            sourced[0],
            source=tf.data.Dataset.zip(sources),
            stages=moved,
            pad_values=tuple(pad_values) if any(plan.pad_values for plan in plans) else None,
            may_change=any(plan.may_change for plan in plans),
            was_read=any(plan.was_read for plan in plans),
        )

    def _constant(self, stage: Any) -> Plan | None:
        """``from_tensors(x).repeat()``, which is sent once, and not with every record."""
        is_repeated = kind_of(stage) == "Repeat" and stages.is_endless(stage)
        if not (is_repeated and self.moves_maps and tf.executing_eagerly()):
            return None
        if kind_of(before := inputs_of(stage)[0]) != "Tensor" or not is_dense(before.element_spec):
            return None
        value = before.get_single_element()
        return Plan(None, (Map.trace(_unconverted(lambda: value), ()),))


def endless(argument: str) -> ValueError:
    return ValueError(
        f"{argument} repeats or never ends; leave out .repeat(), and set the number of epochs. "
        "KerasModel.fit takes a last repeat() with steps_per_epoch or validation_steps"
    )


def shape_of(spec: Any) -> list[int | None] | None:
    """The shape of a dense part. A row of a ragged tensor is one, under a ragged spec."""
    is_row = isinstance(spec, tf.RaggedTensorSpec) and not spec.ragged_rank
    is_known = (is_row or isinstance(spec, tf.TensorSpec)) and spec.shape.rank is not None
    return spec.shape.as_list() if is_known else None


def is_dense(element: Any) -> bool:
    return all(shape_of(spec) is not None for spec in tf.nest.flatten(element))


def _parts(dataset: Any) -> int:
    return 0 if dataset is None else len(tf.nest.flatten(dataset.element_spec))


def _padded(shapes: Sequence[Any], values: Sequence[Any], *element: Any) -> tuple[Any, ...]:
    """Pad a record's parts to the sizes that ``padded_batch`` was given."""

    def pad(part: tf.Tensor, shape: Sequence[int], value: Any) -> tf.Tensor:
        sizes = tf.shape(part)
        after = [[0, 0 if size < 0 else size - sizes[axis]] for axis, size in enumerate(shape)]
        return (
            tf.pad(part, after, constant_values=tf.constant(value, part.dtype)) if shape else part
        )

    return tuple(map(pad, tf.nest.flatten(element), shapes, values))
