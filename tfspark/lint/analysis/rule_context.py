"""The context that a rule gets: one symbolic run of the graph, and its analyses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.nodes import Graph
from tfspark.graph.symbolic.values import OpResult, SymbolicRun, Value, nearest_first, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_axes import BatchAxes, batch_axes
from tfspark.lint.analysis.losses import CrossEntropy, cross_entropies
from tfspark.lint.analysis.origins import Origins, data_inputs
from tfspark.lint.analysis.probabilities import (
    LogLikelihood,
    Softmax,
    as_softmax,
    probability_producers,
)
from tfspark.lint.analysis.terms import data_terms

if TYPE_CHECKING:  # the rules import this module, and --explain needs no TensorFlow
    from tfspark.graph.symbolic.feeds import Feeds

_SCORING = kinds.PRODUCTS | kinds.CROSS_ENTROPIES | {"GatherNd", "GatherV2"}


@dataclass(eq=False, repr=False)
class RuleContext:
    """One symbolic run. ``distinct`` says that the batch size equals no other size in the graph.

    If open sizes were given values, ``unfilled`` is the context in which they are still open.
    """

    graph: Graph
    feeds: Feeds
    run: SymbolicRun
    distinct: bool
    _unfilled: RuleContext | None

    def __post_init__(self) -> None:
        self.rows, self.unfilled = self.run.rows, self._unfilled or self

    @cached_property
    def ops(self) -> list[OpResult]:
        """The ops whose values reach the loss, in order of evaluation."""
        live = set(upstream((value.op for value in self.run.results), data_inputs))
        return [op for op in self.run.ops if op in live]

    def of_type(self, types: Iterable[str]) -> list[OpResult]:
        """Returns the ops of some types, in order of evaluation."""
        places = chain.from_iterable(self._places.get(op_type, ()) for op_type in types)
        return [self.ops[place] for place in sorted(places)]

    def scoring(self, types: Iterable[str]) -> Iterator[tuple[OpResult, Value, Value]]:
        """Yields the ops of some types in which a prediction meets a label, with those two."""
        for op in self.of_type(types):
            if pair := self.origins.prediction_and_label(op.inputs):
                yield op, *pair

    def of_metrics(self) -> RuleContext:
        """Returns the context of the same run, with the metrics in the place of the loss."""
        run = replace(self.run, results=self.run.metrics)
        return replace(self, run=run, _unfilled=self.unfilled)

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.run, list(self.feeds.inputs), self.graph.frozen, self._batch_axes)

    @cached_property
    def cross_entropies(self) -> list[CrossEntropy]:
        return list(cross_entropies(self.ops, self._consumers, self.origins))

    @cached_property
    def terms(self) -> list[Value]:
        return data_terms(self.run.results, self.origins)

    @cached_property
    def softmaxes(self) -> list[Softmax]:
        return list(filter(None, map(as_softmax, self.of_type(kinds.SOFTMAXES | kinds.DIVISIONS))))

    @cached_property
    def log_likelihoods(self) -> list[LogLikelihood]:
        """The logarithms of predictions that labels weigh, index or meet in a loss op."""
        origins = self.origins

        def scales(op: OpResult) -> bool:
            if op.type in kinds.PRODUCTS:
                return not any(origins[value].is_label for value in op.inputs)
            return op.type == "Neg" or op.type in kinds.REARRANGEMENTS

        return [
            LogLikelihood(log, op, logarithm, labels, probability_producers(log.inputs[0], origins))
            for log in self.of_type(["Log", "LogSoftmax"])
            if origins[log.outputs[0]].is_prediction
            for op, logarithm in self.uses(log.outputs[0], scales)
            if op.type in _SCORING and origins[labels := flow.other_operand(op, logarithm)].is_label
        ]

    def batch_axes(self, value: Value) -> BatchAxes:
        return self._batch_axes.get(value, {})

    def record_axes(self, value: Value) -> list[int]:
        """Returns the axes within a record, except those of size 1."""
        batch = self.batch_axes(value)
        return [axis for axis, size in enumerate(value.dims) if size != 1 and axis not in batch]

    def consumers(self, value: Value) -> list[OpResult]:
        """Returns the ops that take this value on its way to the loss."""
        return self._consumers.get(value, [])

    def uses(
        self, value: Value, through: Container[str] | Callable[[OpResult], bool]
    ) -> Iterator[tuple[OpResult, Value]]:
        """Yields each op that takes the value, with its operand, past the ops in ``through``."""
        passes = through if callable(through) else lambda op: op.type in through

        def onward(current: Value) -> list[Value]:
            return [
                output for op in filter(passes, self.consumers(current)) for output in op.outputs
            ]

        reached = nearest_first([value], onward)
        return ((op, used) for used in reached for op in self.consumers(used) if not passes(op))

    def same_op(self, op: OpResult, other: RuleContext) -> OpResult | None:
        """Returns the op of this context that corresponds to an op of ``other``."""
        return self._by_key.get(other._keys[op])

    def same_value(self, value: Value, other: RuleContext) -> Value | None:
        """Returns the value that corresponds to one of ``other``, unless it follows a failure."""
        same = self.same_op(value.op, other)
        if same is None or same.failures or value.index >= len(same.outputs):
            return None
        return same.outputs[value.index]

    @cached_property
    def _batch_axes(self) -> dict[Value, BatchAxes]:
        return batch_axes(self.run, self.feeds.batch_axis, self.distinct)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, op in enumerate(self.ops):
            places.setdefault(op.type, []).append(place)
        return places

    @cached_property
    def _consumers(self) -> dict[Value, list[OpResult]]:
        consumers: dict[Value, list[OpResult]] = {}
        for op in self.ops:
            for value in dict.fromkeys(data_inputs(op)):
                consumers.setdefault(value, []).append(op)
        return consumers

    @cached_property
    def _keys(self) -> dict[OpResult, tuple[Any, ...]]:
        counts: Counter[Any] = Counter()
        keys = {}
        for op in self.run.ops:
            place = (op.scope, op.node, op.type)
            keys[op] = (place, counts[place])
            counts[place] += 1
        return keys

    @cached_property
    def _by_key(self) -> dict[tuple[Any, ...], OpResult]:
        return {key: op for op, key in self._keys.items()}
