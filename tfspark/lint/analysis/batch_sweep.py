"""Runs a graph symbolically at the batch sizes that matter, and reports where it fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.sizes import OPEN_SIZE, distinct_primes
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis.formatting import named
from tfspark.lint.analysis.losses import CrossEntropy
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.findings import Severity

if TYPE_CHECKING:  # the rules import this module, and --explain needs no TensorFlow
    from tfspark.graph.symbolic.feeds import Feeds
    from tfspark.graph.symbolic.interpreter import Interpreter

_LARGE = 4099  # catches a graph that takes any batch up to some size written into it


@dataclass(frozen=True, eq=False)
class Failure:
    """An op that fails. ``when`` gives the conditions, and is None if it always fails."""

    op: OpResult
    ctx: RuleContext
    sweep: BatchSweep
    severity: Severity
    when: str | None = None
    met_at: tuple[int, str | None] | None = None  # rows and error, if not those of ctx

    @cached_property
    def loss(self) -> CrossEntropy | None:
        """The cross-entropy whose library call contains the failing op, if there is one."""
        for loss in self.ctx.cross_entropies:
            if self.op.call_site.call == loss.op.call_site.call and (
                self.op in loss.op.failures
                or (self.op.type == "Reshape" and loss.op.outputs[0] in self.op.inputs)
            ):
                return loss
        return None

    @cached_property
    def operands(self) -> list[Value]:
        """The tensors that do not fit together."""
        if self.loss:
            return [self.loss.given_logits, self.loss.given_labels]
        if self.op.type != "Assert" and not all(v.spec.const for v in self.op.inputs):
            return list(self.op.inputs)
        # The op checks shapes, so the tensors at fault are those whose shapes were read.
        checked = self.op.inputs[:1] if self.op.type == "Assert" else self.op.inputs
        sources = upstream((value.op for value in checked), data_inputs)
        measured = [op.inputs[0] for op in sources if op.type in kinds.SHAPE_READERS]
        return list(dict.fromkeys(measured)) or list(checked)

    @property
    def tensors(self) -> list[Value]:
        """The operands without axes, sizes and other small integer arguments."""
        return [value for value in self.operands if not _is_setting(value)] or self.operands

    @property
    def by_name(self) -> dict[str, Value]:
        return self.loss.operands if self.loss else named(self.tensors)


@dataclass(eq=False, repr=False)
class BatchSweep:
    """Runs one graph at the ``required`` sizes, or at every size for None."""

    interpreter: Interpreter
    feeds: Feeds
    required: Sequence[int] | None
    fills_batches: bool = False  # shorter batches occur too, and training fills those that fail

    def __post_init__(self) -> None:
        self._contexts: dict[tuple[int, int | None], RuleContext] = {}
        self._distinct_rows: int | None = None
        if rows := self.feeds.fixed_rows:
            self.sizes = [rows]
        else:
            self._distinct_rows = next(distinct_primes(self.at(2).run))
            self.sizes = sorted(set(self.required or (self._distinct_rows, 3, 2, 1)), reverse=True)
            if self.required is None:
                self.sizes.append(_LARGE)

    def at(self, rows: int, open_size: int | None = None) -> RuleContext:
        if (rows, open_size) not in self._contexts:
            self._contexts[rows, open_size] = self.uncached(rows, open_size)
        return self._contexts[rows, open_size]

    def uncached(self, rows: int, open_size: int | None) -> RuleContext:
        """Returns an uncached context, since a search over many sizes would fill memory."""
        run = self.interpreter.run(rows, self.feeds.at(rows, open_size))
        unfilled = None if open_size is None else self.at(rows)
        distinct = rows == self._distinct_rows
        return RuleContext(self.interpreter.graph, self.feeds, run, distinct, unfilled)

    def runs(self, rows: int) -> bool:
        return not self.at(rows).run.certain

    def passes(self, failure: Failure, rows: int) -> bool:
        """Returns whether the failing op is reached, and passes, with another number of rows."""
        same = self.at(rows).same_op(failure.op, failure.ctx)
        return same is not None and not same.failures

    @cached_property
    def general(self) -> RuleContext:
        """The context in which the batch axis is easiest to tell from other axes."""
        return self.at(self._distinct_rows or self.sizes[0])

    @cached_property
    def working(self) -> RuleContext:
        """A context of more than one record in which no op fails, if there is one."""
        candidates = (rows for rows in (self.general.rows, *self.sizes) if rows > 1)
        return self.at(next(filter(self.runs, candidates), self.general.rows))

    @cached_property
    def reference(self) -> RuleContext:
        """The context in which rules seek silent mistakes: ``working``, with open sizes set."""
        if any(map(self.feeds.open_axes, self.feeds.inputs)):
            filled = self.at(self.working.rows, OPEN_SIZE)
            if not filled.run.certain:
                return filled
        return self.working

    def failures(self) -> Iterator[Failure]:
        """Yields the failures, those at the required sizes first. A cause may appear twice."""
        has_short_batches = self.fills_batches and not self.feeds.fixed_rows
        for rows in self.sizes:
            only_alone = rows == 1 and has_short_batches and self.runs(2)
            yield from self._failures_at(rows, "warning" if only_alone else "error")
        if has_short_batches:
            for rows in sorted({1, 2, 3, self.sizes[0] - 1, self.sizes[-1] - 1}, reverse=True):
                if 0 < rows < self.sizes[0] and rows not in self.sizes:
                    yield from self._failures_at(rows, "warning")
        ctx = self.working
        for op in ctx.run.possible:
            if op.type != "Assert" and not any(_hides_a_shape(c) for c, _ in op.guards):
                yield Failure(op, ctx, self, "warning", "fails whenever its branch is taken")

    def _failures_at(self, rows: int, severity: Severity) -> Iterator[Failure]:
        ctx = self.at(rows)
        for op in ctx.run.certain:
            when = f"fails with N = {rows}"
            if severity == "warning":
                when = f"fails on a short batch, such as N = {rows}, which tfspark fills if the "
                when += "loss is a mean"
            failure = Failure(op, ctx, self, severity, when)
            same = self.general.same_op(op, ctx)
            if same and same.error:  # the general context can show the batch as N
                said = when if severity == "warning" else None
                general = Failure(same, self.general, self, severity, said, (rows, op.error))
                if not any(value.op.failures for value in general.operands):
                    failure = general
            yield failure


def _is_setting(value: Value) -> bool:
    return bool(value.spec.const) and (value.shape == () or value.spec.dtype in ("int32", "int64"))


def _hides_a_shape(condition: Value) -> bool:
    """Returns whether a branch tests an unknown shape, and so may be what prevents the failure."""
    unknown = upstream(
        [condition.op], lambda op: (value for value in op.inputs if value.scalar is None)
    )
    return any(op.type in ("Rank", "Shape", "Size") for op in unknown)
