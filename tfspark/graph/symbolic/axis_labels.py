"""Says, op by op, which axes of the inputs become which axes of the outputs.

A rule labels the axes of an op's operands, as an einsum equation does. Unless a label is mixed,
the op can run on a part of each input that has it, and then gives the same part of each output
that has it. An axis labelled None has no counterpart, and an input without labels is needed whole.
The partitioner splits ops by these rules, and the shape checker follows the batch axis by them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tfspark.graph import op_types
from tfspark.graph.symbolic.fold import UNKNOWN, NotKnown, ints, partly_known_index
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known

Axes: TypeAlias = Sequence[Hashable]
#: In place of an input's labels: it holds sizes or offsets, which are to be the worker's own.
SHAPE: Axes = ("shape",)


class Labels(NamedTuple):
    inputs: Sequence[Axes]  # inputs beyond these have no labels
    outputs: Sequence[Axes]
    reduces: str | None = None  # how the parts of an output that lacks the label combine
    offsets: Sequence[tuple[Hashable, int | None]] = ()  # where an axis is cut or padded
    mixed: Collection[Hashable] = ()  # along these, an element depends on others, or moves


# An op leads to the user's graph, and that to its dataset, which holds the executors' disks.
_found = WeakKeyDictionary[OpResult, Labels | None]()


def labels_of(op: OpResult) -> Labels | None:
    """The op's labels, or None if it has no rule or a rank or an axis is unknown."""
    if op not in _found:
        _found[op] = _apply_rule(op)
    return _found[op]


def _apply_rule(op: OpResult) -> Labels | None:
    rule = _RULES.get(op.type)
    if rule is None or op.error or not all(v.dtype and _has_rank(v) for v in op.outputs):
        return None
    try:
        return rule(op)
    except NotKnown:
        return None


def axis_map(op: OpResult, position: int, output: Value) -> dict[int, int] | None:
    """For each axis of an output, that of the input at ``position``. None for an unknown op."""
    if (labels := labels_of(op)) is None:
        return None
    own = labels.inputs[position] if position < len(labels.inputs) else ()
    found = enumerate(labels.outputs[output.index][: len(output.dims)])
    own = own[: len(op.inputs[position].dims)]
    return {axis: own.index(label) for axis, label in found if label is not None and label in own}


def source_axis(op: OpResult, position: int, output: Value, axis: int) -> int | None:
    """Returns the axis of an input that becomes this axis of the output, also in a reshape."""
    if op.type not in op_types.RESHAPES:
        return (axis_map(op, position, output) or {}).get(axis)
    old, new = op.inputs[0].dims, output.dims

    def extent(dims: Sequence[int | None], at: int) -> tuple[int | None, int, int]:
        return dims[at], math.prod(filter(None, dims[at + 1 :])), dims[at + 1 :].count(None)

    return next((at for at in range(len(old)) if extent(old, at) == extent(new, axis)), None)


def reshape_scales(op: OpResult, axis: int) -> dict[int, Fraction]:
    """For the axes of a reshape's output, the steps that equal one step along the input's axis."""
    inner, new = element_count(op.inputs[0].dims[axis + 1 :]), op.outputs[0].dims
    inners = enumerate(element_count(new[out + 1 :]) for out in range(len(new)))
    return {out: Fraction(inner, count) for out, count in inners if inner and count}


def reduced_axes(op: OpResult) -> set[int] | None:
    axes, rank = known(op.inputs[1].spec.const), len(op.inputs[0].dims)
    return None if axes is None or not rank else {axis % rank for axis in axes}


def _has_rank(value: Value) -> bool:
    return value.shape is not None or value.spec.dtype in ("resource", "variant")


def _axes(value: Value) -> list[Hashable]:
    """Labels counted from the last axis, as broadcasting aligns them."""
    if value.shape is None and not value.spec.items:
        raise NotKnown
    return list(range(-len(value.dims), 0))


def _elementwise(op: OpResult) -> Labels:
    inputs = list(map(_axes, op.inputs))
    if op.type == "Select":  # its condition may be a vector that chooses rows
        inputs[0] = inputs[1][: len(inputs[0])]
    return Labels(inputs, list(map(_axes, op.outputs)))


