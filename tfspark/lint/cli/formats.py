"""Formats findings as text, as JSON, or as GitHub Actions annotations."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict

from tfspark.lint.findings import Finding
from tfspark.tracebacks import short_path


def _json(findings: Sequence[Finding]) -> str:
    public = [
        {name: value for name, value in asdict(finding).items() if not name.startswith("_")}
        for finding in findings
    ]
    return json.dumps(public, indent=2)


def _annotation(finding: Finding) -> str:
    # A line of a cell is not a line of the notebook's file, so the cell goes in the message.
    in_cell = finding.cell is not None
    properties = {
        "file": finding.filename and short_path(finding.filename),
        "line": None if in_cell else finding.line,
        "title": finding.code,
    }
    place = f"cell {finding.cell}, line {finding.line}: " if in_cell else ""
    message = "\n".join([place + finding.message, *finding.details, f"help: {finding.help}"])
    listed = ",".join(
        f"{name}={_escaped(str(value), ':,')}" for name, value in properties.items() if value
    )
    return f"::{finding.severity} {listed}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in f"%\r\n{also}" else c for c in text)


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "text": lambda findings: "\n\n".join(map(str, findings)),
    "json": _json,
    "github": lambda findings: "\n".join(map(_annotation, findings)),
}
