"""Finds the user's line among the frames of a traceback."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_FRAMEWORK = re.compile(
    r"[/\\](tensorflow|tf_slim|tf_keras|keras|numpy|pyspark)[/\\].*\.py$|[/\\]contextlib\.py$|^<frozen "
)
_OWN_FOLDER = __file__.removesuffix("source.py")


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's program."""

    filename: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}   {self.text}".rstrip()


def user_line(frames: Iterable[Any]) -> SourceLine | None:
    """The innermost frame outside tfspark and the frameworks.

    ``frames`` runs from the outermost call inwards, as ``op.traceback`` and
    ``traceback.extract_tb`` do.
    """
    for frame in reversed(list(frames)):
        if not frame.filename.startswith(_OWN_FOLDER) and not _FRAMEWORK.search(frame.filename):
            return SourceLine(frame.filename, frame.lineno)
    return None
