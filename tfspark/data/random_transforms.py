"""Notices that a training transform is random, where it stands in for ``val_transform``.

Python code can draw numbers in many ways, so the test is to call it again and compare.
"""

import copy
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# Each call costs the user's time, so a record that used neither global generator is repeated only
# if it is among the first, or now and then.
_FIRST_REPEATS, _EARLY_RECORDS, _EVERY = 12, 32, 32


@dataclass(frozen=True)
class MustNotBeRandom:
    """``transform``, as the default of ``val_transform``."""

    function: Callable[[Any], Any]

    def __call__(self, record: Any) -> Any:
        return self.function(record)


def generator_marks() -> tuple[Any, ...]:
    """A few numbers that change whenever ``random`` or ``np.random`` is drawn from."""
    python, (_, numpy, place, *_) = random.getstate()[1], np.random.get_state()
    return python[0], python[-1], numpy[0], place


def repeats(number: int, has_drawn: bool) -> int:
    """How many more times to call the transform on the record that it sees as ``number``."""
    if not number:
        return _FIRST_REPEATS
    return int(has_drawn or number < _EARLY_RECORDS or not number % _EVERY)


def copy_of(output: Any) -> Any:
    """A copy, unless the output holds something that has none, such as an open file."""
    try:
        return copy.deepcopy(output)
    except TypeError:
        return output


def are_same(first: Any, second: Any) -> bool:
    """Whether two outputs give a model the same tensors, up to rounding."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(are_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal_or_same, first, second))
    if hasattr(first, "toArray") and hasattr(second, "toArray"):  # Spark ML's vectors
        return bool(first == second) or are_same(first.toArray(), second.toArray())
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype == object:  # an object that is no tensor feeds no model
        return not first.ndim or are_same(first.tolist(), second.tolist())
    if first.dtype.kind in "fc" and second.dtype.kind in "fc":
        return np.allclose(first, second, rtol=1e-6, atol=1e-6, equal_nan=True)
    return np.array_equal(first, second)


def _are_equal_or_same(first: Any, second: Any) -> bool:
    """Long lists of Python's own numbers and strings are compared without NumPy."""
    is_plain = type(first) is type(second) and isinstance(first, int | float | str | bytes)
    return (is_plain and first == second) or are_same(first, second)
