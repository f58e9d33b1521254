"""Records the ops of one symbolic run, with the failures and conditions that each depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tfspark.graph.symbolic.nodes import Edge, Node
from tfspark.graph.symbolic.ops import join
from tfspark.graph.symbolic.values import Guard, OpResult, Spec, Value


@dataclass
class Frame:
    """The values within one call. A branch that is not taken leaves None, as TF 1 does."""

    scope: tuple[Any, ...] = ()
    waits_for: tuple[OpResult, ...] = ()
    outputs: dict[Node, list[Value | None]] = field(default_factory=dict)
    done: dict[Node, OpResult | None] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self.ops: list[OpResult] = []
        self.conditions: dict[Node, list[Value]] = {}
        self.unrolled = 0  # counts the ops spent on repeating loop bodies

    def read(self, edge: Edge, frame: Frame) -> Value | None:
        node, index = edge
        op, outputs = frame.done.get(node), frame.outputs.get(node, [])
        if op is None:
            return None
        while len(outputs) <= index:  # an unknown op has as many outputs as are read
            spec = Spec(None, node.declared_shape(len(outputs)))
            op.outputs.append(Value(spec, op, len(outputs)))
            outputs.append(op.outputs[-1])
        return outputs[index]

    def add(
        self,
        node: Node,
        op_type: str,
        inputs: Sequence[Value],
        specs: Sequence[Spec],
        frame: Frame,
        after: Sequence[OpResult] = (),
        guard: Guard | None = None,
    ) -> OpResult:
        op = OpResult(node, op_type, inputs, frame.scope)
        for earlier in (*(value.op for value in inputs), *after, *frame.waits_for):
            if earlier.failures:
                op.failures |= earlier.failures
            if earlier.guards:
                op.guards |= earlier.guards
        if guard:
            op.guards |= {guard}
        op.outputs = [Value(spec, op, index) for index, spec in enumerate(specs)]
        self.ops.append(op)
        return op

    def forward(
        self, node: Node, value: Value, frame: Frame, after: Sequence[OpResult] = ()
    ) -> Value:
        return self.add(node, "Identity", [value], [value.spec], frame, after).outputs[0]

    def merge(self, node: Node, options: Sequence[Value], frame: Frame) -> Value:
        """Returns the value that is any one of the options. It fails only if all of them do."""
        sound = [value for value in options if not value.op.failures] or options
        spec = reduce(join, (value.spec for value in sound))
        op = self.add(node, "Merge" if len(sound) > 1 else "Identity", sound, [spec], frame)
        op.guards = frozenset.intersection(*(value.op.guards for value in options))
        return op.outputs[0]

    def set(self, node: Node, values: Sequence[Value], frame: Frame) -> None:
        frame.outputs[node], frame.done[node] = list(values), values[0].op
