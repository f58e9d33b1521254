"""Compiles a ``ModelSpec`` into the workers' graph: gradients, weight updates and validation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler import large_tables, metric_ops
from tfspark.compiler.apply_gradients import UpdateBuilder, assign_methods
from tfspark.compiler.constraints import apply_constraints
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.elementwise_updates import find_elementwise_updates, unbundle_gradients
from tfspark.compiler.model_spec import ApplyOps, FusedStep, ModelSpec
from tfspark.compiler.partitioner.partition import Results
from tfspark.compiler.step_spec import FusedStepSpec, StepSpec
from tfspark.errors import TrainingError
from tfspark.graph.clone import GraphCopy, pruned
from tfspark.graph.onednn import mark_small_feature_maps
from tfspark.graph.random_seeds import PER_WORKER, generator_states
from tfspark.graph.source_map import line_of_failed_op, where
from tfspark.graph.traversal import ancestors, is_written
from tfspark.graph.variables import VariableHandle, add_table_initializer
from tfspark.optim.methods import OptimMethod


@dataclass(frozen=True)
class TrainStep:
    step_spec: StepSpec
    graph_def: bytes
    methods: tuple[OptimMethod, ...]  # in the order of their coefficients
    initial_state: Mapping[str, np.ndarray]
    is_mean: bool  # over records, so that a batch can be padded, and run in parts
    may_repeat_one_row: bool  # which changes neither a mean nor batch norm's statistics


def compile_train_step(
    model: ModelSpec,
    optim_method: OptimMethod | Mapping[str, OptimMethod] | None,
    parallel: DataParallel,
) -> TrainStep:
    """Build the step. ``optim_method`` is None if the model's ``apply_ops`` update the weights."""
    model.check_serializable()
    mean = parallel.averaged(model)
    averaged = None if mean is None or mean.needs_sync else mean
    copy = GraphCopy(model.graph)
    with copy.as_default():
        handles = {
            name: VariableHandle(
                name, copy.lookup(v.op).outputs[0], tuple(v.shape.as_list()), v.dtype.base_dtype
            )
            for name, v in model.variables.items()
        }
        gradients = {} if model.fused else _gradients(model, copy, handles)
        groups = []
        if optim_method is not None:
            groups = assign_methods(optim_method, list(gradients), handles)
        first_added = len(copy.get_operations())
        averaged_state = [] if model.fused else model.written
        state = [handles[name] for name in averaged_state if handles[name].dtype.is_floating]
        is_double = any(
            handle.dtype == tf.float64 for handle in (*state, *(handles[n] for n in gradients))
        )
        dtype = tf.float64 if is_double else tf.float32

        loss = metric_ops.mean(copy, model.loss, averaged.weight if averaged else None)
        validation = None
        if model.validation_roots:
            validation, obstacle = metric_ops.validation(model, copy, parallel.batching)
            if parallel.batching.rows == parallel.batching.size:
                validation = replace(validation, needs_whole_batches=obstacle is not None)
            elif not validation.needs_whole_batches:
                parallel.require_mean("a validation metric", obstacle)
        updates = tf.group(*map(copy.lookup, model.updates), copy.lookup(model.loss))
        if model.fused is not None:
            weights = map(handles.__getitem__, model.fused.weights)
            updates = large_tables.without_copy_on_read(updates, weights)
        with tf.control_dependencies([updates]):
            state_after_updates = _read_flat(state, dtype)
        state_size = sum(math.prod(handle.shape) for handle in state)
        state_feed = tf.placeholder(dtype, [state_size])
        state_assign = _assign_flat(state, state_feed)

        builder = UpdateBuilder(dtype)
        counts = [len(method.coefficients(1.0, 1)) for method, _ in groups]
        total = sum(count * len(names) for (_, names), count in zip(groups, counts, strict=True))
        coefficients = tf.placeholder(tf.float64, [total])
        numbers = iter(tf.unstack(tf.cast(coefficients, dtype)))
        for (method, names), count in zip(groups, counts, strict=True):
            trained = [(handles[name], gradients[name]) for name in names]
            by_variable = [[next(numbers) for _ in range(count)] for _ in names]
            builder.add(method, by_variable, trained, state_assign)
        constraining = apply_constraints(model, copy, handles, list(gradients))
        extra_ops, stepped, rate = [state_assign], set(), None
        reduced: dict[str, tf.Tensor] = {}
        if (apply_ops := model.apply_ops) is not None:
            for name, mark in apply_ops.marks.items():
                reduced |= builder.bind_gradient(handles[name], gradients[name], mark, state_assign)
            extra_ops += map(copy.lookup, apply_ops.roots)
            stepped = {
                name for name, v in model.variables.items() if is_written(v.op, apply_ops.ops)
            }
            rate = None if apply_ops.rate is None else tf.identity(copy.lookup(apply_ops.rate)).name
        if model.global_step is not None and model.global_step.op.name not in stepped:
            counter = handles[model.global_step.op.name]
            stepped.add(counter.name)
            # As in TensorFlow's optimizers, constraints see the count from before the step.
            with tf.control_dependencies(constraining or [state_assign]):
                (constraining or extra_ops).append(counter.assign(counter.read() + 1))

        changing = {*gradients, *model.written, *model.evaluation.written, *stepped}
        seeds = {*model.seeds, *generator_states(model.graph, model.written)}
        stored = [
            replace(handle.stored(name in changing), is_seed=name in seeds)
            for name, handle in handles.items()
        ]
        epoch_metrics = None
        if model.metric_state is not None:
            epoch_metrics, add = metric_ops.epoch_metrics(model.metric_state, copy, dtype)
            stored.append(epoch_metrics.sums)
            extra_ops.append(add)
        tables = [handles[each.variable] for each in builder.gradients if each.fetch_ids]
        apply = large_tables.without_copy_on_read(tf.group(*builder.updates, *extra_ops), tables)
        step_spec = StepSpec(
            dtype=dtype.name,
            inputs=metric_ops.inputs(model, model.training_ops),
            constants=tuple(tensor.name for tensor in model.train_feeds),
            loss=loss,
            divisors=averaged.divisors if averaged else {},
            gradients=tuple(
                replace(each, has_same_ids=bool(averaged and each.variable in averaged.same_ids))
                for each in builder.gradients
            ),
            updates=updates.name,
            state_size=state_size,
            state_now=_read_flat(state, dtype).name,
            state_after_updates=state_after_updates.name,
            state_feed=state_feed.name,
            state_assign=state_assign.name,
            trained=tuple(tuple(names) for _, names in groups),
            coefficients=coefficients.name,
            apply=apply.name,
            stored=(*stored, *builder.state),
            tables=tuple(add_table_initializer(copy.lookup(op)) for op in model.tables),
            validation=validation,
            rate=rate,
            epoch_metrics=epoch_metrics,
            constrain=tf.group(*constraining).name if constraining else None,
            fused=_fused_spec(model.fused, model.loss, copy) if model.fused else None,
            updated_whole=(*builder.updated_whole, *_updated_whole(model, tables)),
        )
    keep = [*copy.get_operations()[first_added:], *(tensor.op for tensor in model.fed)]
    graph_def = pruned(copy, ancestors(map(copy.lookup, keep)))
    mark_small_feature_maps(graph_def, copy)
    if apply_ops is not None:
        _detach(graph_def, apply_ops, reduced)
        unbundle_gradients(graph_def, apply_ops)
    if not parallel.is_single:
        written = {*model.written, *model.evaluation.written, *model.constraints}
        elementwise = find_elementwise_updates(graph_def, copy, step_spec, written)
        step_spec = replace(step_spec, elementwise=elementwise)
    if averaged is None and not parallel.is_single:
        partition = parallel.partition(model, graph_def, _results(step_spec))
        step_spec = replace(step_spec, partition=partition)
    methods = tuple(method for method, _ in groups)
    serialized = graph_def.SerializeToString()
    return TrainStep(
        step_spec,
        serialized,
        methods,
        builder.initial_state,
        averaged is not None,
        mean is not None,
    )


