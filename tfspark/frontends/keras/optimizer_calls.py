"""Marks the gradients that a traced step gives to Keras's optimizers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import OptimizerCall, parts_of
from tfspark.errors import TrainingError
from tfspark.frontends.captures import CaptureStore
from tfspark.frontends.keras.optimizers import scales_loss
from tfspark.frontends.keras.patching import private, with_attributes
from tfspark.frontends.keras.update_steps import fast_updates, members
from tfspark.frontends.train_op import mark
from tfspark.graph.tracing import Trace

_UNKNOWN_VARIABLE = ("Unknown variable", "cannot recognize variable")  # Keras 3's and tf-keras's


class OptimizerCalls:
    """``remedy`` is for an optimizer that was built for other variables."""

    def __init__(self, optimizers: Iterable[Any], remedy: str) -> None:
        self._optimizers, self._remedy = [each for each in optimizers if each is not None], remedy
        self._fast_updates = fast_updates(self._optimizers)
        self._calls: list[tuple[Any, list[Any]]] = []  # each optimizer, with its variables
        self._marks: list[list[Any]] = []
        # For each write of a call, the op that waits for its marks.
        self._gates: dict[str, str] = {}

    @contextlib.contextmanager
    def marking(self) -> Iterator[list[list[Any]]]:
        """For use inside a trace, which must return the list that this gives.

        A call inside a branch, a loop or another call is left as it is.
        """
        self._calls, self._marks, self._gates = [], [], {}
        self._graph = tf.get_default_graph()
        with contextlib.ExitStack() as stack:
            for optimizer, update in self._fast_updates:
                stack.enter_context(with_attributes(optimizer, update))
            for optimizer in self._optimizers:
                own = {
                    "apply_gradients": partial(self._apply, optimizer, optimizer.apply_gradients)
                }
                if hasattr(optimizer, "apply"):  # in Keras 3
                    own["apply"] = partial(self._apply_lists, optimizer, optimizer.apply)
                stack.enter_context(with_attributes(optimizer, own))
            yield self._marks

    @property
    def idle(self) -> list[Any]:
        """The variables for which the first call has no gradient."""
        pairs = zip(self._calls[0][1], self._marks[0][0], strict=True) if self._calls else ()
        return [variable for variable, gradient in pairs if gradient is None]

    def gated(self, trace: Trace) -> tf.GraphDef:
        """The trace's graph, in which all of an update waits for its marks, even weight decay."""
        graph_def = trace.graph.as_graph_def(add_shapes=True)
        for node in graph_def.node:
            if node.name in self._gates:
                node.input.append(f"^{self._gates[node.name]}")
        return graph_def

    def inlined(self, builder: CaptureStore, marks: Sequence[Any]) -> list[OptimizerCall]:
        """``marks`` is the builder's copy of the list from ``marking``."""
        return [
            OptimizerCall(builder.by_name(variables, gradients), scale, _may_overflow(optimizer))
            for (optimizer, variables), (gradients, scale) in zip(self._calls, marks, strict=True)
        ]

    def _apply_lists(
        self, optimizer: Any, apply: Callable[..., Any], grads: Any, trainable_variables: Any = None
    ) -> Any:
        """Without variables, Keras takes those that it keeps privately."""
        variables = (
            private(optimizer, "_trainable_variables")
            if trainable_variables is None
            else trainable_variables
        )
        if len(grads := list(grads)) != len(variables := list(variables)) or not grads:
            return apply(grads, trainable_variables)
        pairs = zip(grads, variables, strict=True)
        return self._apply(optimizer, lambda own: apply(*map(list, zip(*own, strict=True))), pairs)

    def _apply(
        self,
        optimizer: Any,
        apply: Callable[..., Any],
        grads_and_vars: Any,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        pairs = list(grads_and_vars)
        if pairs:
            require_gradients([own for own, _ in pairs])
        is_marked = all(isinstance(own, tf.Tensor | tf.IndexedSlices | None) for own, _ in pairs)
        is_marked &= len({id(variable) for _, variable in pairs}) == len(pairs)
        if tf.get_default_graph() is not self._graph or not is_marked:
            return apply(pairs, *arguments, **options)
        variables = [variable for _, variable in pairs]
        marks = [None if own is None else _marked(own, variable) for own, variable in pairs]
        totals = [
            None if own is None else tf.cast(each, own.dtype)
            for each, (own, _) in zip(marks, pairs, strict=True)
        ]
        is_scaled = hasattr(optimizer, "scale_loss") and (
            _may_overflow(optimizer) or optimizer.loss_scale_factor
        )
        self._calls.append((optimizer, variables))
        self._marks.append([marks, optimizer.scale_loss(tf.ones([])) if is_scaled else None])
        gate = tf.group(*(part for own in marks if own is not None for part in parts_of(own)))
        graph, self._graph = self._graph, None
        first = len(graph.get_operations())
        try:
            return apply(list(zip(totals, variables, strict=True)), *arguments, **options)
        except (KeyError, ValueError) as error:
            if not any(words in str(error) for words in _UNKNOWN_VARIABLE):
                raise
            raise TrainingError(
                "the model's optimizer was built before some of its weights became trainable; "
                + self._remedy
            ) from None
        finally:
            self._graph = graph
            self._gates |= {
                op.name: gate.name for op in graph.get_operations()[first:] if _may_write(op)
            }


def require_gradients(gradients: Iterable[Any]) -> None:
    if all(each is None for each in gradients):
        raise TrainingError(
            "no trainable weight gets a gradient from the loss, so there is nothing to train; "
            "look for trainable=False or stop_gradient"
        )


def _marked(gradient: tf.Tensor | tf.IndexedSlices, variable: Any) -> tf.Tensor | tf.IndexedSlices:
    """A float16 gradient is marked as such, so that its sum overflows as in one process."""
    if isinstance(gradient, tf.Tensor) and gradient.op.type == "Cast":
        (source,) = gradient.op.inputs
        return mark(source if source.dtype == tf.float16 else gradient)
    if isinstance(gradient, tf.IndexedSlices):
        shape = tf.constant(list(map(int, variable.shape)))
        gradient = tf.IndexedSlices(gradient.values, gradient.indices, shape)
    return mark(gradient)


def _may_write(op: tf.Operation) -> bool:
    return op.type != "ReadVariableOp" and any(each.dtype == tf.resource for each in op.inputs)


def _may_overflow(optimizer: Any) -> bool:
    return any(map(scales_loss, members(optimizer)))
