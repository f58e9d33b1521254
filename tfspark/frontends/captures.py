"""Copies what traced functions capture into the workers' graph, and keeps the originals current."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import Gradients
from tfspark.errors import TrainingError
from tfspark.frontends import captured_resources
from tfspark.graph.graph_defs import ResourceUses
from tfspark.graph.source_map import where
from tfspark.graph.tracing import Capture, GraphBuilder, Inlined, Trace
from tfspark.graph.variables import fed_variable


class EagerValues:
    """Reads and writes the user's variables and tables."""

    def evaluate(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(tensor.numpy()) for tensor in tensors]

    def assign(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)

    def view(self, variable: tf.Variable, is_exclusive: bool) -> np.ndarray | None:
        """The variable's memory. While the array lives, TensorFlow copies that before a write.

        Uses the private ``_numpy``, since the public calls copy, or forbid writing.
        """
        if not tf.executing_eagerly() or "CPU" not in variable.device:
            return None
        handle, dtype = variable.handle, getattr(variable, "true_dtype", variable.dtype)
        if is_exclusive:  # a write of no rows takes the variable off memory that a tensor shares
            rows = tf.zeros([0, *variable.shape[1:]], dtype)
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=np.arange(0), updates=rows)
        tf.raw_ops.DisableCopyOnRead(resource=handle)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)._numpy()

    def table(self, handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> list[np.ndarray]:
        export = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
        return self.evaluate(export)


class Owner(NamedTuple):
    """What a model knows about the variables and tables that its traces capture."""

    names: Mapping[int, str]  # the variables' names in checkpoints, by ``key_of``
    variables: Sequence[Any]  # those that a trace may use without listing them
    trained: Sequence[Any]
    holders: Sequence[Any]  # the layers or modules whose attributes hold tables and generators
    optimizers: Sequence[Any]  # Keras's


class CaptureStore(GraphBuilder):
    """Also the ``VariableStore`` of its graph: the values stay in the user's variables."""

    def __init__(self, values: EagerValues) -> None:
        super().__init__()
        self._values = values
        self.seeds: set[str] = set()  # the variables that hold seed generators' states
        self.idle: list[Any] = []  # the trained variables that get no gradient
        self._originals: dict[str, Any] = {}  # variables and table handles, by their copy's name

    @abstractmethod
    def owner(self) -> Owner:
        """The model as it is now. A trace may have created variables."""

    def name_of(self, variable: Any) -> str:
        return super().name_of(plain(variable))

    def by_name(self, variables: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
        """The gradients that are not None, by their variables' names."""
        pairs = zip(variables, gradients, strict=True)
        return {self.name_of(each): own for each, own in pairs if own is not None}

    def inline_inference(
        self, trace: Trace, inputs: Sequence[tf.Tensor], name: str, graph_def: Any = None
    ) -> Inlined:
        """Inline a trace with random tensors in place of its reads of its seed generators.

        Inference does not advance a generator, so every batch would get the same noise.
        """
        uses = (op for v in filter(is_seed, trace.graph.variables) for op in uses_of(v, trace))
        with self.graph.as_default():
            seeds = {
                read.name: tf.cast(tf.random.uniform(read.shape, 0, 2**30, tf.int32), read.dtype)
                for read in (op.outputs[0] for op in uses if op.type == "ReadVariableOp")
            }
        return self.inline(trace, inputs, name, graph_def, seeds)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        variables = {name: self._originals[name] for name in names}
        return dict(zip(variables, self._values.evaluate(list(variables.values())), strict=True))

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        self._values.assign([self._originals[name] for name in values], list(values.values()))

    def borrow(self, name: str) -> np.ndarray:
        view = self._values.view(self._originals[name], is_exclusive=True)
        return self.read([name])[name] if view is None else view

    def holds(self, name: str, array: np.ndarray) -> bool:
        view = self._values.view(self._originals[name], is_exclusive=False)
        return view is not None and np.may_share_memory(view, array)

    def original(self, name: str) -> Any:
        """The user's variable or table handle, of which the op of this name is a copy."""
        return self._originals[name]

    def table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        op = self.graph.get_operation_by_name(name)
        types = op.get_attr("key_dtype"), op.get_attr("value_dtype")
        try:
            keys, values = self._values.table(self._originals[op.name], *types)
        except (tf.errors.AbortedError, tf.errors.FailedPreconditionError):
            raise TrainingError(
                "a lookup layer was never adapted, so it has no vocabulary; call "
                "dataset.adapt(layer, input), or its set_vocabulary()"
                + where(op.outputs[0].consumers()[0])
            ) from None
        return keys, values

    def copy_captures(
        self, trace: Trace, graph_def: tf.GraphDef, captures: Sequence[Capture]
    ) -> list[tf.Tensor]:
        names, listed, weights, holders, _ = self.owner()
        copies, uses = [], None
        # A trace does not list the variables whose handles went straight to a kernel.
        known = (
            *trace.graph.variables,
            *map(plain, listed),
            *captured_resources.generator_states(holders),
        )
        variables = {id(variable.handle): variable for variable in known}
        trained = set(map(key_of, weights))
        for outer, inner in captures:
            key = id(outer)
            original: Any = variables.get(key, outer)
            value = None if outer.dtype == tf.resource else self._values.evaluate([outer])[0]
            with self.graph.as_default():
                if value is not None:
                    copy = tf.constant(value, outer.dtype)
                elif key in variables:
                    name = re.sub(r"[^\w./-]", "_", names.get(key, "variable"), flags=re.ASCII)
                    dtype = getattr(original, "true_dtype", original.dtype)
                    copy = fed_variable(name.lstrip("_-/"), original.shape, dtype, key in trained)
                    copy = copy.handle
                    if is_seed(original):
                        self.seeds.add(copy.op.name)
                else:
                    uses = uses or ResourceUses(graph_def)
                    users = [path[-1] for path in uses.of(inner.op.name)]
                    copy = captured_resources.rebuild(outer, users, holders, inner.consumers()[0])
            self._originals[copy.op.name] = original
            copies.append(copy)
        return copies


def is_seed(variable: Any) -> bool:
    """Whether the variable is the state of a Keras ``SeedGenerator``."""
    return "seed_generator_state" in variable.name


def is_variable(weight: Any) -> bool:
    """tf-keras lists an adapted vocabulary among a layer's weights."""
    return hasattr(weight, "assign_add")


def plain(variable: Any) -> tf.Variable:
    """Unwrap a Keras 3 variable."""
    return variable if isinstance(variable, tf.compat.v2.Variable) else variable.value


def key_of(variable: Any) -> int:
    """What identifies a variable among the captures of any trace."""
    return id(plain(variable).handle)


def uses_of(variable: Any, trace: Trace) -> list[tf.Operation]:
    """The trace's ops that read or write the variable."""
    handle = trace.handle_of(plain(variable))
    return [] if handle is None else handle.consumers()
