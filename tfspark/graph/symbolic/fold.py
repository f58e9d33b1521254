"""Computes small tensors, such as shapes and conditions, even where some elements are unknown.

Arrays here hold Python objects, with None for an unknown element.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfspark.graph.symbolic.nodes import MOST_ELEMENTS, Node
from tfspark.graph.symbolic.values import Spec, element_count, known


class NotKnown(Exception):
    """An input that the result depends on is not known."""


def fold(node: Node, inputs: Sequence[Spec], outputs: list[Spec]) -> list[Spec]:
    """Returns ``outputs`` with those of their elements that can be computed.

    A result may be as large as the known inputs, since a wide model stacks hundreds of shapes.
    """
    if (compute := _FOLDS.get(node.type)) is None:
        return outputs
    most = max(MOST_ELEMENTS, sum(len(spec.const or ()) for spec in inputs))
    if any((element_count(out.shape) or 0) > most for out in outputs):
        return outputs
    try:
        result = compute(node, *inputs)
        arrays = result if isinstance(result, list) else [result]
        return [_spec(array, out, most) for array, out in zip(arrays, outputs, strict=True)]
    except (NotKnown, ArithmeticError, IndexError, ValueError):
        return outputs


def slice_index(node: Node, begin: Spec, end: Spec, strides: Spec) -> tuple[Any, ...] | None:
    """Returns a StridedSlice's subscript, or None if a part of it is unknown."""
    index = partly_known_index(node, begin, end, strides)
    parts = ((p.start, p.stop, p.step) if isinstance(p, slice) else (p,) for p in index or ())
    return None if any(UNKNOWN in numbers for numbers in parts) else index


def partly_known_index(node: Node, *bounds: Spec) -> tuple[Any, ...] | None:
    """Returns the subscript with ``UNKNOWN`` for each such number, if its length is known."""
    if not (length := element_count(bounds[2].shape)):
        return None if length is None else ()
    columns = ([UNKNOWN if n is None else n for n in s.const or (None,) * length] for s in bounds)
    index: list[Any] = []
    for i, (start, stop, stride) in enumerate(zip(*columns, strict=True)):
        masked = {name for name in _MASKS if node.attr(f"{name}_mask", 0) >> i & 1}
        if "ellipsis" in masked:
            index.append(...)
        elif "new_axis" in masked:
            index.append(None)
        elif "shrink_axis" in masked:
            index.append(start)
        else:
            start, stop = None if "begin" in masked else start, None if "end" in masked else stop
            index.append(slice(start, stop, stride))
    return tuple(index)


UNKNOWN = object()
_MASKS = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")


def _spec(result: Any, output: Spec, most: int) -> Spec:
    array = np.asarray(result, object)
    if array.size > most or output.dtype is None:
        return output
    const = tuple(_as_dtype(element, output.dtype) for element in array.flat)
    if const and all(element is None for element in const):
        return Spec(output.dtype, array.shape)
    return Spec(output.dtype, array.shape, const)


def _as_dtype(element: Any, dtype: str) -> Any:
    if element is None or not math.isfinite(element):
        return None
    if dtype == "bool":
        return bool(element)
    if dtype in ("float32", "float64"):
        return float(np.dtype(dtype).type(element)) if abs(element) < 1e38 else None
    if dtype.startswith(("int", "uint")):
        limits = np.iinfo(dtype)
        return int(element) if limits.min <= element <= limits.max else None
    return None


def _array(spec: Spec) -> Any:
    shape = known(spec.shape)
    if shape is None or (spec.const is None and math.prod(shape) > MOST_ELEMENTS):
        raise NotKnown
    if spec.const is None:
        return np.full(shape, None, object)
    return np.array(spec.const, object).reshape(shape)


def ints(spec: Spec) -> Any:
    if (elements := known(spec.const)) is None:
        raise NotKnown
    return elements


def _shape(spec: Spec) -> np.ndarray:
    if spec.shape is None or spec.items is not None:
        raise NotKnown
    return np.array(spec.shape, object)


