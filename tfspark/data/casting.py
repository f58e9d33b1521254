"""Checks records' values against the schema, and refuses a cast that would change them."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby
from numbers import Integral, Number
from typing import Any

import numpy as np

from tfspark.data.limits import MOST_RECORD_BYTES, TOO_DEEP, is_too_deep, too_large
from tfspark.data.schema import STRING, BadValue, FieldSpec, shape_text

_REMEDY = "fix the record, or change the declared shape or type"
_EXACT_INTEGERS = {"float16": 2.0**11, "float32": 2.0**24, "float64": 2.0**53}


def to_array(spec: FieldSpec, value: Any) -> np.ndarray:
    """Copies ``value`` into the declared shape. Numbers are cast later, by ``concatenate``."""
    size = len(value) if isinstance(value, str | bytes | bytearray) else getattr(value, "nbytes", 0)
    if size > MOST_RECORD_BYTES:
        found, remedy = too_large(size).split("; ")
        raise BadValue(spec, found, remedy)
    is_numbers = type(value) is np.ndarray and value.dtype.kind in "biuf"
    if is_numbers and value.shape == spec.shape and spec.dtype != STRING:
        return value.copy()
    if hasattr(value, "toArray"):  # Spark ML's vectors and matrices
        value = value.toArray()
    elif isinstance(value, bytearray) and spec.dtype == STRING:
        value = bytes(value)
    elif np.ma.is_masked(value):
        value = None
    elif is_too_deep(value):
        raise BadValue(spec, f"it {TOO_DEEP}", "flatten it")
    try:
        # NumPy's own string types would drop trailing zero bytes.
        array = np.array(value, object if spec.dtype == STRING else None)
    except ValueError:
        raise BadValue(spec, "it holds lists of unequal lengths", "pad them") from None
    if array.dtype.kind == "f" and isinstance(value, list | tuple) and _may_round(spec, array):
        array = np.array(value, object)  # one float in a list would hide its integers
    if array.dtype.kind not in "biufc":
        array = _checked_objects(spec, array)
    return array if array.shape == spec.shape else _reshaped(spec, array)


def concatenate(spec: FieldSpec, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the elements of ``to_array``'s results as one flat array of the declared type."""
    parts, row = [], 0
    for _, group in groupby(arrays, lambda array: array.dtype):
        run = list(group)
        elements = np.concatenate(run, axis=None)
        if spec.dtype != STRING and elements.dtype != spec.storage:
            elements = cast_numbers(spec, elements, [array.size for array in run], row)
        parts.append(elements)
        row += len(run)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def cast_numbers(
    spec: FieldSpec, elements: np.ndarray, sizes: Sequence[int] | np.ndarray, first_row: int = 0
) -> np.ndarray:
    """Casts to the declared type the elements of consecutive records of these ``sizes``."""
    if elements.dtype == spec.storage:
        return elements
    cast, lost = _cast(elements, spec.storage)
    if lost.any():
        first = int(lost.argmax())
        row = first_row + row_of(first, sizes)
        found = f"it holds {elements[first]}, which {spec.dtype} cannot hold"
        raise BadValue(spec, found, "declare a type that can, or convert the value", row)
    return cast


def row_of(element: int, sizes: Sequence[int] | np.ndarray) -> int:
    """Returns which of consecutive records of these ``sizes`` holds an element."""
    return int(np.searchsorted(np.cumsum(sizes), element, side="right"))


def _may_round(spec: FieldSpec, floats: np.ndarray) -> bool:
    """Whether the declared type might not hold integers that are among these floats."""
    if spec.storage.kind != "f":
        return spec.storage.kind in "iu"
    return bool(np.fmax.reduce(abs(floats), None, initial=0) >= _EXACT_INTEGERS[spec.dtype])


def _reshaped(spec: FieldSpec, array: np.ndarray) -> np.ndarray:
    if {array.shape, spec.shape} == {(), (1,)}:
        return array.reshape(spec.shape)  # type: ignore[arg-type]
    if array.shape == (0,) and spec.shape[:1] == (None,):  # [] is zero rows of any width
        return array.reshape([size or 0 for size in spec.shape])
    if array.ndim == len(spec.shape) and all(
        size in (None, found) for size, found in zip(spec.shape, array.shape, strict=True)
    ):
        return array
    raise BadValue(spec, f"it has shape {shape_text(array.shape)}", _REMEDY)


def _checked_objects(spec: FieldSpec, array: np.ndarray) -> np.ndarray:
    """Returns an object array of ``bytes`` for a string input, or else of Python numbers."""
    if array.dtype.kind in "mMV":
        raise BadValue(spec, f"it holds {array.dtype}", "convert it to a number")
    checked = np.empty(array.size, object)
    for index, item in enumerate(array.reshape(-1).tolist()):
        if isinstance(item, np.generic | np.ndarray) and item.ndim == 0:
            item = item.item()
        if item is None:
            raise BadValue(spec, "it holds a null", "fill the nulls, or filter those records out")
        if spec.dtype == STRING and isinstance(item, str | bytes | bytearray):
            checked[index] = (
                item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)
            )
        elif spec.dtype != STRING and isinstance(item, Number):
            checked[index] = item
        else:
            remedy = "parse it, or declare tf.string" if isinstance(item, str) else _REMEDY
            raise BadValue(spec, f"it holds the {type(item).__name__} {item!r:.40}", remedy)
    return checked.reshape(array.shape)


def _cast(elements: np.ndarray, target: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cast elements, and a mask of those changed by more than float rounding."""
    if elements.dtype == object:
        return _cast_objects(elements, target)
    with np.errstate(all="ignore"):
        if elements.dtype.kind == "c" and target.kind != "c":
            cast, lost = _cast(elements.real, target)
            return cast, lost | (elements.imag != 0)
        cast = elements.astype(target)
        if elements.dtype.kind in "fc" and target.kind in "fc":
            return cast, np.isinf(cast) & ~np.isinf(elements)
        back = cast.real.astype(elements.dtype)
        lost = (back != elements) | ((cast.real < 0) != (elements < 0))
        # Some processors saturate a float that is out of range, which can hide the change.
        for floats, integers in ((elements, target), (cast.real, elements.dtype)):
            if floats.dtype.kind == "f" and integers.kind in "iu":
                lost |= floats >= np.float64(np.iinfo(integers).max + 1)
        return cast, lost


def _cast_objects(elements: np.ndarray, target: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    cast, lost = np.zeros(len(elements), target), np.zeros(len(elements), bool)
    for index, item in enumerate(elements):
        try:
            with np.errstate(over="raise"):
                cast[index] = (
                    float(item) if isinstance(item, Decimal) and target.kind in "fc" else item
                )
            is_whole = isinstance(item, Decimal) and item.as_tuple().exponent == 0
            may_round = target.kind in "fc" and not (is_whole or isinstance(item, Integral))
            lost[index] = not may_round and cast[index].item() != item
        except (ArithmeticError, TypeError, ValueError):
            lost[index] = True
    return cast, lost
