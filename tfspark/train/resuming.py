"""Loads a checkpoint into a trainer, whole or not at all."""

from collections.abc import Sequence
from dataclasses import replace

from tfspark.compiler.metric_ops import EPOCH_SUMS
from tfspark.data.schema import shape_text
from tfspark.errors import TrainingError
from tfspark.graph.variable_specs import VariableSpec
from tfspark.log import logger, warn
from tfspark.train.checkpoint_migration import from_format_1, with_metric_variables
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.id_rules import changed_rules
from tfspark.train.preprocessing_state import Preprocessing, other_preprocessing
from tfspark.train.state import TrainingState, Values
from tfspark.train.trainer import Trainer


def resume(trainer: Trainer, source: CheckpointStore, version: int | None, may_adapt: bool) -> None:
    """``may_adapt`` says that the model will be traced again if its layers' state changes."""
    weights, state, entry = source.load(version)
    preprocessing, changes = Preprocessing(trainer.model, trainer.variable_store), {}
    if state.preprocessing is not None:
        changes = preprocessing.changes(state.preprocessing, may_adapt)
    else:
        weights = from_format_1(weights, trainer.model, trainer.variable_store)
        if preprocessing.exists:
            logger.warning(
                "the checkpoint is older than tfspark 0.2 and has no vocabularies or "
                "statistics; the model's own must be those that it was trained with"
            )
    try:
        weights, state = _match(trainer, weights, state)
    except TrainingError:
        if changes:
            raise other_preprocessing(preprocessing.describe(min(changes))) from None
        raise
    rules = changed_rules(state.id_rules, preprocessing.id_rules(trainer.dataset))
    if name := min(rules.keys() & weights.keys(), default=None):
        raise TrainingError(
            f"{rules[name]} since the checkpoint, so {name!r} no longer fits and nothing was "
            "loaded; build the model as it was, or use warm_start with allow_unmatched=, which "
            "starts that variable afresh"
        )
    preprocessing.restore(changes)
    trainer.variable_store.write(weights)
    trainer.state = state
    if trainer.store is not None:
        trainer.store.resume_from(entry)


def take_over(trainer: Trainer, state: TrainingState) -> None:
    """Go on from another trainer's counters, and from the optimizer state that still matches."""
    kept = _matching(trainer.train_step.step_spec.stored, state.optimizer)
    trainer.state = replace(state, optimizer=kept)


def _match(trainer: Trainer, weights: Values, state: TrainingState) -> tuple[Values, TrainingState]:
    """Return what the graph can use of a checkpoint. A weight that does not match is an error."""
    model, specs = trainer.model, trainer.train_step.step_spec.stored
    weights = with_metric_variables(weights, state.optimizer, model)
    # A variable that only a constraint reads, such as a mask, need not be in the checkpoint.
    required = set(replace(model, constraints={}).variables)
    required -= set(model.metric_variables)  # nor need a metric's state
    names = required | (model.variables.keys() & weights.keys())
    variables = [spec for spec in specs if spec.name in names]
    if mismatches := [line for spec in variables if (line := _mismatch(spec, weights))]:
        raise TrainingError(
            "the checkpoint does not fit the graph, so nothing was loaded; build the graph as it "
            "was when saved, or begin new training from it with warm_start\n  "
            + "\n  ".join(mismatches)
        )
    optimizer_slots = [spec for spec in specs if spec.slot_of is not None]
    optimizer = _matching(optimizer_slots, state.optimizer)
    if len(optimizer) < len(optimizer_slots):
        warn(
            "the checkpoint was made with another optim method, or with other variables trained; "
            "the weights and counters are loaded, and the missing optimizer state starts afresh"
        )
    sums = _matching([spec for spec in specs if spec.name == EPOCH_SUMS], state.optimizer)
    weights = _matching(variables, weights)
    best = {name: value for name, value in state.best.items() if name in weights}
    return weights, replace(state, optimizer={**optimizer, **sums}, best=best)


def _matching(wanted: Sequence[VariableSpec], saved: Values) -> Values:
    """Return the saved values that have the name, the shape and the type of a wanted variable."""
    return {spec.name: saved[spec.name] for spec in wanted if not _mismatch(spec, saved)}


def _mismatch(spec: VariableSpec, saved: Values) -> str | None:
    here = f"{spec.name}: {shape_text(spec.shape)} in the graph"
    if spec.name not in saved:
        return f"{here}, but not in the checkpoint"
    value = saved[spec.name]
    if value.shape != spec.shape:
        return f"{here}, {shape_text(value.shape)} in the checkpoint"
    if value.dtype.name != spec.dtype:
        return f"{spec.name}: {spec.dtype} in the graph, {value.dtype} in the checkpoint"
    return None
