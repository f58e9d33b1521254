"""What the checker reports, and how it reads."""

from __future__ import annotations

import re
import textwrap
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from tfspark.source import SourceLine, short_path

Severity = Literal["error", "warning"]

_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One mistake in a graph.

    ``severity`` is ``"error"`` for what is certain and ``"warning"`` for what is likely.
    ``filename`` and ``line`` are the user's; in a notebook ``line`` counts within ``cell``. A
    stored graph has a file but no lines. ``details`` gives the shapes, and where each came from.
    """

    code: str
    severity: Severity
    message: str
    filename: str | None
    line: int | None
    help: str
    _: KW_ONLY
    details: tuple[str, ...] = ()
    cell: int | None = None
    _pointer: str | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        place = [short_path(self.filename or ""), self.line]
        if pointer := self._pointer or ":".join(str(part) for part in place if part):
            lines.append(f"  --> {pointer}")
        lines += [f"  {detail}" for detail in self.details]
        for number, advice in enumerate(self.help.splitlines()):
            first = " " * 8 if number else "  help: "
            lines += textwrap.wrap(
                advice,
                _WIDTH,
                initial_indent=first,
                subsequent_indent=" " * 8,
                break_on_hyphens=False,
            )
        return "\n".join(lines)


def finding_at(
    where: SourceLine,
    code: str,
    severity: Severity,
    message: str,
    help: str,
    details: tuple[str, ...] = (),
) -> Finding:
    """A finding that quotes the user's line as it is now; the file may change later."""
    room = max(_WIDTH - len(where.place) - 9, 60)
    text = where.text if len(where.text) <= room else where.text[: room - 3] + "..."
    return Finding(
        code,
        severity,
        message,
        where.path,
        where.line,
        help,
        details=details,
        cell=where.cell,
        _pointer=f"{where.place}   {text}".rstrip(),
    )


def first_sentence(message: str) -> str:
    """TensorFlow's complaint, without the node and the shapes that it appends."""
    return re.split(r" for '\{\{node| for '[^']*' \(op:|\n", message.strip())[0].rstrip(". ")
