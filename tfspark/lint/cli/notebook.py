"""Runs a Jupyter notebook's Python, without Jupyter. Shell commands and most magics are skipped."""

from __future__ import annotations

import ast
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from tfspark.lint.scripts import loops
from tfspark.lint.scripts.script_run import CannotCheck
from tfspark.lint.scripts.sources import remembered
from tfspark.tracebacks import cell_filename

_WRAPPING = "time|timeit|capture|prun|pyspark|spark"  # these magics take Python code
_CELL_MAGIC = re.compile(r"\s*%%(\w*)")
_TIMED = re.compile(r"(\s*(?:[\w\s,.]+=\s*)?)%(?:time|timeit|prun)\s+(?:-\w+\s*\d*\s+)*(.+)")
_ENV = re.compile(r"(\s*)%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*)")
_CHDIR = re.compile(r"(\s*)%cd\s+(.+)")
_CAPTURED = re.compile(r"(\s*[\w\s,.]+=\s*)[%!].*")
_SKIPPED = re.compile(r"(\s*)([%!?].*|[\w.]+\?\??\s*)")


def run(path: str, text: str | None) -> None:
    """Executes the notebook at ``path``, or ``text`` in its place."""
    cells = read_cells(Path(path).read_bytes() if text is None else text)
    sources = {cell_filename(path, number): as_python(source) for number, source in cells}
    for filename, source in sources.items():
        remembered(source, filename)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["display"] = print
    os.chdir(os.path.dirname(path))  # as Jupyter does
    for filename, source in sources.items():
        exec(loops.compiled(source, filename), vars(main))


def read_cells(content: str | bytes) -> list[tuple[int, str]]:
    """Returns the code cells, each with its position among all the cells, counted from 1."""
    try:
        cells = json.loads(content)["cells"]
        return [
            (number, "".join(cell["source"]))
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError):
        raise CannotCheck("not a notebook of format 4; open and save it in Jupyter") from None


def as_python(source: str) -> str:
    """Returns a cell without IPython's syntax, keeping every line's number.

    Only a line that Python rejects is rewritten: ``%`` may also start a line of an expression.
    """
    lines = re.split(r"\r\n|\r|\n", source.lstrip("\ufeff"))
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if magic := _CELL_MAGIC.match(lines[first]):
        if not re.fullmatch(_WRAPPING, magic[1]):
            return ""
        lines[first] = ""
    while True:
        code = "\n".join(lines) + "\n"
        try:
            ast.parse(code)
            return code
        except SyntaxError as error:
            at = min((error.lineno or 1), len(lines)) - 1
            rewritten = _rewritten(lines[at])
        if rewritten is None:
            return code
        following = at
        while lines[following].endswith("\\") and following + 1 < len(lines):
            following += 1
        if not _TIMED.fullmatch(lines[at]):
            lines[at + 1 : following + 1] = [""] * (following - at)
        lines[at] = rewritten


def _rewritten(line: str) -> str | None:
    if match := _TIMED.fullmatch(line):
        return match[1] + match[2]
    if match := _ENV.fullmatch(line):
        return f"{match[1]}__import__('os').environ[{match[2]!r}] = {match[3].strip()!r}"
    if match := _CHDIR.fullmatch(line):
        folder = os.path.expanduser(match[2].strip().strip("'\""))
        return f"{match[1]}__import__('os').chdir({folder!r})"
    if match := _CAPTURED.fullmatch(line):
        return f"{match[1]}[]"
    if match := _SKIPPED.fullmatch(line):
        return f"{match[1]}pass"
    return None
