"""Names a model's variables so that a checkpoint fits the same model in any process."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tfspark.frontends.captures import is_variable, key_of
from tfspark.frontends.keras import optimizers
from tfspark.frontends.keras.adapters import KerasAdapter

_NUMBERED = re.compile(r"(?P<stem>.+?)(_\d+)?")


def layer_titles(layers: Iterable[Any]) -> list[str]:
    """Each layer's name in checkpoints.

    Keras numbers unnamed layers across the whole process, so a notebook's second run of a cell
    has ``dense_2`` where the first had ``dense``. Here they are numbered within the model.
    """
    titles, counts = [], dict[str, int]()
    for layer in layers:
        title = getattr(layer, "name", type(layer).__name__)  # a ``tf.Module`` may have none
        stem = _stem(title)
        if stem.replace("_", "") == type(layer).__name__.lower().strip("_"):
            counts[stem] = counts.get(stem, -1) + 1
            title = f"{stem}_{counts[stem]}" if counts[stem] else stem
        titles.append(title)
    return titles


def variable_names(adapter: KerasAdapter, idle: Sequence[Any] = ()) -> dict[int, str]:
    """Name each variable of the model and its optimizer, by ``key_of``."""
    names, layers = {}, adapter.layers()
    for layer, title in zip(layers, layer_titles(layers), strict=True):
        # A layer comes before those inside it, so the innermost owner's name stays.
        for variable in filter(is_variable, layer.variables):
            path = getattr(variable, "path", None) or variable.name.partition(":")[0]
            names[key_of(variable)] = f"{title}/{_stem(path.rpartition('/')[2], 'variable')}"
    names |= optimizers.state_names(adapter.optimizer, adapter.optimizer_variables(idle))
    for attribute, optimizer in adapter.other_optimizers():
        names = optimizers.state_names(optimizer, optimizers.state_of(optimizer), attribute) | names
    for metric in adapter.leaf_metrics():
        for number, variable in enumerate(metric.variables):
            names.setdefault(key_of(variable), f"metrics/{_stem(metric.name)}/{number}")
    return names


def _stem(name: str, only: str | None = None) -> str:
    match = _NUMBERED.fullmatch(name)
    return match["stem"] if match and only in (None, match["stem"]) else name
