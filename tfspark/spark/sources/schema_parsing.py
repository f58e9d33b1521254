"""Turns what the user declares about the inputs into a ``Schema``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.arguments import check_int
from tfspark.data.limits import require_shallow
from tfspark.data.schema import STRING, FieldSpec, Schema, unused_name


def flat_schema(names: Any, shapes: Any, types: Any) -> Schema:
    """Parses ``names``, ``shapes`` and ``types``. The defaults are float32 and scalars."""
    for argument, given in (("names", names), ("shapes", shapes), ("types", types)):
        if given is not None and not isinstance(given, list | tuple):
            raise ValueError(f"{argument} must be a list, one entry for each input, not {given!r}")
    if shapes is None:
        shapes = [[]] * len(types if names is None else names)
    is_named = names is not None
    if names is None:
        usual = ["features", "labels"]
        names = usual[: len(shapes)] if len(shapes) <= 2 else _numbered("input", len(shapes))
    if types is None:
        types = [tf.float32] * len(names)
    if not len(names) == len(shapes) == len(types):
        raise ValueError(
            f"got {len(names)} names, {len(shapes)} shapes and {len(types)} types; "
            "give one of each for every input"
        )
    return Schema([_spec(*each, is_named) for each in zip(names, shapes, types, strict=True)])


def nested_schema(features: Any, labels: Any) -> Schema:
    """Parses ``features`` and ``labels``: each ``(dtype, shape)``, or lists and dicts of it."""
    taken: set[str] = set()

    def build(part: Any, name: str, is_named: bool = False) -> Any:
        if isinstance(part, tf.TensorSpec):
            part = (part.dtype, part.shape)
        if isinstance(part, Mapping) and part:
            return {key: build(inner, str(key), True) for key, inner in part.items()}
        if not isinstance(part, list | tuple) or not part:
            raise ValueError(f"declare {name!r} as (dtype, shape), not {part!r}")
        if len(part) == 2 and not isinstance(part[0], list | tuple | Mapping | tf.TensorSpec):
            return _spec(unused_name(name, taken), part[1], part[0], is_named)
        return list(map(build, part, _numbered("list_input", len(part))))

    require_shallow("features or labels", features, labels)
    parts = [features] if labels is None else [features, labels]
    return Schema(tuple(build(part, f"input{index}") for index, part in enumerate(parts)))


def amended(schema: Schema, shapes: Mapping[str, Any], types: Mapping[str, Any]) -> Schema:
    """Returns ``schema`` with the shapes and types that are given by input name."""
    names = schema.names
    for name in (*shapes, *types):
        if name not in names:
            raise ValueError(f"shapes= or types= names {name!r}, but the inputs are {names}")

    def amend(spec: FieldSpec) -> FieldSpec:
        if spec.name in types:
            spec = replace(spec, dtype=dtype_name(spec.name, types[spec.name]), is_narrowed=False)
        return replace(spec, shape=_shape(spec.name, shapes.get(spec.name, spec.shape)))

    return Schema(schema.map(amend))


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{index}" for index in range(count)]


def _spec(name: Any, shape: Any, dtype: Any, is_named: bool) -> FieldSpec:
    if not isinstance(name, str) or not name:
        raise ValueError(f"an input's name must be a string, not {name!r}")
    return FieldSpec(name, _shape(name, shape), dtype_name(name, dtype), is_named=is_named)


def _shape(name: str, shape: Any) -> tuple[int | None, ...]:
    if isinstance(shape, tf.TensorShape) and shape.rank is not None:
        shape = shape.as_list()
    if isinstance(shape, str) or not isinstance(shape, Sequence | np.ndarray):
        raise ValueError(
            f"the shape of {name!r} must be a list, such as [28, 28] or [] for a scalar, "
            f"not {shape!r}"
        )
    what = f"each size in the shape of {name!r} (None where it varies)"
    return tuple(None if size is None else check_int(what, size) for size in shape)


def dtype_name(name: str, dtype: Any) -> str:
    try:
        known = tf.string if dtype in (str, bytes) else tf.as_dtype(dtype)
    except TypeError:
        known = None
    if known is tf.string:
        return STRING
    if known is not None and known.is_numpy_compatible:
        kind = np.dtype(known.as_numpy_dtype)
        if kind.kind in "biufc" and kind.isbuiltin == 1:
            return kind.name
    raise ValueError(
        f"the type of {name!r} must be a TensorFlow integer, float16 to float64, complex, bool "
        f"or string type, not {dtype!r}"
    )
