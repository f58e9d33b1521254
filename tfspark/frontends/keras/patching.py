"""Reads Keras's private attributes, and replaces its methods while a step is traced."""

import contextlib
from collections.abc import Iterator, Mapping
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
