"""Wraps methods of TensorFlow, Keras and other libraries."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]  # takes the original function, then that function's arguments


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a function of a class or a module for the rest of the process."""
    original = getattr(owner, name)

    @functools.wraps(original)  # AutoGraph goes by the module's name, and so leaves this alone
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Keras reads a constructor's arguments with getfullargspec, which ignores __wrapped__.
    vars(replacement)["__signature__"] = inspect.signature(original)
    setattr(owner, name, replacement)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Replaces a function for the duration of the block."""
    own = vars(owner).get(name)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)  # it is inherited again
        else:
            setattr(owner, name, own)
