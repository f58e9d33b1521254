"""Reads what a warm start begins from: a checkpoint, or a ``.keras`` file."""

from __future__ import annotations

import importlib
import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.frontends.captures import Owner, is_variable, plain
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.tracing import KerasGraphBuilder
from tfspark.graph.variable_store import VariableStore
from tfspark.storage import PathLike, locate
from tfspark.train.checkpoint_migration import from_format_1
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.preprocessing_state import layers_state
from tfspark.train.slot_names import SLOT, named_slots, slot_names
from tfspark.train.state import Values


@dataclass(frozen=True)
class Saved:
    values: Values  # weights by their ops' names, and optimizer state as ``slot_names`` has it
    preprocessing: Values | None
    updates: Mapping[str, int] = field(default_factory=dict)  # of an optim method, by weight
    is_keras_file: bool = False


def read_saved(path: PathLike, model: ModelSpec, store: VariableStore) -> Saved:
    """``model`` and ``store`` are those of the model that is to start."""
    if not locate(path).name.endswith(".keras"):
        return _read_checkpoint(path, model, store)
    if not isinstance(store, KerasGraphBuilder):
        raise ValueError("only a Keras model starts from a .keras file; pass a checkpoint's folder")
    return _read_keras_file(path, store)


def _read_checkpoint(path: PathLike, model: ModelSpec, store: VariableStore) -> Saved:
    weights, state, _ = CheckpointStore(path).load(None)
    names = state.slot_names
    if state.preprocessing is None:  # format 1 has only numbers, which hold for the same weights
        weights = from_format_1(weights, model, store)
        names = slot_names(store) if weights.keys() >= set(model.trainable) else {}
    values = {names.get(name, name): value for name, value in weights.items()}
    starts, steps = state.position.optimizer_starts, state.position.steps
    updates = {name: steps - starts.get(name, 0) for name in weights}
    return Saved({**values, **state.optimizer}, state.preprocessing, updates)


def _read_keras_file(path: PathLike, store: KerasGraphBuilder) -> Saved:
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
        then = KerasGraphBuilder(adapter_for(load(local, custom_objects=own))).owner()
    ops = {name: store.name_of(variable) for name, variable in _weights(today).items()}
    # A weight that the step does not use, such as a ``Normalization``'s, has no op.
    weights = {op: each for name, each in _weights(then).items() if (op := ops.get(name, name))}
    by_id = {id(variable): name for name, variable in weights.items()}
    slots = named_slots(then, lambda variable: by_id.get(id(variable), SLOT))
    variables = weights | {name: variable for variable, name in slots}
    values = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    return Saved(values, layers_state(then.holders), is_keras_file=True)


def _weights(owner: Owner) -> dict[str, Any]:
    """The layers' variables, by names that tell apart those of nested models with equal names."""
    variables = filter(is_variable, owner.holders[0].variables)
    found, counts = {}, Counter[str]()
    for variable in map(plain, variables):
        name = owner.names[id(variable.handle)]
        found[f"{name}_{counts[name]}" if counts[name] else name] = variable
        counts[name] += 1
    return found
