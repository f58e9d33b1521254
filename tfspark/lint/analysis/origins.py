"""Tracks the inputs and weights that each tensor comes from, and where its gradient reaches.

Sets of inputs and of weights are bit masks: a deep net has hundreds of weights behind each of
thousands of tensors.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import axis_map
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.values import OpResult, SymbolicRun, Value, element_count
from tfspark.lint.analysis.batch_axes import BatchAxes

_FLAT = {"Ceil", "Floor", "FloorDiv", "PreventGradient", "Rint", "Round", "Sign", "StopGradient"}
_FLAT |= {"Assign", "AssignAdd", "AssignSub"}
_CONTRACTIONS = kinds.MATMULS | {"Einsum"}
_DISCRETE = ("bool", "int", "string", "uint")


class Origin(NamedTuple):
    inputs: int = 0
    per_record: int = 0  # the inputs that arrive without a reduction over the batch
    learned: bool = False  # comes from a float variable, frozen or not
    weights: int = 0  # counts trainable variables only
    gradient: int = 0
    pooled_by: OpResult | None = None  # the op that removed the batch axis

    @property
    def is_constant(self) -> bool:
        return not self.inputs and not self.learned

    @property
    def is_label(self) -> bool:
        """Whether the tensor comes from records alone, as features before any layer also do."""
        return bool(self.inputs) and not self.learned

    @property
    def is_prediction(self) -> bool:
        return bool(self.inputs) and self.learned


NOTHING = Origin()


class Origins:
    def __init__(
        self,
        run: SymbolicRun,
        inputs: Sequence[Node],
        frozen: frozenset[str],
        axes_of: Mapping[Value, BatchAxes],
    ) -> None:
        self._inputs = {node: 1 << bit for bit, node in enumerate(inputs)}
        self._weights: dict[Node, int] = {}
        self._frozen, self._batch_axes = frozen, axes_of
        self._origins: dict[Value, Origin] = {}
        for op in run.ops:
            for output in op.outputs:
                self._origins[output] = self._origin(op, output)

    def __getitem__(self, value: Value) -> Origin:
        return self._origins.get(value, NOTHING)

    def prediction_and_label(self, pair: Sequence[Value]) -> tuple[Value, Value] | None:
        """Returns two operands in that order, if one is a prediction and the other a label."""
        predicted, wanted = sorted(pair, key=lambda value: self[value].is_label)
        is_pair = self[predicted].is_prediction and self[wanted].is_label
        return (predicted, wanted) if is_pair else None

    def varying_operand(self, op: OpResult) -> Value | None:
        """Returns the one input that comes from records or weights, if the others are constants."""
        varying = [value for value in op.inputs if not self[value].is_constant]
        return varying[0] if len(varying) == 1 else None

    def inputs(self, value: Value) -> list[Node]:
        return [node for node, bit in self._inputs.items() if bit & self[value].inputs]

    def weights(self, mask: int) -> list[Node]:
        return [node for node, bit in self._weights.items() if bit & mask]

    def _origin(self, op: OpResult, output: Value) -> Origin:
        if op.node in self._inputs:
            return Origin(self._inputs[op.node], self._inputs[op.node])
        if op.type == "Const" and op.node.name in self._frozen:
            return Origin(learned=True)
        if op.type in kinds.VARIABLES or (not op.inputs and output.spec.dtype == "resource"):
            return self._variable(op, output)
        # The gradient of a custom_gradient reaches all that it was given.
        custom = "_gradient_op_type" in op.node.attrs and op.type == op.node.type
        sources = data_inputs(op)
        if op.type == "IdentityN" and not custom:
            sources = sources[output.index : output.index + 1]
        inputs = per_record = weights = gradient = 0
        learned, pooled_by = False, None
        for origin in map(self.__getitem__, sources):
            inputs |= origin.inputs
            per_record |= origin.per_record
            weights |= origin.weights
            gradient |= origin.gradient
            learned |= origin.learned
            pooled_by = pooled_by or origin.pooled_by
        if custom:
            gradient = weights
        elif op.type in _FLAT or output.dtype.startswith(_DISCRETE):
            gradient = 0
        if per_record and self._removes_batch(op, output):
            per_record, pooled_by = 0, op
        return Origin(
            inputs, per_record, learned, weights, gradient, None if per_record else pooled_by
        )

    def _variable(self, op: OpResult, output: Value) -> Origin:
        is_float = op.type not in kinds.VARIABLES or op.node.attr("dtype") in _FLOAT_ENUMS
        if not is_float or op.type not in kinds.VARIABLES | kinds.PLACEHOLDERS:
            return NOTHING  # the variable is a step counter or a lookup table
        if op.node.name in self._frozen:
            return Origin(learned=True)
        bit = self._weights.setdefault(op.node, 1 << len(self._weights))
        return Origin(learned=True, weights=bit, gradient=bit)

    def _removes_batch(self, op: OpResult, output: Value) -> bool:
        if op.type in _CONTRACTIONS and element_count(output.shape) == 1:
            return any(value in self._batch_axes for value in op.inputs)
        if op.type not in kinds.REDUCTIONS and op.type != "StridedSlice":
            return False
        if op.type == "StridedSlice" and (op.scope or op.inputs[1].spec.const is None):
            return False  # a loop over the records takes them one at a time
        batch, kept = self._batch_axes.get(op.inputs[0]), axis_map(op, 0, output)
        if not batch or kept is None or output.shape is None:
            return False
        return not batch.keys() & set(kept.values())


_FLOAT_ENUMS = {1, 2, 8, 14, 18, 19}  # DataType: float, double, complex, bfloat16 and half


def data_inputs(op: OpResult) -> Sequence[Value]:
    """Returns the inputs whose elements, and not just whose shapes, affect the output."""
    return () if op.type in kinds.SHAPE_READERS else op.inputs
