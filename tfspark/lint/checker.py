"""Runs the rules over a graph, and reports one finding for each cause."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from tfspark.graph.symbolic.feeds import Feeds, observed_feeds
from tfspark.graph.symbolic.interpreter import Interpreter
from tfspark.graph.symbolic.nodes import Graph
from tfspark.graph.symbolic.values import upstream
from tfspark.lint.analysis.batch_sweep import BatchSweep, Failure
from tfspark.lint.analysis.formatting import describe
from tfspark.lint.analysis.guessed_feeds import (
    constant_data,
    fixed_batch_feeds,
    guess_feeds,
    record_size,
)
from tfspark.lint.analysis.open_sizes import open_size_failures
from tfspark.lint.analysis.row_counts import meant_to_differ, separate_sides
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.findings import Finding, errors_first, finding_at
from tfspark.lint.graph.datasets import reads_a_dataset, with_datasets_as_inputs
from tfspark.lint.rewriting import CannotRewrite, rewritten
from tfspark.lint.rules import ABOUT_AXIS_ORDER, ABOUT_BATCH_SIZES, ABOUT_ROW_COUNTS, RULES
from tfspark.lint.rules.problem import Problem
from tfspark.lint.suppression import is_silenced
from tfspark.tracebacks import short_path


class _Cause(NamedTuple):
    code: str
    problem: Problem
    ctx: RuleContext


def check(
    graph: Graph,
    feeds: Feeds,
    sizes: Sequence[int] | None,
    ignore: Collection[str],
    fills_batches: bool = False,
) -> list[Finding]:
    """Returns the findings for a graph with known feeds. ``BatchSweep`` describes the sizes."""
    sweep = BatchSweep(Interpreter(graph), feeds, sizes, fills_batches)
    return _findings(_causes(sweep), sweep, ignore)


def check_unfed(
    graph: Graph, sizes: Sequence[int] | None, ignore: Collection[str]
) -> list[Finding]:
    """Returns the findings for a graph whose feeds have to be guessed."""
    if sizes is None and reads_a_dataset(graph):  # the dataset sets the sizes, and hides them
        ignore = {*ignore, *ABOUT_BATCH_SIZES}
    graph = with_datasets_as_inputs(graph)
    interpreter, feeds = Interpreter(graph), guess_feeds(graph)
    sweep = _with_own_row_counts(BatchSweep(interpreter, feeds, sizes))
    if (fixed := fixed_batch_feeds(graph, feeds)) and _has_own_rows(sweep, fixed):
        sweep = replace(sweep, feeds=fixed)
    return _either_layout(sweep, sweep.feeds.time_major(), ignore)


def check_fed(
    graph: Graph, values: Mapping[Any, Any], sizes: Sequence[int] | None, ignore: Collection[str]
) -> list[Finding]:
    """Returns the findings for a run that feeds these values to these tensors."""
    graph = with_datasets_as_inputs(graph)
    arrays = {node: values[node.fed] for node in graph.nodes if node.fed is not None}
    feeds, rows = observed_feeds(graph, arrays, batch_axis=0)
    if not feeds.inputs and not feeds.unfed:
        feeds = replace(feeds, inputs=constant_data(graph))
    time_major, steps = observed_feeds(graph, arrays, batch_axis=1)
    sweep = BatchSweep(Interpreter(graph), feeds, sizes or [rows])
    other = time_major if 1 in time_major.axes.values() else None
    return _either_layout(sweep, other, ignore, sizes or [steps])


def check_refused(graph: Graph, ignore: Collection[str]) -> list[Finding]:
    """Returns the likely causes of a shape error that TensorFlow raised right after these ops."""
    sweep = BatchSweep(Interpreter(graph), guess_feeds(graph), None)
    causes = list(_ask("check_refused", sweep.reference.of_metrics()))
    return _findings(causes[:1], sweep, ignore)


def _either_layout(
    sweep: BatchSweep,
    time_major: Feeds | None,
    ignore: Collection[str],
    sizes: Sequence[int] | None = None,
) -> list[Finding]:
    """Returns a sweep's findings, unless they vanish with the batch on the second axis."""
    causes = _causes(sweep)
    if time_major and any(cause.code in ABOUT_AXIS_ORDER for cause in causes):
        other = replace(sweep, feeds=time_major, required=sizes or sweep.required)
        rest = _causes(other)
        if {cause.code for cause in rest} <= {cause.code for cause in causes} - ABOUT_AXIS_ORDER:
            return _findings(rest, other, ignore)
    return _findings(causes, sweep, ignore)


def _with_own_row_counts(sweep: BatchSweep) -> BatchSweep:
    while not sweep.feeds.fixed_rows:  # this ends, because each round frees an input
        ctx = sweep.general
        found = (meant_to_differ(Failure(op, ctx, sweep, "error")) for op in ctx.run.certain)
        if not (own := next(filter(None, found), None)):
            break
        sweep = replace(sweep, feeds=sweep.feeds.with_own_rows(own))
    return sweep


def _has_own_rows(sweep: BatchSweep, fixed: Feeds) -> bool:
    """Returns whether the open placeholders fail as one batch, and pass beside a fixed batch."""
    rows = fixed.fixed_rows or 0
    if sweep.runs(sweep.general.rows) or not replace(sweep, feeds=fixed).runs(rows):
        return False
    # Features that lead with None, and labels that do not, were meant to take any batch size.
    largest = max(fixed.inputs, key=lambda node: record_size(fixed.inputs[node]))
    if fixed.batch_axis(largest) is not None or largest in fixed.assumed:
        return True
    causes = (cause.code for cause in _failing(sweep))
    return not sweep.runs(rows) and "flatten-size" not in causes


