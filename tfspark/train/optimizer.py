"""``TFOptimizer``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, Unpack

import tensorflow.compat.v1 as tf

from tfspark.arguments import check_int, takes
from tfspark.compiler.constraints import with_constraints
from tfspark.data.schema import Split
from tfspark.dataset import TFDataset
from tfspark.errors import filter_traceback
from tfspark.frontends import tensor_args
from tfspark.frontends.function import FunctionFrontend
from tfspark.frontends.keras.training import KerasTraining
from tfspark.frontends.loss import dataset_of, loss_spec
from tfspark.frontends.tensors import add_eval_feeds, export_spec
from tfspark.frontends.train_op import with_train_op
from tfspark.frontends.validation import eval_spec
from tfspark.graph.variable_store import SessionStore
from tfspark.metrics.methods import ValidationMethod
from tfspark.predict.export import write_saved_model
from tfspark.train.callbacks.tensorboard import TrainSummary, ValidationSummary
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.config import Methods, TrainerConfig, check_methods
from tfspark.train.history import History
from tfspark.train.options import KerasOptions, Options, RunOptions, TrainOpOptions
from tfspark.train.resuming import resume
from tfspark.train.run import TrainingRun
from tfspark.train.warm_start.loading import WarmStart, warm_start
from tfspark.triggers import Trigger

Tensors: TypeAlias = tf.Tensor | Sequence[tf.Tensor]
ValidationMethods = ValidationMethod | Sequence[ValidationMethod]


class _TrainOp(NamedTuple):
    """Stands in for the optim method, between ``from_train_op`` and the constructor."""

    op: Any


@takes(Options)
class TFOptimizer:
    """Minimises a loss that is built on a ``TFDataset``'s tensors, across Spark's executors.

    The constructor checks the graph's shapes, and raises ``ShapeError`` before any session or
    Spark job exists.

    Args:
        loss: A scalar: any function of the batch, written as for one machine.
        optim_method: An optim method such as ``Adam()``, or a dict of them by variable prefix.
        sess: A session with the initial weights. By default a new one is made and initialised.
        val_outputs: The predictions that ``val_method`` scores.
        val_labels: Their labels, one tensor for each.
        val_method: One or more of ``Top1Accuracy()``, ``Loss()`` and the like.
        dataset: The records. It is needed only for a graph on placeholders of your own.
        inputs: Those placeholders, in the order of the dataset's inputs.
        variables: Train only these; by default, all trainable variables.
        grads: Gradients of your own, one for each of ``variables``.
        metrics: Scalar tensors by name, each averaged over the validation records.
        updates: Ops to run in every step, besides ``UPDATE_OPS``.
        tensor_with_value: ``{placeholder: (training value, validation value)}``.
        graph, tensors_with_value, freeze: From TFPark 0.4 to 0.6. The graph is always the loss's,
            the second is ``tensor_with_value``, and ``freeze`` has no effect.

    Example:
        >>> import numpy as np, tensorflow.compat.v1 as tf
        >>> from tfspark import SGD, MaxEpoch, TFDataset, TFOptimizer, init_nncontext
        >>> sc = init_nncontext()
        >>> x = np.float32([1, -1, 1, -1])
        >>> with tf.Graph().as_default():
        ...     inputs, labels = TFDataset.from_ndarrays((x, 3 * x), batch_size=4).tensors
        ...     slope = tf.Variable(0.0)
        ...     loss = tf.reduce_mean(tf.square(slope * inputs - labels))
        ...     optimizer = TFOptimizer(loss, SGD(0.25), progress=False)
        >>> history = optimizer.optimize(MaxEpoch(2))
        >>> [epoch["loss"] for epoch in history.epochs], float(optimizer.sess.run(slope))
        ([9.0, 2.25], 2.25)
    """

    @filter_traceback
    def __init__(
        self,
        loss: tf.Tensor,
        optim_method: Methods,
        sess: tf.Session | None = None,
        val_outputs: Tensors | None = None,
        val_labels: Tensors | None = None,
        val_method: ValidationMethods | None = None,
        *,
        dataset: TFDataset | None = None,
        inputs: Any = None,
        variables: Sequence[tf.Variable] | None = None,
        grads: Sequence[tf.Tensor | tf.IndexedSlices | None] | None = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        updates: Sequence[tf.Operation | tf.Tensor] | None = None,
        tensor_with_value: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
        graph: tf.Graph | None = None,
        tensors_with_value: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
        freeze: bool = False,
        **options: Unpack[Options],
    ) -> None:
        graph = tensor_args.graph_tensor("loss", loss, graph).graph
        config = TrainerConfig.of(options)
        self.dataset = dataset_of(loss) if dataset is None else dataset
        records = config.records(self.dataset)
        model = loss_spec(
            loss,
            self.dataset,
            evaluation=eval_spec(graph, loss, val_outputs, val_labels, val_method, metrics),
            tensor_with_value=tensor_with_value or tensors_with_value,
            sess=sess,
            session_config=options.get("session_config"),
            inputs=inputs,
            variables=variables,
            grads=grads,
            updates=updates,
        )
        if grads is not None:  # the user's gradients need not follow the graph's
            config = replace(config, ignore=(*config.ignore, "no-gradient"))
        if isinstance(optim_method, _TrainOp):
            model, methods = with_train_op(model, optim_method.op), None
        else:
            methods, model = check_methods(optim_method), with_constraints(model)
        self._run = TrainingRun(model, methods, records, config)
        add_eval_feeds(graph, model.eval_feeds)

    @classmethod
    @takes(RunOptions)
    @filter_traceback
    def from_loss(
        cls,
        loss: tf.Tensor,
        optim_method: Methods,
        session: tf.Session | None = None,
        inputs: Any = None,
        dataset: TFDataset | None = None,
        val_outputs: Tensors | None = None,
        val_labels: Tensors | None = None,
        val_method: ValidationMethods | None = None,
        clip_norm: float | None = None,
        clip_value: float | tuple[float, float] | None = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        tensor_with_value: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
        session_config: tf.ConfigProto | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        updates: Sequence[tf.Operation | tf.Tensor] | None = None,
        **options: Unpack[RunOptions],
    ) -> TFOptimizer:
        """Call the constructor, with the argument order of TFPark's later releases.

        Args:
            session: The constructor's ``sess``.
            loss, optim_method, clip_norm, clip_value, inputs, dataset: As in the constructor.
            val_outputs, val_labels, val_method, metrics: As in the constructor.
            tensor_with_value, updates, session_config: As in the constructor.
            model_dir: As in the constructor.

        Returns:
            The optimizer.
        """
        return cls(
            loss,
            optim_method,
            session,
            inputs=inputs,
            clip_norm=clip_norm,
            clip_value=clip_value,
            dataset=dataset,
            val_outputs=val_outputs,
            val_labels=val_labels,
            val_method=val_method,
            metrics=metrics,
            tensor_with_value=tensor_with_value,
            session_config=session_config,
            model_dir=model_dir,
            updates=updates,
            **options,
        )

    @classmethod
    @takes(TrainOpOptions)
    @filter_traceback
    def from_train_op(
        cls,
        train_op: tf.Operation | tf.Tensor,
        loss: tf.Tensor,
        *,
        inputs: Any = None,
        labels: Any = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        updates: Sequence[tf.Operation | tf.Tensor] | None = None,
        sess: tf.Session | None = None,
        dataset: TFDataset | None = None,
        tensor_with_value: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
        val_outputs: Tensors | None = None,
        val_labels: Tensors | None = None,
        val_method: ValidationMethods | None = None,
        **options: Unpack[TrainOpOptions],
    ) -> TFOptimizer:
        """Train with a TensorFlow optimizer's own op. Its state is written back to the session.

        Args:
            train_op: An op that applies the gradients of a ``ZooOptimizer``.
            labels: The placeholders for the dataset's labels, if ``inputs`` has only features.
            loss, sess, inputs, dataset, val_outputs, val_labels: As in the constructor.
            val_method, metrics, tensor_with_value, updates: As in the constructor.

        Returns:
            The optimizer.
        """
        return cls(
            loss,
            _TrainOp(train_op),  # type: ignore[arg-type]
            sess,
            inputs=inputs if labels is None else (inputs, labels),
            dataset=dataset,
            val_outputs=val_outputs,
            val_labels=val_labels,
            val_method=val_method,
            metrics=metrics,
            tensor_with_value=tensor_with_value,
            updates=updates,
            **options,
        )

    @classmethod
    @takes(KerasOptions)
    @filter_traceback
    def from_keras(
        cls,
        keras_model: Any,
        dataset: TFDataset,
        session_config: tf.ConfigProto | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        metrics: ValidationMethods | None = None,
        optimizer: Methods | None = None,
        *,
        sample_weight: str | None = None,
        class_weight: Mapping[int, float] | None = None,
        **options: Unpack[KerasOptions],
    ) -> TFOptimizer:
        """Train a Keras model. Its weights and optimizer state are updated in place.

        Each ``optimize()`` trains the model as it is then, so ``adapt``, ``trainable`` and
        ``compile`` take effect between calls. The workers run the model's own ``train_step`` and
        ``test_step``, overridden or not.

        Args:
            keras_model: A compiled Keras 3 or tf-keras model.
            dataset: Records of ``(features, labels)`` or ``(features, labels, weights)``.
            metrics: Validation methods such as ``Top5Accuracy()``, besides the compiled metrics.
            optimizer: An optim method to use in place of the model's own optimizer.
            sample_weight: The name of the dataset's input that holds each record's weight.
            class_weight: A weight for each class, as in ``fit``.
            session_config, model_dir: As in the constructor.

        Returns:
            The optimizer.
        """
        config = TrainerConfig.of(
            {**options, "session_config": session_config, "model_dir": model_dir}
        )
        records = config.records(dataset)
        methods = None if optimizer is None else check_methods(optimizer)
        keras = KerasTraining(
            keras_model,
            records,
            num_workers=config.resources.num_workers,
            own_optimizer=methods is None,
            metrics=metrics,
            sample_weight=sample_weight,
            class_weight=class_weight,
        )
        config = replace(config, resources=replace(config.resources, num_workers=keras.num_workers))
        made = cls.__new__(cls)
        made.dataset, made._run = dataset, TrainingRun(keras, methods, keras.records, config)
        return made

    @classmethod
    @takes(Options)
    @filter_traceback
    def from_function(
        cls,
        loss_fn: Callable[..., Any],
        variables: Any,
        optim_method: Any,
        dataset: TFDataset,
        **options: Unpack[Options],
    ) -> TFOptimizer:
        """Train plain TensorFlow 2 code. Its variables are updated in place, in eager mode.

        The function is traced now, as by ``tf.function``. Keep what changes later in variables.

        Args:
            loss_fn: Takes a batch's parts as its arguments, and returns the loss or
                ``(loss, {name: scalar metric})``. If it has a ``training`` parameter, that is
                False in validation.
            variables: What to train: a ``tf.Module``, a Keras layer, or a list of them or of
                variables.
            optim_method: An optim method such as ``Adam()``, a dict of them, or a Keras optimizer.
            dataset: The records.

        Returns:
            The optimizer.

        Example:
            >>> import numpy as np, tensorflow as tf
            >>> from tfspark import SGD, MaxEpoch, TFDataset, TFOptimizer, init_nncontext
            >>> sc = init_nncontext()
            >>> x, slope = np.float32([1, -1, 1, -1]), tf.Variable(0.0)
            >>> def rmse(inputs, labels):
            ...     return tf.sqrt(tf.reduce_mean(tf.square(slope * inputs - labels)))
            >>> dataset = TFDataset.from_ndarrays((x, 3 * x), batch_size=4)
            >>> optimizer = TFOptimizer.from_function(rmse, [slope], SGD(1.0), dataset)
            >>> history = optimizer.optimize(MaxEpoch(2))
            >>> float(slope)
            2.0
        """
        config = TrainerConfig.of(options)
        records, is_keras = config.records(dataset), hasattr(optim_method, "apply_gradients")
        methods = None if is_keras else check_methods(optim_method)
        function = FunctionFrontend(
            loss_fn,
            variables,
            optim_method if is_keras else None,
            records.schema,
            records.fixed_rows(),
        )
        made = cls.__new__(cls)
        model = function.training(validates=Split.VALIDATION in records.splits)
        made.dataset, made._run = dataset, TrainingRun(model, methods, records, config)
        made._run.function = function
        return made

    @property
    def sess(self) -> tf.Session:
        """The session that training takes the weights from, and leaves them in."""
        if not isinstance(store := self._run.trainer.variable_store, SessionStore):
            owner = "Keras model" if self._run.keras else "function"
            raise AttributeError(f"a {owner} has no session; its weights are in the model")
        return store.session

    @property
    def epoch(self) -> int:
        """The epochs that are done, over all calls."""
        return self._run.trainer.state.position.epochs

    @property
    def step(self) -> int:
        """The steps that are done, over all calls."""
        return self._run.trainer.state.position.steps

    @filter_traceback
    def optimize(
        self,
        end_trigger: Trigger | None = None,
        checkpoint_trigger: Trigger | None = None,
        *,
        callbacks: Sequence[Any] = (),
    ) -> History:
        """Train on the executors, and write the weights back to the session or the model.

        Counters and optimizer state carry over between calls, so after one epoch ``MaxEpoch(3)``
        runs two more.

        Args:
            end_trigger: When to stop; by default ``MaxEpoch(1)``.
            checkpoint_trigger: When to validate, and to save to ``model_dir``; by default
                ``EveryEpoch()``.
            callbacks: For a Keras model, Keras callbacks. They run on the driver, as in ``fit``.

        Returns:
            The ``History`` of this call.
        """
        self._run.retrace_if_changed()
        return self._run.optimize(end_trigger, checkpoint_trigger, callbacks)

    @filter_traceback
    def load_checkpoint(self, path: str | os.PathLike[str], version: int | None = None) -> None:
        """Restore the weights, the optimizer state, the counters and the place in the data.

        A Keras model's adapted layers get back their vocabularies and statistics too.
        Where there is no checkpoint, the error is also a ``FileNotFoundError``.

        Args:
            path: An earlier ``model_dir``, or a run's or a step's folder in it.
            version: The step to resume from; by default that of the newest intact checkpoint.
        """
        step = None if version is None else check_int("version", version)
        self._run.retrace_if_changed()
        resume(
            self._run.trainer, CheckpointStore(path), step, may_adapt=self._run.keras is not None
        )

    @filter_traceback
    def warm_start(
        self, path: str | os.PathLike[str], *, allow_unmatched: bool | Sequence[str] = False
    ) -> WarmStart:
        """Start new training from an earlier model's weights and optimizer state.

        The epochs and steps count from 0. Where a lookup's vocabulary has changed, the rows that it
        indexes follow their tokens, and those of new tokens stay as they were initialised. A table
        that has only grown keeps its rows.

        Args:
            path: An earlier ``model_dir``, a run's or a step's folder in it, or a ``.keras`` file.
            allow_unmatched: The beginnings of the names of variables that may stay as they are, or
                go unused, if they cannot be matched. True allows any. Others are an error.
                The name of a ``Discretization`` whose boundaries have changed lets each of its
                bins start from the saved bin that holds its middle.

        Returns:
            A report of what was ``loaded``, ``moved``, left ``fresh`` and ``unused``.
        """
        allowed = [allow_unmatched] if isinstance(allow_unmatched, str) else allow_unmatched
        self._run.retrace_if_changed()
        return warm_start(self._run.trainer, path, allowed, may_adapt=self._run.keras is not None)

    @filter_traceback
    def export_saved_model(
        self, path: str | os.PathLike[str], inputs: Any = None, outputs: Any = None
    ) -> None:
        """Write a SavedModel for inference, which plain TensorFlow loads and serves.

        Placeholders in ``tensor_with_value`` are fixed at their validation values. The dataset's
        maps, but for the ``training_only`` ones, are part of it, so it takes the records that they
        take.

        Args:
            path: The folder to write, or its URL.
            inputs, outputs: A tensor, a list or a dict by name. Leave both out for a Keras model.
                After ``from_function``, ``outputs`` is a function of the features; by default it
                is the module.
        """
        trainer = self._run.trainer
        if self._run.function is not None:
            if inputs is not None:
                raise ValueError("the arguments of the function in outputs= are the inputs")
            write_saved_model(path, self._run.function.export(outputs), trainer.dataset)
        elif self._run.keras is None:
            outputs = tensor_args.named("outputs", outputs, self.sess.graph)
            model = export_spec(self.sess, inputs, outputs)
            write_saved_model(path, model, trainer.dataset, trainer.model.inputs)
        elif inputs is not None or outputs is not None:
            raise ValueError("a Keras model is exported with its own inputs and outputs")
        else:
            write_saved_model(path, self._run.keras.export_spec(), trainer.dataset)

    def set_train_summary(self, summary: TrainSummary) -> None:
        """Write training figures for TensorBoard in each later ``optimize()``.

        Args:
            summary: Where to write them, and how often.
        """
        self._run.train_summary = _require(summary, TrainSummary)

    def set_val_summary(self, summary: ValidationSummary) -> None:
        """Write validation metrics for TensorBoard in each later ``optimize()``.

        Args:
            summary: Where to write them.
        """
        self._run.val_summary = _require(summary, ValidationSummary)

    def set_constant_gradient_clipping(self, min_value: float, max_value: float) -> None:
        """Clip each element of the whole batch's gradient.

        Args:
            min_value, max_value: The bounds.
        """
        self._run.clipping = self._run.clipping.by_value((min_value, max_value))

    def set_gradient_clipping_by_l2_norm(self, clip_norm: float) -> None:
        """Scale all gradients down together, after any clipping by value.

        Args:
            clip_norm: The largest L2 norm.
        """
        self._run.clipping = self._run.clipping.by_norm(clip_norm)


def run_of(optimizer: TFOptimizer) -> TrainingRun:
    """Return an optimizer's internal side, for tfspark's other packages."""
    return optimizer._run


def _require(summary: Any, kind: type) -> Any:
    if not isinstance(summary, kind):
        raise TypeError(f"summary must be a {kind.__name__}, not a {type(summary).__name__}")
    return summary
