"""Proves that averaging the workers' results by their rows gives the result of one process.

Validation, scoring and a graph with its rows built in run unpartitioned, so they need this proof.
It holds for a mean over records. It also holds for a masked mean, once each worker divides by its
share of the whole batch's count.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tfspark.compiler.partitioner.control_flow import regions
from tfspark.compiler.partitioner.own_statistics import statistics
from tfspark.compiler.partitioner.placements import (
    OFFSETS,
    OWN,
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
    keeps_split,
    split_of,
)
from tfspark.compiler.partitioner.propagation import factors, summands
from tfspark.compiler.partitioner.rules import Rules
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, is_float, is_zeros, owner
from tfspark.graph import op_types
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, Value

_EPSILON = 1e-6  # Keras adds less than this to a count, only to keep it from being zero
_VARYING = op_types.VARIABLES | {"Unknown"}


@dataclass(frozen=True)
class Term:
    """A worker's tensor is its row count to the power ``degree``, times a factor.

    With ``is_mean`` that factor is a mean over the worker's records. Otherwise it is what one
    process has, or the worker's rows of that.
    """

    degree: int = 0
    is_mean: bool = False
    is_count: bool = False  # a sum that the records alone decide, so it can be computed ahead
    divisors: frozenset[Value] = frozenset()  # the counts that must be fed as shares
    ratio: Value | None = None  # the count, if the tensor's only mean is one sum over it
    selection: Value | None = None  # the selected rows, if the mean is over those
    obstacle: OpResult | None = None  # the op after which nothing of this kind holds


class Averaging:
    """``trusts`` takes every op to keep records apart, to show what a loss is a mean over."""

    def __init__(self, batch: SymbolicBatch, trusts: bool = False) -> None:
        self._batch = batch
        #: The ops that compute batch norm's statistics, which are each worker's own here.
        self.statistics = statistics(batch.run.ops)
        rules = Rules(batch, self.statistics)
        self._placements: dict[Value, Placement] = {}
        self._terms: dict[Value, Term] = {}
        self._varying: set[Value] = set()  # these depend on variables or random numbers
        self._from_records: set[Value] = set()
        self._regions, self._inside = regions(batch.graph.nodes)
        hidden = set(batch.hidden_nodes())
        #: One term for each op that changes a variable.
        self.writes: list[Term] = []
        doubted: set[Node | None] = {self._regions.get(node, node) for node in hidden}
        # The variables that hold the worker's own mean until the step ends.
        unmerged: set[Value] = set()
        for op in batch.run.ops:
            inputs = [self._placements.get(value, REPLICATED) for value in op.inputs]
            plan = rules.plan(op, inputs)
            if trusts and not keeps_split(plan, inputs):
                plan = _trusted(op)
            outputs = (REPLICATED if each is OWN else each for each in plan.outputs)
            self._placements.update(zip(op.outputs, outputs, strict=False))
            term, region = self._term(op, plan, inputs), self._regions.get(owner(op))
            if not op.scope and self._is_undecided([op.node]):
                doubted.add(region)  # the other nodes of a TF 1 branch only wait for its condition
            if (region and region in doubted) or self._is_undecided([op.node, *op.scope]):
                term = Term(obstacle=op)
            if not unmerged.isdisjoint(op.inputs):
                term = Term(obstacle=op)
            self._terms.update(dict.fromkeys(op.outputs, term))
            if op_types.is_write(op.type):
                unmerged.update(op.inputs[:1] if term.is_mean else ())
                self.writes.append(self._with_degree(term, 0, op))
            sources = () if op.type in op_types.SHAPE_READERS else op.inputs
            is_varying = op.type in _VARYING or op_types.is_random(op.type)
            if is_varying or self._varying.intersection(sources):
                self._varying.update(op.outputs)
            if op.node in batch.feeds.inputs or self._from_records.intersection(sources):
                self._from_records.update(op.outputs)

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.statistics)

    def mean(self, value: Value) -> Term:
        return self._with_degree(self._terms.get(value, Term()), 0, value.op)

    def objective(self, value: Value) -> Term:
        """The term of a tensor that a gradient is taken of. TensorFlow sums one that has rows."""
        term, has_rows = self.mean(value), isinstance(self._placements.get(value), Split)
        return Term(obstacle=value.op) if has_rows else term

    def sum(self, value: Value) -> Term:
        """The term of a tensor that is added up over the workers, not averaged."""
        term = self._terms.get(value, Term())
        if term.selection is not None:
            return Term(obstacle=value.op)
        return term if self._batch.is_built_in else self._with_degree(term, 1, value.op)

    def rows(self, value: Value) -> Term:
        """The term of a tensor that is to have a row for each record."""
        term = self.mean(value)
        return Term(obstacle=value.op) if term.is_mean and value.dims else term

    def _with_degree(self, term: Term, degree: int, op: OpResult) -> Term:
        return Term(obstacle=op) if term.degree != degree and term.obstacle is None else term

    def _is_undecided(self, nodes: Iterable[object]) -> bool:
        """Whether the workers may differ from one process in a branch or loop among ``nodes``."""
        conditions = self._batch.run.conditions
        values = (v for node in nodes if isinstance(node, Node) for v in conditions.get(node, ()))
        return any(
            self._placements.get(value, REPLICATED) is not REPLICATED
            or self._terms.get(value, Term()) != Term()
            for value in values
        )

    def _term(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> Term:
        operands = list(map(self._operand, [op] * len(inputs), op.inputs, inputs, plan.uses))
        if found := next((each for each in operands if each.obstacle), None):
            return found
        if op.type in op_types.SHAPE_READERS or op.type == "TensorListElementShape":
            return Term()
        if op.type in ("RngReadAndSkip", "RngSkip"):
            return Term()  # each worker advances a generator of its own
        term = self._combined(op, operands, inputs)
        is_reduction = plan.outputs and isinstance(plan.outputs[0], Partial)
        if term.obstacle or not is_reduction or any(isinstance(own, Partial) for own in inputs):
            return term
        if plan.outputs[0] != Partial() or term.is_mean:
            return Term(obstacle=op)
        is_selection = OFFSETS in inputs or any(map(self._batch.has_selection, op.inputs))
        if plan.is_mean and is_selection:
            is_plain = not term.divisors and op.outputs[0].shape == () and self._is_feedable(op)
            return (
                replace(term, is_mean=True, selection=op.inputs[0])
                if is_plain
                else Term(obstacle=op)
            )
        degree, is_fixed = term.degree + (not plan.is_mean), self._varying.isdisjoint(op.inputs)
        if is_fixed and self._from_records.isdisjoint(op.inputs) and not is_selection:
            return replace(term, degree=degree)  # such as a sum of ones
        is_count = op.type == "Sum" and is_fixed and not term.divisors
        return replace(term, degree=degree, is_mean=True, is_count=is_count)

    def _operand(self, op: OpResult, value: Value, placement: Placement, use: Use | Split) -> Term:
        term = self._terms.get(value, Term())
        if term.obstacle or use in (Use.LOCAL, placement) or isinstance(placement, Partial):
            return term
        if isinstance(use, Split) and (
            is_zeros(value) or self._is_built_in_constant(value, placement)
        ):
            return term
        is_regular = placement is SIZE and not self._batch.has_selection(value)
        if is_regular and len(degrees := set(self._batch.degrees(value))) == 1:
            return Term(degrees.pop())
        is_whole = placement is REPLICATED and not isinstance(use, Split)
        return term if is_whole else Term(obstacle=op)

    def _is_built_in_constant(self, value: Value, placement: Placement) -> bool:
        return self._batch.is_built_in and placement is REPLICATED

    def _combined(self, op: OpResult, terms: list[Term], inputs: Sequence[Placement]) -> Term:
        """The term of the op's output, before any sum over the batch that it takes."""
        if op.type in op_types.DIVISIONS and terms[1].is_count and self._is_divisor(op.inputs[1]):
            terms[1] = Term(terms[1].degree, divisors=frozenset([op.inputs[1]]))
            if terms[0].is_mean and not terms[0].divisors:
                terms[0] = replace(terms[0], ratio=op.inputs[1])
        divisors = reduce(frozenset.union, (term.divisors for term in terms), frozenset[Value]())
        scaled = [n for n, term in enumerate(terms) if term.is_mean or term.degree]
        if not scaled:
            return Term(divisors=divisors)
        means = [terms[n] for n in scaled if terms[n].is_mean]
        selections = {term.selection for term in means}
        has_rows = any(split_of(own) or own is OFFSETS for own in inputs)
        if (means and has_rows) or len(selections) > 1 or (any(selections) and divisors):
            return Term(obstacle=op)
        result = replace(means[0] if means else Term(), divisors=divisors, is_count=False)
        others = (t for t in terms[: 1 if op.type in op_types.DIVISIONS else None] if not t.is_mean)
        if any(t.ratio is not result.ratio for t in means) or any(t.divisors for t in others):
            result = replace(result, ratio=None)
        if op.type in (*op_types.IDENTITIES, "Cast") and (factors(op) or not means):
            return terms[0]
        if (
            op.type in op_types.ADDITIONS
            and terms[0].is_count
            and 0 < (op.inputs[1].scalar or 0) < _EPSILON
        ):
            return terms[0]
        added = summands(op)
        if op_types.is_write(op.type) and op.type.startswith("Assign"):
            added = range(1, 2 * is_float(op.inputs[1]))
        if set(scaled) <= set(added):
            degrees = {terms[n].degree for n in added if not is_zeros(op.inputs[n])}
            if len(degrees) == 1 or self._batch.is_built_in:
                return replace(result, degree=max(degrees))
        elif op.type in op_types.DIVISIONS and factors(op) and not terms[1].is_mean:
            # A built-in batch size is a constant like any other, so any divisor may be it.
            degree = 0 if self._batch.is_built_in else terms[0].degree - terms[1].degree
            return replace(result, degree=degree)
        elif len(means) <= 1 and set(scaled) <= set(factors(op)):
            is_count = op.type == "Sum" and terms[0].is_count
            return replace(result, degree=sum(terms[n].degree for n in scaled), is_count=is_count)
        return Term(obstacle=op)

    def _is_divisor(self, count: Value) -> bool:
        return count.shape == () and is_float(count) and self._is_feedable(count.op)

    def _is_feedable(self, op: OpResult) -> bool:
        return not op.scope and op.node not in self._inside


def _trusted(op: OpResult) -> Plan:
    """Each worker has rows of its own, which only a sum or a mean over them combines."""
    local = [Use.LOCAL] * len(op.inputs)
    is_average = op.type in op_types.AVERAGES
    if is_average and (op.outputs[0].shape == () or 0 in (op.inputs[1].spec.const or ())):
        return Plan(local, [Partial()], is_mean=op.type == "Mean")
    return Plan(local, [OFFSETS] * len(op.outputs))
