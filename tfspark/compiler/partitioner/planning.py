"""Decides how the workers run every op of a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tfspark.compiler.partitioner.control_flow import regions
from tfspark.compiler.partitioner.edits import Edit, Edits, Site, site_of
from tfspark.compiler.partitioner.fills import Fills
from tfspark.compiler.partitioner.placements import (
    REPLICATED,
    SIZE,
    Partial,
    Placement,
    Plan,
    Split,
    Use,
)
from tfspark.compiler.partitioner.propagation import whole
from tfspark.compiler.partitioner.rules import Rules
from tfspark.compiler.partitioner.symbolic import SymbolicBatch, owner
from tfspark.compiler.partitioner.walk import ENTRY, passed_on
from tfspark.graph.op_types import BRANCHES, SWITCHES
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.schedule import ENTER
from tfspark.graph.symbolic.values import OpResult, Value, element_count, upstream

#: Chooses the form of a result, given the placement of any tensor.
Demand = Callable[[Callable[[Value], Placement]], Use | Split]
_SMALL = 4096  # sending so many numbers takes no longer than sending one


class Planning:
    """The plan of each op, the placement of each tensor, and the edits that the graph needs.

    A later op may show that an earlier choice was bad, so the graph is planned until nothing
    changes. A region that would need a collective inside is computed whole. So is an op whose
    output is needed whole and either cannot be gathered, or holds no data from the records.
    """

    def __init__(
        self,
        batch: SymbolicBatch,
        results: Mapping[OpResult, Demand],
        gradients: Iterable[OpResult],
        statistics: set[OpResult],
        workers: int,
    ) -> None:
        """``results`` are identities, ``gradients`` among them.

        ``statistics`` are the ops that take only each worker's own rows.
        """
        self.batch, self._results, self._statistics = batch, results, statistics
        self._edits = Edits(batch, workers)
        self._regions, self._inside = regions(batch.graph.nodes)
        self._outside = {
            value
            for node, values in batch.run.outputs.items()
            for value in (() if node in self._inside else values)
        }
        # The nodes and regions that every worker computes as one process would.
        self._whole = {self._regions.get(node, node) for node in batch.hidden_nodes()}
        self._whole.update(self._unit(op) for op in batch.run.ops if op.type == "Unknown")
        if batch.is_built_in:  # its constants fit only the whole batch
            others = (node for node in batch.graph.nodes if node not in batch.feeds.inputs)
            self._whole.update(self._regions.get(node, node) for node in others)
        self._reduced: set[Value] = set()  # partial tensors that all their users take whole
        self._entering_whole: set[tuple[Node, Value]] = set()  # by region
        # A metric's sum must not make the gradients wait. A statistic's gradient must stay the
        # worker's own, whoever else needs it whole.
        self._awaited = set() if statistics else set(upstream(gradients)).difference(results)
        decisions = -1
        while decisions < (decisions := self._decisions()):
            self._plan_ops()
            if decisions == self._decisions():  # nothing else could keep these regions split
                self._whole |= self._doubted

    def placement(self, value: Value) -> Placement:
        """The placement in which other ops find the tensor."""
        made = self._made.get(value, REPLICATED)
        return REPLICATED if isinstance(made, Partial) and value in self._reduced else made

    def _decisions(self) -> int:
        return len(self._whole) + len(self._reduced) + len(self._entering_whole)

    def _unit(self, op: OpResult) -> Node:
        return self._regions.get(node := owner(op), node)

    def _plan_ops(self) -> None:
        self.plans: dict[OpResult, Plan] = {}
        self.edits: dict[Site, Edit] = {}
        self._made: dict[Value, Placement] = {}
        self._doubted: set[Node] = set()
        self._from_size: set[Value] = set()  # constants only for the symbolic run's batch size
        self._fills = Fills(self.batch)
        rules, units = Rules(self.batch, self._statistics), dict[Hashable, set[Node]]()
        for op in self.batch.run.ops:
            inputs, unit = list(map(self.placement, op.inputs)), self._unit(op)
            plan = whole(op) if unit in self._whole else rules.plan(op, inputs)
            is_entry = (op.type == ENTRY or op.type in ENTER) and not rules.runs_as_it_is(op)
            if is_entry and unit not in self._whole:
                plan = self._entry(op, plan, inputs)
            plan = self._fills.follow(op, plan, inputs)
            self._made.update(zip(op.outputs, plan.outputs, strict=False))
            self._follow_size(op, plan, inputs)
            if op not in self._results:
                self._adopt(op, plan)
            for part in (op.node, *op.scope) if owner(op) in self._regions else ():
                units.setdefault(part, set()).add(unit)
        for op, demand in self._results.items():
            self._adopt(op, Plan([demand(self.placement)], [REPLICATED]))
        for node, conditions in self.batch.run.conditions.items():
            # The run has not seen the branch that another batch size would take.
            is_unseen = not self._from_size.isdisjoint(conditions)
            if is_unseen or any(self.placement(value) is not REPLICATED for value in conditions):
                self._doubted.update(units.get(node, ()))

    def _follow_size(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> None:
        takes_size = (SIZE, Use.WHOLE) in zip(inputs, plan.uses, strict=True)
        for value in (each for each in op.outputs if each.spec.const):
            sources = [source] if (source := passed_on(value)) else op.inputs
            if takes_size or not self._from_size.isdisjoint(sources):
                self._from_size.add(value)

    def _entry(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> Plan:
        """A loop's turns must all run alike, so its inputs are converted before it."""
        uses, outputs = list(plan.uses), list(plan.outputs)
        condition = 1 if op.node.type in SWITCHES else 0 if op.node.type in BRANCHES else None
        for number, value in enumerate(op.inputs):
            if number == condition or (self._unit(op), value) in self._entering_whole:
                uses[number], outputs[number] = Use.WHOLE, REPLICATED
            elif inputs[number] is REPLICATED and value in self._outside and not value.spec.items:
                split = self.batch.by_record(value)
                if split and self.batch.is_regular(split) and value.spec.dtype != "resource":
                    uses[number] = outputs[number] = split
        return replace(plan, uses=uses, outputs=outputs)

    def _adopt(self, op: OpResult, plan: Plan) -> None:
        """Note the op's edit, or else what the next pass must do so that it can have one."""
        self.plans[op] = plan
        made = [self._made.get(value, REPLICATED) for value in op.inputs]
        uses = list(plan.uses)
        is_possible = True
        for number, value in enumerate(op.inputs):
            placement = self.placement(value)
            if uses[number] is Use.LOCAL or uses[number] == placement:
                uses[number] = Use.LOCAL if placement == made[number] else Use.WHOLE
            elif placement is not REPLICATED and self._replicate(op, value):
                is_possible = False
        if not is_possible:
            self._doubted.add(self._unit(op))
            return
        edit = self._edits.of(op, replace(plan, uses=uses), made)
        if owner(op) in self._regions:
            is_own_op = op.type in (op.node.type, ENTRY) and len(op.inputs) == len(op.node.inputs)
            is_outside = not op.scope and all(
                value in self._outside
                for value, steps in zip(op.inputs, edit.inputs, strict=False)
                if any(step.communicates for step in steps)
            )
            if edit.counts and op.node in self._inside:
                is_outside = False
            is_alike = self.edits.setdefault(site_of(op), edit) == edit
            if not is_alike or (edit and not is_own_op) or (edit.communicates and not is_outside):
                self._doubted.add(self._unit(op))
        elif edit:
            self.edits[site_of(op)] = edit

    def _replicate(self, user: OpResult, value: Value) -> bool:
        """Have the next pass make the tensor replicated, unless its user can convert it."""
        placement, before = self.placement(value), self._decisions()
        source: Value | None = value
        while source is not None and source not in self._outside:
            source = passed_on(source)
        is_entering = source not in (None, value) and owner(user) in self._regions
        if value in self._fills.origins and not value.spec.items:
            self._whole.update(map(self._unit, self._fills.origins[value]))
        elif is_entering and (placement is not SIZE or self.batch.has_selection(value)):
            assert source is not None
            self._entering_whole.add((self._unit(user), source))
        elif not self._edits.can_make_whole(value, placement):
            self._make_whole(value)
        elif isinstance(placement, Partial) and user in self._awaited:
            self._reduced.update(self._first_sums(value))
        return self._decisions() > before or not self._edits.can_make_whole(value, placement)

    def _first_sums(self, value: Value) -> Iterator[Value]:
        """The partial tensors that this one is a linear function of, as far as they are small.

        One all-reduce of those serves all that is computed from them.
        """
        most = max(element_count(value.shape) or 0, _SMALL)
        waiting, seen = [value], {value}
        while waiting:
            op = (current := waiting.pop()).op
            inputs = filter(None, [passed_on(current)]) if op.type == "IdentityN" else op.inputs
            sources = {each for each in inputs if isinstance(self._made.get(each), Partial)}
            is_small = all(0 < (element_count(each.shape) or 0) <= most for each in sources)
            if sources and is_small and sources <= self._outside:
                waiting += sources - seen
                seen |= sources
            elif current in self._outside:
                yield current

    def _make_whole(self, value: Value) -> None:
        """Compute it whole, with all the tensors before it that cannot be gathered either."""
        waiting, seen = [value], {value}
        while waiting:
            op = waiting.pop().op
            self._whole.add(self._unit(op))
            for source in set(op.inputs) - seen:
                if not self._edits.can_make_whole(source, self.placement(source)):
                    seen.add(source)
                    waiting.append(source)
