"""Defines the value that stands in for missing data, and for all that is computed from it."""

import dis
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

SIZE = 64  # for every size that the missing data would have set


class Unknown:
    """Every operation gives this value again. Where Python insists on more, it calls ``guess``."""

    __array_ufunc__ = None  # NumPy then leaves the operators to this class

    def __init__(self, guess: Callable[[], None]) -> None:
        self._guess, self._tests = guess, Counter[object]()

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator["Unknown"]:
        """Gives as many values as an assignment has names, or two for a loop."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[operation] == "UNPACK_SEQUENCE":
            return iter([self] * count)
        self._guess()
        return iter([self] * 2)

    def __bool__(self) -> bool:
        """Is true every other time at one place, so both branches run and a ``while`` ends."""
        self._guess()
        place = sys._getframe(1).f_code, sys._getframe(1).f_lasti
        self._tests[place] += 1
        return self._tests[place] % 2 == 1

    def __index__(self) -> int:
        self._guess()
        return SIZE

    def __format__(self, spec: str) -> str:
        return "unknown"

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_OTHERS = "call getitem setitem delitem neg invert eq ne lt le gt ge enter"
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(Unknown, f"__{_name}__", lambda self, /, *args, **kwargs: self)
setattr(Unknown, "__exit__", lambda *args: False)  # noqa: B010


def holds_unknown(value: Any, depth: int = 4) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop)
    if not depth or not isinstance(value, list | tuple | set | dict):
        return isinstance(value, Unknown)
    parts = chain.from_iterable(value.items()) if isinstance(value, dict) else value
    return any(holds_unknown(part, depth - 1) for part in islice(parts, SIZE))
