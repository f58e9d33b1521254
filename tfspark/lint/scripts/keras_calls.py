"""Intercepts ``fit``, ``evaluate``, ``train_on_batch`` and ``test_on_batch``.

Keras's own method runs until it asks for the first step, so that it prepares the data as always.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfspark.graph.symbolic.live import read_live
from tfspark.lint.checker import check_unfed
from tfspark.lint.findings import Finding
from tfspark.lint.keras import locations
from tfspark.lint.keras.batches import Sample, record_shapes, sample_of
from tfspark.lint.keras.checking import StepCheck
from tfspark.lint.patching import wrap
from tfspark.lint.rules import ABOUT_BATCH_SIZES
from tfspark.lint.scripts.script_run import CannotCheck, ScriptRun

_METHODS = {"fit": "train", "train_on_batch": "train", "evaluate": "test", "test_on_batch": "test"}
_MOST_ELEMENTS = 2**26  # of arrays, whose first rows are searched for labels out of range


class _Probed(BaseException):
    """Leaves Keras's loop at its first step."""


class KerasCalls:
    """Installs the hooks in one Keras package."""

    def __init__(self, run: ScriptRun, keras: ModuleType) -> None:
        self._run, self._keras = run, keras
        self._logs: dict[Any, list[str]] = {}  # by model
        self._originals = {name: getattr(keras.Model, name) for name in _METHODS}
        locations.note_lines(keras)
        for name in _METHODS:
            wrap(keras.Model, name, functools.partial(self._call, name))
            if keras.__name__ == "tf_keras":
                wrap(_graph_mode_model(), name, functools.partial(self._call, name))

    def _call(self, name: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._run.owns_call():
            return original(model, *args, **kwargs)
        bound = inspect.signature(original).bind(model, *args, **kwargs)
        bound.apply_defaults()
        given = {key: value for key, value in bound.arguments.items() if key != "self"}
        given |= given.pop("kwargs", {})
        if not tf.executing_eagerly():
            self._run.check((model, model.optimizer), lambda: self._check_graph(model))
            self._logs[model] = list(model.metrics_names)
        elif name == "fit":
            self._fit(model, given)
        else:
            self._probe(name, model, given, _array_rows(given["x"]) if name == "evaluate" else None)
        self._run.skip_step()
        self._run.given_data.add(model)
        return self._result(name, model, given)

    def _fit(self, model: Any, given: dict[str, Any]) -> None:
        rows, held = _array_rows(given["x"]), given["validation_data"]
        held_rows = None
        if rows and held is None and given["validation_split"]:
            held = tuple(given[part] for part in ("x", "y", "sample_weight"))
            held_rows = rows - math.floor(rows * (1 - given["validation_split"]))
            rows -= held_rows
        self._probe("fit", model, given | {"validation_data": None}, rows)
        if held is not None:
            x, y, weights = self._keras.utils.unpack_x_y_sample_weight(held)
            size = given["validation_batch_size"] or given["batch_size"]
            arguments = {"x": x, "y": y, "sample_weight": weights, "batch_size": size}
            arguments |= {"steps": given["validation_steps"], "verbose": 0}
            self._probe("evaluate", model, arguments, held_rows or _array_rows(x))

    def _probe(self, name: str, model: Any, given: dict[str, Any], rows: int | None) -> None:
        """Calls Keras's method, with a function that checks in the place of its step."""
        steps = given.get("steps_per_epoch") or given.get("steps")
        sizes = None
        if rows:  # arrays come in one large batch, and the real sizes are calculated
            size = given["batch_size"] or (math.ceil(rows / steps) if steps else 32)
            rows = rows if steps is None or steps < 0 else min(rows, steps * size)
            sizes = sorted({min(size, rows), rows % size or min(size, rows)})
            record = sum(math.prod(filter(None, part.shape[1:])) for part in _parts(given["x"]))
            given = given | {"batch_size": max(1, min(rows, _MOST_ELEMENTS // max(record, 1)))}
        quiet = {"callbacks": None, "verbose": 0, "shuffle": False, "epochs": 1, "initial_epoch": 0}
        given = given | {key: value for key, value in quiet.items() if key in given}

        def check(iterator: Iterator[Any]) -> None:
            batches = itertools.islice(iterator, 1 if rows else steps if steps != -1 else None)
            local = model.distribute_strategy.experimental_local_results
            if sample := sample_of(local(batch)[0] for batch in batches):
                self._check(model, f"{_METHODS[name]}_step", sample, sizes or sample.sizes)
            elif not self._run.checks:
                self._run.end(CannotCheck(f"there is no record to check: {name} got empty data"))
            raise _Probed

        with contextlib.suppress(_Probed), contextlib.ExitStack() as after:
            setattr(model, f"{_METHODS[name]}_function", check)
            after.callback(setattr, model, f"{_METHODS[name]}_function", None)
            self._originals[name](model, **given)

    def _check(self, model: Any, method: str, sample: Sample, sizes: list[int]) -> None:
        def find() -> list[Finding]:
            step = StepCheck(model, method, sample.batch)
            try:
                return step.run(self._run.batch_sizes or sizes, self._run.ignore)
            except Exception:
                if not model.run_eagerly:
                    raise
                untraceable.append(method)
                return []
            finally:
                self._logs[model] = step.logs or self._logs.get(model, [])

        untraceable: list[str] = []
        self._run.check((model, model.optimizer, method, record_shapes(sample.batch), *sizes), find)
        if untraceable:  # the hooks on the tape check the step as it runs
            getattr(model, method)(sample.first_rows(max(sizes)))

    def _check_graph(self, model: Any) -> list[Finding]:
        """Checks a tf-keras model that was compiled with eager mode off, by its loss tensor."""
        if getattr(model, "total_loss", None) is None:
            raise ValueError("this Keras model can be checked only with eager execution on")
        ignore = {*self._run.ignore, *ABOUT_BATCH_SIZES}
        return check_unfed(read_live([model.total_loss]), self._run.batch_sizes, ignore)

    def _result(self, name: str, model: Any, given: dict[str, Any]) -> Any:
        """Returns what the method would, with 0 for every loss and metric."""
        names = sorted(self._logs.get(model) or ["loss"], key=lambda log: log != "loss")
        if name != "fit":
            logs = dict.fromkeys(names, 0.0)
            listed = list(logs.values()) if len(logs) > 1 else 0.0
            return logs if given.get("return_dict") else listed
        if given["validation_data"] is not None or given["validation_split"]:
            names += [f"val_{log}" for log in names]
        history = model.history = self._keras.callbacks.History()
        history.set_model(model)
        history.set_params({"epochs": given["epochs"], "steps": given["steps_per_epoch"]})
        history.epoch = list(range(given["initial_epoch"], given["epochs"]))
        history.history = {log: [0.0] * len(history.epoch) for log in names}
        return history


def _parts(x: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(x) if part is not None]


def _array_rows(x: Any) -> int | None:
    """Returns the number of records in arrays, tensors or frames, and None for other data."""
    parts = _parts(x)
    are_arrays = all(hasattr(part, "shape") and len(part.shape) for part in parts)
    return parts[0].shape[0] if parts and are_arrays else None


def _graph_mode_model() -> type:
    """Private API: with eager mode off, tf-keras gives models this unexported base class."""
    from tf_keras.src.engine import training_v1

    return training_v1.Model
