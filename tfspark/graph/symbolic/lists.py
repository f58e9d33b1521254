"""Follows what TensorArrays (TF 1) and tensor lists (TF 2) hold, for RNNs, ``map_fn`` and ``scan``.

A list, or a TensorArray's flow, gets the shape that its elements would have if stacked.
"""

from collections.abc import Callable

import tensorflow.compat.v1 as tf

from tfspark.graph.symbolic.nodes import Node, Shape
from tfspark.graph.symbolic.tf_shapes import dtype_attr
from tfspark.graph.symbolic.values import Items, Spec, as_shape, join_shapes, known

_ANYTHING = Items(None, None)


def holding(dtype: str | None, items: Items) -> Spec:
    stacked = None if items.element is None else (items.length, *items.element)
    return Spec(dtype, stacked, None, items)


def join_items(first: Items, second: Items) -> Items:
    length = first.length if first.length == second.length else None
    if first.written != second.written:
        return (first if first.written else second)._replace(length=length)
    const = first.const if first.const == second.const else None
    inner = first.inner and second.inner and join_items(first.inner, second.inner)
    return Items(length, join_shapes(first.element, second.element), first.written, const, inner)


def _scalar(spec: Spec) -> int | None:
    elements = known(spec.const)
    return elements[0] if elements and elements[0] >= 0 else None


def _leading(spec: Spec) -> int | None:
    return spec.shape[0] if spec.shape else None


def _rows(spec: Spec) -> Shape:
    return spec.shape[1:] if spec.shape else None


def _write(container: Spec, element: Shape, index: Spec | None = None) -> list[Spec]:
    items = container.items or _ANYTHING
    at = None if index is None else _scalar(index)
    if at is not None and items.length is not None and at >= items.length:
        items = items._replace(length=None)  # only a growing list accepts this index
    return [holding(container.dtype, join_items(items, Items(items.length, element)))]


def _push(node: Node, container: Spec, element: Spec) -> list[Spec]:
    """A loop's gradient reads what the loop pushed, which includes shapes."""
    items = container.items or _ANYTHING
    length = None if items.length is None else items.length + 1
    pushed = Items(length, element.shape, True, element.const, element.items)
    return [holding(container.dtype, join_items(items._replace(length=length), pushed))]


def _pop(node: Node, container: Spec, hint: Spec) -> list[Spec]:
    items = container.items or _ANYTHING
    (element,) = _read(node, container)
    rest = holding(container.dtype, items._replace(length=None))
    return [rest, element._replace(const=items.const, items=items.inner)]


def _optional(node: Node, *parts: Spec) -> list[Spec]:
    _, shape, const, inner = parts[0]
    return [
        holding("variant", Items(1, shape, True, const, inner) if len(parts) == 1 else _ANYTHING)
    ]


def _optional_value(node: Node, optional: Spec) -> list[Spec]:
    items, types = optional.items or _ANYTHING, node.attrs["output_types"].list.type
    return [Spec(tf.as_dtype(each).name, items.element, items.const, items.inner) for each in types]


def _element_shape(node: Node, container: Spec) -> list[Spec]:
    shape = (container.items or _ANYTHING).element
    return [Spec(dtype_attr(node, "shape_type"), shape and (len(shape),), shape)]


def _set_item(node: Node, container: Spec, index: Spec, element: Spec) -> list[Spec]:
    if node.attr("resize_if_index_out_of_bounds") and container.items:
        container = holding(container.dtype, container.items._replace(length=None))
    return _write(container, element.shape, index)


def _read(node: Node, container: Spec, *leading: int | None) -> list[Spec]:
    dtype = dtype_attr(node, "element_dtype") or dtype_attr(node, "dtype")
    element = (container.items or _ANYTHING).element
    return [Spec(dtype, None if element is None else (*leading, *element))]


def _length(container: Spec) -> int | None:
    return (container.items or _ANYTHING).length


def _size(container: Spec) -> list[Spec]:
    length = _length(container)
    return [Spec("int32", (), None if length is None else (length,))]


def _new_list(length: int | None, element: Shape, written: bool) -> list[Spec]:
    return [holding("variant", Items(length, element, written))]


def _new_array(node: Node, size: Spec) -> list[Spec]:
    length = None if node.attr("dynamic_size") else _scalar(size)
    return [Spec("resource"), holding("float32", Items(length, node.attr("element_shape"), False))]


LIST_OPS: dict[str, Callable[..., list[Spec]]] = {
    "EmptyTensorList": lambda node, hint, most: _new_list(0, as_shape(hint), False),
    "TensorListReserve": lambda node, hint, size: _new_list(_scalar(size), as_shape(hint), False),
    "TensorListFromTensor": lambda node, rows, hint: _new_list(_leading(rows), _rows(rows), True),
    "TensorListSetItem": _set_item,
    "TensorListPushBack": _push,
    "TensorListPopBack": _pop,
    "TensorListElementShape": _element_shape,
    "TensorListGetItem": lambda node, items, index, hint: _read(node, items),
    "TensorListGather": lambda node, items, at, hint: _read(node, items, _leading(at)),
    "TensorListStack": lambda node, items, hint: _read(node, items, _length(items)),
    "TensorListLength": lambda node, items: _size(items),
    # A branch hands its intermediate tensors to its gradient as optionals: lists of at most one.
    "OptionalNone": lambda node: _new_list(1, None, False),
    "OptionalFromValue": _optional,
    "OptionalGetValue": _optional_value,
    "TensorArrayV3": _new_array,
    "TensorArrayWriteV3": lambda node, handle, at, element, flow: _write(flow, element.shape, at),
    "TensorArrayScatterV3": lambda node, handle, at, rows, flow: _write(flow, _rows(rows)),
    "TensorArrayReadV3": lambda node, handle, at, flow: _read(node, flow),
    "TensorArrayGatherV3": lambda node, handle, at, flow: _read(node, flow, _leading(at)),
    "TensorArraySizeV3": lambda node, handle, flow: _size(flow),
}
