"""Names a model's variables so that a checkpoint fits the same model in any process."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tfspark.frontends.captures import is_variable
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
    """Name each variable of the model and its optimizer, keyed by the ``id`` of its handle."""
    names, layers = {}, adapter.layers()
    for layer, title in zip(layers, layer_titles(layers), strict=True):
        # A layer comes before those inside it, so the innermost owner's name stays.
        for variable in filter(is_variable, layer.variables):
            leaf = adapter.path(variable).rpartition("/")[2]
            names[id(adapter.plain(variable).handle)] = f"{title}/{_stem(leaf, 'variable')}"
    for number, variable in enumerate(adapter.optimizer_variables(idle)):
        kind = type(adapter.optimizer).__name__
        names[id(adapter.plain(variable).handle)] = f"optimizer/{kind}/{number}"
    for attribute, optimizer in adapter.other_optimizers():
        for number, variable in enumerate(optimizers.state_of(optimizer)):
            name = f"{attribute}/{type(optimizer).__name__}/{number}"
            names.setdefault(id(adapter.plain(variable).handle), name)
    for metric in adapter.leaf_metrics():
        for number, variable in enumerate(metric.variables):
            name = f"metrics/{_stem(metric.name)}/{number}"
            names.setdefault(id(adapter.plain(variable).handle), name)
    return names


def _stem(name: str, only: str | None = None) -> str:
    match = _NUMBERED.fullmatch(name)
    return match["stem"] if match and only in (None, match["stem"]) else name
