"""Finds the targets that the command line names. It reads source, and executes none."""

import ast
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tfspark.lint.cli import notebook
from tfspark.lint.cli.settings import settings_for
from tfspark.lint.cli.targets import Kind
from tfspark.lint.edits import last_name
from tfspark.lint.graph.frames import is_own_file
from tfspark.lint.scripts.script_run import CannotCheck

_KINDS: dict[str, Kind] = {".py": "script", ".ipynb": "notebook"}
_KINDS |= dict.fromkeys((".meta", ".pb", ".pbtxt"), "stored")
_LEFT_OUT = re.compile(
    r"\..*|venv|site-packages|node_modules|_?build|dist|(test_.*|.*_test|conftest|setup)\.py"
)
_FRAMEWORK = re.compile(r"tensorflow|keras|^tf_|^tflearn|^tfspark|^sonnet|\.TF[A-Z]")
_STEP = re.compile(r"fit|evaluate|\w+_on_batch|\w*Session|GradientTape|TFOptimizer|KerasEstimator")


def expand(name: str) -> list[str]:
    """Returns the training scripts of a folder, or else the name itself."""
    if not os.path.isdir(name) or _saved_model(name):
        return [name]
    listed = ""
    with suppress(OSError):  # no git
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listed = os.fsdecode(subprocess.run(command, cwd=name, capture_output=True).stdout)
    files = listed.split("\0") if listed else (p.relative_to(name) for p in Path(name).rglob("*"))
    kept = (file for file in map(Path, files) if not any(map(_LEFT_OUT.fullmatch, file.parts)))
    paths = (Path(name, file) for file in kept if file.suffix in (".py", ".ipynb"))
    return sorted(str(path) for path in paths if _is_training_script(os.path.abspath(path)))


def locate(name: str) -> tuple[Kind, str, str | None]:
    """Returns the kind, the absolute path and the function of a target."""
    file, _, function = name.rpartition(":")
    if not os.path.exists(name) and file.endswith(".py") and os.path.isfile(file):
        return "function", os.path.abspath(file), function
    if not os.path.exists(name):
        raise CannotCheck("no such file or folder")
    path = Path(_saved_model(name) or name)
    if path.suffix.lower() not in _KINDS:
        raise CannotCheck(f"cannot check this kind of file; it must end in {', '.join(_KINDS)}")
    return _KINDS[path.suffix.lower()], os.path.abspath(path), None


def uses_tensorflow(path: str) -> bool:
    """Returns False if neither a file nor the user's modules that it imports can import it."""
    trees = list(_reached(path))
    names = (name for tree in trees if tree for name in _imports(tree))
    return trees[0] is None or any(map(_FRAMEWORK.search, names))  # a run names the syntax error


def _saved_model(folder: str) -> Path | None:
    return min(Path(folder).glob("saved_model.pb*"), default=None)


def _is_training_script(path: str) -> bool:
    if settings_for(path).excludes(path) or not (tree := _tree(path)) or not uses_tensorflow(path):
        return False
    run = (s for s in tree.body if not isinstance(s, ast.FunctionDef | ast.ClassDef))
    names = (last_name(n) for tree in _reached(path) if tree for n in ast.walk(tree))
    calls = (node for statement in run for node in ast.walk(statement))
    return any(isinstance(node, ast.Call) for node in calls) and any(map(_STEP.fullmatch, names))


def _reached(script: str) -> Iterator[ast.Module | None]:
    files = [Path(script)]
    for file in files:
        yield (tree := _tree(str(file)))
        for name in _imports(tree) if tree else ():
            parts = name.split(".")
            folders = [*file.parents[:3], Path(script).parent, Path.cwd(), Path.cwd() / "src"]
            with suppress(ImportError, ValueError):  # an editable install, or PYTHONPATH
                origin = getattr(find_spec(parts[0]), "origin", None)
                folders += Path(origin).parents[:2] if origin and is_own_file(origin) else ()
            stems = (Path(f, *parts[: n + 1]) for f in folders for n in range(len(parts)))
            found = (p for stem in stems for p in (Path(f"{stem}.py"), stem / "__init__.py"))
            files += dict.fromkeys(p for p in found if p not in files and os.path.isfile(p))


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None)
            yield from (f"{package}.{a.name}" if package else a.name for a in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path":
            yield "tensorflow"  # its modules may be anywhere
        elif isinstance(node, ast.Call) and last_name(node.func) in ("import_module", "__import__"):
            yield from (str(getattr(arg, "value", "tensorflow")) for arg in node.args[:1])


@cache
def _tree(path: str) -> ast.Module | None:
    with suppress(CannotCheck, OSError, SyntaxError, ValueError):
        if path.lower().endswith(".ipynb"):
            return ast.parse("".join(notebook.read_cells(path).values()))
        return ast.parse(Path(path).read_bytes())
    return None
