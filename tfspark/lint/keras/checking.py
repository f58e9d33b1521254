"""Prepares a batch as ``fit`` does, and checks a model's step at the batch sizes that matter."""

import itertools
import sys
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.lint.findings import Finding, errors_first
from tfspark.lint.keras.batches import as_arrays, is_rows, is_uniform, rows_of
from tfspark.lint.keras.findings import TraceCheck
from tfspark.lint.keras.tracing import trace_step
from tfspark.lint.rules import ABOUT_OTHER_RECORDS, ABOUT_SPARK


def package_of(model: Any) -> ModuleType | None:
    """Returns the Keras package of a model, or None for anything else. It imports neither."""
    packages = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    return next((package for package in packages if isinstance(model, package.Model)), None)


def check_sample(
    model: Any, sample: Any, sizes: Sequence[int] | None, ignore: Collection[str]
) -> list[Finding]:
    """Checks the arguments of ``check_shapes``, and returns the findings for a training step."""
    if not isinstance(sample, tuple) or not 1 <= len(sample) <= 3:
        raise TypeError("a Keras model needs a batch to be checked on: pass sample=(x, y)")
    if getattr(model, "optimizer", None) is None:
        raise ValueError("the model has no loss to check yet; call model.compile(...) first")
    if not tf.executing_eagerly():
        raise ValueError("a Keras model can be checked only in eager mode; pass its loss tensor")
    batch = tuple(np.asarray(part) if _is_list_of_numbers(part) else part for part in sample)
    return StepCheck(model, "train_step", batch if len(batch) > 1 else batch[0]).run(sizes, ignore)


def _is_list_of_numbers(part: Any) -> bool:
    return isinstance(part, list) and all(map(np.isscalar, tf.nest.flatten(part)))


class StepCheck:
    """Checks one method of a model on one batch. Afterwards ``logs`` has the names that it logs."""

    def __init__(self, model: Any, method: str, batch: Any) -> None:
        keras = package_of(model)
        assert keras is not None
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(f"Keras runs on {backend}; set KERAS_BACKEND=tensorflow")
        self._model, self._keras, self._method = model, keras, method
        self._batch = as_arrays(batch)
        leaves = enumerate(tf.nest.flatten(self._batch))
        self._arrays = {at: a for at, a in leaves if is_rows(a)}
        parts = self._batch if isinstance(self._batch, tuple | list) else [self._batch]
        roles = itertools.chain(("x", "y", "sample_weight"), itertools.repeat("data"))
        self._names = [
            r for r, part in zip(roles, parts, strict=False) for _ in tf.nest.flatten(part)
        ]
        self.logs: list[str] = []

    def run(self, sizes: Sequence[int] | None, ignore: Collection[str]) -> list[Finding]:
        """Returns the findings at these batch sizes, or at every size for None."""
        rows = rows_of(self._batch)
        ignore = {*ignore, *ABOUT_SPARK}
        if not is_uniform(self._batch):  # sparse parts, or parts of several lengths, fit only it
            return self._findings([self._trace(rows)], [rows], ignore)
        sizes = sizes or self._declared_size()
        general = self._trace(None)
        if not general.traced.error:
            harmless = ABOUT_OTHER_RECORDS if sizes == [1] else ()
            return self._findings([general], sizes, {*ignore, *harmless})
        # The model may need a static batch size.
        found = self._findings([self._trace(size) for size in sizes or [rows]], sizes, ignore)
        is_refused = any(finding.severity == "error" for finding in found)
        return (general.causes_of_refusal(ignore) if is_refused else []) or found

    def _findings(
        self, checks: list[TraceCheck], sizes: Sequence[int] | None, ignore: Collection[str]
    ) -> list[Finding]:
        found = [finding for check in checks for finding in check.findings(sizes, ignore)]
        return errors_first({f._key: f for f in reversed(found)}.values())

    def _declared_size(self) -> list[int] | None:
        inputs = tf.nest.flatten(getattr(self._model, "inputs", None) or [])
        return sorted({tensor.shape[0] for tensor in inputs if tensor.shape[0]}) or None

    def _trace(self, rows: int | None) -> TraceCheck:
        own = rows_of(self._batch)
        specs = {
            at: tf.TensorSpec(
                (rows if len(array) == own else len(array), *array.shape[1:]),
                _dtype(array),
                self._names[at],
            )
            for at, array in self._arrays.items()
        }
        traced = trace_step(self._model, self._keras, self._method, self._batch, specs)
        self.logs = list(traced.logs) if isinstance(traced.logs, dict) else self.logs
        return TraceCheck(traced, self._model, list(self._arrays.values()))


def _dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype)
