"""Gives the values in an earlier checkpoint the names that they have today."""

import re
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from tfspark.compiler.metric_ops import EPOCH_SUMS
from tfspark.compiler.model_spec import ModelSpec
from tfspark.frontends.captures import CaptureStore, plain
from tfspark.graph.variable_store import VariableStore
from tfspark.train.slot_names import AVERAGE, SLOT, slot_names
from tfspark.train.state import Values

_NUMBERED = re.compile(r"(optimizer/\w+/)(\d+)")


def from_format_1(weights: Values, model: ModelSpec, store: VariableStore) -> Values:
    """Format 1 has nothing of a weight that gets no gradient, and may skip its state's numbers."""
    if not isinstance(store, CaptureStore) or not store.idle:
        return weights
    idle = {store.name_of(plain(each)) for each in store.idle} & model.variables.keys()
    slots = {op: name for op, name in slot_names(store).items() if name.partition(SLOT)[0] in idle}
    then, now = _in_order(weights), _in_order(model.variables.keys() - slots.keys())
    if [name.rpartition("/")[0] for name in then] != [name.rpartition("/")[0] for name in now]:
        return weights
    renamed = dict(zip(then, now, strict=True))
    values = store.read([*idle, *slots]) | {renamed.get(n, n): v for n, v in weights.items()}
    # A weight that never moves is its own average.
    averages = {op: name.partition(SLOT)[0] for op, name in slots.items() if name.endswith(AVERAGE)}
    return values | {op: values[weight] for op, weight in averages.items()}


def with_metric_variables(weights: Values, optimizer: Values, model: ModelSpec) -> Values:
    """Up to tfspark 0.2, Keras's own step kept its metrics' variables end to end in one vector."""
    variables = [model.variables[name] for name in model.metric_variables]
    ends = np.cumsum([0, *(each.shape.num_elements() for each in variables)])
    if len(sums := optimizer.get(EPOCH_SUMS, np.empty(0))) != ends[-1]:
        return weights
    return dict(weights) | {
        each.op.name: sums[start:end].reshape(each.shape).astype(each.dtype.as_numpy_dtype)
        for each, (start, end) in zip(variables, pairwise(ends), strict=True)
    }


def _in_order(names: Iterable[str]) -> list[str]:
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: (match[1], int(match[2])))]
