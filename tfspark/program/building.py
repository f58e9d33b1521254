"""Builds the step graph from a model: gradients, their application, and validation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.optim.methods import OptimMethod
from tfspark.program.ancestry import ancestors
from tfspark.program.blame import blame
from tfspark.program.cells import Cell
from tfspark.program.copying import GraphCopy
from tfspark.program.model import Model, where
from tfspark.program.spec import Mean, Program, Table, Validation
from tfspark.program.stepping import Stepper, assign_methods


@dataclass(frozen=True)
class Built:
    program: Program
    graph_def: bytes
    methods: tuple[OptimMethod, ...]  # in the order of their coefficients
    initial_state: Mapping[str, np.ndarray]


def build(model: Model, optim_method: OptimMethod | Mapping[str, OptimMethod]) -> Built:
    model.check_can_travel()
    copy = GraphCopy(model.graph)
    with copy.as_default():
        cells = {
            name: Cell(name, copy.twin(v.op).outputs[0], tuple(v.shape), v.dtype.base_dtype)
            for name, v in model.variables.items()
        }
        gradients = _gradients(model, copy, cells)
        groups = assign_methods(optim_method, list(gradients))
        first_added = len(copy.get_operations())
        state = [cells[name] for name in model.written if cells[name].dtype.is_floating]
        is_double = any(
            cell.dtype == tf.float64 for cell in (*state, *(cells[n] for n in gradients))
        )
        dtype = tf.float64 if is_double else tf.float32

        loss = _mean(model, copy, model.loss)
        updates = tf.group(*map(copy.twin, model.updates), copy.twin(model.loss))
        with tf.control_dependencies([updates]):
            state_after_updates = _read_flat(state, dtype)
        state_feed = tf.placeholder(dtype, [sum(math.prod(cell.shape) for cell in state)])
        state_assign = _assign_flat(state, state_feed)

        stepper = Stepper(dtype)
        counts = [len(method.coefficients(1.0, 1)) for method, _ in groups]
        coefficients = tf.placeholder(tf.float64, [sum(counts)])
        numbers = iter(tf.unstack(coefficients))
        for (method, names), count in zip(groups, counts, strict=True):
            trained = [(cells[name], gradients[name]) for name in names]
            stepper.add(method, [next(numbers) for _ in range(count)], trained, state_assign)
        changing = {*gradients, *model.written}
        also = [state_assign]
        if model.global_step is not None:
            counter = cells[model.global_step.op.name]
            changing.add(counter.name)
            with tf.control_dependencies([state_assign]):
                also.append(counter.assign(counter.read() + 1))

        program = Program(
            dtype=dtype.name,
            inputs=_inputs(model, model.training_ops),
            constants=tuple(tensor.name for tensor, _, _ in model.constants),
            loss=loss,
            gradients=tuple(stepper.gradients),
            updates=updates.name,
            state_size=state_feed.shape[0],
            state_now=_read_flat(state, dtype).name,
            state_after_updates=state_after_updates.name,
            state_feed=state_feed.name,
            state_assign=state_assign.name,
            coefficients=coefficients.name,
            apply=stepper.finish(*also).name,
            stored=(*(c.stored(name in changing) for name, c in cells.items()), *stepper.state),
            tables=tuple(_table(copy.twin(op)) for op in model.tables),
            validation=_validation(model, copy),
        )
    keep = [*copy.get_operations()[first_added:], *(tensor.op for tensor in model.fed)]
    methods = tuple(method for method, _ in groups)
    return Built(program, _serialise(copy, keep), methods, stepper.initial_state)


def _gradients(
    model: Model, copy: GraphCopy, cells: Mapping[str, Cell]
) -> dict[str, tf.Tensor | tf.IndexedSlices]:
    if model.gradients:
        return tf.nest.map_structure(copy.twin, dict(model.gradients), expand_composites=True)
    sources = [cells[name].source for name in model.trainable]
    try:
        found = tf.gradients(copy.twin(model.loss), sources) if sources else []
    except LookupError as error:
        reason = str(error).split(". ")[0].replace("\n", " ")
        raise TrainingError(
            f"the loss cannot be differentiated: {reason}; wrap that op in tf.stop_gradient, "
            f"or give it a tf.custom_gradient{blame(model.graph, str(error))}"
        ) from None
    pairs = zip(model.trainable, found, strict=True)
    gradients = {name: gradient for name, gradient in pairs if gradient is not None}
    if not gradients:
        raise TrainingError(
            "no trainable variable gets a gradient from the loss, so there is nothing to train; "
            f"look for trainable=False, stop_gradient or a cast to int{where(model.loss.op)}"
        )
    return gradients


def _inputs(model: Model, needed: set[tf.Operation]) -> dict[int, str]:
    return {n: tensor.name for n, tensor in enumerate(model.inputs) if tensor.op in needed}


def _mean(model: Model, copy: GraphCopy, scalar: tf.Tensor) -> Mean:
    value = tf.reduce_mean(tf.cast(copy.twin(scalar), tf.float64)).name
    if scalar is model.loss and model.loss_weight is not None:
        weight = model.loss_weight
    else:
        averaging = model.averaging(scalar)
        if averaging.selection is not None:
            return Mean(value, tf.cast(tf.size(copy.twin(averaging.selection)), tf.float64).name)
        weight = averaging.weight
        if weight is None:
            divisors = {tensor.name: tensor.dtype.name for tensor in averaging.divisors}
            return Mean(value, divisors=divisors or None)
    return Mean(value, tf.reshape(tf.cast(copy.twin(weight), tf.float64), []).name)


def _read_flat(cells: Sequence[Cell], dtype: tf.DType) -> tf.Tensor:
    parts = [tf.reshape(tf.cast(cell.read(), dtype), [-1]) for cell in cells]
    return tf.concat([tf.zeros([0], dtype), *parts], 0)


def _assign_flat(cells: Sequence[Cell], flat: tf.Tensor) -> tf.Operation:
    parts = tf.split(flat, [math.prod(cell.shape) for cell in cells]) if cells else []
    pairs = zip(cells, parts, strict=True)
    return tf.group(*(cell.assign(tf.reshape(part, cell.shape)) for cell, part in pairs))


def _table(table: tf.Operation) -> Table:
    keys = tf.placeholder(table.get_attr("key_dtype"))
    values = tf.placeholder(table.get_attr("value_dtype"))
    fill = tf.raw_ops.LookupTableImportV2(table_handle=table.outputs[0], keys=keys, values=values)
    return Table(table.name, keys.name, values.name, fill.name)


def _validation(model: Model, copy: GraphCopy) -> Validation | None:
    if not model.validation_roots:
        return None
    needed = ancestors(model.validation_roots, model.fed)
    return Validation(
        means={name: _mean(model, copy, tensor) for name, tensor in model.means.items()},
        # A tensor cannot be both fed and fetched, as labels would be.
        outputs=tuple(tf.identity(copy.twin(tensor)).name for tensor in model.outputs),
        labels=tuple(tf.identity(copy.twin(tensor)).name for tensor in model.labels),
        inputs=_inputs(model, needed),
    )


def _serialise(graph: tf.Graph, keep: Iterable[tf.Operation]) -> bytes:
    """Only what ``keep`` needs: initialisers, which may hold large constants, stay behind."""
    names = {op.name for op in ancestors(graph.get_operation_by_name(op.name) for op in keep)}
    whole = graph.as_graph_def()
    pruned = tf.GraphDef(versions=whole.versions, library=whole.library)
    for node in whole.node:
        if node.name in names:
            node.attr.pop("_class", None)  # placement hints, which may name ops left behind
            pruned.node.append(node)
    return pruned.SerializeToString()
