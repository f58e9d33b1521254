"""Keeps Python's garbage collector out of the way while a graph is traced, checked or compiled."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """A graph's many objects would set off full collections, which visit all of TensorFlow too.

    Those take a fifth of the time that a wide model needs to compile.
    """
    young, *older = gc.get_threshold()
    is_frequent = 0 < young < _OBJECTS_BETWEEN_COLLECTIONS  # not if another call is in here
    if is_frequent:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        if is_frequent:
            gc.set_threshold(young, *older)
