"""Infers one op's outputs, by TensorFlow's shape function and the checks that it lacks."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tfspark.graph.op_types import IDENTITIES, VARIABLES
from tfspark.graph.symbolic.fold import fold
from tfspark.graph.symbolic.kernel_checks import check_kernel
from tfspark.graph.symbolic.lists import LIST_OPS, holding, join_items
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.tf_shapes import ShapeFunctions, const_spec, dtype_attr
from tfspark.graph.symbolic.values import ShapeFailure, Spec, join_shapes


def join(first: Spec, second: Spec) -> Spec:
    """Returns what is known of a tensor that is either ``first`` or ``second``."""
    if first == second:
        return first
    dtype = first.dtype or second.dtype
    if first.items and second.items:
        return holding(dtype, join_items(first.items, second.items))
    if first.items or second.items:  # the gradient of a TensorArray's flow starts as a plain zero
        return Spec(dtype) if dtype != "float32" else first if first.items else second
    if first.shape == second.shape and first.const and second.const:
        const = join_shapes(first.const, second.const)
        if const and any(element is not None for element in const):
            return Spec(dtype, first.shape, const)
    return Spec(dtype, join_shapes(first.shape, second.shape))


class OpEvaluator:
    """Evaluates single ops and caches the answers, since a deep net repeats a few dozen ops."""

    def __init__(self) -> None:
        self._shape_functions = ShapeFunctions()
        self._answers: dict[Any, tuple[list[Spec], str | None]] = {}

    def __call__(self, node: Node, inputs: Sequence[Spec]) -> tuple[list[Spec], str | None]:
        """Returns the outputs, and the error if the op fails. An unknown op has no outputs."""
        if node.type in IDENTITIES and inputs:
            return [inputs[0]], None
        if node.type in VARIABLES:
            dtype = "resource" if node.type == "VarHandleOp" else dtype_attr(node, "dtype")
            return [Spec(dtype, node.attr("shape"))], None
        if node.type == "Const" and "value" not in node.attrs:
            return [const_spec(node)], None
        key = (node.signature, *inputs)
        if key not in self._answers:
            self._answers[key] = self._answer(node, inputs)
        return self._answers[key]

    def _answer(self, node: Node, inputs: Sequence[Spec]) -> tuple[list[Spec], str | None]:
        # An unknown op leaves its outputs' types open; the ops that read them name the type.
        typed = [s if s.dtype else s._replace(dtype=dtype_attr(node, "T")) for s in inputs]
        try:
            check_kernel(node, typed, self._shape_functions)
            return self._outputs(node, typed), None
        except ShapeFailure as failure:
            return self._outputs(node, [Spec(spec.dtype) for spec in typed]), str(failure)

    def _outputs(self, node: Node, inputs: list[Spec]) -> list[Spec]:
        match node.type:
            case "Const":
                return [const_spec(node)]
            case "IdentityN":
                return inputs
            case "Add" | "AddN" | "AddV2" | "ZerosLike" if any(spec.items for spec in inputs):
                return [reduce(join, inputs)]
            case "ReadVariableOp":
                return [Spec(dtype_attr(node, "dtype"), inputs[0].shape)]
            case "VariableShape":
                shape = inputs[0].shape
                rank = None if shape is None else len(shape)
                return [Spec(dtype_attr(node, "out_type") or "int32", (rank,), shape)]
            case "ResourceGather":
                dtype, table, indices = dtype_attr(node, "dtype"), inputs[0].shape, inputs[1].shape
                if table is None or indices is None or node.attr("batch_dims"):
                    return [Spec(dtype)]
                return [Spec(dtype, indices + table[1:])]
            case "LookupTableFindV2" if inputs[2].shape == ():
                return [Spec(dtype_attr(node, "Tout"), inputs[1].shape)]
            case op_type if op_type in LIST_OPS:
                return LIST_OPS[op_type](node, *inputs)
        outputs = self._shape_functions(node.type, node.attrs, inputs)
        if outputs is None:
            return []
        if node.type == "EnsureShape":
            return [inputs[0]._replace(shape=outputs[0].shape)]
        if node.type == "SparseReshape" and -1 not in (inputs[2].const or (-1,)):
            return [outputs[0], inputs[2]]
        return fold(node, inputs, outputs)