def _fused_spec(step: FusedStep, loss: tf.Tensor, copy: GraphCopy) -> FusedStepSpec:
    rate = math.nan if step.rate is None else copy.lookup(step.rate)
    figures = [copy.lookup(loss), rate, *map(copy.lookup, step.logs.values())]
    return FusedStepSpec(
        figures=tf.stack([tf.reduce_mean(tf.cast(each, tf.float64)) for each in figures]).name,
        logs=tuple(step.logs),
        has_loss=step.has_loss,
        reset=tf.group(*map(copy.lookup, step.reset)).name,
        weights=tuple(step.weights),
    )


def _updated_whole(model: ModelSpec, tables: Sequence[VariableHandle]) -> list[str]:
    """The large tables of which the graph's own optimizer moves every row."""
    update = set() if model.apply_ops is None else model.apply_ops.ops
    names = (table.name for table in tables if large_tables.is_large(table))
    return [n for n in names if large_tables.is_updated_whole(model.variables[n].op, update)]


def _results(step: StepSpec) -> Results:
    """What the first run of a step computes."""
    if step.fused is not None:
        return Results(whole=[step.fused.figures], ops=[step.updates])
    dense = [each.fetch for each in step.gradients if each.fetch_ids is None]
    sums = [step.epoch_metrics.metric_state.fetch] if step.epoch_metrics else []
    return Results(
        whole=[step.state_after_updates],
        summed=[*dense, step.loss.value, *sums],
        rows=[(each.fetch, each.fetch_ids) for each in step.gradients if each.fetch_ids],
        ops=[step.updates],
    )


