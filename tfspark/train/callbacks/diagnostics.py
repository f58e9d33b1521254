"""Callbacks that tell the user of a slow run, and of metrics that are not finite."""

import math
from collections.abc import Mapping

import numpy as np

from tfspark.compiler.step_spec import StepSpec
from tfspark.log import logger, warn
from tfspark.train.callbacks.callback_list import Callback
from tfspark.train.history import PHASES, History
from tfspark.training_progress import EvalResult

_MIN_HINT_SECONDS = 10.0
_HINTS = {
    "all_reduce": "the all-reduce; try a larger batch_size, fewer workers, or "
    'gradient_compression="bfloat16"',
    "waiting": "waiting for slower workers; history.timing.workers shows which they are. Look for "
    "a slow host, or for workers that share cores",
    "input": "preparing batches; try smaller input types, a lighter transform, or more memory to "
    "cache the records in",
}


class SpeedHint(Callback):
    """Logs one hint if a run spends most of its time outside the model."""

    def __init__(self, history: History, was_given: bool, step_spec: StepSpec) -> None:
        self._timing, self.was_given = history.timing, was_given
        self._hints = _HINTS | _table_hint(step_spec)

    def on_timings(self, seconds: np.ndarray) -> None:
        if self.was_given or sum(self._timing.values()) < _MIN_HINT_SECONDS:
            return
        workers = self._timing.workers or [self._timing]
        spent = {phase: sum(each[phase] for each in workers) for phase in PHASES}
        # A worker that prepares a batch keeps all the others waiting.
        caused = min(spent["waiting"], (len(workers) - 1) * spent["input"])
        spent["input"], spent["waiting"] = spent["input"] + caused, spent["waiting"] - caused
        for phase, hint in self._hints.items():
            if (share := spent[phase] / sum(spent.values())) > 0.5:
                self.was_given = True
                logger.info(f"{share:.0%} of the training time went into {hint}")


def _table_hint(step_spec: StepSpec) -> dict[str, str]:
    """The hint for the update, if most of the weights are in tables that it moves whole."""
    sizes = {s.name: math.prod(s.shape) for s in step_spec.stored if s.name in step_spec.weights}
    tables = step_spec.updated_whole
    if 2 * sum(sizes[name] for name in tables) <= sum(sizes.values()):
        return {}
    return {
        "update": f"the update, which moves every row of {max(tables, key=sizes.__getitem__)!r}; "
        "tfspark's Adam(lazy=True) and AdamW(lazy=True) move only the rows that a batch uses, "
        "which gives another result. Adagrad and SGD do so too, without momentum or weight decay"
    }


class NonFiniteWarning(Callback):
    """Warns once for each validation metric that is NaN or infinite."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        new = {
            name: value
            for name, value in result.validation
            if not math.isfinite(value) and name not in self._warned
        }
        if new:
            self._warned.update(new)
            found = ", ".join(f"{name!r} is {value}" for name, value in new.items())
            warn(
                f"a validation metric is not finite after step {result.step}: {found}. "
                "EarlyStopping, Plateau and MaxScore take NaN as no improvement, so they may end "
                "the run or cut its rate early; look for NaN or infinity in the validation "
                "records, or for a metric that they leave undefined, such as AUC on one class"
            )
