"""Checks of numeric arguments, so that every constructor words its errors alike."""

import math
from numbers import Integral, Real
from typing import Any

MOST_BATCH_SIZE = 2**24  # float32 counts a batch's records exactly up to here


def check_int(name: str, value: Any, *, least: int = 0) -> int:
    """Return ``value`` as an int. A whole float, such as ``1e4``, is accepted."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_batch_size(name: str, value: Any) -> int:
    """Return ``value`` as an int, if it is a number of records that a batch may have."""
    if (size := check_int(name, value, least=1)) > MOST_BATCH_SIZE:
        raise ValueError(
            f"{name} must be at most {MOST_BATCH_SIZE:,}, not {value!r:.40}; for one batch of all "
            "the records, pass their number"
        )
    return size


def check_float(
    name: str,
    value: Any,
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> float:
    """Return ``value`` as a float, if it is within the given bounds."""
    bounds = {"at least": least, "at most": most, "above": above, "below": below}
    result = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if (
        math.isnan(result)
        or (least is not None and result < least)
        or (most is not None and result > most)
        or (above is not None and result <= above)
        or (below is not None and result >= below)
    ):
        limits = " and ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)
        raise ValueError(f"{name} must be a number {limits}".rstrip() + f", not {value!r}")
    return result
