"""Loads a checkpoint into a trainer, whole or not at all."""

from tfspark.errors import TrainingError
from tfspark.log import logger
from tfspark.train.checkpoint_matching import match_checkpoint
from tfspark.train.checkpoint_migration import from_format_1
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.id_rules import changed_rules
from tfspark.train.preprocessing_state import Preprocessing, other_preprocessing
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
        weights, state = match_checkpoint(trainer.model, trainer.train_step, weights, state)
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
