"""Says, op by op, along which axes records stay apart.

A rule labels the axes of an op's operands, as an einsum equation does. The op can run on a part
of each input that has some label, and then gives the same part of each output that has it. An
axis labelled None cannot be split, and an input without labels is needed whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tfspark.graph import op_types
from tfspark.graph.symbolic.fold import slice_index
from tfspark.graph.symbolic.values import OpResult, Value, known

Axes: TypeAlias = Sequence[Hashable]
#: In place of an input's labels: it holds sizes or offsets, which are to be the worker's own.
SHAPE: Axes = ("shape",)


class Labels(NamedTuple):
    inputs: Sequence[Axes]  # inputs beyond these have no labels
    outputs: Sequence[Axes]
    reduces: str | None = None  # how the parts of an output that lacks the label combine
    offsets: Sequence[tuple[Hashable, int | None]] = ()  # where an axis is cut or padded


def labels_of(op: OpResult) -> Labels | None:
    """The op's labels, or None if it has no rule or a rank or an axis is unknown."""
    rule = _RULES.get(op.type)
    if rule is None or any(v.spec.dtype is None or not _has_rank(v) for v in op.outputs):
        return None
    try:
        return rule(op)
    except _Unknown:
        return None


class _Unknown(Exception):
    pass


def _has_rank(value: Value) -> bool:
    return value.shape is not None or value.spec.dtype in ("resource", "variant")


def _axes(value: Value, without: Iterable[int] = ()) -> list[Hashable]:
    """Labels counted from the last axis, as broadcasting aligns them. A list's first is None."""
    if value.shape is None and not value.spec.items:
        raise _Unknown
    rank = len(value.dims)
    excluded = {axis % rank for axis in without} | ({0} if value.spec.items else set())
    return [None if axis in excluded else axis - rank for axis in range(rank)]


def _ints(value: Value) -> list[int]:
    if (numbers := known(value.spec.const)) is None:
        raise _Unknown
    return numbers


def _elementwise(op: OpResult) -> Labels:
    inputs = list(map(_axes, op.inputs))
    if op.type == "Select":  # its condition may be a vector that chooses rows
        inputs[0] = inputs[1][: len(inputs[0])]
    return Labels(inputs, list(map(_axes, op.outputs)))


def _by_signature(signature: str) -> Callable[[OpResult], Labels]:
    """A rule from a letter for each input, then one for each output.

    ``b`` has the records along its first axis, ``e`` is elementwise, ``l`` is elementwise but for
    its last axis, ``f`` but for its first, ``s`` is a shape, and ``-`` is whole. ``+`` is summed.
    """
    inputs, outputs = signature.split()

    def axes(letter: str, value: Value) -> Axes:
        if letter in "elf":
            return _axes(value, {"e": (), "l": [-1], "f": [0]}[letter])
        return {"b": ["batch"], "s": SHAPE}.get(letter, ())

    return lambda op: Labels(
        list(map(axes, inputs, op.inputs)),
        list(map(axes, outputs.ljust(len(op.outputs), outputs[-1]), op.outputs)),
        "Sum" if "+" in outputs else None,
    )


def _reduction(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    gone = {axes[axis] for axis in _ints(op.inputs[1])}
    kept = [None if label in gone else label for label in axes]
    output = kept if op.node.attr("keep_dims") else [label for label in kept if label is not None]
    combines = op.type not in (*op_types.ARG_EXTREMES, "EuclideanNorm")
    return Labels([axes], [output], op.type if combines else None)


def _bias_add_grad(op: OpResult) -> Labels:
    return Labels(
        [_axes(op.inputs[0], [1 if op.node.attr("data_format") == "NCHW" else -1])], [()], "Sum"
    )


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
        return [
            None if term.count(str(each)) > 1 else each for each in (*before, *broadcast, *after)
        ]

    inputs, output = op.node.attr("equation").split("->")
    if any(
        term.count(letter) > 1
        for term in inputs.split(",")
        for letter in term.strip(".")
        if letter != "."
    ):
        raise _Unknown  # a diagonal
    return Labels(
        list(map(axes, inputs.split(","), op.inputs)), [axes(output, op.outputs[0])], "Sum"
    )


def _transpose(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0])
    return Labels([axes], [[axes[axis] for axis in _ints(op.inputs[1])]])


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
        axes = _axes(op.inputs[0], _ints(op.inputs[position]))
        return Labels([axes], [axes])

    return rule


def _reverse_sequence(op: OpResult) -> Labels:
    axes = _axes(op.inputs[0], [op.node.attr("seq_dim")])
    return Labels([axes, [axes[op.node.attr("batch_dim", 0)]]], [axes])


def _slice(op: OpResult) -> Labels:
    """Slice and Pad. They may cut or pad the batch axis only between whole batches."""
    axes, numbers = _axes(op.inputs[0]), op.inputs[1].spec.const
    if numbers is None:
        raise _Unknown
    offsets = zip(axes, numbers if op.type == "Slice" else numbers[::2], strict=True)
    return Labels([axes, SHAPE, *[SHAPE] * (op.type == "Slice")], [axes], None, list(offsets))


