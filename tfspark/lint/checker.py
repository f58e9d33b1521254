"""Runs the rules over a graph, and makes one finding of each cause."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from tfspark.lint.analysis.feeds import Feeds
from tfspark.lint.analysis.open_sizes import open_size_failures
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.analysis.wording import describe
from tfspark.lint.findings import Finding, finding_at
from tfspark.lint.graph.nodes import Graph
from tfspark.lint.infer.interpreter import Interpreter
from tfspark.lint.infer.values import Step
from tfspark.lint.rules import RULES
from tfspark.lint.rules.problem import Problem
from tfspark.lint.suppression import is_silenced
from tfspark.source import short_path


def check(
    graph: Graph,
    feeds: Feeds,
    sizes: Sequence[int] | None,
    ignore: Collection[str],
    fills_batches: bool = False,
) -> list[Finding]:
    survey = Survey(Interpreter(graph), feeds, sizes, fills_batches)
    causes: list[tuple[str, Problem, View]] = []
    seen: dict[Hashable, int] = {}
    for code, problem, view in chain(_failing(survey), _running(survey)):
        maker = problem.step.maker
        keys = (problem.cause or problem.step.node, (code, maker.line or maker.call))
        at = next((seen[key] for key in keys if key in seen), len(causes))
        if at == len(causes):
            causes.append((code, problem, view))
        elif problem.severity == "error":  # the first to find a cause names it best
            causes[at] = (causes[at][0], replace(causes[at][1], severity="error"), causes[at][2])
        seen.update(dict.fromkeys(keys, at))
    findings = [
        _finding(code, problem, view, survey)
        for code, problem, view in causes
        if code not in ignore and not is_silenced(code, problem.step.maker.line)
    ]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _failing(survey: Survey) -> Iterator[tuple[str, Problem, View]]:
    reported: list[Failure] = []
    for failure in chain(survey.failures(), open_size_failures(survey)):
        as_grave = (f for f in reported if f.severity == "error" or failure.severity == "warning")
        if any(_one_cause(failure, earlier) for earlier in as_grave):
            continue
        reported.append(failure)
        for code, rule in RULES.items():
            if hasattr(rule, "explain") and (problem := rule.explain(failure, survey)):
                notes = [*problem.notes, *([failure.when] if failure.when else [])]
                yield code, replace(problem, severity=failure.severity, notes=notes), failure.view
                break


def _one_cause(first: Failure, second: Failure) -> bool:
    """At another batch size the same mistake may fail an earlier or a later op."""

    def hidden_by(failure: Failure, other: Failure) -> bool:
        twin: Step | None = other.view.twin(failure.step, failure.view)
        return twin is not None and other.step in twin.failures

    same_call = first.step.maker.call == second.step.maker.call
    return same_call or hidden_by(first, second) or hidden_by(second, first)


def _running(survey: Survey) -> Iterator[tuple[str, Problem, View]]:
    view = survey.reference
    if not view.trace.results:
        return
    for code, rule in RULES.items():
        for problem in rule.check(view) if hasattr(rule, "check") else ():
            if not problem.step.failures:  # what follows a failure is not to be trusted
                yield code, problem, view


def _finding(code: str, problem: Problem, view: View, survey: Survey) -> Finding:
    details = (*describe(problem.operands, view, survey), *(f"note: {n}" for n in problem.notes))
    what = (code, problem.severity, problem.message)
    if line := problem.step.maker.line:
        return finding_at(line, *what, problem.help, details)
    path = survey.graph.path
    pointer = f"{short_path(path or '')}   op {problem.step.node.name!r}".lstrip()
    return Finding(*what, path, None, problem.help, details=details, _pointer=pointer)
