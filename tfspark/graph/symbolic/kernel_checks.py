"""Makes the checks that kernels make at run time and that their shape functions omit."""

from collections.abc import Callable, Sequence

from tfspark.graph.symbolic.nodes import Node, Shape
from tfspark.graph.symbolic.tf_shapes import ShapeFunctions
from tfspark.graph.symbolic.values import Items, ShapeFailure, Spec, as_shape, known

_FORWARD = {
    "Conv2DBackpropInput": "Conv2D",
    "Conv3DBackpropInputV2": "Conv3D",
    "DepthwiseConv2dNativeBackpropInput": "DepthwiseConv2dNative",
}


def check_kernel(node: Node, inputs: Sequence[Spec], shape_functions: ShapeFunctions) -> None:
    """Raises ShapeFailure if the op's kernel would refuse these inputs."""
    if node.type in _FORWARD:
        _transposed_convolution(node, shape_functions, *inputs)
    elif node.type in _CHECKS:
        _CHECKS[node.type](node, *inputs)


def _differ(first: Shape, second: Shape) -> bool:
    if first is None or second is None:
        return False
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(a != b and None not in (a, b) for a, b in pairs)


def _transposed_convolution(
    node: Node, shape_functions: ShapeFunctions, sizes: Spec, kernel: Spec, source: Spec
) -> None:
    if sizes.const is None or len(sizes.const) < 4:
        return
    attrs = {name: node.attrs[name] for name in node.attrs if name != "Tshape"}
    back = shape_functions(
        _FORWARD[node.type], attrs, [Spec(source.dtype, as_shape(sizes)), kernel]
    )
    if back and _differ(back[0].shape, source.shape):
        raise ShapeFailure("output_shape does not fit the input of the transposed convolution")


def _assert(node: Node, condition: Spec, *data: Spec) -> None:
    if condition.const == (False,):
        raise ShapeFailure("an assertion is false")


def _in_range(indices: Spec, size: int | None, what: str) -> None:
    for index in indices.const or ():
        if index is not None and size is not None and not 0 <= index < size:
            raise ShapeFailure(f"{what} {index} is not in [0, {size})")


def _gather(node: Node, params: Spec, indices: Spec, axis: Spec | None = None) -> None:
    axes = [node.attr("batch_dims", 0)] if axis is None else known(axis.const)
    if params.shape is None or not axes or not -len(params.shape) <= axes[0] < len(params.shape):
        return
    others = [size for at, size in enumerate(params.shape) if at != axes[0] % len(params.shape)]
    if 0 not in others:  # nothing is looked up for an empty result
        _in_range(indices, params.shape[axes[0]], "index")
    shared = node.attr("batch_dims", 0)
    if shared > 0 and indices.shape and _differ(params.shape[:shared], indices.shape[:shared]):
        raise ShapeFailure("params and indices differ in their batch dimensions")


def _sparse_cross_entropy(node: Node, logits: Spec, labels: Spec) -> None:
    if logits.shape:
        _in_range(labels, logits.shape[-1], "label")


def _segments(node: Node, data: Spec, ids: Spec) -> None:
    if data.shape and _differ(data.shape[:1], ids.shape):
        raise ShapeFailure("there is not one segment id for each row")


def _slice(node: Node, spec: Spec, begin: Spec, size: Spec) -> None:
    for have, start, count in zip(
        spec.shape or (), begin.const or (), size.const or (), strict=False
    ):
        if have is None or start is None or count is None:
            continue
        if not 0 <= start <= have - max(count, 0):
            raise ShapeFailure(f"a slice of {count} from {start} does not fit in {have}")


def _broadcast_to(node: Node, spec: Spec, shape: Spec) -> None:
    if spec.shape is None or shape.const is None:
        return
    pairs = zip(spec.shape[::-1], shape.const[::-1], strict=False)
    if any(have not in (1, None, want) and want is not None for have, want in pairs):
        raise ShapeFailure("the input cannot be broadcast to that shape")


def _ctc(node: Node, logits: Spec, indices: Spec, values: Spec, lengths: Spec) -> None:
    if logits.shape and _differ(logits.shape[1:2], lengths.shape):
        raise ShapeFailure("there is not one sequence length for each record")


def _update(node: Node, variable: Spec, value: Spec) -> None:
    if node.attr("validate_shape", True) and _differ(variable.shape, value.shape):
        raise ShapeFailure("the value does not have the variable's shape")


def _stack(container: Spec, hint_is_open: bool) -> None:
    if hint_is_open and container.items == Items(0, None, written=False):
        raise ShapeFailure("a list with no elements, and no shape for them, cannot be stacked")


_CHECKS: dict[str, Callable[..., None]] = {
    "Assert": _assert,
    "BroadcastTo": _broadcast_to,
    "CTCLoss": _ctc,
    "Gather": _gather,
    "GatherV2": _gather,
    "ResourceGather": _gather,
    "Slice": _slice,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "TensorArrayGatherV3": lambda node, *a: _stack(a[2], known(node.attr("element_shape")) is None),
    "TensorListStack": lambda node, items, hint: _stack(items, -1 in (hint.const or ())),
    **dict.fromkeys(("Assign", "AssignAdd", "AssignSub"), _update),
    **dict.fromkeys(("AssignAddVariableOp", "AssignSubVariableOp"), _update),
    **{f"Segment{kind}": _segments for kind in ("Max", "Mean", "Min", "Prod", "Sum")},
}
