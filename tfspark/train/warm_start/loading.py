"""Matches what was saved to today's variables, and loads it only if nothing is left unexplained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfspark.compiler.metric_ops import EPOCH_SUMS
from tfspark.errors import TrainingError
from tfspark.graph.id_flow import follow_ids
from tfspark.graph.variable_specs import VariableSpec
from tfspark.storage import PathLike
from tfspark.train.preprocessing_state import Preprocessing
from tfspark.train.slot_names import AVERAGE, SLOT, slot_names
from tfspark.train.state import TrainingState
from tfspark.train.trainer import Trainer
from tfspark.train.warm_start.places import Change, Places, Unmatched, find_places, moved
from tfspark.train.warm_start.sources import Saved, read_saved
from tfspark.training_progress import TrainingProgress

_MOST_SHOWN = 10
_ONLY_IN_CHECKPOINTS = (
    "a .keras file has no state of tfspark's optim methods; train with model_dir=, and start from "
    "that folder"
)


@dataclass(frozen=True)
class WarmStart:
    """What ``warm_start`` did, by the names of the weights and of the optimizer's slots."""

    loaded: tuple[str, ...]  # taken as they were saved
    moved: Mapping[str, int]  # taken by token or into a larger table; the rows that are new
    fresh: Mapping[str, str]  # left as they were; why
    unused: tuple[str, ...]  # saved weights that the model no longer has


def warm_start(
    trainer: Trainer, path: PathLike, allowed: bool | Sequence[str], may_adapt: bool
) -> WarmStart:
    """``allowed`` is ``allow_unmatched``, and ``may_adapt`` is as for ``resume``."""
    store = trainer.variable_store
    preprocessing = Preprocessing(trainer.model, store)
    saved = read_saved(path, trainer, preprocessing)
    unadapted = preprocessing.unadapted(saved.preprocessing or {}) if may_adapt else {}
    changes = preprocessing.changed_vocabularies(saved.preprocessing, unadapted)
    changes |= preprocessing.changed_bins(saved.preprocessing, unadapted, allowed)
    matching = _Matching(trainer, saved, changes)
    report = matching.report()
    _require_allowed(report, allowed)
    preprocessing.restore(unadapted)
    values = matching.values
    store.write({name: value for name, value in values.items() if name in trainer.model.variables})
    slots = {name: value for name, value in values.items() if name not in trainer.model.variables}
    # A slot's own count of updates goes on, although the run's begins at 0.
    position = TrainingProgress(optimizer_starts={n: -count for n, count in saved.updates.items()})
    trainer.state = TrainingState(trainer.dataset.config.seed, position, slots)
    if trainer.store is not None:
        trainer.store.resume_from(None)
    return report


class _Matching:
    def __init__(self, trainer: Trainer, saved: Saved, changes: Mapping[str, Change]) -> None:
        self._model, self._store = model, store = trainer.model, trainer.variable_store
        self._saved, self._changes = saved.values, changes
        self._is_keras_file, self._other_ids = saved.is_keras_file, saved.other_ids
        self._flow, self._names = follow_ids(model.training_ops, changes), slot_names(store)
        self._trained = set(trainer.train_step.step_spec.weights)
        self._required = replace(model, constraints={}).variables.keys()
        self._places: dict[str, Places] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        #: The new value of each variable that is matched, by the name of its op.
        self.values: dict[str, np.ndarray] = {}
        self._loaded, self._moved, self._fresh = list[str](), dict[str, int](), dict[str, str]()
        specs = [spec for spec in trainer.train_step.step_spec.stored if self._is_wanted(spec)]
        for spec in sorted(specs, key=lambda spec: self._weight_of(spec.name) is not None):
            name = self._names.get(spec.name, spec.name)
            try:
                self._match(spec, name)
            except Unmatched as reason:
                self._fresh[name] = str(reason)

    def report(self) -> WarmStart:
        known = self._model.variables
        unused = [
            name
            for name in self._saved
            if name not in known and not _is_bookkeeping(name) and self._weight_of(name) is None
        ]
        return WarmStart(tuple(self._loaded), self._moved, self._fresh, tuple(sorted(unused)))

    def _is_wanted(self, spec: VariableSpec) -> bool:
        """Metrics start anew, and the learning rate is a setting of today's optimizer."""
        name = self._names.get(spec.name, spec.name)
        if _is_bookkeeping(name) or (name.startswith(SLOT) and name.endswith("/learning_rate")):
            return False
        is_required = spec.slot_of is not None or (spec.name in self._required and not spec.is_seed)
        return is_required or (spec.name in self._model.variables and name in self._saved)

    def _weight_of(self, name: str) -> str | None:
        """For optimizer state, the weight that it belongs to, or '' if it has none."""
        name = self._names.get(name, name)
        if SLOT in name:
            return name.partition(SLOT)[0]
        if name.startswith("optimizer/"):  # Keras's, in a checkpoint of format 1
            return ""
        parent = name.rpartition("/")[0]  # a TF 1 optimizer names its slots below the weight
        return parent if parent in self._trained and name not in self._trained else None

    def _match(self, spec: VariableSpec, name: str) -> None:
        weight = self._weight_of(spec.name)
        if weight in self._fresh:
            return  # its state starts afresh with it
        if name not in self._saved:
            is_lost = self._is_keras_file and spec.slot_of is not None
            raise Unmatched(_ONLY_IN_CHECKPOINTS if is_lost else "it was not saved")
        value = self._saved[name]
        if value.dtype.name != spec.dtype:
            raise Unmatched(f"it is {spec.dtype}, and was {value.dtype}")
        if weight and self._places.get(weight):
            places = self._places[weight]
            if (spec.shape, value.shape) != (self._shapes[weight], self._saved[weight].shape):
                raise Unmatched("it has no element for each of its weight's, whose rows have moved")
        elif weight == "" and spec.shape and self._moved:
            raise Unmatched("rows have moved, and it is not known which weight this state is for")
        else:
            places = find_places(spec.name, spec.shape, value.shape, self._flow, self._changes)
            if spec.name in self._other_ids:
                raise Unmatched(f"{self._other_ids[spec.name]}; undo that to keep its values")
            self._places[name], self._shapes[name] = places, spec.shape
        if places:
            value = moved(value, self._initial(spec, name, weight), places)
            self._moved[name] = sum(int((each < 0).sum()) for each in places.values())
        else:
            self._loaded.append(name)
        self.values[spec.name] = value

    def _initial(self, spec: VariableSpec, name: str, weight: str | None) -> np.ndarray:
        if spec.initial is not None:
            return np.broadcast_to(np.array(spec.initial, spec.dtype), spec.shape)
        if weight and name.endswith(AVERAGE):
            return self.values[weight]
        return self._store.read([spec.name])[spec.name]


def _is_bookkeeping(name: str) -> bool:
    return name == EPOCH_SUMS or name.startswith("metrics/") or "seed_generator_state" in name


def _require_allowed(report: WarmStart, allowed: bool | Sequence[str]) -> None:
    reasons = {**report.fresh, **dict.fromkeys(report.unused, "the model no longer has it")}
    prefixes = ("",) * allowed if isinstance(allowed, bool) else tuple(allowed)
    lines = [f"{name}: {why}" for name, why in reasons.items() if not name.startswith(prefixes)]
    if lines:
        more = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
        raise TrainingError(
            "these variables cannot be matched, so nothing was loaded; to go on without them, list "
            "the beginnings of their names in allow_unmatched=, or set it to True\n  "
            + "\n  ".join(lines[:_MOST_SHOWN] + more)
        )
