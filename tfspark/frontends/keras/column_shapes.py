"""Shapes columns for a Keras model's input or output: joins several, or reshapes a flat one.

A ``shape`` here leaves out the batch axis, and is None if the model does not declare it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.data.schema import STRING, FieldSpec, shape_text

Shape: TypeAlias = Sequence[int | None]


def join_columns(
    specs: Sequence[FieldSpec],
    columns: Sequence[tf.Tensor],
    shape: Shape | None,
    dtype: tf.DType | None = None,
) -> tf.Tensor:
    """Join columns into one tensor. Each is cast straight to ``dtype``, so ids keep their digits.

    Arrays that each fill the leading axes of ``shape`` are its channels, as the signals of a time
    window are. Numbers and other vectors are concatenated.
    """
    if len({spec.dtype == STRING for spec in specs}) > 1:
        raise _cannot_join(specs, "strings and numbers cannot share a tensor")
    dtype = dtype or _common_type(columns)
    columns = [_cast(spec, column, dtype) for spec, column in zip(specs, columns, strict=True)]
    if shape is not None and len(shape) > 1:
        may_stack = None in shape or not any(spec.varies for spec in specs)
        if may_stack and (stacked := _stacked(specs, columns, shape)) is not None:
            return stacked
    for spec in specs:
        if len(spec.shape) > 1:
            raise _cannot_join(specs, f"{spec.name!r} is {spec}, which is no vector or channel")
        if spec.varies:
            raise _cannot_join(specs, f"{spec.name!r} has no fixed length")
        if spec.shape and sum(size != 1 for size in shape or ()) > 1:
            raise _cannot_join(specs, f"they are no rows or channels of {shape_text(shape or ())}")
    return tf.concat([each if each.shape.rank > 1 else each[:, None] for each in columns], 1)


def unflatten(tensor: tf.Tensor, shape: Shape) -> tf.Tensor:
    """Reshape a number or a flat vector, as a DataFrame holds it, to a ``shape`` that it fills."""
    found = tensor.shape.as_list()[1:]
    if list(shape) == found or None in shape or len(found) > 1 or not isinstance(tensor, tf.Tensor):
        return tensor
    if not found and list(shape) == [1]:  # the fewest ops, since a wide table has hundreds
        return tf.expand_dims(tensor, 1)
    if None in found or _size(found) == _size(shape):
        return tf.reshape(tensor, [tf.shape(tensor)[0], *shape])
    return tensor


def shape_of(tensor: Any) -> list[int | None]:
    return tf.TensorShape(tensor.shape).as_list()[1:]


def fills(found: Shape, shape: Shape) -> bool:
    """Whether a record's value fits ``shape``, as it is or through ``unflatten``."""
    is_flat = len(found) <= 1 and _size(found) is not None and _size(found) == _size(shape)
    return is_flat or tf.TensorShape(shape).is_compatible_with(found)


def _stacked(
    specs: Sequence[FieldSpec], columns: Sequence[tf.Tensor], shape: Shape
) -> tf.Tensor | None:
    """Stack the columns along the last axis of ``shape`` or, failing that, along its first."""
    *leading, channels = shape
    parts = []
    for spec, column in zip(specs, columns, strict=True):
        if fills(spec.shape, leading):
            parts.append(unflatten(column, leading)[..., None])
        elif spec.shape and spec.shape[-1] and fills(spec.shape, [*leading, spec.shape[-1]]):
            parts.append(unflatten(column, [*leading, spec.shape[-1]]))
    are_channels = len(parts) == len(specs) and channels in (
        None,
        sum(part.shape.as_list()[-1] for part in parts),
    )
    are_steps = shape[0] in (None, len(specs)) and all(fills(s.shape, shape[1:]) for s in specs)
    if are_channels and are_steps and not any(spec.varies for spec in specs):
        raise _cannot_join(specs, f"they fit {shape_text(shape)} both as rows and as channels")
    if are_channels:
        return tf.concat(parts, -1)
    return tf.stack([unflatten(each, shape[1:]) for each in columns], 1) if are_steps else None


