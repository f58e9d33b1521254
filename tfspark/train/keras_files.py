"""Keras's own saving and loading, at any path that ``storage`` can open."""

import contextlib
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

from tfspark.storage import Location, PathLike, locate, locate_prefix

#: What follows the prefix in the names of a TensorFlow checkpoint's files, as a regular expression.
BUNDLE_ENDINGS = r"\.(index|data-\d+-of-\d+)"
_HUB = "hf://"  # a whole repository, which Keras uploads and downloads itself


def save(
    method: Callable[..., Any], filepath: PathLike, overwrite: bool = True, *more: Any, **named: Any
) -> Any:
    """``method`` is a model's ``save`` or ``save_weights``."""
    if os.fspath(filepath).startswith(_HUB):
        return method(filepath, overwrite, *more, **named)
    location = locate_prefix(filepath)
    if not (overwrite or location.is_local) and _exists(location):
        raise FileExistsError(f"{location} exists; pass overwrite=True, or choose another path")
    with location.replacing() if overwrite else location.writing() as path:
        return method(path, overwrite, *more, **named)


def load_model(filepath: PathLike, **options: Any) -> Any:
    import tensorflow

    load = tensorflow.keras.models.load_model
    if os.fspath(filepath).startswith(_HUB):
        return load(filepath, **options)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(locate(filepath).reading())
        model = load(path, **options)
        _keep_for(model, path, stack)
        return model


def load_weights(model: Any, filepath: PathLike, *more: Any, **named: Any) -> Any:
    location = locate_prefix(filepath)
    stem = re.escape(location.name.removesuffix(".weights.json"))
    parts = rf"{stem}({BUNDLE_ENDINGS}|_\d+\.weights\.h5)"  # of a bundle, or Keras's shards
    if not (location.is_local or _exists(location)):
        raise FileNotFoundError(f"{location} holds no weights; pass the path that was saved to")
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(location.reading(parts))
        status = model.load_weights(path, *more, **named)
        _keep_for(model, path, stack)
        return status


def _exists(location: Location) -> bool:
    return location.exists() or (location.parent / f"{location.name}.index").exists()


def _keep_for(model: Any, path: str, stack: contextlib.ExitStack) -> None:
    """TensorFlow's own formats are read later too: for assets, and for variables not yet made."""
    if not os.path.isfile(path):
        weakref.finalize(model, stack.pop_all().close)
