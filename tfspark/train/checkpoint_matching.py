"""Matches a checkpoint's values to the graph's variables, before anything is loaded."""

from collections.abc import Sequence
from dataclasses import replace

from tfspark.compiler.metric_ops import EPOCH_SUMS
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.train_step import TrainStep
from tfspark.data.schema import shape_text
from tfspark.errors import TrainingError
from tfspark.graph.variable_specs import VariableSpec
from tfspark.log import warn
from tfspark.train.checkpoint_migration import with_metric_variables
from tfspark.train.state import TrainingState, Values


def match_checkpoint(
    model: ModelSpec, train_step: TrainStep, weights: Values, state: TrainingState
) -> tuple[Values, TrainingState]:
    """Return what the graph can use of a checkpoint. A weight that does not match is an error."""
    specs = train_step.step_spec.stored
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
    optimizer = match_variables(optimizer_slots, state.optimizer)
    if len(optimizer) < len(optimizer_slots):
        warn(
            "the checkpoint was made with another optim method, or with other variables trained; "
            "the weights and counters are loaded, and the missing optimizer state starts afresh"
        )
    sums = match_variables([spec for spec in specs if spec.name == EPOCH_SUMS], state.optimizer)
    weights = match_variables(variables, weights)
    best = {name: value for name, value in state.best.items() if name in weights}
    return weights, replace(state, optimizer={**optimizer, **sums}, best=best)


def match_variables(wanted: Sequence[VariableSpec], saved: Values) -> Values:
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
