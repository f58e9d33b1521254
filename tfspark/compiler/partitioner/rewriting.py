"""Edits a graph so that it computes its results from each worker's own records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.partitioner.bodies import Body
from tfspark.compiler.partitioner.conversions import Conversions, Mark
from tfspark.compiler.partitioner.draws import own_rows
from tfspark.compiler.partitioner.edits import Edit, Site, Step
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.symbolic.nodes import Graph, Node
from tfspark.graph.symbolic.schedule import WhileFrame

_SCOPE = "partitioned"


def rewrite(
    graph_def: tf.GraphDef, graph: Graph, edits: Mapping[Site, Edit]
) -> tuple[str, dict[str, Mark]]:
    """Return the placeholder for the layout, and the marks of the collectives."""
    layout = graph_def.node.add(name=f"{_SCOPE}/layout", op="Placeholder")
    layout.attr["dtype"].type = tf.int32.as_datatype_enum
    layout.attr["shape"].shape.dim.add(size=4)
    top = Body(graph_def)
    contexts: dict[tuple[Any, ...], _Context] = {(): _Context(top, f"{layout.name}:0", 0)}

    def context(path: tuple[Any, ...]) -> _Context:
        if path not in contexts:
            if isinstance(loop := path[-1], WhileFrame):
                outer = context(path[:-1])
                entered = outer.body.enter(loop, outer.layout)
                contexts[path] = _Context(outer.body, entered, len(contexts), loop.merges[0].name)
            else:
                outer = context(path[:-2])
                for name, (body, passed) in outer.body.pass_in(path[-2], outer.layout).items():
                    key = (*path[:-1], graph.function(name))
                    contexts[key] = _Context(body, passed, len(contexts))
        return contexts[path]

    wanted = [(context(site.context), site.node, edit) for site, edit in edits.items() if edit]
    replaced: dict[Body, dict[str, str]] = defaultdict(dict)
    for own, node, edit in wanted:
        replaced[own.body] |= own.convert_outputs(node, edit)
    for body, names in replaced.items():
        body.redirect(names)
    for own, node, edit in wanted:
        own.convert_inputs(node, edit)
    for own in contexts.values():
        own.finish()
    return f"{layout.name}:0", contexts[()].conversions.marks


class _Context:
    """The graph, a function or a TF 1 loop, with the ops that are added to it."""

    def __init__(self, body: Body, layout: str, number: int, pivot: str | None = None) -> None:
        """In a TF 1 loop, an op without inputs must wait for the ``pivot``, to be in the loop."""
        self.body, self.layout, self._pivot = body, layout, pivot
        self._editor = GraphEditor(f"{_SCOPE}/inserted_{number}")
        with self._editor.building():
            self.conversions = Conversions(self._editor.tensor(layout, tf.int32, 1))
        self._converted: dict[tuple[str, tuple[Step, ...]], tf.Tensor] = {}

    def convert_outputs(self, node: Node, edit: Edit) -> dict[str, str]:
        """Return the tensors that the outputs' users are to take."""
        proto, found = self.body[node.name], {}
        for index, steps in enumerate(edit.outputs):
            if steps:
                name = self.body.output(proto, index)
                found[name] = self._name(self._convert(name, steps))
        if edit.counts:
            proto.op, name, dtype = "Sum", self.body.output(proto, 0), proto.attr["T"].type
            with self._editor.building():
                tensors = (self._editor.tensor(each, dtype) for each in (name, proto.input[0]))
                self.conversions.source = node.name
                found[name] = self._name(self.conversions.over_count(*tensors))
        return found

    def convert_inputs(self, node: Node, edit: Edit) -> None:
        proto = self.body[node.name]
        for number, steps in enumerate(edit.inputs):
            if steps:
                proto.input[number] = self._name(self._convert(proto.input[number], steps))
        if not edit.draws_by_rows:
            return
        names, controls = proto.input[: len(node.inputs)], proto.input[len(node.inputs) :]
        with self._editor.building():
            inputs = list(map(self._editor.tensor, names, self.body.input_types(proto)))
            drawn = own_rows(proto, inputs, self.conversions.layout)
        proto.op, proto.input[:] = "Identity", [self._name(drawn), *controls]
        proto.ClearField("attr")
        proto.attr["T"].type = drawn.dtype.as_datatype_enum

    def finish(self) -> None:
        self.body.add(self._editor, self._pivot)

    def _convert(self, name: str, steps: Sequence[Step]) -> tf.Tensor:
        *earlier, last = steps
        key = self.body.canonical(name), tuple(steps)
        if key not in self._converted:
            with self._editor.building():
                tensor = (
                    self._convert(name, earlier)
                    if earlier
                    else self._editor.tensor(name, last.dtype)
                )
                self.conversions.source = node_name(name)
                self._converted[key] = last.method(self.conversions, tensor, *last.arguments)
        return self._converted[key]

    def _name(self, tensor: tf.Tensor) -> str:
        return self.body.output(tensor.op.node_def, tensor.value_index)
