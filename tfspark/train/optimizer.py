"""``TFOptimizer``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow.compat.v1 as tf

from tfspark.arguments import number, whole
from tfspark.data.dataset import TFDataset
from tfspark.data.spool import VALIDATION
from tfspark.errors import without_our_frames
from tfspark.log import logger, warn
from tfspark.optim.clipping import Clipping
from tfspark.optim.methods import OptimMethod
from tfspark.optim.triggers import EveryEpoch, MaxEpoch, Trigger, require_trigger
from tfspark.optim.validation import ValidationMethod
from tfspark.program import user_session
from tfspark.program.building import build
from tfspark.program.model import Model, as_ops, collected_updates, where
from tfspark.spark import slots
from tfspark.train import describe
from tfspark.train import progress as displays
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.engine import Engine, Goal, Resources
from tfspark.train.history import History, speed_hint
from tfspark.train.recorder import Recorder
from tfspark.train.sizing import Sizing
from tfspark.train.state import TrainingState
from tfspark.train.summary import TrainSummary, ValidationSummary

_SUMMED_LOSS = "summed-loss"

Tensors: TypeAlias = tf.Tensor | Sequence[tf.Tensor]
Methods = OptimMethod | Mapping[str, OptimMethod]
ValidationMethods = ValidationMethod | Sequence[ValidationMethod]


class TFOptimizer:
    """Minimises a loss that is built on a ``TFDataset``'s tensors, across Spark's executors.

    The constructor checks the graph's shapes, and raises ``ShapeError`` before any session or
    Spark job exists.

    Args:
        loss: A scalar, the mean over a batch.
        optim_method: Such as ``Adam()``, or a dict of methods by prefix of variable name.
        sess: A session with the initial weights. By default a new one is made and initialised.
        val_outputs: The predictions that ``val_method`` judges.
        val_labels: Their labels, one tensor for each.
        val_method: One or more of ``Top1Accuracy()``, ``Loss()`` and the like.
        dataset: With ``inputs``, for a graph built on placeholders of your own.
        inputs: Those placeholders, in the order of the dataset's inputs.
        variables: Train only these; by default, all trainable variables.
        grads: Gradients of your own, one for each of ``variables``.
        metrics: Scalar tensors by name, each averaged over the validation records.
        updates: Ops to run in every step, besides ``UPDATE_OPS``.
        tensor_with_value: ``{placeholder: (training value, validation value)}``.
        val_split: The share of records to hold out, for a dataset without ``val_rdd``.
        clip_norm: The largest L2 norm of all gradients together.
        clip_value: ``(min, max)`` for each element of a gradient; ``c`` means ``(-c, c)``.
        session_config: For the workers' sessions, and for a session that is made here.
        loss_weight: What the loss was divided by, if not the number of rows. It is found without
            help for ``tf.losses`` and for ``reduce_sum(x * mask) / reduce_sum(mask)``.
        num_workers: By default one for each task slot, while each has at least 8 rows a step.
        threads_per_worker: By default ``spark.task.cpus``.
        model_dir: A folder or fsspec URL for checkpoints.
        max_retries: How often one ``optimize()`` relaunches after losing a worker.
        gradient_compression: ``"bfloat16"`` halves the traffic, and rounds gradients to 3 digits.
        ignore: Codes of shape-checker findings to pass over.
        progress: Whether to show progress.
        graph, tensors_with_value, freeze: From TFPark 0.4 to 0.6. The graph is always the loss's,
            the second is ``tensor_with_value``, and ``freeze`` has no effect.
    """

    @without_our_frames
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
        val_split: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | tuple[float, float] | None = None,
        session_config: tf.ConfigProto | None = None,
        loss_weight: tf.Tensor | None = None,
        num_workers: int | None = None,
        threads_per_worker: int | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        max_retries: int = 3,
        gradient_compression: str | None = None,
        ignore: Sequence[str] = (),
        progress: bool = True,
        graph: tf.Graph | None = None,
        tensors_with_value: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
        freeze: bool = False,
    ) -> None:
        graph = describe.graph_tensor("loss", loss, graph).graph
        describe.check_methods(optim_method)
        if sess is not None and getattr(sess, "graph", None) is not graph:
            raise ValueError("sess must be a session on the graph of the loss")
        if gradient_compression not in (None, "bfloat16"):
            raise ValueError(
                f"gradient_compression must be None or 'bfloat16', not {gradient_compression!r}"
            )
        resources = Resources(
            _optional_count("num_workers", num_workers),
            _optional_count("threads_per_worker", threads_per_worker),
            whole("max_retries", max_retries),
            b"" if session_config is None else session_config.SerializeToString(),
            compress_gradients=gradient_compression is not None,
        )
        store = None if model_dir is None else CheckpointStore(model_dir)
        self._clipping = Clipping()
        if clip_value is not None:
            self._clipping = self._clipping.by_value(clip_value)
        if clip_norm is not None:
            self._clipping = self._clipping.by_norm(clip_norm)

        self.dataset, placeholders = describe.find_inputs(loss, dataset, inputs)
        records = self.dataset
        if number("val_split", val_split, least=0, below=1):
            records = records._holding_out(val_split)
        checks = describe.validation(loss, val_outputs, val_labels, val_method, metrics)
        if checks.metrics and VALIDATION not in records._splits:
            warn("nothing will be validated, because the dataset has no val_rdd or the like")
            checks = describe.Checks({}, {}, [], [])
        constants = describe.constants(tensor_with_value or tensors_with_value, graph)
        fed = [*placeholders, *(tensor for tensor, _, _ in constants)]
        model = Model(
            loss=loss,
            loss_weight=describe.loss_weight(loss_weight, graph),
            inputs=placeholders,
            constants=constants,
            updates=as_ops(graph, [*collected_updates(graph, fed), *describe.listed(updates)]),
            chosen=None if variables is None else describe.listed(variables),
            gradients=describe.gradients(grads, variables),
            means=checks.means,
            outputs=checks.outputs,
            labels=checks.labels,
        )

        codes = [ignore] if isinstance(ignore, str) else list(ignore)
        if grads is not None:  # they need not follow the graph's own
            codes.append("no-gradient")
        available = resources.num_workers or slots.guess(records._context)
        sizing = Sizing(model, records.batch_size, resources.num_workers, available)
        sizing.preflight([code for code in codes if code != _SUMMED_LOSS])
        if _SUMMED_LOSS not in codes and resources.num_workers != 1:
            _warn_if_summed(model)

        built = build(model, optim_method)
        if sess is None:
            sess = user_session.new_session(model, session_config)
        state = TrainingState(records.seed)
        self._engine = Engine(
            model, built, checks.metrics, records, sizing, resources, store, sess, state
        )
        self._shows_progress = progress
        self._has_hinted = False
        self._train_summary: TrainSummary | None = None
        self._val_summary: ValidationSummary | None = None

    @classmethod
    @without_our_frames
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
        *,
        val_split: float = 0.0,
        loss_weight: tf.Tensor | None = None,
        num_workers: int | None = None,
        threads_per_worker: int | None = None,
        max_retries: int = 3,
        gradient_compression: str | None = None,
        ignore: Sequence[str] = (),
        progress: bool = True,
    ) -> TFOptimizer:
        """The constructor, with the argument order of TFPark's later releases."""
        given = dict(locals())
        del given["cls"]
        return cls(sess=given.pop("session"), **given)

    @property
    def sess(self) -> tf.Session:
        """The session that training takes the weights from, and leaves them in."""
        return self._engine.session

    @without_our_frames
    def optimize(
        self, end_trigger: Trigger | None = None, checkpoint_trigger: Trigger | None = None
    ) -> History:
        """Train until ``end_trigger`` fires; by default, ``MaxEpoch(1)``.

        Counters and optimizer state carry over between calls, so after one epoch ``MaxEpoch(3)``
        runs two more. ``checkpoint_trigger``, by default ``EveryEpoch()``, says when to validate
        and when to save to ``model_dir``.
        """
        engine = self._engine
        goal = Goal(
            require_trigger("end_trigger", MaxEpoch(1) if end_trigger is None else end_trigger),
            require_trigger(
                "checkpoint_trigger",
                EveryEpoch() if checkpoint_trigger is None else checkpoint_trigger,
            ),
            {} if self._train_summary is None else dict(self._train_summary._triggers),
            self._clipping,
        )
        goal.end_trigger.check(engine.metrics)
        goal.checkpoint_trigger.check(engine.metrics)
        for method in engine.built.methods:
            method.learningrate_schedule.check(engine.metrics)
        position = engine.state.position
        if goal.end_trigger.fires(position):
            logger.info(
                "nothing to train: %r counts over all calls, and %d epochs (%d steps) are done",
                *(goal.end_trigger, position.epochs, position.steps),
            )
        display = displays.for_this_output(self._shows_progress)
        with Recorder(display, self._train_summary, self._val_summary, self._advise) as recorder:
            engine.train(goal, recorder)
        return recorder.history

    @without_our_frames
    def load_checkpoint(self, path: str | os.PathLike[str], version: int | None = None) -> None:
        """Resume from the newest sound checkpoint in ``path``, or from that of step ``version``.

        It restores the weights, the optimizer state, the counters and the place in the data.
        Where there is no checkpoint, the error is also a ``FileNotFoundError``.
        """
        step = None if version is None else whole("version", version)
        self._engine.load(CheckpointStore(path), step)

    def set_train_summary(self, summary: TrainSummary) -> None:
        self._train_summary = _require(summary, TrainSummary)

    def set_val_summary(self, summary: ValidationSummary) -> None:
        self._val_summary = _require(summary, ValidationSummary)

    def set_constant_gradient_clipping(self, min_value: float, max_value: float) -> None:
        """Clip each element of the whole batch's gradient."""
        self._clipping = self._clipping.by_value((min_value, max_value))

    def set_gradient_clipping_by_l2_norm(self, clip_norm: float) -> None:
        """Scale all gradients together down to this L2 norm, after any clipping by value."""
        self._clipping = self._clipping.by_norm(clip_norm)

    def _advise(self, history: History) -> None:
        if not self._has_hinted and (hint := speed_hint(history)):
            self._has_hinted = True
            logger.info(hint)


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value, least=1)


def _require(summary: Any, kind: type) -> Any:
    if not isinstance(summary, kind):
        raise TypeError(f"summary must be a {kind.__name__}, not a {type(summary).__name__}")
    return summary


def _warn_if_summed(model: Model) -> None:
    summed = () if model.loss_weight is not None else model.averaging(model.loss).summed
    if summed:
        warn(
            f"warning[{_SUMMED_LOSS}]: the loss is a sum over records, but workers' gradients are "
            f"averaged, so the step shrinks as workers are added{where(summed[0])}\n"
            "  help: use tf.reduce_mean over the batch axis"
        )
