"""One trace, with all that the rules may ask about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tfspark.lint.analysis.layout import Layout, batch_axes
from tfspark.lint.analysis.losses import CrossEntropy, cross_entropies
from tfspark.lint.analysis.origins import Origins, data_inputs
from tfspark.lint.graph.nodes import Graph
from tfspark.lint.infer.values import Step, Trace, Value, upstream

if TYPE_CHECKING:  # the rules import this module, and --explain needs no TensorFlow
    from tfspark.lint.analysis.feeds import Feeds


class View:
    """``distinct`` says that the batch size collides with no other size in the graph.

    Where sizes were made up for those that the inputs leave open, ``unfilled`` is the view
    without them.
    """

    def __init__(
        self, graph: Graph, feeds: Feeds, trace: Trace, distinct: bool, unfilled: View | None
    ) -> None:
        self.unfilled = unfilled or self
        self.graph, self.feeds, self.trace, self.distinct = graph, feeds, trace, distinct
        self.rows = trace.rows

    @cached_property
    def steps(self) -> list[Step]:
        """Those whose values reach the loss, in order."""
        live = set(upstream((value.step for value in self.trace.results), data_inputs))
        return [step for step in self.trace.steps if step in live]

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.trace, list(self.feeds.inputs), self.graph.frozen, self._layouts)

    @cached_property
    def cross_entropies(self) -> list[CrossEntropy]:
        return list(cross_entropies(self.steps, self._consumers, self.origins))

    def batch_axes(self, value: Value) -> Layout:
        return self._layouts.get(value, {})

    def consumers(self, value: Value) -> list[Step]:
        """The steps that take this value on its way to the loss."""
        return self._consumers.get(value, [])

    def uses(self, value: Value, through: Callable[[Step], bool]) -> Iterator[tuple[Step, Value]]:
        """Each step that takes this value, or what ``through`` steps make of it, and as what."""
        pending, seen = [value], {value}
        for current in pending:
            for step in self.consumers(current):
                if not through(step):
                    yield step, current
                    continue
                pending += [output for output in step.outputs if output not in seen]
                seen.update(step.outputs)

    def twin(self, step: Step, other: View) -> Step | None:
        """This view's counterpart of a step of ``other``."""
        return self._by_key.get(other._keys[step])

    def counterpart(self, value: Value, other: View) -> Value | None:
        """This view's counterpart of a value of ``other``, unless it follows a failure."""
        twin = self.twin(value.step, other)
        if twin is None or twin.failures or value.index >= len(twin.outputs):
            return None
        return twin.outputs[value.index]

    @cached_property
    def _layouts(self) -> dict[Value, Layout]:
        return batch_axes(self.trace, self.feeds.inputs, self.distinct)

    @cached_property
    def _consumers(self) -> dict[Value, list[Step]]:
        consumers: dict[Value, list[Step]] = {}
        for step in self.steps:
            for value in dict.fromkeys(data_inputs(step)):
                consumers.setdefault(value, []).append(step)
        return consumers

    @cached_property
    def _keys(self) -> dict[Step, tuple[Any, ...]]:
        counts: Counter[Any] = Counter()
        keys = {}
        for step in self.trace.steps:
            place = (step.scope, step.node, step.op)
            keys[step] = (place, counts[place])
            counts[place] += 1
        return keys

    @cached_property
    def _by_key(self) -> dict[tuple[Any, ...], Step]:
        return {key: step for step, key in self._keys.items()}
