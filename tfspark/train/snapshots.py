"""Keeps the workers' snapshots on the driver, saves them, and runs callbacks during a pause."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tfspark.compiler.step_spec import StepSpec
from tfspark.distributed.messages import BEFORE_VALIDATION, Resume, Snapshot
from tfspark.log import logger
from tfspark.train.callbacks.callback_list import CallbackList
from tfspark.train.held_weights import HeldWeights
from tfspark.train.interrupts import Interrupts
from tfspark.train.map_variables import MapVariables
from tfspark.train.state import Values
from tfspark.train.table_rows import TableRows

if TYPE_CHECKING:
    from tfspark.train.trainer import Trainer


class Snapshots:
    """For one ``optimize()``. It keeps the trainer's ``state`` at the latest snapshot."""

    def __init__(self, trainer: Trainer, callbacks: CallbackList, interrupts: Interrupts) -> None:
        self._trainer, self._callbacks, self._interrupts = trainer, callbacks, interrupts
        model, store = trainer.model, trainer.variable_store
        self._weights = HeldWeights(store, model.variables, trainer.train_step.together.split.names)
        self._rows = TableRows((), self.value_of)
        self._map_variables = MapVariables(trainer.dataset, model, store)
        self._before_validation: dict[float, Resume] = {}  # the last such reply, by its step
        self._saved_step = trainer.state.position.steps

    def begin_launch(self, step_spec: StepSpec, may_use_disk: bool) -> TableRows:
        self._rows.close()
        self._split = split = step_spec.split
        self._rows = TableRows([each.whole for each in split.shards], self.value_of, may_use_disk)
        return self._rows

    def value_of(self, name: str) -> np.ndarray | None:
        """None stands for optimizer state that no step has changed yet."""
        trainer = self._trainer
        held = trainer.state.optimizer, trainer.train_step.initial_state, self._weights.values
        return next((values[name] for values in held if name in values), None)

    def save(self, weights: Values | None = None) -> None:
        """Write a checkpoint, unless this step has one. By default it has the latest weights."""
        store, state = self._trainer.store, self._trainer.state
        if store is not None and state.position.steps != self._saved_step:
            self._saved_step = state.position.steps
            store.save(self._weights.values if weights is None else weights, state)

    def restore_best(self) -> None:
        """The global step and the state of the graph's own optimizer are not restored."""
        state, weights = self._trainer.state, self._trainer.train_step.model_state
        best = {name: value for name, value in state.best.items() if name in weights}
        self._weights.unwritten = {**self._weights.unwritten, **best}
        logger.info("restored the best weights, those of step %d", state.best_step)

    def close(self) -> None:
        """Give the model its values and let go of them, since the trainer keeps this object."""
        weights = self._weights
        self._rows.close()
        weights.write(weights.unwritten)
        values, weights.values, weights.unwritten = weights.values, {}, {}
        self._before_validation = {}
        # A signal to the whole job may also have ended Spark, with an error.
        if self._interrupts.received and not self._interrupts.is_forced:
            self.save(values)

    def answer(self, message: Snapshot) -> Resume | None:
        """Return the reply to a pause."""
        if message.pause == BEFORE_VALIDATION:
            return self._to_workers(self._pause_before_validation(message), is_kept=False)
        self._keep(message)
        if message.pause is None:
            if message.save:
                self.save()
            return None
        weights = self._weights
        trained, weights.unwritten = weights.unwritten, {}  # callbacks may change the model
        reply = self._pause(trained, message)
        weights.values |= reply.changed
        reply = self._to_workers(reply, is_kept=True)
        weights.borrow_tables()
        return reply

    def _keep(self, message: Snapshot) -> None:
        """Make the snapshot the state that a relaunch starts from."""
        trainer, weights = self._trainer, self._weights
        tables = self._rows.next_snapshot(in_place=True)
        values = {**message.values, **tables}
        trained = {name: value for name, value in values.items() if name in weights.values}
        state = replace(
            trainer.state,
            position=trainer.state.position.advanced(message.counters, message.eval_results),
            optimizer={name: value for name, value in values.items() if name not in trained},
        )
        trainer.state, weights.unwritten, weights.values = state, trained, weights.values | trained
        self._rows.apply()
        if message.is_best:
            # Later snapshots change the tables in place, and their slots are never restored.
            slots = tables.keys() - trainer.train_step.model_state
            best = {n: v.copy() if n in tables else v for n, v in trained.items() if n not in slots}
            trainer.state = replace(state, best=best, best_step=state.position.steps)

    def _pause_before_validation(self, message: Snapshot) -> Resume:
        """A relaunch starts from an earlier step, and is then given the same reply."""
        weights, tables = self._weights, self._rows.next_snapshot(in_place=False)
        self._rows.apply()
        if (step := message.counters["steps"]) not in self._before_validation:
            values = {**message.values, **tables}
            trained = {name: value for name, value in values.items() if name in weights.values}
            weights.unwritten = {name: weights.values[name] for name in trained}
            self._before_validation = {step: self._pause(trained, message)}
        return self._before_validation[step]

    def _pause(self, trained: Values, message: Snapshot) -> Resume:
        """Give the model the workers' values, run the callbacks, and find what they changed."""
        weights, is_validating = self._weights, message.pause == BEFORE_VALIDATION
        weights.write(trained)
        before = {**weights.values, **trained}
        try:
            self._callbacks.call("on_pause", is_validating)
        finally:
            # A resumed run repeats the hooks that begin a step, but not those that end one.
            if message.save and not self._interrupts.is_forced:
                self.save({**before, **weights.changes(before)})
        stop = self._callbacks.stop_training or self._interrupts.received
        if not (is_validating or message.is_last or stop):
            self._callbacks.call("on_resume")
        self._map_variables.require_unchanged()
        return Resume(weights.changes(before), stop, stop and not self._interrupts.received)

    def _to_workers(self, reply: Resume, is_kept: bool) -> Resume:
        """Take the split tables out of a reply, since each worker asks for its own rows."""
        changed = dict(reply.changed)
        tables = {name: changed.pop(name) for name in self._split.names & changed.keys()}
        self._rows.replaced = {} if is_kept else tables
        return replace(reply, changed=changed, changed_tables=tuple(tables))