def with_checked_shape(
    spec: FieldSpec, padded: tf.Tensor, shapes: tf.Tensor, shape: Shape, may_crop: bool
) -> tf.Tensor:
    """``padded``, with the sizes of ``shape``. Only a stated pad value fills a record out to them.

    A model that ``may_crop`` or pad the batch itself gets it as it is, unless it fits only
    because of padding that nobody asked for.
    """
    sizes = fixed_sizes(spec, shape)
    if spec.pad_value is not None:
        return padded if may_crop else padded_to(spec, padded, shapes, sizes)
    misfits = tf.add_n([tf.abs(shapes[:, axis] - size) for axis, size in sizes.items()])
    is_sound = tf.equal(misfits, 0)
    for axis, size in sizes.items() if may_crop else ():
        is_sound |= tf.not_equal(tf.shape(padded)[axis + 1], size)
    return _checked(
        padded,
        is_sound,
        f"a record's {spec.name!r} does not have the model's input shape {shape_text(shape)}; "
        f"filter such records out, or pad short ones with pad_values={{{spec.name!r}: 0}}",
    )


def padded_to(
    spec: FieldSpec, padded: tf.Tensor, shapes: tf.Tensor, sizes: Mapping[int, int]
) -> tf.Tensor:
    """Pad a batch further, to these sizes by axis. It fails on a record that is longer."""
    axes = range(len(spec.shape))
    excess = tf.add_n([tf.maximum(shapes[:, axis] - size, 0) for axis, size in sizes.items()])
    value = tf.constant(spec.padding, padded.dtype)
    longer = tf.pad(padded, [[0, 0], *([0, sizes.get(n, 0)] for n in axes)], constant_values=value)
    cut = longer[(slice(None), *(slice(sizes.get(axis)) for axis in axes))]
    cut.set_shape([None, *(sizes.get(axis, spec.shape[axis]) for axis in axes)])
    return _checked(
        cut,
        tf.equal(excess, 0),
        f"a record's {spec.name!r} is longer than the model's {list(sizes.values())}; cut such "
        "records short, or filter them out",
    )


def without_padding(spec: FieldSpec, padded: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    """A batch of labels, which fails if it has been padded."""
    sizes = tf.shape(padded, out_type=tf.int64)
    axes = (axis for axis, size in enumerate(spec.shape) if size is None)
    return _checked(
        padded,
        tf.equal(tf.add_n([sizes[axis + 1] - shapes[:, axis] for axis in axes]), 0),
        f"the labels {spec.name!r} differ in length, and the model's output has no mask, so their "
        f"padding would count as labels; give the dataset pad_values={{{spec.name!r}: v}}, where v "
        "is a label that the loss ignores, or mask the padding, as with Embedding(mask_zero=True)",
    )


def fixed_sizes(spec: FieldSpec, shape: Shape) -> dict[int, int]:
    """The size that ``shape`` demands of each axis along which the records may vary."""
    is_flat = len(spec.shape) == 1 < len(shape) and None not in shape
    pairs = enumerate(zip(spec.shape, [_size(shape)] if is_flat else shape, strict=False))
    return {axis: size for axis, (found, size) in pairs if found is None and size is not None}


def _cast(spec: FieldSpec, column: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    cast = tf.cast(column, dtype)
    if not (column.dtype.is_integer and dtype.is_floating and column.dtype.size >= dtype.size):
        return cast
    return _checked(
        cast,
        tf.equal(tf.cast(cast, column.dtype), column),
        f"joining the columns as {dtype.name} would round an integer in {spec.name!r}; give ids an "
        "integer input of their own, or cast the column to float to accept the rounding",
    )


def _checked(tensor: tf.Tensor, is_sound: tf.Tensor, message: str) -> tf.Tensor:
    """Unlike ``tf.Assert``, this reduces nothing over the batch, so it needs no collective."""
    check = tf.debugging.check_numerics(tf.where_v2(is_sound, 0.0, math.inf), message)
    with tf.control_dependencies([check]):
        return tf.identity(tensor)


def _common_type(columns: Sequence[tf.Tensor]) -> tf.DType:
    """A dtype that holds integer columns exactly. Integers mixed with floats become floats."""
    types = {column.dtype for column in columns}
    if tf.string in types or tf.float64 in types:
        return tf.string if tf.string in types else tf.float64
    is_exact = all(np.can_cast(each.as_numpy_dtype, np.float32) for each in types)
    return tf.float32 if is_exact or any(each.is_floating for each in types) else tf.int64


def _size(shape: Shape) -> int | None:
    return None if None in shape else math.prod(shape)  # type: ignore[arg-type]


def _names(specs: Sequence[FieldSpec]) -> str:
    return f"{[spec.name for spec in specs]!r:.200}"


def _cannot_join(specs: Sequence[FieldSpec], reason: str) -> ValueError:
    return ValueError(
        f"the model takes one tensor where the dataset has {_names(specs)}, but {reason}; "
        "give the model an input for each, or join them yourself, as in a map"
    )
