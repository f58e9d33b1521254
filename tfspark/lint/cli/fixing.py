"""Tries the edits that errors come with, and keeps those with which the program then passes."""

import difflib
import io
import json
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tfspark.lint.cli.notebook import as_python
from tfspark.lint.cli.targets import CheckResult
from tfspark.lint.edits import Edit
from tfspark.lint.findings import Finding
from tfspark.lint.graph.frames import is_own_file
from tfspark.tracebacks import SourceLine, short_path

_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


def fixed(
    result: CheckResult,
    check: Callable[[dict[str, str]], CheckResult],
    leave: Iterable[object] = (),
) -> CheckResult:
    """Fixes one error at a time, except those whose keys are in ``leave``. It writes no file."""
    tried = set(leave)
    while finding := next((f for f in result.findings if f._edits and f._key not in tried), None):
        tried.add(finding._key)
        if finding.severity != "error" or not (edited := _applied(finding._edits, result.edited)):
            continue
        known = {other._key for other in result.findings}
        # A mistake may have hidden another, which must then be fixed too.
        trial = replace(check(edited), edited=edited, fixes=result.fixes + 1)
        if _is_better(after := fixed(trial, check, known | tried), result, finding):
            result = after
    return result


def write(edited: Mapping[str, str]) -> None:
    for path, text in edited.items():
        try:
            Path(path).write_bytes(text.encode(_encoding(path)))
        except OSError as error:
            said = f"cannot write {short_path(path)}: {error.strerror}; --diff prints the fix"
            raise ValueError(said) from None


def diff(edited: Mapping[str, str]) -> Iterator[str]:
    for path, text in edited.items():
        name = short_path(path)
        for line in difflib.unified_diff(_lines(_read(path)), _lines(text), name, name):
            yield line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"


def _is_better(after: CheckResult, before: CheckResult, finding: Finding) -> bool:
    """Returns whether a finding is gone, and its fix has brought no mistake and no early end."""
    known = {other._key for other in before.findings} - {finding._key}
    return (
        after.error in (None, before.error)
        and after.skipped in (None, before.skipped)
        and len(after.notes) <= len(before.notes)
        and all(other._key in known for other in after.findings)
    )


def _applied(edits: Sequence[Edit], edited: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the files' texts with the edits, or None if one cannot be made."""
    texts = dict(edited)
    for edit in sorted(edits, reverse=True):
        where = SourceLine(edit.filename, edit.line)
        if not is_own_file(where.path):
            return None
        text = texts.get(where.path) or _read(where.path)
        new = _in_text(text, edit) if where.cell is None else _in_cell(text, where.cell, edit)
        if new is None:
            return None
        texts[where.path] = new
    return texts


def _in_text(text: str, edit: Edit) -> str:
    lines = _lines(text)
    line = lines[edit.line - 1]
    lines[edit.line - 1] = line[: edit.start] + edit.text + line[edit.end :]
    return "".join(lines)


def _in_cell(text: str, number: int, edit: Edit) -> str | None:
    """Edits one string of a notebook's JSON, and leaves the rest of the text as it is."""
    book = json.loads(text)
    cell = book["cells"][number - 1]
    source = "".join(cell["source"])
    written, ran = (_lines(code)[edit.line - 1].rstrip() for code in (source, as_python(source)))
    if written != ran:  # a magic such as %time has shifted the columns
        return None
    old, new = source, _in_text(source, edit)
    if isinstance(cell["source"], str):
        cell["source"] = new
    else:
        old, new = (_lines(code)[edit.line - 1] for code in (old, new))
        cell["source"] = _lines(_in_text(source, edit))
    # Other cells, and outputs, may have the same line.
    for match in _JSON_STRING.finditer(text):
        if json.loads(match[0]) == old:
            string = json.dumps(new, ensure_ascii=match[0].isascii())
            if json.loads(edited := text[: match.start()] + string + text[match.end() :]) == book:
                return edited
    return None


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _read(path: str) -> str:
    return Path(path).read_bytes().decode(_encoding(path))


def _encoding(path: str) -> str:
    with open(path, "rb") as file:
        if path.lower().endswith(".ipynb"):
            return json.detect_encoding(file.read(4))
        return tokenize.detect_encoding(file.readline)[0]
