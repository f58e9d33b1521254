"""The part of a model that is no weight, but without which its weights mean nothing.

That is the state of Keras's preprocessing layers, and the content of any other lookup table.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf

from tfspark.adapt.layers import state_name
from tfspark.adapt.state import (
    State,
    can_restore,
    is_unadapted,
    read_state,
    restore_state,
)
from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.schema import Schema
from tfspark.errors import TrainingError
from tfspark.frontends.captures import CaptureStore
from tfspark.frontends.keras.variable_names import layer_titles
from tfspark.graph.id_rules import Settings
from tfspark.graph.op_types import TABLES
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, is_written
from tfspark.graph.variable_store import VariableStore
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.train.id_rules import layer_of, map_rules, read_rules
from tfspark.train.state import IdRules, Values
from tfspark.train.warm_start.places import Change, OtherBins, OtherTokens, Vocabulary

_LAYERS, _TABLES = "layers/", "tables/"
_TRACED_STEPS = "train_function", "test_function", "predict_function"


class Preprocessing:
    def __init__(self, model: ModelSpec, store: VariableStore) -> None:
        # A graph-mode layer's state lives in a session, as variables and tables.
        is_eager = tf.executing_eagerly()
        holders = store.owner().holders if isinstance(store, CaptureStore) and is_eager else ()
        self._store, self._holders, self._layers = store, holders, dict(_by_title(holders))
        self._model = model
        self._tables: list[tf.Operation] = []  # those that belong to no layer
        self._lookups: dict[str, str] = {}  # the layers' titles, by their tables' ops
        titles = {
            id(layer.lookup_table.resource_handle): title
            for title, layer in self._layers.items()
            if hasattr(layer, "lookup_table")
        }
        used = model.training_ops or ancestors(tf.nest.flatten(model.outputs, True))
        for op in sorted((op for op in used if op.type in TABLES), key=lambda op: op.name):
            if is_written(op, model.ops):  # then it is only a cache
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

    def id_rules(self, dataset: DistributedDataset) -> IdRules:
        """The rules that make ids, in the model and in the dataset's maps."""
        return self.own_id_rules(dataset.schema, map_rules(self._model, dataset))

    def own_id_rules(self, schema: Schema, of_inputs: Settings) -> IdRules:
        """A layer's tokens or boundaries are no part of its rule, since ``read`` has them."""
        known = {**of_inputs, **{op: "Discretization" for op, _ in self._binnings()}}
        for name, title in self._lookups.items():
            layer, table = self._layers[title], self._model.graph.get_operation_by_name(name)
            start = int(layer.vocabulary_size()) - int(layer.lookup_table.size())
            finds = (op for op in table.outputs[0].consumers() if op.type == "LookupTableFindV2")
            known |= dict.fromkeys(finds, f"tokens from {start}")
        return read_rules(self._model, schema, known, self._holders)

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
    ) -> dict[str, Change]:
        """Each lookup that has other entries, by its table's op."""
        states, tables = (_group(saved or {}, prefix) for prefix in (_LAYERS, _TABLES))
        changed: dict[str, Change] = {}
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
            changed[name] = OtherTokens(f"the layer {layer.name!r}", earlier, today)
        digests = {_digest(each["keys"], each["values"]) for each in tables.values()}
        for op in self._tables:
            keys, ids = self._store.table(op.name)
            if ids.dtype.kind == "i" and ids.ndim == 1 and _digest(keys, ids) not in digests:
                old = tables.get(op.name)
                earlier = None if old is None else Vocabulary(old["keys"], old["values"])
                today = Vocabulary(keys, ids, has_buckets=True)
                changed[op.name] = OtherTokens(f"the table {op.name!r}", earlier, today)
        return changed

    def changed_bins(
        self, saved: Values | None, restored: Collection[str], allowed: bool | Collection[str]
    ) -> dict[str, Change]:
        """Each ``Discretization`` that has other boundaries, by its op."""
        states, changed = _group(saved or {}, _LAYERS), dict[str, Change]()
        for op, title in self._binnings():
            name, now = self._layers[title].name, np.array(op.get_attr("boundaries"), np.float32)
            then = states.get(title, {}).get("boundaries")
            then = None if then is None else then.astype(np.float32)
            if title not in restored and (then is None or not np.array_equal(now, then)):
                may_differ = allowed if isinstance(allowed, bool) else name in allowed
                changed[op.name] = OtherBins(name, then, now, may_differ)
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

    def _binnings(self) -> Iterator[tuple[tf.Operation, str]]:
        """Yield each op of a ``Discretization``, with the layer's title."""
        titles = {id(e): t for t, e in self._layers.items() if hasattr(e, "bin_boundaries")}
        bins = {
            key: np.float32(read_state(self._layers[t])["boundaries"]) for key, t in titles.items()
        }
        for op in self._model.graph.get_operations() if titles else ():
            if op.type == "Bucketize":
                # Nested models may use one name twice, so the boundaries must agree too.
                own = np.float32(op.get_attr("boundaries"))
                layers = (e for e in self._holders if np.array_equal(bins.get(id(e), own), own))
                if title := titles.get(id(layer_of(op, layers))):
                    yield op, title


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
