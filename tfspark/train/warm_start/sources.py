"""Reads what a warm start begins from: a checkpoint, or a ``.keras`` file."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.data.schema import Schema
from tfspark.errors import TFSparkError, TFSparkWarning
from tfspark.frontends.captures import Owner, is_variable, plain
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.converter import KerasConverter
from tfspark.frontends.keras.frontend import KERAS_BATCH_SIZE, KerasFrontend
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.storage import PathLike, locate
from tfspark.train.checkpoint_migration import from_format_1
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.id_rules import changed_rules
from tfspark.train.preprocessing_state import Preprocessing, layers_state
from tfspark.train.slot_names import SLOT, named_slots, slot_names
from tfspark.train.state import IdRules, Values
from tfspark.train.trainer import Trainer


@dataclass(frozen=True)
class Saved:
    values: Values  # weights by their ops' names, and optimizer state as ``slot_names`` has it
    preprocessing: Values | None
    other_ids: Mapping[str, str]  # as from ``changed_rules``
    updates: Mapping[str, int] = field(default_factory=dict)  # of an optim method, by weight
    is_keras_file: bool = False


def read_saved(path: PathLike, trainer: Trainer, preprocessing: Preprocessing) -> Saved:
    """``trainer`` and ``preprocessing`` are those of the model that is to start."""
    rules = preprocessing.id_rules(trainer.dataset)
    if not locate(path).name.endswith(".keras"):
        return _read_checkpoint(path, trainer, rules)
    if not isinstance(store := trainer.variable_store, KerasGraphBuilder):
        raise ValueError("only a Keras model starts from a .keras file; pass a checkpoint's folder")
    return _read_keras_file(path, store, trainer.dataset.schema, rules)


def _read_checkpoint(path: PathLike, trainer: Trainer, rules: IdRules) -> Saved:
    model, store = trainer.model, trainer.variable_store
    weights, state, _ = CheckpointStore(path).load(None)
    names = state.slot_names
    if state.preprocessing is None:  # format 1 has only numbers, which hold for the same weights
        weights = from_format_1(weights, model, store)
        names = slot_names(store) if weights.keys() >= set(model.trainable) else {}
    values = {names.get(name, name): value for name, value in weights.items()}
    starts, steps = state.position.optimizer_starts, state.position.steps
    updates = {name: steps - starts.get(name, 0) for name in weights}
    other_ids = changed_rules(state.id_rules, rules)
    return Saved({**values, **state.optimizer}, state.preprocessing, other_ids, updates)


def _read_keras_file(
    path: PathLike, store: KerasGraphBuilder, schema: Schema, rules: IdRules
) -> Saved:
    adapter, today = store.adapter, store.owner()
    # Today's model has the classes and the functions that Keras needs to rebuild the saved one.
    losses = filter(callable, tf.nest.flatten(getattr(adapter.model, "loss", None)))
    parts = [*today.holders, *today.optimizers, *adapter.leaf_metrics(), *losses]
    kinds = (part if inspect.isfunction(part) else type(part) for part in parts)
    own = {k.__name__: k for k in kinds if k.__module__.partition(".")[0] != adapter.package}
    load = importlib.import_module(adapter.package).models.load_model
    if not locate(path).exists():
        raise FileNotFoundError(f"{locate(path)} does not exist; pass the path that was saved to")
    with locate(path).reading() as local:
        model = load(local, custom_objects=own)
    then = KerasGraphBuilder(adapter_for(model)).owner()
    ops = {name: store.name_of(variable) for name, variable in _weights(today).items()}
    # A weight that the step does not use, such as a ``Normalization``'s, has no op.
    weights = {op: each for name, each in _weights(then).items() if (op := ops.get(name, name))}
    by_id = {id(variable): name for name, variable in weights.items()}
    slots = named_slots(then, lambda variable: by_id.get(id(variable), SLOT))
    variables = weights | {name: variable for variable, name in slots}
    values = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    old, new = _id_rules(model, schema), _id_rules(adapter.model, schema)
    changed = changed_rules(None, rules) if new is None else changed_rules(old or {}, new)
    other_ids = {ops.get(name, name): change for name, change in changed.items()}
    return Saved(values, layers_state(then.holders), other_ids, is_keras_file=True)


def _id_rules(model: Any, schema: Schema) -> IdRules | None:
    """The rules of a model's prediction, a file's only graph, by the names in ``_weights``."""

    def read(converter: KerasConverter) -> IdRules:
        store, spec = converter.graph_builder, converter.spec(outputs=converter.prediction(True))
        rules = Preprocessing(spec, store).own_id_rules(records, {})
        ops = {name: store.name_of(each) for name, each in _weights(store.owner()).items()}
        return {name: rules[op] for name, op in ops.items() if op in rules}

    frontend = KerasFrontend(model, None)
    with warnings.catch_warnings(action="ignore", category=TFSparkWarning):
        # The saved model may have had other inputs than today's records.
        for records in filter(None, [schema, frontend.input_schema()]):
            with contextlib.suppress(TFSparkError, KeyError, TypeError, ValueError):
                return frontend.build(read, records, KERAS_BATCH_SIZE)
    return None  # it cannot predict


def _weights(owner: Owner) -> dict[str, Any]:
    """The layers' variables, by names that tell apart those of nested models with equal names."""
    variables = filter(is_variable, owner.holders[0].variables)
    found, counts = {}, Counter[str]()
    for variable in map(plain, variables):
        name = owner.names[id(variable.handle)]
        found[f"{name}_{counts[name]}" if counts[name] else name] = variable
        counts[name] += 1
    return found
