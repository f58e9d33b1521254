"""Intercepts each gradient that a ``GradientTape`` takes for variables, eager or traced."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import tensorflow as tf

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.nodes import Graph
from tfspark.lint.build_errors import as_finding
from tfspark.lint.checker import check_refused, check_unfed
from tfspark.lint.findings import Finding, errors_first
from tfspark.lint.graph.frames import calling_line
from tfspark.lint.graph.gradients import variables_among, zero_gradients
from tfspark.lint.graph.recording import Recording
from tfspark.lint.keras.locations import Locator, running_layer_line
from tfspark.lint.keras.losses import SQUASHES, LossCall, loss_findings
from tfspark.lint.keras.tracing import update_methods
from tfspark.lint.patching import wrap
from tfspark.lint.rules import ABOUT_BATCH_SIZES
from tfspark.lint.scripts.script_run import ScriptRun
from tfspark.lint.scripts.sessions import Sessions
from tfspark.tracebacks import SourceLine


class Tapes:
    def __init__(self, run: ScriptRun) -> None:
        self._run, self._sessions = run, Sessions(run)
        self._recordings: WeakKeyDictionary[Any, Recording] = WeakKeyDictionary()  # by tape
        self._open: list[Any] = []  # the tapes whose blocks are running, outermost first
        self._stepping: WeakSet[Any] = WeakSet()  # the tf.functions that take a step
        self._is_in_function = False

    def install(self) -> None:
        self._sessions.install()
        wrap(tf.GradientTape, "__enter__", self._enter)
        wrap(tf.GradientTape, "__exit__", self._exit)
        wrap(tf.GradientTape, "gradient", self._gradient)
        wrap(tf.compat.v1.train.Optimizer, "apply_gradients", self._apply)
        wrap(type(tf.function(lambda: None)), "__call__", self._function)

    def watch(self, keras: ModuleType) -> None:
        for optimizer, name in update_methods(keras):
            wrap(optimizer, name, self._apply)
        wrap(keras.losses.Loss, "__call__", self._loss)

    def _loss(
        self, original: Any, loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any
    ) -> Any:
        labels = tf.constant(y_true) if self._open and isinstance(y_true, np.ndarray) else y_true
        call = LossCall(loss, labels, y_pred)
        if not (self._open and self._is_on() and call.is_on_batches and (line := calling_line())):
            return original(loss, y_true, y_pred, *args, **kwargs)
        recording = self._recordings[self._open[0]]
        find = partial(self._check_loss, call, line, recording)
        try:
            value = original(loss, y_true, y_pred, *args, **kwargs)
        except Exception as error:
            if as_finding(error, ""):
                self._explain(recording)
                self._run.explain(partial(find, refused=True))
            raise
        key = (line, type(loss).__name__, str(labels.shape[1:]), str(y_pred.shape[1:]))
        self._run.check(key, partial(find, refused=False))
        return value

    def _check_loss(
        self, call: LossCall, line: SourceLine, recording: Recording, refused: bool
    ) -> list[Finding]:
        """Pairs a Keras loss with the last layer. The ops do not, as the loss reaches behind it."""
        ((node, _),) = recording.graph(call.outputs, []).results
        while node.type in kinds.IDENTITIES | {"Cast"}:
            node = node.inputs[0][0]
        squash = SQUASHES.get(node.type)
        loss = call.described(Locator().of_object(call.loss) or line, node.line or line, squash)
        if not loss or not (squash or refused):
            return []
        return loss_findings(replace(loss, is_refused=refused), self._run.ignore) or []

    def _is_on(self) -> bool:
        return tf.compat.v1.executing_eagerly_outside_functions() and self._run.owns_call()

    def _enter(self, original: Any, tape: Any) -> Any:
        entered = original(tape)
        if self._is_on():
            around = self._recordings[self._open[0]] if self._open else self._recordings.get(tape)
            recording = self._recordings[tape] = around or Recording(running_layer_line)
            if not self._open:
                recording.start()
            self._open.append(tape)
        return entered

    def _exit(self, original: Any, tape: Any, kind: Any, error: Any, traceback: Any) -> Any:
        if tape in self._open:
            self._open.remove(tape)
            if not self._open:
                self._recordings[tape].stop()
                if isinstance(error, Exception) and as_finding(error, ""):
                    self._explain(self._recordings[tape])
        return original(tape, kind, error, traceback)

    def _explain(self, recording: Recording) -> None:
        """Ends the script with the cause of a shape error, if an earlier op shows one."""
        if (graph := recording.unfinished_graph()) is not None:
            self._run.explain(lambda: check_refused(graph, self._run.ignore))

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        variables, recording = variables_among(sources), self._recordings.get(tape)
        if not variables or recording is None:
            gradients = original(tape, target, sources, *args, **kwargs)
            if not tf.compat.v1.executing_eagerly_outside_functions():
                self._sessions.note_gradient(target, sources, gradients)
            return gradients
        losses = [loss for loss in tf.nest.flatten(target) if isinstance(loss, tf.Tensor)]
        key = (calling_line(), recording.shapes(), *map(id, variables))
        self._run.check(key, lambda: self._check(recording.graph(y, variables) for y in losses))
        self._run.skip_step()
        graph = tf.compat.v1.get_default_graph() if self._is_in_function else None
        if graph and (self._run.has_grid or _is_in_loop(graph)):
            self._run.end(None)  # the function would compute the grid, or run the loop to its end
        return zero_gradients(sources)

    def _check(self, graphs: Iterable[Graph]) -> list[Finding]:
        # A function whose signature leaves the batch size open may never get another one.
        ignore = {*self._run.ignore, *(() if self._run.batch_sizes else ABOUT_BATCH_SIZES)}
        found = (check_unfed(graph, self._run.batch_sizes, ignore) for graph in graphs)
        return errors_first(finding for findings in found for finding in findings)

    def _apply(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_on() else original(*args, **kwargs)

    def _function(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Counts the steps of a ``tf.function``, whose Python runs only while it is traced."""
        if self._is_in_function or self._run.is_checking:
            return original(function, *args, **kwargs)
        before, self._is_in_function = self._run.skipped_steps, True
        try:
            result = original(function, *args, **kwargs)
        finally:
            self._is_in_function = False
        if self._run.skipped_steps > before or function in self._stepping:
            self._stepping.add(function)
            self._run.skip_step()
        return result


def _is_in_loop(graph: Any) -> bool:
    """Returns whether a graph is the body of a loop, which would run to its end once it starts."""
    if re.search("while_body|reduce_body|scan", getattr(graph, "name", "")):
        return True
    return graph is not None and _is_in_loop(getattr(graph, "outer_graph", None))
