"""Stands between a script and each library function that it calls.

A call that fails for want of data gives the unknown value, and so does a call that gets that value.
Layers and models are built all the same.
"""

import ast
import builtins
import contextlib
import linecache
import re
import subprocess
from collections.abc import Iterator
from functools import partial
from inspect import isclass, signature
from typing import Any

from tfspark.lint.build_errors import gist
from tfspark.lint.graph.frames import calling_line, is_own_file
from tfspark.lint.keras.locations import compiled_at
from tfspark.lint.rules import ABOUT_BATCH_SIZES
from tfspark.lint.scripts.script_run import ScriptRun
from tfspark.lint.stand_ins.unknown import SIZE, Unknown, holds_unknown

_NOT_FOUND = re.compile(r"NotFound|NOT_FOUND|not found|not find|No (such|files? matched|\w+ found)")
# These read their caller's frame, or only store their arguments.
_DIRECT = re.compile(
    "super|locals|globals|vars|eval|exec|dir|namedtuple|query|isinstance|hasattr|setattr|partial|"
    "dict|SimpleNamespace|(list|set|dict|deque)\\.(append|extend|insert|add|update|setdefault)"
)
_TAKES_SIZES = re.compile(
    "Input|add_weight|placeholder|get_variable|zeros|ones|reshape|.*(normal|uniform|Optimizer)"
)
_OPTIONAL = re.compile(".*(initializer|regularizer|weights|metrics|optimizer|name)")


