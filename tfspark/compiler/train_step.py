"""Compiles a ``ModelSpec`` into the workers' graph: the training step, and validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler import large_tables, metric_ops
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.loss_reduction import constant_specs
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.passes.elementwise_updates import find_elementwise_updates
from tfspark.compiler.passes.lower import lower
from tfspark.compiler.passes.partition import partition
from tfspark.compiler.passes.repeated_rows import count_copies_once
from tfspark.compiler.passes.run_in_parts import run_in_parts
from tfspark.compiler.passes.split_tables.rewriting import split_tables
from tfspark.compiler.passes.stateless_draws import with_stateless_draws
from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import PartsSpec, ProgramSpec, StepSpec
from tfspark.compiler.whole_step import Methods, WholeStep, scoped
from tfspark.graph.clone import GraphCopy, pruned
from tfspark.graph.onednn import mark_small_feature_maps
from tfspark.graph.op_types import VARIABLES
from tfspark.graph.source_map import STEP_SCOPE
from tfspark.graph.traversal import ancestors, is_written
from tfspark.graph.variables import add_table_initializer
from tfspark.metrics.specs import ValidationSpec
from tfspark.optim.methods import OptimMethod


@dataclass(frozen=True)
class TrainStep:
    step_spec: StepSpec
    alone: Program  # for one worker
    together: Program  # for several
    constants: Mapping[str, np.ndarray]  # to feed in training
    methods: tuple[OptimMethod, ...]  # in the order of their coefficients
    initial_state: Mapping[str, np.ndarray]
    model_state: Set[str]  # the variables that change, without the optimizer's and the metrics'
    may_repeat_one_row: bool
    #: Makes ``together``, given the step at which each variable's optimizer state began.
    split_tables: Callable[[Mapping[str, int]], Program]

    def with_starts(self, starts: Mapping[str, int]) -> TrainStep:
        """Tables whose states differ in age cannot share an update."""
        return replace(self, together=self.split_tables(starts)) if starts else self

    def spec_for(self, workers: int) -> StepSpec:
        """One worker keeps its tables whole."""
        spec, split = self.step_spec, (self.together if workers > 1 else self.alone).split
        names = split.names
        stored = tuple(each for each in spec.stored if each.name not in names)
        weights = tuple(name for name in spec.weights if name not in names)
        return replace(spec, stored=stored, weights=weights, split=split)

    def for_launch(self, workers: int, overlaps: bool) -> tuple[bytes, ProgramSpec]:
        """The workers' graph. With ``overlaps``, exchanges run while the graph computes."""
        program = self.together if workers > 1 else self.alone
        graph_def, spec = lower(program, workers == 1, overlaps)
        known = {node.name for node in graph_def.node}
        graph_def.node.extend(node for node in program.others.node if node.name not in known)
        return graph_def.SerializeToString(), spec


