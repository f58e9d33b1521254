"""The errors and the warning that tfspark raises."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Control characters but tab and newline, those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return ``text`` with a terminal's control characters written as Python escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class TFSparkError(Exception):
    """The base of every error that tfspark raises about a graph, its data or a run."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ShapeError(TFSparkError):
    """The shape checker found a certain mistake in a graph, so training did not start.

    Args:
        findings: The errors that the checker found, each a ``Finding``. They are kept as the
            attribute ``findings``, and their texts make the error's message.

    Example:
        >>> import tensorflow.compat.v1 as tf
        >>> from tfspark import ShapeError, check_shapes
        >>> with tf.Graph().as_default():
        ...     x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
        ...     loss = tf.reduce_mean(tf.square(x @ tf.get_variable("w", [4, 1]) - y))
        >>> error = ShapeError(check_shapes(loss))  # as TFOptimizer(loss, ...) raises it
        >>> [finding.code for finding in error.findings]
        ['cross-record-broadcast']
    """

    def __init__(self, findings: Sequence[Any]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)

    def __str__(self) -> str:
        return printable("\n\n".join(str(finding) for finding in self.findings))


class DataError(TFSparkError):
    """A record is bad, or there are no records."""


class ClusterError(TFSparkError):
    """The cluster cannot run the job: slots, network or executors."""


class DiskError(ClusterError):
    """A disk under Spark's scratch folders is full or read-only."""


class TrainingError(TFSparkError):
    """A training step cannot be built, fails or diverges."""


class TFSparkWarning(UserWarning):
    """Training goes on, but probably not as intended."""


def filter_traceback(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """End a ``TFSparkError``'s traceback at the user's call. Other errors keep every frame."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except TFSparkError as error:
            error.__traceback__ = None
            raise

    return call
