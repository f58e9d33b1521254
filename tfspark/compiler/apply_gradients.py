"""Builds the ops that update the weights from the whole batch's gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.large_tables import is_large
from tfspark.compiler.row_gradients import are_distinct, as_rows
from tfspark.compiler.step_spec import GradientSpec
from tfspark.graph.variable_specs import VariableSpec
from tfspark.graph.variables import VariableHandle
from tfspark.optim.methods import OptimMethod
from tfspark.optim.methods.base import Kernel


def assign_methods(
    optim_method: OptimMethod | Mapping[str, OptimMethod],
    variables: Sequence[str],
    known: Collection[str],
) -> list[tuple[OptimMethod, list[str]]]:
    """Pair each method with the variables that it trains. The longest matching prefix wins.

    ``known`` also has the frozen variables, which a prefix may select to no effect.
    """
    by_prefix = optim_method if isinstance(optim_method, Mapping) else {"": optim_method}
    groups: dict[str, list[str]] = {prefix: [] for prefix in by_prefix}
    unmatched: list[str] = []
    for name in variables:
        matching = [prefix for prefix in by_prefix if f"{name}:0".startswith(prefix)]
        (groups[max(matching, key=len)] if matching else unmatched).append(name)
    if unmatched:
        more = f" and {len(unmatched) - 5} more" if len(unmatched) > 5 else ""
        raise ValueError(
            f"no prefix in optim_method covers {', '.join(map(repr, unmatched[:5]))}{more}; "
            "add one, or the prefix '' for all the rest"
        )
    for prefix in by_prefix:
        if not any(f"{name}:0".startswith(prefix) for name in known):
            raise ValueError(
                f"the prefix {prefix!r} in optim_method selects no variable; correct it or leave "
                f"it out. The variables have names such as {variables[0]!r}"
            )
    return [(by_prefix[prefix], names) for prefix, names in groups.items() if names]


class UpdateBuilder:
    """Adds one optimizer's update to the graph, with a placeholder for each gradient that it takes.

    The update waits for ``gate``, an op that is to wait for those placeholders.
    """

    def __init__(self, dtype: tf.DType) -> None:
        self.dtype, self.gate = dtype, tf.no_op("gate")
        self.gradients: list[GradientSpec] = []
        self.slots: dict[str, VariableSpec] = {}  # by their ops
        self.initial_state: dict[str, np.ndarray] = {}
        self.updates: list[tf.Operation] = []
        self.updated_whole: list[str] = []  # although their gradients are rows
        #: The tensor that is to replace each mark of the graph's own optimizer, by the mark's op.
        self.totals: dict[str, tf.Tensor] = {}

    def add(
        self,
        method: OptimMethod,
        coefficients: Sequence[Sequence[tf.Tensor]],
        trained: Sequence[tuple[VariableHandle, tf.Tensor | tf.IndexedSlices]],
    ) -> None:
        """Train these variables by ``method``.

        Each variable has its own ``coefficients``, since its state may be younger than the others'.
        """
        sizes = [math.prod(handle.shape) for handle, _ in trained]
        initial = method.initial_state()
        for slot, value in initial.items():
            if isinstance(value, np.ndarray) and value.size != sum(sizes):
                raise ValueError(
                    f"{slot} has {value.size} numbers, but the variables that "
                    f"{type(method).__name__} trains have {sum(sizes)} elements"
                )
        ends = np.cumsum(sizes)
        for (handle, local), numbers, size, end in zip(
            trained, coefficients, sizes, ends, strict=True
        ):
            # Half-precision weights get float32 state and arithmetic: epsilon would vanish.
            dtype = tf.float64 if handle.dtype == tf.float64 else tf.float32
            state = {}
            for slot, value in initial.items():
                name = f"{handle.name}/.optimizer/{type(method).__name__}/{slot}"
                state[slot] = handle.create_slot(name, dtype)
                if isinstance(value, np.ndarray):
                    part = value[end - size : end].reshape(handle.shape)
                    self.initial_state[name] = part.astype(dtype.name)
                    stored = state[slot].stored(changes=False)
                else:
                    stored = replace(state[slot].stored(True, value), slot_of=handle.name)
                self.slots[state[slot].source.op.name] = stored
            gradient, rows = self._exchange(handle, as_rows(local), keeps_rows=method.lazy)
            with tf.control_dependencies([self.gate]):
                numbers = [tf.cast(number, dtype) for number in numbers]
                self._apply_update(method, handle, state, tf.cast(gradient, dtype), rows, numbers)

    def bind_gradient(
        self,
        handle: VariableHandle,
        local: tf.Tensor | tf.IndexedSlices,
        mark: tf.Tensor | tf.IndexedSlices,
    ) -> None:
        """Give the graph's own optimizer the whole batch's gradient at ``mark``.

        IndexedSlices stay sparse, with duplicate indices, since many optimizers update
        differently for a dense gradient. Indices that are distinct in one process stay so.
        """
        if isinstance(local, tf.IndexedSlices):
            is_distinct = are_distinct(local.indices)
            totals = self._exchange_rows(handle, local, sums_duplicates=is_distinct)
            pairs = list(zip((mark.values, mark.indices), totals, strict=True))
        else:
            pairs = [(mark, self._exchange(handle, local)[0])]
        with tf.control_dependencies([self.gate]):
            # A copy, because a variable that is assigned a gradient would share the buffer.
            self.totals |= {
                part.op.name: tf.cast(tf.raw_ops.DeepCopy(x=total), part.dtype)
                for part, total in pairs
            }

    def _exchange(
        self, handle: VariableHandle, local: tf.Tensor | tf.IndexedSlices, keeps_rows: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Record where a worker fetches ``local``, and return the whole batch's values and rows."""
        if isinstance(local, tf.IndexedSlices):
            if keeps_rows or is_large(handle):
                return self._exchange_rows(handle, local, sums_duplicates=True)
            values = tf.cast(local.values, self.dtype)
            local = tf.unsorted_segment_sum(values, local.indices, handle.shape[0])
        is_half = local.dtype == tf.float16  # the partitioner would sum it ahead of a cast
        fetch = tf.identity(local if is_half else tf.cast(local, self.dtype))
        feed = tf.placeholder(self.dtype, handle.shape)
        self.gradients.append(
            GradientSpec(handle.name, handle.shape, fetch.name, feed.name, is_half=is_half)
        )
        return feed, None

    def _exchange_rows(
        self, handle: VariableHandle, local: tf.IndexedSlices, sums_duplicates: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.identity(tf.cast(local.values, self.dtype))
        ids = tf.identity(tf.cast(local.indices, tf.int64))
        feed = tf.placeholder(self.dtype, [None, *handle.shape[1:]])
        rows = tf.placeholder(tf.int64, [None])
        names = values.name, feed.name, ids.name, rows.name
        self.gradients.append(GradientSpec(handle.name, handle.shape, *names, sums_duplicates))
        return sum_duplicates(feed, rows) if sums_duplicates else (feed, rows)

    def _apply_update(
        self,
        method: OptimMethod,
        handle: VariableHandle,
        state: Mapping[str, VariableHandle],
        gradient: tf.Tensor,
        rows: tf.Tensor | None,
        coefficients: Sequence[tf.Tensor],
    ) -> None:
        if rows is not None and not (method.lazy or method.skips_zero_gradients):
            self.updated_whole.append(handle.name)
            gradient, rows = tf.unsorted_segment_sum(gradient, rows, handle.shape[0]), None
        if rows is None and handle.dtype == gradient.dtype:
            kernel = method.kernel(gradient, coefficients)
            if kernel is not None:
                self.updates.append(_run_kernel(handle, kernel, state))
                return
        old_state = {slot: stored.read(rows) for slot, stored in state.items()}
        old_weight = tf.cast(handle.read(rows), gradient.dtype)
        weight, new_state = method.update(old_weight, gradient, old_state, coefficients)
        # Reading a reference variable makes no copy, so nothing is written until all is computed.
        with tf.control_dependencies([weight, *new_state.values()]):
            self.updates.append(handle.assign(weight, rows))
            self.updates += [state[slot].assign(value, rows) for slot, value in new_state.items()]


def sum_duplicates(values: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    distinct, group = tf.unique(rows)
    return tf.unsorted_segment_sum(values, group, tf.size(distinct)), distinct


def _run_kernel(
    handle: VariableHandle, kernel: Kernel, state: Mapping[str, VariableHandle]
) -> tf.Operation:
    arguments = {
        name: tf.convert_to_tensor(value, handle.dtype) for name, value in kernel.arguments.items()
    }
    arguments |= {name: state[slot].source for name, slot in kernel.slots.items()}
    op = getattr(tf.raw_ops, f"Resource{kernel.op}" if handle.is_resource else kernel.op)
    return op(var=handle.source, **arguments)