def _causes(sweep: BatchSweep) -> list[_Cause]:
    causes: list[_Cause] = []
    seen: dict[Hashable, int] = {}
    for cause in chain(_failing(sweep), _running(sweep)):
        problem, site = cause.problem, cause.problem.op.call_site
        keys = (problem.cause or problem.op.node, (cause.code, site.line or site.call))
        at = next((seen[key] for key in keys if key in seen), len(causes))
        if at == len(causes):
            causes.append(cause)
        elif problem.severity == "error":  # the first rule to find a cause names it
            causes[at] = causes[at]._replace(problem=replace(causes[at].problem, severity="error"))
        seen.update(dict.fromkeys(keys, at))
    return causes


def _failing(sweep: BatchSweep) -> Iterator[_Cause]:
    reported: list[Failure] = []
    for failure in chain(sweep.failures(), open_size_failures(sweep)):
        as_grave = (f for f in reported if f.severity == "error" or failure.severity == "warning")
        if any(_one_cause(failure, earlier) for earlier in as_grave):
            continue
        reported.append(failure)
        for code, rule in RULES.items():
            if hasattr(rule, "explain") and (problem := rule.explain(failure)):
                doubt = _doubt(code, failure)
                notes = [*problem.notes, *filter(None, [failure.when, doubt])]
                severity = "warning" if doubt else failure.severity
                yield _Cause(code, replace(problem, severity=severity, notes=notes), failure.ctx)
                break


def _doubt(code: str, failure: Failure) -> str | None:
    """Returns the guess that a failure depends on, if it depends on one."""
    sweep, ctx, feeds = failure.sweep, failure.ctx, failure.ctx.feeds
    for op in upstream([failure.op]) if feeds.assumed else ():
        if op.node in feeds.assumed:
            return f"placeholder {op.node.name!r} declares no shape, so its shape is a guess"
    for own, _ in separate_sides(failure) if feeds.guessed and code in ABOUT_ROW_COUNTS else ():
        inputs = ctx.origins.inputs(own)
        if replace(sweep, feeds=feeds.with_own_rows(inputs)).passes(failure, ctx.rows):
            return "the op passes if the placeholders are fed different numbers of rows"
    return None


def _one_cause(first: Failure, second: Failure) -> bool:
    """Returns whether two failures are one mistake that fails different ops at different sizes."""

    def hidden_by(failure: Failure, other: Failure) -> bool:
        same = other.ctx.same_op(failure.op, failure.ctx)
        return same is not None and other.op in same.failures

    same_call = first.op.call_site.call == second.op.call_site.call
    return same_call or hidden_by(first, second) or hidden_by(second, first)


def _running(sweep: BatchSweep) -> Iterator[_Cause]:
    ctx = sweep.reference
    if ctx.run.results:
        yield from _ask("check", ctx)
    if ctx.run.metrics:
        of_loss = set(ctx.ops)
        causes = _ask("check_metric", ctx.of_metrics())
        yield from (cause for cause in causes if cause.problem.op not in of_loss)


def _ask(function: str, ctx: RuleContext) -> Iterator[_Cause]:
    for code, rule in RULES.items():
        for problem in getattr(rule, function)(ctx) if hasattr(rule, function) else ():
            if not problem.op.failures:  # shapes that follow a failure are unreliable
                yield _Cause(code, problem, ctx)


def _findings(causes: list[_Cause], sweep: BatchSweep, ignore: Collection[str]) -> list[Finding]:
    return errors_first(
        _finding(cause, _help(cause, causes, sweep), sweep)
        for cause in causes
        if not is_silenced(cause.code, cause.problem.op.call_site.line, ignore)
    )


def _help(cause: _Cause, causes: list[_Cause], sweep: BatchSweep) -> str:
    """Returns the advice, with the rule's code if that removes the mistake and adds no error."""
    problem = cause.problem
    if not problem.rewrites:
        return problem.help
    try:
        with rewritten(problem, cause.ctx) as graph:
            left = _causes(replace(sweep, interpreter=Interpreter(graph)))
    except CannotRewrite:
        return problem.help
    others = {(other.code, other.problem.op.node) for other in causes if other is not cause}
    for code, found, ctx in left:
        is_grave = code == cause.code or found.severity == "error" or bool(ctx.run.certain)
        if is_grave and (code, found.op.node) not in others:
            return problem.help
    return f"{problem.help};\nuse {' and '.join(rewrite.code for rewrite in problem.rewrites)}"


def _finding(cause: _Cause, help: str, sweep: BatchSweep) -> Finding:
    code, problem, ctx = cause
    shapes = describe(problem.operands, ctx, sweep.general)
    details = (*shapes, *(f"note: {note}" for note in problem.notes))
    what = (code, problem.severity, problem.message)
    if line := problem.op.call_site.line:
        return finding_at(line, *what, help, details, problem.edits)
    path = ctx.graph.path
    pointer = f"{short_path(path or '')}   op {problem.op.node.name!r}".lstrip()
    return Finding(*what, path, None, help, details=details, _pointer=pointer)
