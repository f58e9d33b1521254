"""Refuses a listing of data files that would give other records than the user means."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from tfspark.errors import DataError

_HIDING = ("_", ".")  # Hadoop and Spark pass over a name that starts with one of these
# What Hadoop, Spark, Dask, Databricks and editors leave beside data.
_BOOKKEEPING = re.compile(
    r"\..*|_SUCCESS.*|_(temporary|logs|(spark_|common_)?metadata|(started|committed)_(vacuum)?\d+)"
    r"|.*_\$folder\$"
)


def is_bookkeeping(name: str) -> bool:
    """Whether a file or a folder of this name holds no records."""
    return _BOOKKEEPING.fullmatch(name) is not None


def hidden_part(path: str, given: str) -> str | None:
    """Returns the first name in ``path`` whose leading _ or . is not spelled out in ``given``."""
    spelled = [part for part in given.split("/") if part.startswith(_HIDING)]
    for name in path.split("/"):
        if name.startswith(_HIDING) and not any(
            name == part or fnmatchcase(name, part) for part in spelled
        ):
            return name
    return None


def refuse_empty(paths: Collection[str]) -> None:
    if paths:
        raise DataError(
            f"{_some(paths)} 0 bytes, as after a write or a copy that failed; write it again, "
            "delete it, or choose the other files with a pattern"
        )


def refuse_hidden(paths: Collection[str]) -> None:
    if paths:
        raise DataError(
            f"{_some(paths)} a name that would leave it out, by a leading _ or the ending "
            "._COPYING_; rename it, move it away, or choose the other files with a pattern"
        )


def _some(paths: Collection[str]) -> str:
    more = f", like {len(paths) - 1} more," if len(paths) > 1 else ""
    return f"the file {min(paths)!r}{more} has"
