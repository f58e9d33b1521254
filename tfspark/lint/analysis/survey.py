"""Traces a graph at the batch sizes that matter, and says where and when it fails."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.losses import CrossEntropy
from tfspark.lint.analysis.view import View
from tfspark.lint.findings import Severity
from tfspark.lint.infer.values import Step, Value, upstream

if TYPE_CHECKING:  # the rules import this module, and --explain needs no TensorFlow
    from tfspark.lint.analysis.feeds import Feeds
    from tfspark.lint.infer.interpreter import Interpreter

OPEN_SIZE = 192  # stands in for a size left open: large enough for Inception, and halves six times
_LARGE = 4099  # for a graph that takes any batch up to some size written into it
NEAR = 2  # no size in the graph comes this close to a multiple of the distinct batch size


@dataclass(frozen=True, eq=False)
class Failure:
    """A step that fails. ``when`` says under what conditions, unless it always does."""

    step: Step
    view: View
    severity: Severity
    when: str | None = None
    met_at: tuple[int, str | None] | None = None  # rows and error, if not those of the view

    @cached_property
    def loss(self) -> CrossEntropy | None:
        """The cross-entropy in whose call the failure lies."""
        for loss in self.view.cross_entropies:
            if self.step.maker.call == loss.step.maker.call and (
                self.step in loss.step.failures
                or (self.step.op == "Reshape" and loss.step.outputs[0] in self.step.inputs)
            ):
                return loss
        return None

    @cached_property
    def operands(self) -> list[Value]:
        """The tensors that do not fit together."""
        if self.loss:
            return [self.loss.given_logits, self.loss.given_labels]
        if self.step.op != "Assert" and not all(v.spec.const for v in self.step.inputs):
            return list(self.step.inputs)
        # A check on shapes: look behind the arithmetic, for the tensors that were measured.
        checked = self.step.inputs[:1] if self.step.op == "Assert" else self.step.inputs
        sources = upstream(
            (value.step for value in checked),
            lambda step: () if step.op in kinds.SHAPE_READERS else step.inputs,
        )
        measured = [step.inputs[0] for step in sources if step.op in kinds.SHAPE_READERS]
        return list(dict.fromkeys(measured)) or list(checked)

    @property
    def tensors(self) -> list[Value]:
        """The operands without the axes, sizes and other small settings."""
        return [value for value in self.operands if not _is_setting(value)] or self.operands


class Survey:
    """``sizes`` must work; None asks for every size. ``fills_batches`` adds the shorter ones."""

    def __init__(
        self,
        interpreter: Interpreter,
        feeds: Feeds,
        sizes: Sequence[int] | None,
        fills_batches: bool,
    ) -> None:
        self.graph, self.feeds = interpreter.graph, feeds
        self._interpreter = interpreter
        self._views: dict[tuple[int, int | None], View] = {}
        self._fills_batches = fills_batches and not feeds.fixed_rows
        self._distinct_rows: int | None = None
        if feeds.fixed_rows:
            self.sizes = [feeds.fixed_rows]
        else:
            self._distinct_rows = self._choose_distinct_rows()
            self.sizes = sorted(set(sizes or (self._distinct_rows, 3, 2, 1)), reverse=True)
            if sizes is None:
                self.sizes.append(_LARGE)

    def at(self, rows: int, open_size: int | None = None) -> View:
        if (rows, open_size) not in self._views:
            self._views[rows, open_size] = self.unkept(rows, open_size)
        return self._views[rows, open_size]

    def unkept(self, rows: int, open_size: int | None) -> View:
        """A view for a search over many sizes, which would fill memory if all were kept."""
        trace = self._interpreter.trace(rows, self.feeds.at(rows, open_size))
        unfilled = None if open_size is None else self.at(rows)
        return View(self.graph, self.feeds, trace, rows == self._distinct_rows, unfilled)

    def runs(self, rows: int) -> bool:
        return not self.at(rows).trace.certain

    def passes(self, failure: Failure, rows: int) -> bool:
        """Whether the step is reached, and does not fail, with another number of rows."""
        twin = self.at(rows).twin(failure.step, failure.view)
        return twin is not None and not twin.failures

    @cached_property
    def general(self) -> View:
        """The view that best tells the batch from other axes."""
        return self.at(self._distinct_rows or self.sizes[0])

    @cached_property
    def working(self) -> View:
        """A view of more than one record that gets through the graph, if there is one."""
        candidates = (rows for rows in (self.general.rows, *self.sizes) if rows > 1)
        return self.at(next(filter(self.runs, candidates), self.general.rows))

    @cached_property
    def reference(self) -> View:
        """Where to look for mistakes that run: ``working``, with open sizes filled in."""
        if any(map(self.feeds.open_axes, self.feeds.inputs)):
            filled = self.at(self.working.rows, OPEN_SIZE)
            if not filled.trace.certain:
                return filled
        return self.working

    def failures(self) -> Iterator[Failure]:
        """Those at the sizes that must work come first. A cause may appear more than once."""
        for rows in self.sizes:
            only_alone = rows == 1 and self._fills_batches and self.runs(2)
            yield from self._failures_at(rows, "warning" if only_alone else "error")
        if self._fills_batches:
            for rows in sorted({1, 2, 3, self.sizes[0] - 1, self.sizes[-1] - 1}, reverse=True):
                if 0 < rows < self.sizes[0] and rows not in self.sizes:
                    yield from self._failures_at(rows, "warning")
        for step in self.working.trace.possible:
            if step.op != "Assert" and not any(_hides_a_shape(c) for c, _ in step.guards):
                yield Failure(step, self.working, "warning", "fails whenever its branch is taken")

    def _failures_at(self, rows: int, severity: Severity) -> Iterator[Failure]:
        view = self.at(rows)
        for step in view.trace.certain:
            when = f"fails with N = {rows}"
            if severity == "warning":
                when = f"fails on a short batch, such as N = {rows}, which tfspark will fill"
            failure = Failure(step, view, severity, when)
            twin = self.general.twin(step, view)
            if twin and twin.error:  # the same failure, where the batch can be shown as N
                said = when if severity == "warning" else None
                general = Failure(twin, self.general, severity, said, (rows, step.error))
                if not any(value.step.failures for value in general.operands):
                    failure = general
            yield failure

    def _choose_distinct_rows(self) -> int:
        """A prime, so that a size is a multiple of it only if it grows with the batch."""
        seen: set[int] = set()
        for step in self.at(2).trace.steps:
            for value in step.outputs:
                seen.update(size for size in value.dims if size)
                seen.update(n for n in value.spec.const or () if isinstance(n, int))
        seen.add(OPEN_SIZE)
        primes = (n for n in count(211) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        large = [size for size in seen if size > NEAR]
        return next(p for p in primes if all((size + NEAR) % p > 2 * NEAR for size in large))


def _is_setting(value: Value) -> bool:
    return bool(value.spec.const) and (value.shape == () or value.spec.dtype in ("int32", "int64"))


def _hides_a_shape(condition: Value) -> bool:
    """A branch on a shape that is not known here may be just what keeps the failure away."""
    unknown = upstream(
        [condition.step], lambda step: (value for value in step.inputs if value.scalar is None)
    )
    return any(step.op in ("Rank", "Shape", "Size") for step in unknown)
