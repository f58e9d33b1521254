"""Reads ``# shape-lint: ignore[code]`` comments."""

import linecache
import re
from collections.abc import Collection

from tfspark.lint.edits import spans, statements_at
from tfspark.tracebacks import SourceLine

_COMMENT = re.compile(r"#.*\bshape-lint:\s*ignore\[([^\]]*)\]")


def is_silenced(code: str, where: SourceLine | None, ignore: Collection[str]) -> bool:
    """Returns whether a code is in ``ignore``, or in such a comment on the statement's lines."""
    if code in ignore or where is None:
        return code in ignore
    lines = linecache.getlines(where.filename)
    commented = {
        number
        for number, text in enumerate(lines, 1)
        if (match := _COMMENT.search(text)) and code in re.split(r"[\s,]+", match[1])
    }
    statements = statements_at(where) if commented else []
    return any(at == where.line or any(spans(s, at) for s in statements) for at in commented)
