"""Intercepts ``Session.run``. What a run would compute is checked, and its train ops left out."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import gradients_util

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.traversal import ancestors, descendants
from tfspark.lint.checker import check_fed, check_unfed
from tfspark.lint.findings import Finding, errors_first
from tfspark.lint.graph.datasets import BATCH_SOURCES
from tfspark.lint.graph.gradients import variables_among
from tfspark.lint.patching import wrap
from tfspark.lint.rules import ABOUT_BATCH_SIZES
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
        # Private API: every optimizer calls this, and a graph links no gradient to its loss.
        wrap(gradients_util, "_GradientsHelper", self._differentiate)
        for method in ("apply_gradients", "minimize"):
            wrap(tf.train.Optimizer, method, self._apply)
        wrap(tf.Session.__base__, "_do_run", self._session_run)
        self._run.last_checks.append(self._check_idle_losses)

    def _check_idle_losses(self) -> None:
        ran = {loss for plan in self._plans.values() for loss in plan.losses}
        for loss in (loss for each in self._gradients for loss in each.losses if loss not in ran):
            self._run.guess()
            self._run.check(loss, partial(self._check_unfed, loss))
            self._run.skipped_steps += 1

    def _check_unfed(self, loss: Any) -> list[Finding]:
        return check_unfed(read_live([loss]), None, {*self._run.ignore, *ABOUT_BATCH_SIZES})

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

    def _session_run(self, original: Any, session: Any, handle: Any, *call: Any) -> Any:
        """Private API: ``_do_run``, which gets flat fetches, and feeds that fit their tensors."""
        if handle is not None or not self._run.owns_call():
            return original(session, handle, *call)
        targets, fetches, feeds, *options = call
        fed = {key.deref(): value for key, value in feeds.items()}

        def compute(elements: list[Any], *options: Any) -> dict[Any, Any]:
            ops = [e for e in elements if isinstance(e, tf.Operation)]
            tensors = [e for e in elements if not isinstance(e, tf.Operation) and e not in fed]
            given = {tensor.ref(): value for tensor, value in fed.items()}
            values = (
                original(session, None, ops, tensors, given, *options) if ops or tensors else ()
            )
            return fed | dict(zip(tensors, values or (), strict=True))

        wanted = [*fetches, *targets]
        key: Hashable = (frozenset(wanted), frozenset(fed))
        plan = self._plans[key] = self._plans.get(key) or self._plan(wanted, fed)
        if plan.losses or plan.metrics:
            fed = compute(plan.batches, None, None)
            shapes = frozenset((tensor, np.shape(value)) for tensor, value in fed.items())
            key = (*plan.losses, *plan.metrics, shapes)
            self._run.check(key, lambda: self._check(plan, fed, session))
        elif fetches:
            self._run.check(session.graph, list)  # nothing is fed, so the run itself is the check
        # After an error even the forward pass would raise.
        is_flagged = self._run.has_errors or self._run.has_grid
        if plan.training or (plan.metrics and is_flagged):
            self._run.skip_step()
            wanted = [e for e in wanted if not is_flagged and _op(e) not in plan.training]
        values = compute(wanted, *options)
        return [values[tensor] if tensor in values else _zeros(tensor) for tensor in fetches]

    def _plan(self, elements: list[Any], fed: dict[Any, Any]) -> _Plan:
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
        for losses in [[loss] for loss in plan.losses] or [[]]:
            graph = read_live(losses, metrics=metrics, fed=fed)
            findings += check_fed(graph, fed, self._run.batch_sizes, self._run.ignore)
            metrics = []  # they need only one check
        if not findings and plan.is_repeatable:  # only a kernel sees what depends on the values
            session.run(list(filter(session.graph.is_fetchable, plan.losses)), fed)
        return errors_first(findings)


def _is_variable(source: Any) -> bool:
    """Returns whether a tensor is a variable's handle or value, which is what optimizers pass."""
    op = getattr(source, "op", None)
    while op is not None and op.type in ("Identity", "ReadVariableOp"):
        op = op.inputs[0].op
    return op is not None and op.type in kinds.VARIABLES


def _op(element: Any) -> Any:
    return element if isinstance(element, tf.Operation) else element.op


def _values(element: Any) -> list[Any]:
    return list(element.inputs) if isinstance(element, tf.Operation) else [element]


def _zeros(element: Any) -> Any:
    shape = [size or 1 for size in element.shape] if element.shape.rank else []
    value = b"" if element.dtype == tf.string else 0
    return np.full(shape, value, element.dtype.as_numpy_dtype)[()]