def _detach(graph_def: tf.GraphDef, apply_ops: ApplyOps, reduced: Mapping[str, tf.Tensor]) -> None:
    """Rewire the graph's optimizer to take the all-reduced gradients, and to need no records."""
    names = {op.name for op in apply_ops.ops}
    for node in graph_def.node:
        if node.name in names and "seed2" in node.attr:  # or the workers' weights would drift apart
            node.attr[PER_WORKER].b = False
        if node.name in reduced:
            node.input[:] = [reduced[node.name].name]
        elif apply_ops.cuts:
            node.input[:] = [
                name
                for name in node.input
                if name[0] != "^" or (node.name, name[1:]) not in apply_ops.cuts
            ]


def _gradients(
    model: ModelSpec, copy: GraphCopy, handles: Mapping[str, VariableHandle]
) -> dict[str, tf.Tensor | tf.IndexedSlices]:
    assert model.loss is not None
    if model.gradients:
        return tf.nest.map_structure(copy.lookup, dict(model.gradients), expand_composites=True)
    sources = [handles[name].source for name in model.trainable]
    try:
        found = tf.gradients(copy.lookup(model.loss), sources) if sources else []
    except LookupError as error:
        reason = str(error).split(". ")[0].replace("\n", " ")
        raise TrainingError(
            f"the loss cannot be differentiated: {reason}; wrap that op in tf.stop_gradient, "
            f"or give it a tf.custom_gradient{line_of_failed_op(model.graph, str(error))}"
        ) from None
    pairs = zip(model.trainable, found, strict=True)
    gradients = {name: gradient for name, gradient in pairs if gradient is not None}
    if not gradients:
        raise TrainingError(
            "no trainable variable gets a gradient from the loss, so there is nothing to train; "
            f"look for trainable=False, stop_gradient or a cast to int{where(model.loss.op)}"
        )
    return gradients


def _read_flat(handles: Sequence[VariableHandle], dtype: tf.DType) -> tf.Tensor:
    parts = [tf.reshape(tf.cast(handle.read(), dtype), [-1]) for handle in handles]
    return tf.concat([tf.zeros([0], dtype), *parts], 0)


def _assign_flat(handles: Sequence[VariableHandle], flat: tf.Tensor) -> tf.Operation:
    parts = tf.split(flat, [math.prod(handle.shape) for handle in handles]) if handles else []
    pairs = zip(handles, parts, strict=True)
    return tf.group(*(handle.assign(tf.reshape(part, handle.shape)) for handle, part in pairs))
