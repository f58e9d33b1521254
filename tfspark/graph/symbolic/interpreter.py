"""Walks a graph as TensorFlow would run it, with shapes in place of data."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from tfspark.graph.op_types import BRANCHES, CALLS, LOOPS, PLACEHOLDERS
from tfspark.graph.symbolic import loops, sparse
from tfspark.graph.symbolic.nodes import Function, Graph, Node
from tfspark.graph.symbolic.ops import OpEvaluator
from tfspark.graph.symbolic.recorder import Frame, Recorder
from tfspark.graph.symbolic.schedule import MERGE, SWITCH, WhileFrame, needed_by, schedule
from tfspark.graph.symbolic.tf_shapes import placeholder_spec
from tfspark.graph.symbolic.values import OpResult, Spec, SymbolicRun, Value


class Interpreter:
    """Runs one graph symbolically, any number of times."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.evaluate_op = OpEvaluator()
        self.outermost, self.schedule = schedule(graph.nodes), cache(_schedule_of)

    def run(self, rows: int, feeds: Mapping[Node, Spec]) -> SymbolicRun:
        return Walk(self, feeds).run(rows)


def _schedule_of(function: Function) -> list[Node | WhileFrame]:
    return schedule(needed_by([*(node for node, _ in function.results), *function.effects]))


