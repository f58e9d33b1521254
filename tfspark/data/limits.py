"""The limits on a record's size and nesting. Past them, Spark's JVM or Python would fail."""

from collections.abc import Mapping
from typing import Any

MOST_RECORD_BYTES = 512 << 20
FRAMING_BYTES = 1 << 16  # for a record's label, lengths and pickle, beside a value at the limit
#: Of lists, tuples and dicts around an input, and of an input's axes. NumPy 1 has 32 axes.
MOST_DEPTH = 30
TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep, which is the limit"
_COPIES_IN_HEAP = 8  # of a record, as a few tasks cache, shuffle and read one each


def record_limit(heap: int) -> int:
    """Returns the size of the largest record for JVMs with a heap of so many bytes."""
    return min(MOST_RECORD_BYTES, heap // _COPIES_IN_HEAP)


def too_large(size: int, limit: int = MOST_RECORD_BYTES) -> str:
    """Says that a record of at least ``size`` bytes is past the limit, and what to do."""
    remedy = "split it into smaller records"
    if size <= MOST_RECORD_BYTES:
        remedy += ", or raise spark.executor.memory (in local mode, spark.driver.memory)"
    return f"it takes {size / 2**20:,.1f} MB, and a record's limit is {limit >> 20} MB; {remedy}"


def is_too_deep(value: Any, levels: int = MOST_DEPTH) -> bool:
    """Whether lists, tuples and dicts nest too deep. A list that starts with a number is flat."""
    if not isinstance(value, list | tuple | Mapping):
        return False
    if not levels:
        return True
    if type(value) is list and value and isinstance(value[0], int | float):
        return False
    parts = value.values() if isinstance(value, Mapping) else value
    return any(is_too_deep(part, levels - 1) for part in parts)


def require_shallow(argument: str, *values: Any) -> None:
    if any(map(is_too_deep, values)):
        raise ValueError(f"{argument} {TOO_DEEP}; flatten it")
