"""Reads Keras's private attributes, and replaces its methods while a step is traced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tfspark.errors import TrainingError


def keras_has_changed(what: str) -> TrainingError:
    return TrainingError(
        f"{what}, so tfspark does not know this version of Keras; upgrade tfspark, or install a "
        "Keras that it is tested with"
    )


def private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise keras_has_changed(f"a {type(owner).__name__} has no attribute {name}")
    return getattr(owner, name)


@contextlib.contextmanager
def with_attributes(owner: Any, replaced: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes for a while, unseen by the tracking in Keras's ``__setattr__``."""
    for name in replaced:
        private(owner, name)  # or nothing would call the replacement
    attributes = vars(owner)
    before = {name: attributes[name] for name in replaced if name in attributes}
    attributes.update(replaced)
    try:
        yield
    finally:
        for name in replaced:
            del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def expecting_calls(
    owner: Any, replaced: Mapping[str, Callable[..., Any]], caller: str
) -> Iterator[None]:
    """Replace methods for a while, and raise if ``caller`` has gone round one of them."""
    missed = dict(replaced)

    def call(name: str, /, *arguments: Any, **options: Any) -> Any:
        missed.pop(name, None)
        return replaced[name](*arguments, **options)

    with with_attributes(owner, {name: partial(call, name) for name in replaced}):
        yield
    if missed:
        raise keras_has_changed(f"{caller} calls no {min(missed)}")
