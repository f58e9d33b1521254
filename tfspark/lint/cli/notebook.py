"""Reads a Jupyter notebook as Python. Shell commands and most magics are skipped."""

import ast
import json
import os
import re
from pathlib import Path

from tfspark.lint.scripts.script_run import CannotCheck
from tfspark.tracebacks import cell_filename

_WRAPPING = "time|timeit|capture|prun|pyspark|spark"  # these magics take Python code
_CELL_MAGIC = re.compile(r"\s*%%(\w*)")
_TIMED = re.compile(r"(\s*(?:[\w\s,.]+=\s*)?)%(?:time|timeit|prun)\s+(?:-\w+\s*\d*\s+)*(.+)")
_ENV = re.compile(r"(\s*)%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*)")
_CHDIR = re.compile(r"(\s*)%cd\s+(.+)")
_CAPTURED = re.compile(r"(\s*[\w\s,.]+=\s*)[%!].*")
_SKIPPED = re.compile(r"(\s*)([%!?].*|[\w.]+\?\??\s*)")


def read_cells(path: str, text: str | None = None) -> dict[str, str]:
    """Returns the code cells' Python, by names that count all the cells from 1."""
    try:
        cells = json.loads(text or Path(path).read_bytes())["cells"]
        return {
            cell_filename(path, number): as_python("".join(cell["source"]))
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        }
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
