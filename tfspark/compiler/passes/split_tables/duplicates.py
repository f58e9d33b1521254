"""Finds whether a worker may add up a gradient's rows of one id before it sends them.

Otherwise the owner of a frequent id gets a row for each of its uses. Keras's optimizers square
each such row by itself, so for them a worker also adds up the squares.
"""

from __future__ import annotations

from enum import Enum, auto

from tfspark.compiler.passes.split_tables.proof import COPIES, GATHERS, Role, Table, data_inputs
from tfspark.compiler.step_spec import GradientSpec
from tfspark.graph import op_types
from tfspark.graph.node_index import NodeIndex

_SUMS = ("ScatterAdd", "ScatterSub", "Sum")  # the ends of the types of ops that add their rows up


class _Form(Enum):
    GRADIENT = auto()
    LINEAR = auto()  # in the gradient and its square, with factors that the id decides
    BY_ID = auto()


def squares_to_feed(graph: NodeIndex, table: Table, gradient: GradientSpec) -> list[str] | None:
    """The nodes that square the gradient, or None if the update needs each row by itself."""
    listed = {name for name, kind in table.kinds.items() if kind.axis == gradient.feed_ids}
    forms, squares = {gradient.feed: _Form.GRADIENT}, []
    for name in (*table.nodes, *table.reductions):
        op, inputs, output = graph[name].op, data_inputs(graph[name]), f"{name}:0"
        given = [forms.get(each) for each in inputs]
        linear = [place for place, form in enumerate(given) if form and form != _Form.BY_ID]
        if output in listed and table.kinds[output].role != Role.VALUES:
            continue
        if output not in listed:  # it writes rows or sums them, unless it has no part in this
            is_sum = op.endswith(_SUMS) and linear
            is_by_id = op.endswith("ScatterUpdate") and not linear
            if listed.intersection(inputs) and not (is_sum or is_by_id or op == "Unique"):
                return None
        elif op in GATHERS or not linear:
            forms[output] = forms[f"{name}:1"] = _Form.BY_ID
        elif op in (*COPIES, "Switch") and graph.dtype(name).is_floating:
            forms[output] = forms[f"{name}:1"] = forms[inputs[0]]
        elif op in ("Mul", "Square") and set(given) == {_Form.GRADIENT}:
            forms[output] = _Form.LINEAR
            squares.append(name)
        elif (
            (op == "Mul" and len(linear) == 1)
            or (op in ("Neg", *op_types.DIVISIONS) and linear == [0])
            or (op in ("Sub", *op_types.ADDITIONS) and len(linear) == 2)
        ):
            forms[output] = _Form.LINEAR
        else:
            return None
    return squares
