"""Reads ``# shape-lint: ignore[code]`` comments."""

import linecache
import re

from tfspark.lint.edits import spans, statements_at
from tfspark.tracebacks import SourceLine

_COMMENT = re.compile(r"#.*\bshape-lint:\s*ignore\[([^\]]*)\]")


def is_silenced(code: str, where: SourceLine | None) -> bool:
    """Returns whether such a comment stands on any line of the statement at ``where``."""
    if where is None:
        return False
    lines = linecache.getlines(where.filename)
    commented = {
        number
        for number, text in enumerate(lines, 1)
        if (match := _COMMENT.search(text)) and code in re.split(r"[\s,]+", match[1])
    }
    statements = statements_at(where) if commented else []
    return any(at == where.line or any(spans(s, at) for s in statements) for at in commented)
