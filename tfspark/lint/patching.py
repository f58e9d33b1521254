"""Wraps methods of TensorFlow, Keras and other libraries."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]  # takes the original function, then that function's arguments


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a function of a class or a module for the rest of the process."""
    setattr(owner, name, wrapped(getattr(owner, name), wrapper))


def wrapped(original: Any, wrapper: Wrapper) -> Any:
    """Returns a function that looks like ``original``, and calls the wrapper."""

    @functools.wraps(original)  # AutoGraph goes by the module's name, and so leaves this alone
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Keras reads a constructor's arguments with getfullargspec, which ignores __wrapped__.
    vars(replacement)["__signature__"] = inspect.signature(original)
    return replacement
