"""The context that a rule gets: one symbolic run of the graph, and its analyses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from tfspark.graph.symbolic.nodes import Graph
from tfspark.graph.symbolic.values import OpResult, SymbolicRun, Value, upstream
from tfspark.lint.analysis.batch_axes import BatchAxes, batch_axes
from tfspark.lint.analysis.losses import CrossEntropy, cross_entropies
from tfspark.lint.analysis.origins import Origins, data_inputs

if TYPE_CHECKING:  # the rules import this module, and --explain needs no TensorFlow
    from tfspark.graph.symbolic.feeds import Feeds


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

    def batch_axes(self, value: Value) -> BatchAxes:
        return self._batch_axes.get(value, {})

    def consumers(self, value: Value) -> list[OpResult]:
        """Returns the ops that take this value on its way to the loss."""
        return self._consumers.get(value, [])

    def uses(
        self, value: Value, through: Callable[[OpResult], bool]
    ) -> Iterator[tuple[OpResult, Value]]:
        """Yields each op that takes the value, with its operand, skipping ``through`` ops."""
        pending, seen = [value], {value}
        for current in pending:
            for op in self.consumers(current):
                if not through(op):
                    yield op, current
                    continue
                pending += [output for output in op.outputs if output not in seen]
                seen.update(op.outputs)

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
