"""Defines a finding, and its text."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from tfspark.lint.edits import Edit
from tfspark.tracebacks import SourceLine, short_path

Severity = Literal["error", "warning"]

_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One mistake that the shape checker found. ``str(finding)`` is the text that it prints.

    Attributes:
        code: The rule, such as ``"bare-squeeze"``. ``shape-lint --explain CODE`` describes it.
        severity: ``"error"`` for a certain mistake, and ``"warning"`` for a likely one.
        message: What is wrong.
        filename: The file of the user's line, or of a stored graph. It is None if unknown.
        line: The user's line, or None. In a notebook it counts within ``cell``.
        help: How to fix the mistake.
        details: The shapes involved, and where each came from.
        cell: The notebook's cell, counted from 1, or None outside a notebook.

    Example:
        >>> import tensorflow.compat.v1 as tf
        >>> from tfspark import check_shapes
        >>> with tf.Graph().as_default():
        ...     x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
        ...     loss = tf.reduce_mean(tf.square(x @ tf.get_variable("w", [4, 1]) - y))
        >>> (finding,) = check_shapes(loss)
        >>> finding.code, finding.severity
        ('cross-record-broadcast', 'error')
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
    _edits: tuple[Edit, ...] = field(default=(), repr=False, compare=False)  # what --fix tries

    @property
    def _key(self) -> tuple[object, ...]:
        """The rule and the place, which tell whether two findings are about one mistake."""
        return self.code, self.filename, self.cell, self.line or self._pointer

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
    edits: Sequence[Edit] = (),
) -> Finding:
    """Returns a finding that quotes the user's line now, since the file may change later."""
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
        _edits=tuple(edits),
    )


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")