def compile_train_step(
    model: ModelSpec, optim_method: Methods | None, parallel: DataParallel
) -> TrainStep:
    """Build the step. ``optim_method`` is None if the model's own ``updates`` apply gradients."""
    model.check_serializable()
    parts, copy = parallel.parts(model), GraphCopy(model.graph)
    first_added = len(copy.get_operations())
    with copy.as_default():
        step = WholeStep(model, copy, optim_method)
        weight = metric_ops.mean(copy, model.loss, parts.weight).weight if parts else None
        first_other = len(copy.get_operations())
        validation = _validation(model, copy, parallel) if model.validation_roots else None
        tables = tuple(add_table_initializer(copy.lookup(op)) for op in model.tables)
    roots = [*copy.get_operations()[first_other:], *map(copy.lookup, model.fed)]
    used = [*copy.get_operations()[first_added:], *map(copy.lookup, model.training_ops)]
    program = _lift(step, copy, used, roots, weight)
    repeats = parts is None and parallel.may_repeat_one_row(model)
    if repeats:
        program = count_copies_once(program, step.increments())
    if parts is None:
        program = with_stateless_draws(program)
    else:
        divisors = {scoped(name): dtype for name, dtype in parts.divisors.items()}
        summed = (*model.metric_variables, metric_ops.EPOCH_SUMS)
        program = run_in_parts(program, PartsSpec(weight and scoped(weight), divisors, summed))
    together, min_rows, gathers_rows = program, 1 if parts or parallel.takes_one_row else 2, False
    if not parallel.is_single:
        validated = {op.name for op in ancestors(model.validation_roots, model.fed)}
        scalars = partial(_is_scalar, copy)
        together = find_elementwise_updates(program, scalars, validated, model.evaluation.written)
    if not parallel.is_single and parts is None:
        inputs = parallel.batching.input_specs(model, step.feed_of)
        constants = constant_specs(model.train_feeds, step.feed_of)
        together, found = partition(together.copy(), inputs, constants, parallel)
        parallel.report(model, found)
        min_rows = max(min_rows, found.min_rows)
        gathers_rows = any(each.kind == "all-gather" for each in found.collectives)

    def with_split_tables(starts: Mapping[str, int]) -> Program:
        if together.layout is None:  # it is not partitioned
            return together
        fetched = [*validation.fetches, *validation.divisors] if validation else []
        equal = step.equal_coefficients(starts)
        return split_tables(together, fetched, partial(_shape, copy), equal)

    weights = tuple(model.weights or step.trained)
    step_spec = StepSpec(
        dtype=step.dtype.name,
        inputs={n: step.feed_of(t) for n, t in model.inputs.items() if t.op in model.training_ops},
        trained=tuple(tuple(names) for _, names in step.groups),
        coefficients=scoped(step.coefficients.name),
        figures=scoped(step.figures.name),
        log_names=(*model.logs, *model.means),
        reset=step.reset.name,
        weights=weights,
        stored=tuple(step.variables.values()),
        tables=tables,
        validation=validation,
        updated_whole=(*step.update.updated_whole, *_updated_whole(model, step)),
        min_rows=min_rows,
        gathers_rows=gathers_rows,
    )
    return TrainStep(
        step_spec,
        program,
        with_split_tables({}),
        {step.feed_of(tensor): value for tensor, value in model.train_feeds.items()},
        tuple(method for method, _ in step.groups),
        step.update.initial_state,
        {*weights, *(() if model.weights else _statistics(model))},
        repeats,
        with_split_tables,
    )


def _lift(
    step: WholeStep,
    copy: GraphCopy,
    used: Sequence[tf.Operation],
    other_roots: Sequence[tf.Operation],
    weight: str | None,
) -> Program:
    """The step's program, and beside it all that ``other_roots`` and loading need."""
    stored = step.variables.values()
    loading = (copy.as_graph_element(name) for s in stored for name in (s.read, s.assign))
    others = ancestors([*other_roots, *loading, step.reset])
    graph_def, names = pruned(copy, others | ancestors(used)), {op.name for op in others}
    mark_small_feature_maps(graph_def, copy)
    rest = tf.GraphDef(node=(node for node in graph_def.node if node.name in names))
    return replace(step.program(graph_def, filter(None, [weight])), others=rest)


def _validation(model: ModelSpec, copy: GraphCopy, parallel: DataParallel) -> ValidationSpec:
    validation, obstacle = metric_ops.validation(model, copy, parallel.batching)
    if parallel.batching.rows == parallel.batching.size:
        return replace(validation, needs_whole_batches=obstacle is not None)
    if not validation.needs_whole_batches:
        parallel.require_mean("a validation metric", obstacle)
    return validation


def _shape(copy: GraphCopy, name: str) -> tf.TensorShape:
    """The static shape of a tensor of the workers' graph. That of one that a pass added is open."""
    try:
        return copy.get_tensor_by_name(name.removeprefix(STEP_SCOPE)).shape
    except KeyError:
        return tf.TensorShape(None)


def _is_scalar(copy: GraphCopy, name: str) -> bool:
    """Whether a tensor of the program is a single number, and not a variable's handle."""
    tensor = copy.get_tensor_by_name(name.removeprefix(STEP_SCOPE))
    is_variable = tensor.dtype == tf.resource or tensor.op.type in VARIABLES
    return tensor.shape.rank == 0 and not is_variable


def _statistics(model: ModelSpec) -> set[str]:
    """The variables that the step changes apart from its update, such as batch norm's."""
    ops = model.training_ops - model.update_ops
    written = {name for name in model.written if is_written(model.variables[name].op, ops)}
    return written - set(model.metric_variables)


def _updated_whole(model: ModelSpec, step: WholeStep) -> list[str]:
    """The large tables of which the graph's own optimizer moves every row."""
    names = (table.name for table in step.tables if large_tables.is_large(table))
    return [
        n for n in names if large_tables.is_updated_whole(model.variables[n].op, model.update_ops)
    ]
