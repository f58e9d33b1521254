"""Marks a call that is known to keep records apart, although its ops do not show it."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

ENTER, EXIT = "enter", "exit"
PADDED_RESULT = re.compile(rf"(^|/)PaddedRows(_\d+)?/{EXIT}(_\d+)?$")
_SCOPE = re.compile(r"(.*?/)??PerRecord(_\d+)?/")


def per_record(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose every result has one row for each row of its arguments.

    The partitioner runs such a call on each worker's own rows. If a result's other sizes may
    depend on the batch, as with padding, it learns only where the result's batch axis is.
    """
    flat = tf.nest.flatten(arguments)
    given = [each for each in flat if each is not None]
    if tf.executing_eagerly() or not all(map(_has_rows, given)):
        return function(*arguments)
    with tf.name_scope("PerRecord") as scope:
        entered = iter(tf.identity_n(given, ENTER))
        flat = [None if each is None else next(entered) for each in flat]
        results = function(*tf.nest.pack_sequence_as(arguments, flat))
    flat_results = tf.nest.flatten(results)
    if not all(_has_rows(each) for each in flat_results if each is not None):
        return results
    is_fixed = all(each is None or each.shape[1:].is_fully_defined() for each in flat_results)
    with tf.name_scope(scope if is_fixed else "PaddedRows"):
        rows = tf.shape(next(e for e in flat if e is not None) if is_fixed else given[0])[0]

        def with_rows(result: tf.Tensor | None) -> tf.Tensor | None:
            if result is None:
                return None
            sizes = enumerate(result.shape.as_list()[1:], 1)
            shape = [tf.shape(result)[axis] if size is None else size for axis, size in sizes]
            return tf.reshape(result, [rows, *shape], EXIT)

        return tf.nest.map_structure(with_rows, results)


def scope_of(name: str) -> tuple[str, str] | None:
    """The outermost such call around the named op, and the op's name within it."""
    match = _SCOPE.match(name)
    return (match[0], name[match.end() :]) if match else None


def _has_rows(value: Any) -> bool:
    is_batch = isinstance(value, tf.Tensor) and bool(value.shape.rank)
    return is_batch and value.shape.as_list()[0] is None
