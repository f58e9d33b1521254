"""Intercepts ``Session.run``. What a run would compute is checked, and its train ops left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.graph import op_types as kinds
from tfspark.graph.traversal import ancestors, descendants
from tfspark.lint.checker import check_fed, check_unfed
from tfspark.lint.findings import Finding, errors_first
from tfspark.lint.graph.datasets import BATCH_SOURCES
from tfspark.lint.graph.gradients import variables_among
from tfspark.lint.graph.live import read_live
from tfspark.lint.patching import wrap
from tfspark.lint.rules import ABOUT_BATCH_SIZES, ABOUT_SPARK
from tfspark.lint.scripts.script_run import ScriptRun


class _Gradient(NamedTuple):
    losses: list[Any]
    ops: list[Any]  # these give the gradients


class _Plan(NamedTuple):
    """What a set of fetches does."""

    losses: list[Any]
    training: set[Any]  # the ops that change weights by a gradient, and those that wait for them
    metrics: list[Any]
    batches: list[Any]  # the outputs of dataset iterators and queues
    is_repeatable: bool  # the losses can be computed without using up a batch


class Sessions:
    def __init__(self, run: ScriptRun) -> None:
        self._run = run
        self._gradients: list[_Gradient] = []
        self._plans: dict[Any, _Plan] = {}

    def install(self) -> None:
        wrap(*graph_gradient_function(), self._differentiate)
        for method in ("apply_gradients", "minimize"):
            wrap(tf.train.Optimizer, method, self._apply)
        for session in (tf.Session, tf.InteractiveSession):
            wrap(session, "run", self._session_run)
        self._run.last_checks.append(self._check_idle_losses)

    def _check_idle_losses(self) -> None:
        ran = {loss for plan in self._plans.values() for loss in plan.losses}
        for loss in (loss for each in self._gradients for loss in each.losses if loss not in ran):
            self._run.guess()
            self._run.check(loss, partial(self._check_unfed, loss))
            self._run.skipped_steps += 1

    def _check_unfed(self, loss: Any) -> list[Finding]:
        ignore = {*self._run.ignore, *ABOUT_SPARK, *ABOUT_BATCH_SIZES}
        return check_unfed(read_live([loss]), None, ignore)

    def note_gradient(self, losses: Any, sources: Any, gradients: Any) -> None:
        if variables_among(sources) or any(map(_is_variable, tf.nest.flatten(sources))):
            ops = [gradient.op for gradient in tf.nest.flatten(gradients) if gradient is not None]
            tensors = [loss for loss in tf.nest.flatten(losses) if tf.is_symbolic_tensor(loss)]
            self._gradients.append(_Gradient(tensors, ops))

    def _differentiate(self, original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(ys, xs, *args, **kwargs)
        if not tf.executing_eagerly_outside_functions():
            self.note_gradient(ys, xs, gradients)
        return gradients

    def _apply(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Ends the script with the cause, where an optimizer refuses a loss with no gradient."""
        try:
            return original(*args, **kwargs)
        except ValueError:
            for losses, ops in self._gradients[-1:] if self._run.owns_call() else ():
                if losses and not ops:
                    self._run.explain(partial(self._check_unfed, losses[0]))
            raise

    def _session_run(
        self,
        original: Any,
        session: Any,
        fetches: Any,
        feed_dict: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if not self._run.owns_call():
            return original(session, fetches, feed_dict, *rest, **named)
        original(session, [], feed_dict)  # this raises if a value does not fit its placeholder
        fed = dict(_fed_arrays(session.graph, feed_dict))
        flat: list[Any] = []
        _map_fetches(flat.append, fetches)
        elements = [_elements(session.graph, fetch) for fetch in flat]
        plan = self._plan([element for listed in elements for element in listed], fed)
        if plan.batches and (plan.losses or plan.metrics):
            fed |= dict(zip(plan.batches, original(session, plan.batches, fed), strict=True))
        if plan.losses or plan.metrics:
            shapes = frozenset((tensor, np.shape(value)) for tensor, value in fed.items())
            key = (*plan.losses, *plan.metrics, shapes)
            self._run.check(key, lambda: self._check(plan, fed, session))
        elif any(isinstance(element, tf.Tensor) for listed in elements for element in listed):
            self._run.check(session.graph, list)  # nothing is fed, so the run itself is the check
        # After an error even the forward pass would raise.
        is_flagged = self._run.has_errors or self._run.has_grid
        if not plan.training and not (plan.metrics and is_flagged):
            return original(session, fetches, fed, *rest, **named)
        self._run.skip_step()
        kept = {
            at: flat[at]
            for at, listed in enumerate(elements)
            if not is_flagged and plan.training.isdisjoint(map(_op, listed))
        }
        values = original(session, kept, fed)
        results = (values[at] if at in kept else _zeros(e[0]) for at, e in enumerate(elements))
        return _map_fetches(lambda fetch: next(results), fetches)

    def _plan(self, elements: list[Any], fed: dict[Any, Any]) -> _Plan:
        key = (frozenset(elements), frozenset(fed))
        if key not in self._plans:
            self._plans[key] = self._new_plan(elements, fed)
        return self._plans[key]

    def _new_plan(self, elements: list[Any], fed: dict[Any, Any]) -> _Plan:
        needed, fetched = ancestors(elements, fed), set(elements)
        # A script may fetch the gradients, and feed their sum to an optimizer in a later run.
        updates = {op for op in needed if kinds.is_write(op.type) and "Apply" in op.type}
        losses = [loss for each in self._gradients for loss in each.losses if loss in fetched]
        for gradient in self._gradients:
            if after := descendants(needed.intersection(gradient.ops), needed):
                losses += gradient.losses
                updates |= {op for op in after if kinds.is_write(op.type)}
        training = descendants(updates, needed, controlled=True)
        sources = [op for op in needed if op.type in BATCH_SOURCES]
        data = {*sources, *(tensor.op for tensor in fed)}
        # A gradient's ops do not follow the rules of a forward pass.
        backward = descendants((op for each in self._gradients for op in each.ops), needed)
        computed = descendants(data & needed, needed, controlled=True) - data - training - backward
        tensors = (output for e in elements if _op(e) in computed for output in _values(e))
        batches = [tensor for op in sources for tensor in op.outputs if tensor not in fed]
        can_fetch = all(tensor.dtype != tf.variant for tensor in batches)
        is_repeatable = can_fetch and not any(op.type in kinds.PYTHON_CALLS for op in needed)
        distinct = list(dict.fromkeys(losses))
        return _Plan(distinct, training, list(tensors), batches if can_fetch else [], is_repeatable)

    def _check(self, plan: _Plan, fed: dict[Any, Any], session: Any) -> list[Finding]:
        findings, metrics = [], plan.metrics
        ignore = {*self._run.ignore, *ABOUT_SPARK}
        for losses in [[loss] for loss in plan.losses] or [[]]:
            graph = read_live(losses, metrics=metrics, fed=fed)
            findings += check_fed(graph, fed, self._run.batch_sizes, ignore)
            metrics = []  # they need only one check
        if not findings and plan.is_repeatable:  # only a kernel sees what depends on the values
            session.run(list(filter(session.graph.is_fetchable, plan.losses)), fed)
        return errors_first(findings)


def graph_gradient_function() -> tuple[Any, str]:
    """Returns the module and the name of the function that differentiates a graph.

    Private API: ``tf.gradients`` and every optimizer call it under names of their own, and the
    graph keeps no link from a gradient to its loss.
    """
    from tensorflow.python.ops import gradients_util

    return gradients_util, "_GradientsHelper"


def _is_variable(source: Any) -> bool:
    """Returns whether a tensor is a variable's handle or value, which is what optimizers pass."""
    op = getattr(source, "op", None)
    while op is not None and op.type in ("Identity", "ReadVariableOp"):
        op = op.inputs[0].op
    return op is not None and op.type in kinds.VARIABLES


def _fed_arrays(graph: Any, feed_dict: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields each tensor and its value. A key may be a name, a tuple or a sparse tensor."""
    for key, value in (feed_dict or {}).items():
        if isinstance(key, tuple):
            for part, own in zip(key, value, strict=True):
                yield from _fed_arrays(graph, {part: own})
        elif isinstance(key, tf.SparseTensor):
            parts = (key.indices, key.values, key.dense_shape)
            fed = {p: own for p, own in zip(parts, value, strict=True) if graph.is_feedable(p)}
            yield from _fed_arrays(graph, fed)
        else:
            tensor = graph.as_graph_element(key)
            yield tensor, np.asarray(value, tensor.dtype.as_numpy_dtype)


def _map_fetches(function: Callable[[Any], Any], fetches: Any) -> Any:
    """Maps over nested fetches. ``tf.nest`` would sort the keys, which for hooks have no order."""
    if isinstance(fetches, Mapping):
        return {key: _map_fetches(function, part) for key, part in fetches.items()}
    if not isinstance(fetches, list | tuple):
        return function(fetches)
    parts = [_map_fetches(function, part) for part in fetches]
    return getattr(fetches, "_make", type(fetches))(parts)


def _elements(graph: Any, fetch: Any) -> list[Any]:
    """Returns the tensors or the op that one fetch stands for."""
    is_composite = isinstance(fetch, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)
    parts = tf.nest.flatten(fetch, expand_composites=is_composite)
    return [graph.as_graph_element(part) for part in parts if part is not None or not is_composite]


def _op(element: Any) -> Any:
    return element if isinstance(element, tf.Operation) else element.op


def _values(element: Any) -> list[Any]:
    return list(element.inputs) if isinstance(element, tf.Operation) else [element]


def _zeros(element: Any) -> Any:
    if isinstance(element, tf.Operation):
        return None
    shape = [size or 1 for size in element.shape] if element.shape.rank else []
    value = b"" if element.dtype == tf.string else 0
    return np.full(shape, value, element.dtype.as_numpy_dtype)[()]