def _strict(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *elements: None if None in elements else function(*elements)


def _and(a: Any, b: Any) -> bool | None:
    return False if a is False or b is False else a and b


def _or(a: Any, b: Any) -> bool | None:
    return True if a or b else None if None in (a, b) else False


def _pick(condition: Any, a: Any, b: Any) -> Any:
    return (a if a == b else None) if condition is None else a if condition else b


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *specs: np.frompyfunc(function, len(specs), 1)(*map(_array, specs))


def _reduction(function: Callable[[Any, Any], Any], identity: Any = None) -> Callable[..., Any]:
    """Without an identity, NumPy refuses an empty axis, which leaves the result unknown."""
    reduce = np.frompyfunc(function, 2, 1, identity=identity).reduce
    return lambda node, spec, axes: reduce(
        _array(spec), tuple(ints(axes)), keepdims=bool(node.attr("keep_dims"))
    )


def _strided_slice(node: Node, spec: Spec, *bounds: Spec) -> Any:
    if (index := slice_index(node, *bounds)) is None:
        raise NotKnown
    return _array(spec)[index]


def _slice(node: Node, spec: Spec, begin: Spec, size: Spec) -> Any:
    spans = zip(ints(begin), ints(size), strict=True)
    return _array(spec)[tuple(slice(at, None if n < 0 else at + n) for at, n in spans)]


def _gather(node: Node, spec: Spec, indices: Spec, axis: Spec | None = None) -> Any:
    if node.attr("batch_dims"):
        raise NotKnown
    where = np.array(ints(indices), int).reshape(_array(indices).shape)
    return np.take(_array(spec), where, ints(axis)[0] if axis else 0)


def _select(node: Node, condition: Spec, *options: Spec) -> Any:
    if node.type == "Select" and condition.shape not in ((), options[0].shape):
        raise NotKnown  # the condition is a vector that chooses rows
    return _each(_pick)(node, condition, *options)


def _list_diff(node: Node, spec: Spec, other: Spec) -> Any:
    kept = [(element, at) for at, element in enumerate(ints(spec)) if element not in ints(other)]
    return [np.array([pair[side] for pair in kept], object) for side in (0, 1)]


def _stitch(node: Node, *specs: Spec) -> Any:
    merged: dict[int, Any] = {}
    for indices, data in zip(specs[: len(specs) // 2], specs[len(specs) // 2 :], strict=True):
        merged.update(zip(ints(indices), _array(data).flat, strict=True))
    return np.array([merged.get(at) for at in range(max(merged) + 1)], object)


def _broadcast_axes(node: Node, *specs: Spec) -> Any:
    """Returns, for each of two shapes, the axes over which its gradient is summed.

    An unknown size is taken not to be 1. The sum is reshaped to the same shape either way.
    """
    shapes = [list(_array(spec)) for spec in specs]
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + shape for shape in shapes]
    if any(spec.const is None for spec in specs):
        raise NotKnown
    is_broadcast = shapes[0] != shapes[1]
    return [
        np.array([a for a in range(rank) if is_broadcast and own[a] == 1], object) for own in padded
    ]


def _split_sizes(node: Node, spec: Spec, sizes: Spec, axis: Spec) -> Any:
    array, lengths, (along,) = _array(spec), ints(sizes), ints(axis)
    rest = array.shape[along] - sum(lengths) - 1
    return np.split(array, np.cumsum([rest if n < 0 else n for n in lengths])[:-1], along)


def _where(node: Node, mask: Spec) -> Any:
    return np.argwhere(np.reshape(ints(mask), _array(mask).shape)).astype(object)


def _concat_offsets(node: Node, axis: Spec, *specs: Spec) -> Any:
    shapes, (along,) = np.array(list(map(ints, specs)), object), ints(axis)
    offsets = np.zeros_like(shapes)
    offsets[1:, along] = np.cumsum(shapes[:-1, along])
    return list(offsets)


def _range(node: Node, *specs: Spec) -> Any:
    start, stop, stride = (ints(spec)[0] for spec in specs)
    if abs((stop - start) / stride) > MOST_ELEMENTS or not isinstance(start, int):
        raise NotKnown
    return np.array(range(start, stop, stride), object)


def _filled(shape: Sequence[int], element: Any) -> Any:
    if math.prod(shape) > MOST_ELEMENTS:
        raise NotKnown
    return np.full(shape, element, object)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "AddV2": operator.add,
    "Cast": lambda a: a,
    "Ceil": math.ceil,
    "Equal": operator.eq,
    "Floor": math.floor,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "LogicalNot": operator.not_,
    "Maximum": max,
    "Minimum": min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "NotEqual": operator.ne,
    "RealDiv": operator.truediv,
    "Round": round,
    "Sqrt": math.sqrt,
    "Square": lambda a: a * a,
    "Sub": operator.sub,
}

_FOLDS: dict[str, Any] = {
    "All": _reduction(_and, True),
    "Any": _reduction(_or, False),
    "BroadcastArgs": lambda node, a, b: np.array(np.broadcast_shapes(ints(a), ints(b)), object),
    "BroadcastGradientArgs": _broadcast_axes,
    "BroadcastTo": lambda node, a, shape: np.broadcast_to(_array(a), ints(shape)),
    "ConcatOffset": _concat_offsets,
    "ConcatV2": lambda node, *a: np.concatenate(list(map(_array, a[:-1])), ints(a[-1])[0]),
    "DynamicStitch": _stitch,
    "ExpandDims": lambda node, a, axis: np.expand_dims(_array(a), ints(axis)[0]),
    "Fill": lambda node, shape, a: _filled(ints(shape), _array(a).item()),
    "Gather": _gather,
    "GatherV2": _gather,
    "InvertPermutation": lambda node, a: np.argsort(ints(a)).astype(object),
    "ListDiff": _list_diff,
    "LogicalAnd": _each(_and),
    "LogicalOr": _each(_or),
    "Max": _reduction(_strict(max)),
    "Min": _reduction(_strict(min)),
    "OnesLike": lambda node, a: _filled(_array(a).shape, 1),
    "Pack": lambda node, *a: np.stack(list(map(_array, a)), node.attr("axis", 0)),
    "PadV2": lambda node, a, by, value: np.pad(
        _array(a), np.reshape(ints(by), (-1, 2)), constant_values=_array(value).item()
    ),
    "Prod": _reduction(_strict(operator.mul), 1),
    "Range": _range,
    "Rank": lambda node, a: len(_shape(a)),
    "Reshape": lambda node, a, shape: _array(a).reshape(ints(shape)),
    "ReverseV2": lambda node, a, axes: np.flip(_array(a), ints(axes)),
    "Select": _select,
    "SelectV2": _select,
    "Shape": lambda node, a: _shape(a),
    "ShapeN": lambda node, *a: list(map(_shape, a)),
    "Size": lambda node, a: element_count(tuple(_shape(a))),
    "Slice": _slice,
    "Split": lambda node, axis, a: np.split(_array(a), node.attr("num_split"), ints(axis)[0]),
    "SplitV": _split_sizes,
    "Squeeze": lambda node, a: _array(a).squeeze(tuple(node.attr("squeeze_dims", ())) or None),
    "StridedSlice": _strided_slice,
    "Sum": _reduction(_strict(operator.add), 0),
    "Tile": lambda node, a, times: np.tile(_array(a), ints(times)),
    "Transpose": lambda node, a, order: _array(a).transpose(ints(order)),
    "Unpack": lambda node, a: list(np.moveaxis(_array(a), node.attr("axis", 0), 0)),
    "Where": _where,
    "ZerosLike": lambda node, a: _filled(_array(a).shape, 0),
}
_FOLDS.update({op_type: _each(_strict(function)) for op_type, function in _ELEMENTWISE.items()})
