"""Lets a script leave a training loop once the loop only repeats steps that have been checked."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from tfspark.lint.scripts.script_run import PATIENCE, ScriptRun

current: list[ScriptRun] = []  # empty on a Spark executor that got one of the script's functions


def compiled(source: str, filename: str) -> CodeType:
    """Compiles the user's code, with ``limited`` around each loop."""
    tree = ast.parse(source, filename)
    for transformer in (*current[0].transformers, _Limiter()):
        tree = transformer.visit(tree)
    return compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)


def limited(items: Iterable[Any] = itertools.repeat(True)) -> Iterable[Any]:
    """Gives the items of a ``for`` loop, or True for a ``while`` loop, until it is idle."""
    return _until_idle(items, current[0]) if current else items


def _until_idle(items: Iterable[Any], run: ScriptRun) -> Iterator[Any]:
    idle_turns = 0
    for item in items:
        checks, steps = run.checks, run.skipped_steps
        yield item
        if run.skipped_steps > steps:
            idle_turns = 0 if run.checks > checks else idle_turns + 1
            if run.has_grid or (idle_turns > 1 and run.idle_seconds > PATIENCE):
                break


class _Limiter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_numba = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        return node if is_numba else self.generic_visit(node)

    def visit_For(self, loop: ast.For) -> ast.For:
        self.generic_visit(loop)
        call = _call(_LIMITED, loop)
        call.args, loop.iter = [loop.iter], call
        return loop

    def visit_While(self, loop: ast.While) -> list[ast.stmt]:
        self.generic_visit(loop)
        name = f"_shape_lint_loop_{loop.lineno}"
        start = ast.Assign([ast.Name(name, ast.Store())], _call(_LIMITED, loop))
        goes_on = _call(f"__import__('builtins').next({name}, False)", loop)
        loop.test = ast.BoolOp(ast.And(), [goes_on, loop.test])
        return [ast.copy_location(start, loop), loop]


_LIMITED = f"__import__('importlib').import_module({__name__!r}).limited()"


def _call(code: str, loop: ast.stmt) -> Any:
    """Parses a call, and gives it the loop's line for tracebacks."""
    return ast.increment_lineno(ast.parse(code, mode="eval").body, loop.lineno - 1)