def is_missing_data(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_outside = isinstance(error, OSError | ImportError | subprocess.CalledProcessError)
    said = f"{type(error).__name__}: {error}"
    return is_outside or bool(_NOT_FOUND.search(said)) or is_missing_data(error.__context__)


class StandIns(ast.NodeTransformer):
    """Rewrites ``f(x)`` as ``_stand_ins.of(f)(x)``, and likewise subscripts and imports."""

    def __init__(self, run: ScriptRun) -> None:
        self._run, self._unknown = run, Unknown(run.guess)
        self._is_handled = False  # the script has its own remedy for a failure of this code
        vars(builtins)["_stand_ins"] = self
        run.last_checks.append(self._check_idle_models)

    def _check_idle_models(self) -> None:
        for model in [model for model in compiled_at if model not in self._run.given_data]:
            from tfspark.lint.stand_ins.models import check_compiled

            check_compiled(model, self._run)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        handlers = "".join(map(ast.unparse, node.handlers))
        outer = self._is_handled
        self._is_handled |= bool(handlers) and not re.search("raise|exit|Interrupt", handlers)
        self.generic_visit(node)
        self._is_handled = outer
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        """A script that gives up because a file does not exist goes on instead."""
        gives_up = re.match(r"raise|[\w.]*(exit|error)\(", ast.unparse(node.body[-1]))
        if gives_up and re.search(r"not .*(exists|is_?file|is_?dir)\(", ast.unparse(node.test)):
            node.body = [ast.Pass()]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = self._hook("of", node.func, ast.Constant(self._is_handled))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        is_read = isinstance(node.ctx, ast.Load)
        return self._hook("item", node.value, node.slice) if is_read else node

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        if self._is_handled or "*" in names or getattr(node, "module", "") == "__future__":
            return node
        # Another import may have bound the name, as `import a` does for `import a.b`.
        bind = "; ".join(f"{n} = _stand_ins.module(_error, vars().get({n!r}))" for n in names)
        guard: Any = ast.parse(f"try: pass\nexcept ImportError as _error: {bind}").body[0]
        for part in ast.walk(guard):
            ast.copy_location(part, node)
        guard.body = [node]
        return guard

    visit_ImportFrom = visit_Import

    def _hook(self, name: str, first: ast.expr, second: ast.expr) -> ast.Call:
        hook = ast.Attribute(ast.Name("_stand_ins", ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(hook, [first, second], []), first)

    def module(self, error: ImportError, bound: Any) -> Any:
        self._note(str(error))
        return self._unknown if bound is None else bound

    def item(self, container: Any, key: Any) -> Any:
        with contextlib.suppress(*[LookupError] * self._run.has_guessed):
            return self._unknown if holds_unknown(key) else container[key]
        return self._unknown

    def of(self, function: Any, is_handled: bool) -> Any:
        name = str(getattr(function, "__qualname__", ""))
        code = getattr(function.__init__ if isclass(function) else function, "__code__", None)
        is_own = code and is_own_file(code.co_filename.partition("#cell")[0])
        if is_own or self._run.is_checking or _DIRECT.fullmatch(name):
            return function

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._run.stand_ins and holds_unknown((args, kwargs)):
                return self._without_data(function, args, kwargs)
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                if is_handled or not (is_missing_data(error) or self._run.has_guessed):
                    raise
                self._note(gist(str(error)))
                return self._without_data(function, args, kwargs)
            if re.search(r"glob(_v2|_files_v2)?$|matching_files_v2|^walk$", name):
                listed = list(result)
                result = iter(listed) if isinstance(result, Iterator) else result
                return result if listed else self._note("it found no files")
            return result

        return wrapper

    def _note(self, why: str) -> Unknown:
        line = calling_line()
        self._run.stand_ins.append(f"{line.place if line else 'a library'} ({why[:200]})")
        self._run.unchecked |= ABOUT_BATCH_SIZES
        return self._unknown

    def _without_data(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        module = str(getattr(function, "__module__", ""))
        if not re.match("keras|tf_keras|tensorflow", module):
            return self._unknown
        from tfspark.lint.keras.checking import package_of
        from tfspark.lint.stand_ins import datasets, models

        name, kinds = getattr(function, "__name__", ""), str(getattr(function, "__mro__", ""))
        owner = getattr(function, "__self__", None)
        kwargs = {k: v for k, v in kwargs.items() if not (_OPTIONAL.match(k) and holds_unknown(v))}
        with contextlib.suppress(Exception):  # the value stays unknown
            if name == "load_data":
                given = signature(function).bind(*args, **kwargs).arguments
                return datasets.load_data(module.rpartition(".")[2], given)
            if name == "adapt" and hasattr(owner, "set_vocabulary"):
                function(self._sized("vocabulary", self._unknown, str(owner)))
            elif package_of(owner) and re.fullmatch(r"fit|evaluate|\w+_on_batch", name):
                models.check_compiled(owner, self._run)
            elif package_of(owner) and name == "add":  # a layer is missing, so the model is unknown
                vars(owner).update(compile=self._unknown, call=self._unknown)
                self._run.guess()
            elif name == "compile" and not holds_unknown((args[1:], kwargs)):
                function(*(["sgd", *args[1:]] if args else []), **kwargs)
            elif ".applications." in module and name != "preprocess_input":
                sized = {key: self._sized(key, v, "applications") for key, v in kwargs.items()}
                return function(*args, **sized | {"weights": None})
            elif _TAKES_SIZES.fullmatch(name) or (".Layer'" in kinds and ".Model'" not in kinds):
                sized = {key: self._sized(key, value, name) for key, value in kwargs.items()}
                key = "shape" if name == "Input" else ""
                return function(*(self._sized(key, value, name) for value in args), **sized)
        return self._unknown

    def _sized(self, key: str, value: Any, owner: str) -> Any:
        """Returns a layer's argument with a guess for each unknown part."""
        from tfspark.lint.stand_ins.models import likely_record

        if not holds_unknown(value):
            return value
        self._run.guess()
        if key == "vocabulary":
            return [n if "Integer" in owner else str(n) for n in range(1, SIZE)]
        if not isinstance(value, Unknown):
            return type(value)(map(partial(self._sized, "", owner=owner), value))
        if key.endswith("shape") and (line := calling_line()):
            following = linecache.getlines(line.filename)[line.line - 1 :]
            return likely_record(" ".join([owner, *following]))
        return SIZE
