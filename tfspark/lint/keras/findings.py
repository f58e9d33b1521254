"""Runs the rules over a traced Keras step, and points each finding at the user's own code."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.feeds import Feeds
from tfspark.graph.symbolic.live import read_live, variable_updates
from tfspark.graph.symbolic.nodes import Site
from tfspark.graph.symbolic.tf_shapes import placeholder_spec
from tfspark.lint.analysis.keras_losses import Activation, KerasLoss
from tfspark.lint.build_errors import as_finding, raised_at
from tfspark.lint.checker import check, check_refused
from tfspark.lint.findings import Finding
from tfspark.lint.keras.locations import Locator
from tfspark.lint.keras.losses import SQUASHES, LossCall, loss_findings
from tfspark.lint.keras.tracing import Span, TracedStep
from tfspark.lint.rules import ABOUT_KERAS_LOSSES
from tfspark.tracebacks import SourceLine, frames_of, user_line

_NO_PROBABILITIES = {"Elu", "LeakyRelu", "LogSoftmax", "Relu", "Selu", "Tanh"}


class TraceCheck:
    """Checks one trace of a step."""

    def __init__(self, traced: TracedStep, model: Any, arrays: Sequence[np.ndarray]) -> None:
        self.traced, self._arrays = traced, arrays
        self._locator = Locator()
        self._caller = next(iter(self._locator.callers), SourceLine("<unknown>", 1))
        self._compile = self._locator.of_compile(model) or self._caller

    def findings(self, sizes: Sequence[int] | None, ignore: Collection[str]) -> Iterator[Finding]:
        explained: set[tuple[str, int]] = set()  # the lines that a rule about Keras has spoken of
        refused = False
        for loss in filter(None, map(self._described, self.traced.loss_calls)):
            if (found := loss_findings(loss, ignore)) is not None:
                lines = (loss.loss_line, loss.layer_line, self._compile)
                explained |= {(at.path, at.line) for at in lines}
                refused |= any(finding.severity == "error" for finding in found)
                yield from found
        if self.traced.error is None:
            for finding in self._graph_findings(sizes, ignore):
                is_symptom = finding.code in ABOUT_KERAS_LOSSES or refused
                if not (is_symptom and (finding.filename, finding.line) in explained):
                    yield finding
        elif not refused:
            yield self._build_error(self.traced.error)

    def causes_of_refusal(self, ignore: Collection[str]) -> list[Finding]:
        """Returns the mistake that gave the outputs a shape that a loss then refused, if any."""
        traced = self.traced
        outputs = [call.outputs for call in traced.loss_calls if self._is_refused(call)]
        if not outputs or not tf.is_symbolic_tensor(outputs[0]):
            return []
        return check_refused(read_live([], metrics=outputs[:1], relocate=self._site), ignore)

    def _is_refused(self, call: LossCall) -> bool:
        error = self.traced.error
        is_last = call is self.traced.loss_calls[-1] and call.loss in self.traced.failed_in
        return bool(is_last and error and as_finding(error, "", self._caller))

    def _graph_findings(
        self, sizes: Sequence[int] | None, ignore: Collection[str]
    ) -> Iterator[Finding]:
        traced = self.traced
        metrics = variable_updates(traced.graph)
        for loss, trained in traced.objectives or traced.computed:
            graph = read_live([loss], metrics=metrics, trained=trained, relocate=self._site)
            nodes = {node.live: node for node in graph.nodes}
            pairs = zip(traced.inputs, self._arrays, strict=True)
            data = {nodes[tensor.op]: array for tensor, array in pairs if tensor.op in nodes}
            own_rows = [node for node in data if len(data[node]) != len(self._arrays[-1])]
            feeds = Feeds({node: placeholder_spec(node) for node in data}, {}, data=data)
            feeds = feeds.with_own_rows(own_rows)
            yield from check(graph, feeds, sizes, ignore)
            metrics = []  # they need only one check

    def _build_error(self, error: Exception) -> Finding:
        where = raised_at(error)
        if where in (None, self._caller):
            lines = map(self._locator.of_object, self.traced.failed_in)
            where = next(filter(None, lines), self._compile)
        if finding := as_finding(error, "make the data's shapes and the model's agree", where):
            return finding
        raise error

    def _site(self, op: Any, line: SourceLine | None) -> Site | None:
        """Moves an op that Keras made to the line of its layer, its loss or the compile call."""
        if line not in (None, self._caller):
            return None
        if op.graph is not self.traced.graph:
            return None, op.name  # the op that calls this function has the line
        spans = self._spans_of(op)
        lines = (self._locator.of_object(span.owner) for span in spans)
        call = spans[0].start if spans else op.name.rpartition("/")[0]
        return next(filter(None, lines), self._compile), call

    def _spans_of(self, op: Any) -> list[Span]:
        return [span for span in self.traced.spans if span.start <= self._order[op] < span.end]

    @cached_property
    def _order(self) -> dict[Any, int]:
        return {op: number for number, op in enumerate(self.traced.graph.get_operations())}

    def _described(self, call: LossCall) -> KerasLoss | None:
        if not tf.is_symbolic_tensor(call.outputs) or (op := call.outputs.op) not in self._order:
            return None
        while op.type in kinds.IDENTITIES | {"Cast"}:
            op = op.inputs[0].op
        line = user_line(frames_of(op))
        loss = call.described(
            self._locator.of_object(call.loss) or self._compile,
            self._layer_line(op) or (line if line != self._caller else None) or self._compile,
            self._activation(op),
        )
        axis, is_refused = self._softmax_axis(op), self._is_refused(call)
        return loss and replace(loss, softmax_axis=axis, is_refused=is_refused)

    def _layer_line(self, op: Any) -> SourceLine | None:
        """Returns the line of the innermost layer that made an op, unless its own code did."""
        layers = [span.owner for span in self._spans_of(op)]
        if layers and not type(layers[0]).__module__.startswith(("keras.", "tf_keras.")):
            return None
        return next(filter(None, map(self._locator.of_object, layers)), None)

    def _activation(self, op: Any) -> Activation | None:
        if op.type in SQUASHES:
            return SQUASHES[op.type]
        layer = self._layer_of(op)
        is_linear = getattr(getattr(layer, "activation", None), "__name__", "") == "linear"
        is_free = hasattr(layer, "kernel") and not getattr(layer, "kernel_constraint", None)
        return "scores" if op.type in _NO_PROBABILITIES or (is_linear and is_free) else None

    def _softmax_axis(self, op: Any) -> int | None:
        layer = self._layer_of(op)
        axis = layer.axis if type(layer).__name__ == "Softmax" else None
        return axis % len(op.outputs[0].shape) if isinstance(axis, int) else None

    def _layer_of(self, op: Any) -> Any:
        return next((span.owner for span in self._spans_of(op)), None)