class Walk(Recorder):
    """Evaluates the nodes of one symbolic run, and follows its control flow."""

    def __init__(self, interpreter: Interpreter, feeds: Mapping[Node, Spec]) -> None:
        super().__init__()
        self._interpreter = interpreter
        self._feeds = feeds

    def run(self, rows: int) -> SymbolicRun:
        graph, frame = self._interpreter.graph, Frame()
        self.evaluate_all(self._interpreter.outermost, frame)
        results, metrics = (
            [value for edge in edges if (value := self.read(edge, frame))]
            for edges in (graph.results, graph.metrics)
        )
        reached = frozenset().union(*(value.op.failures for value in results + metrics))
        certain, possible = [], []
        for op in (op for op in self.ops if op.error):
            # TensorFlow prunes what a function computes and nobody reads.
            in_function = any(isinstance(part, Function) for part in op.scope)
            if op in reached or not (op.guards or in_function):
                certain.append(op)
            elif op.guards:
                possible.append(op)
        return SymbolicRun(
            rows, self.ops, results, metrics, certain, possible, frame.outputs, self.conditions
        )

    def evaluate_all(self, units: Iterable[Node | WhileFrame], frame: Frame) -> None:
        for unit in units:
            if isinstance(unit, WhileFrame):
                loops.run_frame(self, self.evaluate_all, unit, frame)
            elif unit.type != "_Arg":
                self._evaluate(unit, frame)

    def call(
        self,
        node: Node,
        name: str,
        arguments: Sequence[Value],
        frame: Frame,
        after: Sequence[OpResult] = (),
        turn: int = 0,
    ) -> list[Value] | None:
        """Inlines a function. Returns its results, then a value that stands for its effects."""
        function = self._interpreter.graph.function(name)
        if function is None or len(function.arguments) != len(arguments):
            return None
        if function in frame.scope:  # the function calls itself
            return None
        inner = Frame((*frame.scope, node, function, turn), (*frame.waits_for, *after))
        for parameter, value in zip(function.arguments, arguments, strict=True):
            inner.outputs[parameter], inner.done[parameter] = [value], value.op
        self.evaluate_all(self._interpreter.schedule(function), inner)
        effects = [op for effect in function.effects if (op := inner.done[effect])]
        done = self.add(node, "NoOp", [], [Spec()], inner, effects)
        results = [self.read(edge, inner) or done.outputs[0] for edge in function.results]
        return [self.forward(node, value, inner, [done]) for value in results] + done.outputs

    def _evaluate(self, node: Node, frame: Frame) -> None:
        maybe_inputs = [self.read(edge, frame) for edge in node.inputs]
        inputs = [value for value in maybe_inputs if value]
        after = [op for control in node.controls if (op := frame.done.get(control))]
        if node.type in MERGE and inputs:
            self.set(node, [self.merge(node, inputs, frame)], frame)
        elif node.type != "ControlTrigger" and (
            len(inputs) < len(maybe_inputs) or len(after) < len(node.controls)
        ):
            frame.done[node] = None
        else:
            self.apply(node, inputs, after, frame)

    def apply(self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame) -> None:
        """Evaluates a node whose inputs have all arrived."""
        if node.type in SWITCH:
            self._switch(node, inputs, after, frame)
        elif (results := self._structured(node, inputs, after, frame)) is not None:
            frame.outputs[node], frame.done[node] = list(results[:-1]), results[-1].op
        else:
            self._plain(node, inputs, after, frame)

    def _plain(self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame) -> None:
        op_type, error = node.type, None
        if node in self._feeds:
            op_type, inputs, specs = "Placeholder", [], [self._feeds[node]]
        elif op_type in PLACEHOLDERS:
            specs = [placeholder_spec(node)]
        else:
            specs, error = self._interpreter.evaluate_op(node, [value.spec for value in inputs])
            specs = sparse.with_segment_count(node, inputs, specs)
        op = self.add(node, op_type, inputs, specs, frame, after)
        if error and not op.failures:
            op.error, op.failures = error, frozenset([op])
        elif not op.failures:
            for value in op.outputs:  # after py_func and the like, trust set_shape
                if value.shape is None and value.spec.dtype not in ("resource", "variant"):
                    value.spec = _with_declared_shape(value)
        frame.outputs[node], frame.done[node] = list(op.outputs), op

    def _switch(self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame) -> None:
        data, condition = inputs
        self.conditions.setdefault(node, []).append(condition)
        after = [*after, condition.op]
        open_ended = condition.scalar is None and condition.op.type != "LoopCond"
        outputs: list[Value | None] = [None, None]
        for side in (0, 1) if condition.scalar is None else (int(condition.scalar),):
            guard = (condition.behind({"Identity"}), side) if open_ended else None
            op = self.add(node, "Identity", [data], [data.spec], frame, after, guard)
            outputs[side] = op.outputs[0]
        frame.outputs[node], frame.done[node] = outputs, op

    def _structured(
        self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame
    ) -> list[Value] | None:
        if node.type in CALLS:
            return self.call(node, node.attr("f"), inputs, frame, after)
        if node.type in BRANCHES:
            return self._branch(node, inputs, after, frame)
        if node.type in LOOPS:
            return loops.run_while(self, self.call, node, inputs, after, frame)
        return None

    def _branch(
        self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame
    ) -> list[Value] | None:
        condition, *arguments = inputs
        self.conditions.setdefault(node, []).append(condition)
        names = node.attr("branches") or [node.attr("else_branch"), node.attr("then_branch")]
        sides: Sequence[int] = range(len(names))
        if condition.scalar is not None and (condition.shape == () or "branches" in node.attrs):
            side = int(condition.scalar if "branches" in node.attrs else bool(condition.scalar))
            sides = [side if side in sides else sides[-1]]
        options = []
        for side in sides:
            guard = (condition, side) if len(sides) > 1 else None
            gate = self.add(node, "NoOp", [condition], [], frame, after, guard)
            options.append(self.call(node, names[side], arguments, frame, [gate]))
        taken = [results for results in options if results is not None]
        if len(taken) < len(options):
            return None
        if len(taken) == 1:
            return taken[0]
        return [self.merge(node, values, frame) for values in zip(*taken, strict=True)]


def _with_declared_shape(value: Value) -> Spec:
    if value.spec.items or any(other.spec.items for other in value.op.inputs):
        return value.spec
    return value.spec._replace(shape=value.op.node.declared_shape(value.index))
