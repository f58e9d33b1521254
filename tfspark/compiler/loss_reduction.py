"""Finds out how the workers' values of a loss or a metric combine into the whole batch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.partitioner.averaging import Averaging, Term
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.data.schema import Schema
from tfspark.graph.graph_defs import node_name
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.symbolic.tf_shapes import array_spec
from tfspark.graph.symbolic.values import Spec, Value
from tfspark.graph.traversal import ancestors

_Naming = Callable[[tf.Tensor], str]
_own_name = attrgetter("name")


@dataclass(frozen=True)
class Batching:
    """The batches that a graph is fed."""

    schema: Schema
    size: int  # of the whole batch
    rows: int  # of one run on a full batch, which a graph may have built in

    def input_specs(self, model: ModelSpec, name_of: _Naming = _own_name) -> dict[str, Spec]:
        """The inputs by op name. The records give the sizes that a placeholder leaves open."""
        specs, fields = {}, self.schema.specs
        for number, tensor in model.inputs.items():
            shape = tensor.shape
            if number < len(fields) and shape.is_compatible_with([None, *fields[number].shape]):
                shape = shape.merge_with([None, *fields[number].shape])
            sizes = None if shape.rank is None else tuple(shape.as_list())
            specs[node_name(name_of(tensor))] = Spec(tensor.dtype.name, sizes)
        return specs


def constant_specs(
    feeds: Mapping[tf.Tensor, np.ndarray], name_of: _Naming = _own_name
) -> dict[str, Spec]:
    return {node_name(name_of(t)): array_spec(value, t.dtype.name) for t, value in feeds.items()}


class Weight(NamedTuple):
    """What a mean was divided by: this scalar or, with ``is_size``, the tensor's size."""

    tensor: tf.Tensor
    is_size: bool = False


class Reductions:
    """The analysis of ``roots``. Each method notes what its tensor needs, for the attributes."""

    def __init__(
        self, model: ModelSpec, roots: Sequence[Any], batching: Batching, is_training: bool
    ) -> None:
        graph = read_live(roots)
        self._nodes = {node.name: node for node in graph.nodes}
        constants = constant_specs(model.train_feeds if is_training else model.eval_feeds)
        self._batch = SymbolicBatch(graph, batching.input_specs(model), constants, batching.rows)
        self._averaging = Averaging(self._batch)
        self.is_built_in, self._is_training = self._batch.is_built_in, is_training
        self.has_batch_norm = self._averaging.has_batch_norm
        self._counts: dict[str, tf.Tensor] = {}
        self._mixing: set[tf.Operation] = set()  # all that the tensors with an obstacle need
        #: An op that keeps the workers' results from being averaged, if there is one.
        self.obstacle: tf.Operation | None = None
        for term in self._averaging.writes if is_training else ():
            self._note(term)

    @cached_property
    def _trusting(self) -> Averaging:
        return Averaging(self._batch, trusts=True)

    def mean(self, tensor: tf.Tensor) -> Weight | None:
        """Note a tensor that is averaged. Return its weight, unless that is the number of rows."""
        term = self._averaging.mean(self._value(tensor))
        if term.obstacle is not None and (self.is_built_in or not self._is_training):
            # Such a tensor is computed in parts all the same, and its own divisor weights them.
            self._note(term, tensor)
            term = self._trusting.mean(self._value(tensor))
        if term.ratio is not None and term.divisors == {term.ratio}:
            return Weight(_tensor_of(term.ratio))  # which saves counting ahead
        self._note(term, tensor)
        return None if term.selection is None else Weight(_tensor_of(term.selection), True)

    def objective(self, tensor: tf.Tensor) -> None:
        """Note a further tensor whose gradient, or value, is averaged into the update."""
        self._note(self._averaging.objective(self._value(tensor)), tensor)

    def sum(self, tensor: tf.Tensor) -> None:
        term = self._averaging.sum(self._value(tensor))
        if term.divisors and not self._is_training:
            # Keras adds up each batch's own masked mean, but validation counts over all batches.
            term = Term(obstacle=self._value(tensor).op)
        self._note(term, tensor)

    def rows(self, tensor: tf.Tensor) -> None:
        self._note(self._averaging.rows(self._value(tensor)), tensor)

    def _value(self, tensor: tf.Tensor) -> Value:
        value = self._batch.run.outputs[self._nodes[tensor.op.name]][tensor.value_index]
        assert value is not None
        return value

    def _note(self, term: Term, *tensors: tf.Tensor) -> None:
        if term.obstacle is not None:
            nodes = (term.obstacle.call_site, *term.obstacle.scope)
            live = filter(None, (getattr(node, "live", None) for node in nodes))
            self.obstacle = self.obstacle or next(live)
            self._mixing |= set() if self.is_built_in else ancestors(tensors)
        # A share fed for a count would also reach what mixes the records, which needs the count.
        counts = {**self._counts, **{_tensor_of(v).name: _tensor_of(v) for v in term.divisors}}
        self._counts = {name: t for name, t in counts.items() if t.op not in self._mixing}

    @property
    def divisors(self) -> dict[str, str]:
        """The dtype of each count that is to be summed over the whole batch first, by name."""
        return {name: self._counts[name].dtype.name for name in sorted(self._counts)}


def _tensor_of(value: Value) -> tf.Tensor:
    return value.op.node.live.outputs[value.index]
