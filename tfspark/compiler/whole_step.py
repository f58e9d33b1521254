"""Completes a model's graph to the whole step of one process, and lifts that out as a program."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import tensorflow.compat.v1 as tf

from tfspark.compiler import large_tables, metric_ops
from tfspark.compiler.apply_gradients import UpdateBuilder, assign_methods
from tfspark.compiler.constraints import apply_constraints
from tfspark.compiler.model_spec import Gradients, ModelSpec, OptimizerCall, parts_of
from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import GradientExchange, GradientSpec
from tfspark.errors import TrainingError
from tfspark.graph.clone import GraphCopy
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import NodeIndex, reachable, tensor_name
from tfspark.graph.op_types import PLACEHOLDERS, is_write
from tfspark.graph.random_seeds import generator_states
from tfspark.graph.source_map import STEP_SCOPE, line_of_failed_op, where
from tfspark.graph.traversal import ancestors, increment_of, is_written
from tfspark.graph.variables import VariableHandle
from tfspark.optim.methods import OptimMethod

Methods = OptimMethod | Mapping[str, OptimMethod]


class WholeStep:
    """Adds to ``copy``, which must be the default graph, what ``model`` lacks of a step.

    ``optim_method`` is None if the model's own ``updates`` apply the gradients.
    """

    def __init__(self, model: ModelSpec, copy: GraphCopy, optim_method: Methods | None) -> None:
        self._model, self._copy = model, copy
        self._handles = handles = {
            name: VariableHandle(
                name, copy.lookup(v.op).outputs[0], tuple(v.shape.as_list()), v.dtype.base_dtype
            )
            for name, v in model.variables.items()
        }
        gradients = {} if optim_method is None else _gradients(model, copy, handles)
        marked = (name for call in model.optimizer_calls for name in call.marks)
        self.trained = list(dict.fromkeys([*gradients, *marked]))
        is_double = any(handles[name].dtype == tf.float64 for name in self.trained)
        self.dtype = tf.float64 if is_double else tf.float32
        self.groups = assign_methods(optim_method, list(gradients), handles) if optim_method else []
        self._effects = list(map(copy.lookup, model.updates))
        self._builders = [self._bind(call) for call in model.optimizer_calls]
        self._builders = self._builders or [UpdateBuilder(self.dtype)]
        self.update = self._builders[0]
        self.coefficients = self._apply_methods(gradients)
        changing = {*self.trained, *model.written, *model.evaluation.written, *self._count_step()}
        seeds = {*model.seeds, *generator_states(model.graph, model.written)}
        #: By their ops.
        self.variables = {
            name: replace(handle.stored(name in changing), is_seed=name in seeds)
            for name, handle in handles.items()
        } | self.update.slots
        self._counting = [copy.lookup(op) for op in model.metric_ops if is_write(op.type)]
        logs, self.reset = self._logs()
        self.figures = _vector([math.nan if model.rate is None else copy.lookup(model.rate), *logs])
        self._exchanges = self._exchanges_of(model.optimizer_calls or [OptimizerCall({})])
        sparse = (each.variable for exchange in self._exchanges for each in exchange.sparse)
        self.tables = [handles[n] for n in dict.fromkeys(sparse if self.trained else model.weights)]
        self._effects += large_tables.without_copy_on_read(self._effects, self.tables)
        self._done, self._side_effects = tf.group(*self._effects), tf.no_op("side_effects")

    def program(self, graph_def: tf.GraphDef, extra_roots: Iterable[str]) -> Program:
        """Copy the step's nodes out of ``graph_def``, which is that of ``copy``."""
        source, fed = NodeIndex(graph_def), self._fed()
        for builder, exchange in zip(self._builders, self._exchanges, strict=True):
            first = [self._side_effects.name] * (builder is self.update)
            source.wait(builder.gate.name, [*exchange.feeds, *first])
            for mark, total in builder.totals.items():
                source[mark].input[:] = [total.name]
        for tensor, name in fed.items():
            source.add(name, "Placeholder", dtype=tensor.dtype.base_dtype, shape=_shape(tensor))
        renamed = {tensor.name: f"{name}:0" for tensor, name in fed.items()}
        figures = [self.figures.name]
        feeds = (name for each in self._exchanges for name in each.feeds)
        roots = [self._done.name, self._side_effects.name, *figures, *feeds, *extra_roots]

        def inputs(name: str) -> list[str]:
            return [renamed.get(each, each) for each in map(tensor_name, source[name].input)]

        roots += [*local_results(self._exchanges), *fed.values(), *self.variables]
        needed = reachable(roots, lambda name: map(node_name, inputs(name)))
        private = {n for n in needed if source[n].input or source[n].op in ("NoOp", *PLACEHOLDERS)}
        graph = NodeIndex(tf.GraphDef(versions=graph_def.versions, library=graph_def.library))
        shared = needed - private
        graph.extend(node for node in graph_def.node if node.name in shared)
        for node in (node for node in graph_def.node if node.name in private):
            sources = (scoped(n) if node_name(n) in private else n for n in inputs(node.name))
            made = graph.add(scoped(node.name), node.op, sources, **node.attr)
            made.device = node.device
            if "frame_name" in made.attr:
                made.attr["frame_name"].s = STEP_SCOPE.encode() + made.attr["frame_name"].s
        _unbundle_gradients(graph, (scoped(n) for each in self._exchanges for n in each.feeds))
        return Program(
            graph=graph,
            inputs=[self.feed_of(tensor) for tensor in self._model.placeholders],
            variables=self.variables,
            exchanges=list(map(_scoped_exchange, self._exchanges)),
            effects=scoped(self._done.name),
            side_effects=scoped(self._side_effects.name),
            figures=list(map(scoped, figures)),
        )

    def increments(self) -> Iterator[tuple[str, str]]:
        """Each node of the program that adds to a metric's state, and the tensor that it adds."""
        for write in self._counting:
            if (added := increment_of(write)) is not None:
                for op in ancestors([write], [added], lambda op: op.inputs) & {*added.consumers()}:
                    yield scoped(op.name), scoped(added.name)

    def equal_coefficients(self, starts: Mapping[str, int]) -> dict[str, Hashable]:
        """The same key for those that are equal, if the variables' states began at these steps."""
        return {
            scoped(tensor.name): (group, place, starts.get(name, 0))
            for group, (_, names) in enumerate(self.groups)
            for name in names
            for place, tensor in enumerate(self._numbers[name])
        }

    def feed_of(self, tensor: tf.Tensor) -> str:
        """The program's placeholder for a tensor of the model that is fed."""
        return f"{scoped(_placeholder_for(tensor))}:0"

    def _fed(self) -> dict[tf.Tensor, str]:
        model = self._model
        return {each: _placeholder_for(each) for each in (*model.placeholders, *model.train_feeds)}

    def _bind(self, call: OptimizerCall) -> UpdateBuilder:
        builder = UpdateBuilder(self.dtype)
        for name, mark in call.marks.items():
            local, *ids = (self._copy.lookup(part.op.inputs[0]) for part in parts_of(mark))
            gradient = tf.IndexedSlices(local, *ids) if ids else local
            builder.bind_gradient(self._handles[name], gradient, mark)
        return builder

    def _apply_methods(self, gradients: Gradients) -> tf.Tensor:
        """Add the optim methods' updates, and return the placeholder for their coefficients."""
        counts = [len(method.coefficients(1.0, 1)) for method, _ in self.groups]
        pairs = list(zip(self.groups, counts, strict=True))
        coefficients = tf.placeholder(tf.float64, [sum(n * len(names) for (_, names), n in pairs)])
        numbers = iter(tf.unstack(tf.cast(coefficients, self.dtype)))
        self._numbers = {name: [*islice(numbers, n)] for (_, names), n in pairs for name in names}
        for method, names in self.groups:
            trained = [(self._handles[name], gradients[name]) for name in names]
            self.update.add(method, [self._numbers[name] for name in names], trained)
        self._last = apply_constraints(
            self._model, self._copy, self._handles, list(gradients), self.update.updates
        )
        self._effects += [*self.update.updates, *self._last]
        return coefficients

    def _count_step(self) -> list[str]:
        """Advance the global step, unless the graph does. Return the variable's name if so."""
        step = self._model.global_step
        if step is None or is_written(step.op, self._model.update_ops):
            return []
        counter = self._handles[step.op.name]
        # As in TensorFlow's optimizers, constraints see the count from before the step.
        with tf.control_dependencies([self.update.gate, *self._last]):
            self._effects.append(counter.assign(counter.read() + 1))
        return [counter.name]

    def _logs(self) -> tuple[list[tf.Tensor], tf.Operation]:
        """The logs, and the op that resets their state."""
        model, lookup = self._model, self._copy.lookup
        logs, reset = list(map(lookup, model.logs.values())), list(map(lookup, model.reset))
        if model.means:
            means, batch = list(map(lookup, model.means.values())), lookup(model.placeholders[0])
            sums, add, results = metric_ops.epoch_means(means, batch)
            self.variables[sums.source.op.name] = sums.stored(changes=True, initial=0.0)
            self._effects.append(add)
            self._counting.append(add)
            logs += results
            reset.append(sums.assign(tf.zeros(sums.shape, tf.float64)))
        return logs, tf.group(*reset)

    def _exchanges_of(self, calls: Sequence[OptimizerCall]) -> list[GradientExchange]:
        def number(tensor: tf.Tensor | None) -> str | None:
            return None if tensor is None else _vector([self._copy.lookup(tensor)]).name

        losses = [self._model.loss, *[None] * (len(calls) - 1)]
        return [
            GradientExchange(
                tuple(builder.gradients), number(loss), number(call.loss_scale), call.may_overflow
            )
            for builder, call, loss in zip(self._builders, calls, losses, strict=True)
        ]


