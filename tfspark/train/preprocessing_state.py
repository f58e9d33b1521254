"""The part of a model that is no weight, but without which its weights mean nothing.

That is the state of Keras's preprocessing layers, and the content of any other lookup table.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf

from tfspark.adapt.state import (
    State,
    can_restore,
    is_unadapted,
    read_state,
    restore_state,
    state_name,
)
from tfspark.compiler.model_spec import ModelSpec
from tfspark.errors import TrainingError
from tfspark.frontends.captures import CaptureStore
from tfspark.frontends.keras.variable_names import layer_titles
from tfspark.graph.source_map import where
from tfspark.graph.traversal import is_written
from tfspark.graph.variable_store import VariableStore
from tfspark.train.state import Values

_LAYERS, _TABLES = "layers/", "tables/"
_TRACED_STEPS = "train_function", "test_function", "predict_function"


@dataclass(frozen=True)
class Vocabulary:
    tokens: np.ndarray
    ids: np.ndarray
    has_buckets: bool = False  # whether ids for OOV tokens may follow the last token's

    @property
    def start(self) -> int:
        return int(self.ids.min()) if len(self.ids) else 0

    @property
    def end(self) -> int:
        return int(self.ids.max(initial=-1)) + 1


class Preprocessing:
    def __init__(self, model: ModelSpec, store: VariableStore) -> None:
        # A graph-mode layer's state lives in a session, as variables and tables.
        is_eager = tf.executing_eagerly()
        holders = store.owner().holders if isinstance(store, CaptureStore) and is_eager else ()
        self._store, self._holders, self._layers = store, holders, dict(_by_title(holders))
        self._tables: list[tf.Operation] = []  # those that belong to no layer
        self._lookups: dict[str, str] = {}  # the layers' titles, by their tables' ops
        titles = {
            id(layer.lookup_table.resource_handle): title
            for title, layer in self._layers.items()
            if hasattr(layer, "lookup_table")
        }
        for op in model.tables:
            # A table that the graph writes to is only a cache.
            if op not in model.training_ops or is_written(op, model.ops):
                continue
            if isinstance(store, CaptureStore) and id(store.original(op.name)) in titles:
                self._lookups[op.name] = titles[id(store.original(op.name))]
            else:
                self._tables.append(op)

    @property
    def exists(self) -> bool:
        return bool(self._layers or self._tables)

    def read(self) -> Values:
        values = layers_state(self._holders)
        for op in self._tables:
            names = f"{_TABLES}{op.name}/keys", f"{_TABLES}{op.name}/values"
            values.update(zip(names, self._store.table(op.name), strict=True))
        return values

    def changes(self, saved: Values, may_restore: bool) -> dict[str, State]:
        """The saved state of each layer that has another now. Refuses what cannot be restored."""
        # A table's name says little, since a graph numbers its ops.
        tables = {_digest(each["keys"], each["values"]) for each in _group(saved, _TABLES).values()}
        for op in self._tables:
            if _digest(*self._store.table(op.name)) not in tables:
                raise other_preprocessing(f"the lookup table {op.name!r} has other entries", op)
        states, changes = _group(saved, _LAYERS), dict[str, State]()
        for title, layer in self._layers.items():
            now, then = read_state(layer), states.get(title, {})
            if now.keys() != then.keys() or not all(_same(now[n], then[n]) for n in now):
                changes[title] = then
                if not (may_restore and can_restore(layer, then)):
                    raise other_preprocessing(self.describe(title))
        return changes

    def unadapted(self, saved: Values) -> dict[str, State]:
        """The saved state of each layer that was never adapted, and can take it."""
        states = _group(saved, _LAYERS)
        return {
            title: states[title]
            for title, layer in self._layers.items()
            if title in states and is_unadapted(layer) and can_restore(layer, states[title])
        }

    def changed_vocabularies(
        self, saved: Values | None, restored: Collection[str]
    ) -> dict[str, tuple[str, Vocabulary | None, Vocabulary]]:
        """By its table's op, each changed lookup's name, and its vocabulary then and now."""
        states, tables = (_group(saved or {}, prefix) for prefix in (_LAYERS, _TABLES))
        changed: dict[str, tuple[str, Vocabulary | None, Vocabulary]] = {}
        for name, title in self._lookups.items():
            layer, then = self._layers[title], states.get(title, {}).get("tokens")
            now = read_state(layer).get("tokens")
            if title in restored or now is None or layer.invert:
                continue
            if then is not None and np.array_equal(now, then):
                continue
            start = layer.vocabulary_size() - len(now)
            earlier = None if then is None else Vocabulary(then, start + np.arange(len(then)))
            today = Vocabulary(now, start + np.arange(len(now)))
            changed[name] = f"the layer {layer.name!r}", earlier, today
        digests = {_digest(each["keys"], each["values"]) for each in tables.values()}
        for op in self._tables:
            keys, ids = self._store.table(op.name)
            if ids.dtype.kind == "i" and ids.ndim == 1 and _digest(keys, ids) not in digests:
                old = tables.get(op.name)
                earlier = None if old is None else Vocabulary(old["keys"], old["values"])
                changed[op.name] = f"the table {op.name!r}", earlier, Vocabulary(keys, ids, True)
        return changed

    def describe(self, title: str) -> str:
        layer = self._layers[title]
        return f"the layer {layer.name!r} has changed its {state_name(layer)}"

    def restore(self, changes: dict[str, State]) -> None:
        for title, state in changes.items():
            restore_state(self._layers[title], state)
        # A model keeps its traced steps, which have the earlier state built in.
        for holder, name in itertools.product(self._holders if changes else (), _TRACED_STEPS):
            if getattr(holder, name, None) is not None:
                setattr(holder, name, None)


def layers_state(holders: Sequence[Any]) -> dict[str, np.ndarray]:
    return {
        f"{_LAYERS}{title}/{part}": value
        for title, layer in _by_title(holders)
        for part, value in read_state(layer).items()
    }


def other_preprocessing(change: str, op: tf.Operation | None = None) -> TrainingError:
    return TrainingError(
        f"{change} since the checkpoint, whose weights fit only what it had then, so nothing was "
        "loaded; build the model as it was, or use warm_start, which moves rows with their tokens"
        + ("" if op is None else where(op))
    )


def _by_title(holders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each layer that has such state, with its name in checkpoints."""
    layers, counts = list(filter(state_name, holders)), Counter[str]()
    for title, layer in zip(layer_titles(layers), layers, strict=True):
        counts[title] += 1  # nested models may use one name twice
        yield title if counts[title] == 1 else f"{title}:{counts[title]}", layer


def _group(values: Values, prefix: str) -> dict[str, dict[str, np.ndarray]]:
    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, value in values.items():
        if name.startswith(prefix):
            owner, _, part = name.removeprefix(prefix).rpartition("/")
            groups.setdefault(owner, {})[part] = value
    return groups


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _digest(keys: np.ndarray, values: np.ndarray) -> int:
    """It does not depend on the entries' order, which differs between processes."""
    entries = pd.DataFrame(values.reshape(len(keys), -1) if len(keys) else [], index=keys)
    return int(pd.util.hash_pandas_object(entries, categorize=False).to_numpy().sum())
