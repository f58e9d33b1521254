"""The front end for plain TensorFlow 2: a Python function from a batch to its loss."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import EvalSpec, ModelSpec
from tfspark.data.schema import Schema
from tfspark.errors import TrainingError
from tfspark.frontends import tensor_args
from tfspark.frontends.captures import CaptureStore, EagerValues, Owner, is_variable, key_of, plain
from tfspark.frontends.constraints import with_traced_constraints
from tfspark.frontends.keras import optimizers
from tfspark.frontends.keras.optimizer_calls import OptimizerCalls
from tfspark.graph.placeholders import Placeholders
from tfspark.graph.random_seeds import generator_states
from tfspark.graph.tracing import Trace, with_autograph
from tfspark.graph.traversal import ancestors, is_written
from tfspark.lint.build_errors import shape_errors
from tfspark.training_progress import EPOCH_KEYS


class _FunctionStore(CaptureStore):
    def __init__(self, variables: Any, optimizer: Any) -> None:
        super().__init__(EagerValues())
        self._variables, self._optimizer = variables, optimizer

    def trained(self) -> list[Any]:
        """Read anew each time, since a module may create its variables in its first call."""
        found = [
            variable
            for part in self._given()
            for variable in (part.trainable_variables if _is_module(part) else [part])
        ]
        layers = (each for each in _held(self._given()) if hasattr(each, "non_trainable_weights"))
        frozen = {id(weight) for layer in layers for weight in layer.non_trainable_weights}
        found += [each for each in self._unlisted() if each.trainable and id(each) not in frozen]
        return list({id(variable): variable for variable in found}.values())

    def owner(self) -> Owner:
        given = self._given()
        listed = [v for part in given for v in (part.variables if _is_module(part) else [part])]
        # The graph numbers the unlisted ones in order of use, as stored checkpoints have them.
        names = {key_of(variable): _name(variable) for variable in listed}
        state = optimizers.state_of(self._optimizer, self.idle)
        names |= optimizers.state_names(self._optimizer, state)
        holders = list(filter(_is_module, _held(given)))
        own = [] if self._optimizer is None else [self._optimizer]
        return Owner(names, [*listed, *self._unlisted(), *state], self.trained(), holders, own)

    def _given(self) -> list[Any]:
        return tf.nest.flatten([self._variables])

    def _unlisted(self) -> list[Any]:
        """The variables of Keras 3, which a ``tf.Module`` that holds them does not list."""
        held = _held(part for part in self._given() if isinstance(part, tf.Module))
        return [each for each in held if is_variable(each) and hasattr(each, "path")]


class FunctionFrontend:
    """``optimizer`` is a Keras optimizer, or None if an optim method applies the gradients."""

    def __init__(
        self, loss_fn: Any, variables: Any, optimizer: Any, schema: Schema, rows: int | None
    ) -> None:
        if not tf.executing_eagerly():
            raise ValueError(
                "from_function needs eager mode, which dataset.tensors and "
                "disable_eager_execution() turn off; in graph mode, pass the loss to TFOptimizer"
            )
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of a batch, not {loss_fn!r:.60}")
        if optimizer is not None and optimizers.needs_the_loss(optimizer):
            raise ValueError(
                f"from_function cannot use a {type(optimizer).__name__}, which has a part in "
                "computing the gradients; call it in the train_step of a Keras model"
            )
        self._loss_fn, self._variables, self._optimizer = loss_fn, variables, optimizer
        self._schema, self._rows = schema, rows
        for variable in _FunctionStore(variables, None).trained():
            if not is_variable(variable):
                raise TypeError(
                    f"variables must be a tf.Module or a list of variables, not {variable!r:.60}"
                )

    def training(self, validates: bool) -> ModelSpec:
        store, inputs = self._new_graph(self._rows)
        optimizer = self._optimizer
        calls = OptimizerCalls([optimizer], "pass a new optimizer")

        def run(*tensors: tf.Tensor) -> list[Any]:
            with tf.GradientTape() as tape:
                loss, metrics = self._loss_and_metrics(tensors, training=True)
                target = optimizer.scale_loss(loss) if hasattr(optimizer, "scale_loss") else loss
            gradients = tape.gradient(target, list(map(plain, store.trained())))
            if all(gradient is None for gradient in gradients):
                raise TrainingError(
                    "none of the variables gets a gradient from the loss, so there is nothing to "
                    "train; pass those that loss_fn uses, and look for stop_gradient or a cast to "
                    "int"
                )
            if optimizer is None:
                return [loss, metrics, gradients, None, []]
            rate = optimizers.learning_rate(optimizer)
            with calls.marking() as marks:
                optimizer.apply_gradients(zip(gradients, store.trained(), strict=True))
            return [loss, metrics, gradients, rate, marks]

        with shape_errors():
            trace = Trace.of(run, inputs)
        store.idle = calls.idle
        inlined = store.inline(trace, inputs, "training", calls.gated(trace))
        loss, metrics, gradients, rate, marks = inlined.results
        model = ModelSpec(
            inputs=dict(enumerate(inputs)),
            open_store=lambda: store,
            evaluation=self._evaluation(store, inputs) if validates else EvalSpec(),
            loss=loss,
            updates=inlined.effects,
            optimizer_calls=calls.inlined(store, marks),
            rate=rate,
            gradients=None if marks else store.by_name(store.trained(), gradients),
            means=metrics,
            seeds=store.seeds,
        )
        return with_traced_constraints(model, store) if optimizer is None else model

    def export(self, function: Any) -> ModelSpec:
        """``function`` takes the first parts of a batch. By default it is the module."""
        function = self._variables if function is None else function
        if not callable(function):
            raise TypeError(
                "outputs must be a function from the features to the predictions, such as "
                "lambda x: tf.nn.softmax(module(x))"
            )
        count = max(1, _required_arguments(function))
        store, inputs = self._new_graph(None)
        trace = Trace.of(lambda *t: _call(function, self._parts(t)[:count], False), inputs)
        outputs = tensor_args.keyed(store.inline_inference(trace, inputs, "prediction").results)
        used = set(tf.nest.flatten(self._parts(inputs)[:count]))
        names = {t: name for t, name in zip(inputs, self._schema.names, strict=True) if t in used}
        return ModelSpec(
            inputs=dict(enumerate(names)),
            input_names=list(names.values()),
            open_store=lambda: store,
            outputs=tensor_args.tensors("outputs", outputs),
        )

    def _new_graph(self, rows: int | None) -> tuple[_FunctionStore, list[tf.Tensor]]:
        store = _FunctionStore(self._variables, self._optimizer)
        with store.graph.as_default():
            return store, Placeholders(self._schema.specs, rows).inputs

    def _parts(self, tensors: Sequence[tf.Tensor]) -> Sequence[Any]:
        batch = self._schema.nest(tensors)
        return batch if isinstance(batch, list | tuple) else [batch]

    def _loss_and_metrics(
        self, tensors: Sequence[tf.Tensor], training: bool
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        result = _call(self._loss_fn, self._parts(tensors), training)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (tf.is_tensor(loss) and isinstance(metrics, Mapping)):
            raise TypeError(
                f"loss_fn must return the loss, or (loss, {{name: metric}}), not {result!r:.80}"
            )
        metrics = {str(name): tf.convert_to_tensor(value) for name, value in metrics.items()}
        for name, value in metrics.items():
            if name in EPOCH_KEYS:
                raise ValueError(f"the history has a {name!r} of its own; rename that metric")
            if value.shape.rank:
                raise ValueError(
                    f"the metric {name!r} is no scalar; return one number for the batch, such as "
                    "its tf.reduce_mean"
                )
        return tf.convert_to_tensor(loss), metrics

    def _evaluation(self, store: _FunctionStore, inputs: Sequence[tf.Tensor]) -> EvalSpec:
        with shape_errors():
            trace = Trace.of(lambda *t: self._loss_and_metrics(t, training=False), inputs)
        loss, metrics = store.inline_inference(trace, inputs, "validation").results
        means = {f"val_{name}": value for name, value in {**metrics, "loss": loss}.items()}
        ops = ancestors(means.values())
        written = {op.name for op in ops if op.type == "VarHandleOp" and is_written(op, ops)}
        if changed := written - generator_states(store.graph, written):
            raise TrainingError(
                f"loss_fn changes {min(changed)!r} in validation too; give it a training "
                "argument, and change variables only if that is True"
            )
        return EvalSpec(dict.fromkeys(means), means)


def _call(function: Callable[..., Any], parts: Sequence[Any], training: bool) -> Any:
    """Call it as ``tf.function`` would, with ``training`` if it has that parameter."""
    function = getattr(function, "python_function", function)
    parameters = inspect.signature(getattr(function, "call", function)).parameters
    mode = {"training": training} if "training" in parameters else {}
    return with_autograph(function)(*parts, **mode)


def _required_arguments(function: Callable[..., Any]) -> int:
    return sum(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and each.name != "training"
    )


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "trainable_variables") and not isinstance(value, list | dict)


def _held(parts: Iterable[Any]) -> list[Any]:
    """The modules, layers and variables among ``parts`` and in their attributes, at any depth."""
    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if id(value) in found:
            return
        found[id(value)] = value
        if isinstance(value, Mapping):
            inner = list(value.values())
        elif _is_module(value):
            inner = [each for _, each in sorted(vars(value).items())]
        else:
            inner = list(value) if isinstance(value, list | tuple) else []
        for each in inner:
            visit(each)

    for part in parts:
        visit(part)
    return [each for each in found.values() if _is_module(each) or is_variable(each)]


def _name(variable: Any) -> str:
    """Keras 3 numbers its layers across the process, so those numbers are left out."""
    if hasattr(variable, "path"):
        return re.sub(r"_\d+(?=/|$)", "", variable.path)
    return variable.name.partition(":")[0]