def scoped(source: str) -> str:
    """The program's counterpart of a tensor, an op or a control input."""
    return f"^{STEP_SCOPE}{source[1:]}" if source[0] == "^" else STEP_SCOPE + source


def _scoped_exchange(exchange: GradientExchange) -> GradientExchange:
    def names(spec: GradientExchange | GradientSpec, *fields: str) -> dict:
        return {field: scoped(name) for field in fields if (name := getattr(spec, field))}

    parts = ("fetch", "feed", "fetch_ids", "feed_ids")
    gradients = tuple(replace(each, **names(each, *parts)) for each in exchange.gradients)
    return replace(exchange, gradients=gradients, **names(exchange, "loss", "loss_scale"))


def _placeholder_for(tensor: tf.Tensor) -> str:
    is_only = len(tensor.op.outputs) == 1
    return tensor.op.name if is_only else f"{tensor.op.name}/fed_{tensor.value_index}"


def _shape(tensor: tf.Tensor) -> tf.AttrValue:
    return tf.AttrValue(shape=tensor.shape.as_proto())


def _vector(figures: Sequence[tf.Tensor | float]) -> tf.Tensor:
    means = [tf.cast(each, tf.float64) for each in figures]
    means = [each if each.shape.rank == 0 else tf.reduce_mean(each) for each in means]
    return tf.identity(tf.stack(means))


def _gradients(
    model: ModelSpec, copy: GraphCopy, handles: Mapping[str, VariableHandle]
) -> Gradients:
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


def _unbundle_gradients(graph: NodeIndex, feeds: Iterable[str]) -> None:
    """Bypass the IdentityN through which a tf-keras optimizer passes all its gradients.

    ``tf.custom_gradient`` makes that op. It changes no value, but it connects all the updates.
    """
    users = graph.users()
    for name in reachable(feeds, users.__getitem__):
        bundle = graph[name]
        if bundle.op != "IdentityN" or "_gradient_op_type" not in bundle.attr:
            continue
        sources = {f"{name}:{number}": each for number, each in enumerate(bundle.input)}
        if not any(f"^{name}" in graph[user].input for user in users[name]):
            for user in set(users[name]):
                graph[user].input[:] = [sources.get(each, each) for each in graph[user].input]
                graph[user].input.extend(each for each in bundle.input if each[0] == "^")
            graph.add(name, "NoOp")