def _by_signature(signature: str) -> Callable[[OpResult], Labels]:
    """A rule from a letter for each input, then one for each output.

    ``b`` has the records along its first axis, ``e`` is elementwise, ``l`` mixes its last axis,
    ``f`` its first, ``s`` is a shape, and ``-`` is whole. ``+`` is summed.
    """
    inputs, outputs = signature.split()

    def axes(letter: str, value: Value) -> Axes:
        return _axes(value) if letter in "elf" else {"b": ["batch"], "s": SHAPE}.get(letter, ())

    def rule(op: OpResult) -> Labels:
        letters = zip(inputs, op.inputs, strict=False)
        return Labels(
            list(map(axes, inputs, op.inputs)),
            list(map(axes, outputs.ljust(len(op.outputs), outputs[-1]), op.outputs)),
            "Sum" if "+" in outputs[: len(op.outputs)] else None,
            mixed=[-1 if each == "l" else -len(v.dims) for each, v in letters if each in "lf"],
        )

    return rule


def _reduction(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    gone = {axes[axis] for axis in ints(op.inputs[1].spec)}
    kept = [None if label in gone else label for label in axes]
    output = kept if op.node.attr("keep_dims") else [label for label in kept if label is not None]
    combines = op.type not in (*op_types.ARG_EXTREMES, "EuclideanNorm")
    return Labels([axes], [output], op.type if combines else None)


def _bias_add_grad(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    return Labels([axes], [[axes[1 if op.node.attr("data_format") == "NCHW" else -1]]], "Sum")


def _fused_batch_norm(op: OpResult) -> Labels:
    outputs = [["batch"], *[()] * (len(op.outputs) - 1)]
    return Labels([["batch"]], outputs, mixed=["batch"])


def _matrices(op: OpResult) -> Labels:
    """For an op on a stack of matrices, each of which it takes by itself."""
    stack = range(len(_axes(op.outputs[0] if op.type == "MatrixDiagV3" else op.inputs[0])) - 2)
    count = 2 if "Solve" in op.type or "SetDiag" in op.type else 1
    if any(
        value.dims[: len(stack)] != op.outputs[0].dims[: len(stack)] for value in op.inputs[:count]
    ):
        raise NotKnown
    return Labels([stack] * count, [stack] * len(op.outputs))


def _matmul(op: OpResult) -> Labels:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        [*_axes(value)[:-2], *(pair[::-1] if op.node.attr(flag) else pair)]
        for value, pair, flag in zip(op.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return Labels(inputs, [[*_axes(op.outputs[0])[:-2], *"ij"]], "Sum")


def _einsum(op: OpResult) -> Labels:
    def axes(term: str, value: Value) -> Axes:
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - len(_axes(value)), 0)
        return [*before, *broadcast, *after]

    inputs, output = op.node.attr("equation").split("->")
    letters = f"{inputs},{output}".replace("...", "").split(",")
    if any(len(set(term)) < len(term) for term in letters):
        raise NotKnown  # a diagonal, or its gradient
    return Labels(
        list(map(axes, inputs.split(","), op.inputs)), [axes(output, op.outputs[0])], "Sum"
    )


def _transpose(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    return Labels([axes], [[axes[axis] for axis in ints(op.inputs[1].spec)]])


def _pack(op: OpResult) -> Labels:
    parts, (whole,) = (op.inputs, op.outputs) if op.type == "Pack" else (op.outputs, op.inputs)
    axes, stacked = _axes(parts[0]), _axes(parts[0])
    stacked.insert(op.node.attr("axis", 0) % len(whole.dims), None)
    sides = [axes] * len(parts), [stacked]
    return Labels(*(sides if op.type == "Pack" else sides[::-1]))


def _concat(op: OpResult) -> Labels:
    return Labels(list(map(_axes, op.inputs[:-1])), [_axes(op.outputs[0])])


def _along(position: int) -> Callable[[OpResult], Labels]:
    """For an op that mixes elements only along the axes in its input at ``position``."""

    def rule(op: OpResult) -> Labels:
        axes, chosen = _axes(op.inputs[0]), known(op.inputs[position].spec.const)
        return Labels([axes], [axes], mixed=axes if chosen is None else [axes[n] for n in chosen])

    return rule


def _reverse_sequence(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    lengths = [axes[op.node.attr("batch_dim", 0)]]
    return Labels([axes, lengths], [axes], mixed=[axes[op.node.attr("seq_dim")]])


def _slice(op: OpResult) -> Labels:
    """Slice and Pad. They may cut or pad the batch axis only between whole batches."""
    axes, step = _axes(op.inputs[0]), 1 if op.type == "Slice" else 2
    numbers = op.inputs[1].spec.const or (None,) * (len(axes) * step)
    offsets = list(zip(axes, numbers[::step], strict=True))
    return Labels([axes, SHAPE, *[SHAPE] * (op.type == "Slice")], [axes], None, offsets)


def _strided_slice(op: OpResult) -> Labels:
    is_gradient = op.type == "StridedSliceGrad"
    axes = _axes(op.outputs[0] if is_gradient else op.inputs[0])
    index = partly_known_index(op.node, *(value.spec for value in op.inputs[1:4]))
    if index is None:
        raise NotKnown
    part, offsets, mixed, axis = list[Hashable](), list[tuple[Hashable, int | None]](), [], 0
    spare = len(axes) - sum(each is not None and each is not ... for each in index)
    for each in index if ... in index else (*index, ...):
        if each is None:
            part.append(None)
        elif each is ...:
            part += axes[axis : axis + spare]
            axis += spare
        else:
            if isinstance(each, slice):
                part.append(axes[axis])
                offsets += [
                    (axes[axis], None if n is UNKNOWN else n or 0) for n in (each.start, each.stop)
                ]
            if not isinstance(each, slice) or each.step != 1:
                mixed.append(axes[axis])
            axis += 1
    if is_gradient:
        return Labels([SHAPE, SHAPE, SHAPE, (), part], [axes], None, offsets, mixed)
    return Labels([axes, SHAPE, SHAPE], [part], None, offsets, mixed)


def _gather(op: OpResult) -> Labels:
    params, indices = op.inputs[:2]
    axes, picks = _axes(params), [("index", label) for label in _axes(indices)]
    shared = op.node.attr("batch_dims", 0)
    shared += len(picks) * (shared < 0)
    if not axes or (shared and op.type == "ResourceGather"):
        raise NotKnown
    axis = ints(op.inputs[2].spec)[0] % len(axes) if op.type == "GatherV2" else 0
    output = [*axes[:axis], *picks[shared:], *axes[axis + 1 :]]
    axes[axis] = None
    return Labels([axes, [*axes[:shared], *picks[shared:]]], [output])


def _gather_nd(op: OpResult) -> Labels:
    leading = _axes(op.inputs[1])[:-1]
    return Labels([(), leading], [leading])


def _one_hot(op: OpResult) -> Labels:
    axes, output = _axes(op.inputs[0]), _axes(op.inputs[0])
    output.insert(op.node.attr("axis", -1) % (len(axes) + 1), None)
    return Labels([axes], [output])


def _scatter(op: OpResult) -> Labels:
    """Unsorted segment ops and ScatterNd, which combine the rows that have the same index."""
    is_nd = op.type == "ScatterNd"
    data, ids = op.inputs[1::-1] if is_nd else op.inputs[:2]
    axes, rank = _axes(data), len(_axes(ids)) - is_nd
    output = [*[None] * (len(op.outputs[0].dims) - len(axes) + rank), *axes[rank:]]
    if is_nd:
        return Labels([axes[:rank], axes, SHAPE], [output], "Sum")
    return Labels([axes, axes[:rank]], [output], op.type.removeprefix("UnsortedSegment"))


def _parse(op: OpResult) -> Labels:
    """A feature whose size is open is padded to the longest of the batch."""
    if any(None in value.dims for value in op.outputs):
        raise NotKnown
    return _by_signature("b b")(op)


def _each(names: str, rule: Callable[[OpResult], Labels]) -> dict[str, Callable[..., Labels]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[OpResult], Labels]] = {
    **dict.fromkeys(op_types.ELEMENTWISE | op_types.STRING_POINTWISE, _elementwise),
    **dict.fromkeys(op_types.REDUCTIONS, _reduction),
    **dict.fromkeys(op_types.MATMULS, _matmul),
    **_each(
        "Acos Acosh Angle Asin Asinh Atan Atanh BesselI0e BesselI1e Betainc BitwiseAnd "
        "BitwiseOr BitwiseXor Bucketize Erfinv Igamma Igammac Invert Ndtri Polygamma Zeta "
        "Complex ComplexAbs Conj Cosh Digamma EluGrad Erfc Imag IsInf LeakyReluGrad LeftShift "
        "Lgamma Mod OnesLike Real ReciprocalGrad RegexFullMatch RegexReplace Relu6Grad ReluGrad "
        "RightShift RsqrtGrad SeluGrad SigmoidGrad Sinh SoftplusGrad SoftsignGrad SqrtGrad "
        "StringJoin StringToHashBucket Tan TanhGrad TruncateDiv TruncateMod ZerosLike",
        _elementwise,
    ),
    **_each("Cumprod Cumsum CumulativeLogsumexp ReverseV2", _along(1)),
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _fused_batch_norm),
    **_each(
        "Cholesky LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3 "
        "MatrixDiagV3 MatrixInverse MatrixSetDiagV3 MatrixSolve MatrixTriangularSolve Qr "
        "SelfAdjointEigV2 Svd FFT2D IFFT2D IRFFT2D RFFT2D",
        _matrices,
    ),
    **_each("Gather GatherV2 ResourceGather", _gather),
    **_each("GatherNd ResourceGatherNd", _gather_nd),
    **_each("DecodeCSV DecodePaddedRaw ParseExample ParseExampleV2", _parse),
    **_each("Pack Unpack", _pack),
    **_each("Pad PadV2 Slice", _slice),
    **_each("ScatterNd UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum", _scatter),
    **_each("StridedSlice StridedSliceGrad", _strided_slice),
    "BiasAddGrad": _bias_add_grad,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Roll": _along(2),
    "Transpose": _transpose,
}
_SIGNATURES = {
    "e e": "BiasAdd FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars MirrorPad MirrorPadGrad Tile",
    "e +": "L2Loss",
    "ee e++": "FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVarsGradient",
    "-e e": "LookupTableFindV2 Split",
    "es e": "BroadcastTo SplitV TensorListFromTensor TensorListStack",
    "l l": "FFT IFFT IRFFT LogSoftmax RFFT Softmax TopKV2",
    "b b": "AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D BatchToSpaceND Bitcast "
    "Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches HSVToRGB LRN "
    "MaxPool MaxPool3D MaxPoolV2 Multinomial RGBToHSV ResizeArea "
    "ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad "
    "ScaleAndTranslate SpaceToBatchND SpaceToDepth StatelessMultinomial",
    "bb b": "CombinedNonMaxSuppression ImageProjectiveTransformV3 InTopKV2 LowerBound "
    "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad "
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits UpperBound",
    "bbb b": "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradV2",
    "sb b": "AvgPool3DGrad AvgPoolGrad",
    "s-b b": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "b-b +": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    # Tensor lists and arrays, whose labels are those of their stacked elements.
    "f-s e": "TensorListGetItem",
    "f-e e": "TensorListSetItem",
    "fe e": "TensorListPushBack",
    "fs ee": "TensorListPopBack",
    "ee e": "OptionalFromValue OptionalGetValue",
    "--ef e": "TensorArrayWriteV3",
    "--fe e": "TensorArrayScatterV3",
    "--f e": "TensorArrayGatherV3 TensorArrayReadV3",
}
for _signature, _names in _SIGNATURES.items():
    _RULES |= _each(_names, _by_signature(_signature))