def _strided_slice(op: OpResult) -> Labels:
    is_gradient = op.type == "StridedSliceGrad"
    whole = op.outputs[0] if is_gradient else op.inputs[0]
    index = slice_index(op.node, *(value.spec for value in op.inputs[1:4]))
    if index is None:
        raise _Unknown
    axes, part, offsets, axis = _axes(whole), list[Hashable](), [], 0
    spare = len(axes) - sum(each is not None and each is not ... for each in index)
    for each in index if ... in index else (*index, ...):
        if each is None:
            part.append(None)
        elif each is ...:
            part += axes[axis : axis + spare]
            axis += spare
        else:
            if not isinstance(each, slice) or each.step != 1:
                axes[axis] = None
            if isinstance(each, slice):
                part.append(axes[axis])
                offsets += [(axes[axis], each.start or 0), (axes[axis], each.stop or 0)]
            axis += 1
    if is_gradient:
        return Labels([SHAPE, SHAPE, SHAPE, (), part], [axes], None, offsets)
    return Labels([axes, SHAPE, SHAPE], [part], None, offsets)


def _gather(op: OpResult) -> Labels:
    params, indices = op.inputs[:2]
    axes, picks = _axes(params), [("index", label) for label in _axes(indices)]
    shared = op.node.attr("batch_dims", 0)
    if shared < 0 or (shared and op.type == "ResourceGather"):
        raise _Unknown
    axis = _ints(op.inputs[2])[0] % len(axes) if op.type == "GatherV2" else 0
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
    """UnsortedSegmentSum and ScatterNd, which add up rows that have the same index."""
    leading = _axes(op.inputs[0])[:-1] if op.type == "ScatterNd" else _axes(op.inputs[1])
    return Labels([leading, leading], [()], "Sum")


def _parse(op: OpResult) -> Labels:
    """A feature whose size is open is padded to the longest of the batch."""
    if any(None in value.dims for value in op.outputs):
        raise _Unknown
    return _by_signature("b b")(op)


def _each(names: str, rule: Callable[[OpResult], Labels]) -> dict[str, Callable[..., Labels]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[OpResult], Labels]] = {
    **dict.fromkeys(op_types.ELEMENTWISE, _elementwise),
    **dict.fromkeys(op_types.REDUCTIONS, _reduction),
    **dict.fromkeys(op_types.MATMULS, _matmul),
    **_each(
        "Acos Acosh AsString Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Bucketize "
        "Complex ComplexAbs Conj Cosh Digamma EluGrad Erfc Imag IsInf LeakyReluGrad LeftShift "
        "Lgamma Mod OnesLike Real ReciprocalGrad RegexFullMatch RegexReplace Relu6Grad ReluGrad "
        "RightShift RsqrtGrad SeluGrad SigmoidGrad Sinh SoftplusGrad SoftsignGrad SqrtGrad "
        "StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower StringStrip "
        "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber "
        "StringUpper Tan TanhGrad TruncateDiv TruncateMod ZerosLike",
        _elementwise,
    ),
    **_each("Cumprod Cumsum CumulativeLogsumexp ReverseV2", _along(1)),
    **_each("Gather GatherV2 ResourceGather", _gather),
    **_each("GatherNd ResourceGatherNd", _gather_nd),
    **_each("DecodeCSV DecodePaddedRaw ParseExample ParseExampleV2", _parse),
    **_each("Pack Unpack", _pack),
    **_each("Pad PadV2 Slice", _slice),
    **_each("ScatterNd UnsortedSegmentSum", _scatter),
    **_each("StridedSlice StridedSliceGrad", _strided_slice),
    "BiasAddGrad": _bias_add_grad,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Transpose": _transpose,
}
_SIGNATURES = {
    "e e": "BiasAdd FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars Tile",
    "-e e": "LookupTableFindV2 Split",
    "es e": "BroadcastTo SplitV",
    "l l": "FFT IFFT IRFFT LogSoftmax RFFT Softmax TopKV2",
    "b b": "AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D BatchToSpaceND Bitcast "
    "Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches HSVToRGB LRN "
    "MaxPool MaxPool3D MirrorPad MirrorPadGrad Multinomial RGBToHSV ResizeArea "
    "ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad "
    "ScaleAndTranslate SpaceToBatchND SpaceToDepth StatelessMultinomial",
    "bb b": "CombinedNonMaxSuppression ImageProjectiveTransformV3 InTopKV2 LowerBound "
    "ResizeBicubicGrad ResizeBilinearGrad "
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits UpperBound",
    "bbb b": "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad",
    "sb b": "AvgPool3DGrad AvgPoolGrad",
    "s-b b": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "b-b +": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    # Tensor lists and arrays, whose labels are those of their stacked elements.
    "fs e": "TensorListFromTensor",
    "es f": "TensorListStack",
    "e-s e": "TensorListGetItem",
    "e-e e": "TensorListSetItem",
    "ee e": "OptionalFromValue OptionalGetValue TensorListPushBack",
    "es ee": "TensorListPopBack",
    "--ee e": "TensorArrayWriteV3",
    "--fe e": "TensorArrayScatterV3",
    "--e e": "TensorArrayReadV3",
    "--e f": "TensorArrayGatherV3",
}
for _signature, _names in _SIGNATURES.items():
    _RULES |= _each(_names, _by_signature(_signature))
