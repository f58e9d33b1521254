"""Tells whether values still get the ids that they got when a variable was saved."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.schema import Schema, Split
from tfspark.graph.id_rules import Settings, find_rules, rules_behind
from tfspark.graph.maps.program import Maps
from tfspark.graph.maps.resources import Kind
from tfspark.log import logger
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.train.state import IdRules


def read_rules(model: ModelSpec, schema: Schema, known: Settings, layers: Sequence[Any]) -> IdRules:
    """``known`` is as for ``find_rules``, and ``layers`` serve to name the rules."""
    marks = (op.outputs[0] for call in model.optimizer_calls for op in call.ops)
    ends = [model.loss, model.objectives, model.outputs, [*marks] if model.loss is None else []]
    roots = [end for end in tf.nest.flatten(ends, expand_composites=True) if end is not None]
    inputs = {t.op: schema.names[n % len(schema.names)] for n, t in model.inputs.items()}
    return {
        name: sorted((_digest(settings), _title(op, layers)) for op, settings in rules)
        for name, rules in find_rules(roots, inputs, known).items()
    }


def map_rules(model: ModelSpec, dataset: DistributedDataset) -> Settings:
    """For each of the model's placeholders, the rules by which the dataset's maps fill it."""
    if not isinstance(maps := dataset.splits[Split.TRAINING].function, Maps):
        return {}
    parts, outputs = maps.traced
    tables = {id(each.tensor): each for each in maps.captures() if each.kind == Kind.TABLE}
    known = {
        inner.op: _entries(*tables[id(outer)].values())
        for outer, inner in parts[0].graph.captures
        if id(outer) in tables
    }
    inputs = {part.op: name for part, name in zip(parts, maps.given.names, strict=True)}
    rules = [rules_behind(each, inputs, known) for each in outputs]
    return {t.op: own for n, t in model.inputs.items() if (own := rules[n % len(rules)])}


def changed_rules(then: IdRules | None, now: IdRules) -> dict[str, str]:
    """For each variable whose rows now stand for other values, say what has changed."""
    if then is None:
        if now:
            logger.warning(
                "what was saved does not say how ids were made; hashes, bins and the ids for "
                "masks and OOV tokens must be those that it was trained with"
            )
        return {}
    changes = {}
    for name in then.keys() | now.keys():
        old, new = then.get(name, ()), now.get(name, ())
        if "/moving_" in name and not (old and new):
            continue  # the loss depends on a batch norm's statistics only while that is frozen
        if titles := _unpaired(new, old) or _unpaired(old, new):
            changes[name] = f"{min(titles)} has changed which id a value gets"
    return changes


def layer_of(op: tf.Operation, layers: Iterable[Any]) -> Any:
    """The innermost layer whose call made the op, going by the op's name, or else None."""
    by_name = {layer.name: layer for layer in layers if hasattr(layer, "name")}
    scopes = op.name.split("/")[-2::-1]
    stems = [re.sub(r"_\d+$", "", scope) for scope in scopes]
    # A layer's later calls get a number. In some versions of Keras 3, so does every first call.
    is_numbered = len(by_name.keys() & ({*stems} - {*scopes})) > len(by_name.keys() & scopes)
    pairs = zip(stems, scopes, strict=True) if is_numbered else zip(scopes, stems, strict=True)
    return next((by_name[name] for pair in pairs for name in pair if name in by_name), None)


def _digest(settings: Any) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _entries(keys: np.ndarray, values: np.ndarray) -> str:
    """A digest of a table that, being stored, depends on no library's hash."""
    return _digest(sorted(zip(keys.tolist(), values.tolist(), strict=True)))


def _title(op: tf.Operation, layers: Sequence[Any]) -> str:
    if op.type == "Placeholder":
        return f"the map that makes {op.name!r}"
    layer = layer_of(op, layers)
    return f"the op {op.name!r}" if layer is None else f"the layer {layer.name!r}"


def _unpaired(rules: Sequence[Sequence[str]], others: Sequence[Sequence[str]]) -> list[str]:
    """The titles of the rules that ``others`` has too few of, if possible only the changed ones."""
    surplus = Counter(each[0] for each in rules) - Counter(each[0] for each in others)
    suspects = [each for each in rules if each[0] in surplus]
    same = set(map(tuple, others))
    return [
        title for _, title in [each for each in suspects if tuple(each) not in same] or suspects
    ]
