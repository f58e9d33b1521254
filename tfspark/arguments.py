"""Checks and declares arguments, so that all constructors word their errors and help alike."""

import functools
import inspect
import math
import re
import textwrap
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

MOST_BATCH_SIZE = 2**24  # float32 counts a batch's records exactly up to here

_Target = TypeVar("_Target", bound=Callable[..., Any])
_END_OF_ARGS = re.compile(r"(?ms)^( *)Args:$.*?(?=\n\n)")


class Option(NamedTuple):
    """Annotates a key of a ``TypedDict`` of keyword options."""

    default: Any
    help: str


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


def takes(options: type) -> Callable[[_Target], _Target]:
    """Show a function's or a class's ``**options`` one by one in ``help()``, and refuse others."""
    declared = declared_options(options)

    def decorate(target: Any) -> Any:
        function = target.__init__ if inspect.isclass(target) else target
        *own, _ = (signature := inspect.signature(function)).parameters.values()
        known = {*declared, *(parameter.name for parameter in own)}

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if unknown := sorted(keywords.keys() - known):
                raise TypeError(
                    f"{target.__qualname__}() got an unexpected keyword argument {unknown[0]!r}"
                )
            return function(*arguments, **keywords)

        added = (
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=kind
            )
            for name, (kind, o) in declared.items()
        )
        call.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore
        if inspect.isclass(target):
            target.__init__ = call  # type: ignore[method-assign]
        documented = target if inspect.isclass(target) else call
        documented.__doc__ = _END_OF_ARGS.sub(with_help, target.__doc__ or "", 1)
        return documented

    def with_help(section: re.Match[str]) -> str:
        wrapper = textwrap.TextWrapper(100, section[1] + " " * 4, section[1] + " " * 8)
        entries = (f"{name}: {option.help}" for name, (_, option) in declared.items())
        return "\n".join([section[0], *map(wrapper.fill, entries)])

    return decorate


def declared_options(options: type) -> dict[str, tuple[Any, Option]]:
    hints = get_type_hints(options, include_extras=True)
    return {name: (get_args(hint)[0], get_args(hint)[1]) for name, hint in hints.items()}
