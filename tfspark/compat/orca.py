"""Orca's ``Estimator`` for TensorFlow 1."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.compat import checkpoints
from tfspark.compat.feeding import Placeholders
from tfspark.compat.keras_model import Results
from tfspark.compat.paths import ADVICE
from tfspark.compat.summaries import Summaries
from tfspark.compat.tfpark import TFOptimizer
from tfspark.data.schema import Split
from tfspark.dataset import TFDataset, distributed
from tfspark.frontends.train_op import ZooOptimizer
from tfspark.graph.session import new_session
from tfspark.log import warn
from tfspark.optim.clipping import Clipping
from tfspark.predict.predictor import TFPredictor
from tfspark.train import keras_files
from tfspark.train.history import History
from tfspark.train.optimizer import TFOptimizer as BaseOptimizer
from tfspark.train.optimizer import run_of
from tfspark.train.run import TrainingRun
from tfspark.triggers import EveryEpoch, Trigger

Path = str | os.PathLike[str]
_TF_DATA = tf.compat.v2.data.Dataset  # TensorFlow 1's datasets are of this class too


class Estimator(Summaries, ABC):
    """Takes a DataFrame, a ``tf.data.Dataset``, a ``TFDataset`` or a dict of arrays as data."""

    _placeholders: Placeholders | None = None  # a Keras model binds and casts its own inputs

    def __init__(self, model_dir: Path | None) -> None:
        self.model_dir = model_dir
        self._clipping = Clipping()
        self._last_run: TrainingRun | None = None
        self._checkpoint: tuple[Path, int | None] | None = None

    @staticmethod
    def from_graph(**arguments: Any) -> GraphEstimator:
        """Takes the arguments of ``GraphEstimator``."""
        return GraphEstimator(**arguments)

    @staticmethod
    def from_keras(
        keras_model: Any = None,
        metrics: Any = None,
        model_dir: Path | None = None,
        optimizer: Any = None,
        backend: str = "bigdl",
        **others: Any,
    ) -> KerasEstimator:
        if others:
            raise TypeError(f"{', '.join(others)} is for Orca's TF 2 estimator; {ADVICE['tf2']}")
        return KerasEstimator(keras_model, metrics, optimizer, model_dir)

    @staticmethod
    def load_keras_model(path: Path) -> KerasEstimator:
        return Estimator.from_keras(keras_files.load_model(path))

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        validation_data: Any = None,
        session_config: tf.ConfigProto | None = None,
        checkpoint_trigger: Trigger | str | None = None,
        auto_shard_files: bool = False,
        feed_dict: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
    ) -> Estimator:
        """Train for ``epochs`` more epochs. Afterwards ``history`` is their ``History``."""
        if isinstance(checkpoint_trigger, str):
            if checkpoint_trigger.lower() != "everyepoch":
                raise ValueError("checkpoint_trigger must be a trigger, or the text 'EveryEpoch'")
            checkpoint_trigger = EveryEpoch()
        self._require_labels(data, label_cols)
        dataset = self._dataset(data, validation_data, feature_cols, label_cols, batch_size)
        options = {"session_config": session_config, "model_dir": self.model_dir}
        options |= {"clip_norm": self._clipping.norm, "clip_value": self._clipping.bounds}
        optimizer = self._optimizer(
            dataset, Split.VALIDATION in distributed(dataset).splits, feed_dict, options
        )
        run = run_of(optimizer)
        self._attach_summaries(optimizer, self.model_dir)
        if self._checkpoint is not None:
            optimizer.load_checkpoint(*self._checkpoint)
            self._checkpoint, self._last_run = None, None
            if epochs and (done := run.trainer.state.position.epochs):
                warn(
                    f"fit trains {epochs} more epochs after the checkpoint's {done}, where Orca "
                    f"stopped at epoch {epochs}; pass the number of epochs that are left"
                )
        last, self._last_run = self._last_run, run
        self.history: History = run.fit(epochs, last, checkpoint_trigger)
        return self

    def predict(
        self,
        data: Any,
        batch_size: int = 4,
        feature_cols: Sequence[str] | None = None,
        auto_shard_files: bool = False,
    ) -> Any:
        self._require_loaded()
        if not isinstance(data, DataFrame):
            data = self._dataset(data, None, feature_cols, None, batch_size, with_labels=False)
            feature_cols = None
        return self._predictor().predict(data, feature_cols, batch_per_thread=batch_size)

    def evaluate(
        self,
        data: Any,
        batch_size: int = 32,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        auto_shard_files: bool = False,
    ) -> dict[str, float]:
        self._require_loaded()
        self._require_labels(data, label_cols)
        return self._evaluate(self._dataset(data, None, feature_cols, label_cols, batch_size))

    def load_orca_checkpoint(self, path: Path, version: int | None = None) -> None:
        """The next ``fit`` resumes from this checkpoint, which tfspark must have written."""
        self._checkpoint = path, version

    def set_l2_norm_gradient_clipping(self, clip_norm: float) -> None:
        self._clipping = self._clipping.by_norm(clip_norm)

    def set_constant_gradient_clipping(self, min: float, max: float) -> None:
        self._clipping = self._clipping.by_value((min, max))

    def clear_gradient_clipping(self) -> None:
        self._clipping = Clipping()

    def shutdown(self) -> None:
        self._last_run = None

    def _require_loaded(self) -> None:
        if self._checkpoint is not None:
            raise ValueError("load_orca_checkpoint takes effect in fit(); call fit(data, epochs=0)")

    def _require_labels(self, data: Any, label_cols: Any) -> None:
        if isinstance(data, DataFrame) and self._takes_labels and not label_cols:
            raise ValueError("a DataFrame needs label_cols, for training and for evaluation")

    def _dataset(
        self,
        data: Any,
        validation: Any,
        features: Any,
        labels: Any,
        rows: int,
        with_labels: bool = True,
    ) -> TFDataset:
        fed = self._placeholders
        if isinstance(data, DataFrame):
            if not features:
                raise ValueError("a DataFrame needs feature_cols")
            if not isinstance(validation, DataFrame | None):
                raise TypeError("validation_data must be a DataFrame, as data is")
            columns = {"feature_cols": features, "labels_cols": labels}
            columns = columns if fed is None else fed.columns(features, labels)
            return TFDataset.from_dataframe(
                data, batch_size=rows, validation_df=validation, **columns
            )
        if features or labels:
            warn("feature_cols and label_cols choose a DataFrame's columns, and are not used here")
        if isinstance(data, TFDataset):
            if validation is not None:
                raise ValueError("a TFDataset has its own validation records")
            return data
        given = [data] if validation is None else [data, validation]
        if isinstance(data, _TF_DATA):
            if not isinstance(validation, _TF_DATA | None):
                raise TypeError("validation_data must be a tf.data.Dataset, as data is")
            splits = [each if fed is None else fed.elements(each, with_labels) for each in given]
            other = None if validation is None else splits[1]
            return TFDataset.from_tf_data_dataset(splits[0], rows, validation_dataset=other)
        if isinstance(data, Mapping) and "x" in data:
            if not all(isinstance(each, Mapping) and "x" in each for each in given):
                raise TypeError("validation_data must be a dict with 'x' and 'y', as data is")
            if unused := [key for key in data if key not in ("x", "y")]:
                warn(f"only the data's 'x' and 'y' are used, and not {unused}")
            splits = [tuple(each[key] for key in "xy" if key in each) for each in given]
            splits = [each if fed is None else fed.arrays(each, with_labels) for each in splits]
            other = None if validation is None else splits[1]
            return TFDataset.from_ndarrays(splits[0], rows, val_tensors=other)
        raise TypeError(
            "data must be a Spark DataFrame, a tf.data.Dataset, a TFDataset or a dict with 'x' and "
            f"'y', not a {type(data).__name__}"
        )

    @property
    @abstractmethod
    def _takes_labels(self) -> bool: ...

    @abstractmethod
    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> BaseOptimizer: ...

    @abstractmethod
    def _predictor(self) -> TFPredictor: ...

    @abstractmethod
    def _evaluate(self, dataset: TFDataset) -> dict[str, float]: ...


class GraphEstimator(Estimator):
    """An estimator for a graph on placeholders.

    With a ``tf.train`` optimizer, ``clip_norm`` clips each gradient separately, before
    ``clip_value`` acts. With an optim method, both act as in ``TFOptimizer``.
    """

    _placeholders: Placeholders

    def __init__(
        self,
        *,
        inputs: Any,
        outputs: Any = None,
        labels: Any = None,
        loss: tf.Tensor | None = None,
        optimizer: Any = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        clip_norm: float | None = None,
        clip_value: float | tuple[float, float] | None = None,
        updates: Sequence[Any] | None = None,
        sess: tf.Session | None = None,
        model_dir: Path | None = None,
        backend: str = "bigdl",
    ) -> None:
        super().__init__(model_dir)
        self.inputs, self.outputs, self.labels, self.loss = inputs, outputs, labels, loss
        self.optimizer, self.train_op = optimizer, None
        self.metrics, self.updates = dict(metrics or {}), updates
        self._clipping = Clipping.of(clip_value, clip_norm)
        self._clips_separately = True
        self._placeholders = Placeholders(inputs, labels)
        graph = self._placeholders.graph
        with graph.as_default():
            known = set(tf.global_variables())
            if isinstance(optimizer, tf.train.Optimizer) and loss is not None:
                is_wrapped = isinstance(optimizer, ZooOptimizer)
                wrapped = optimizer if is_wrapped else ZooOptimizer(optimizer)
                pairs = wrapped.compute_gradients(loss)
                self._gradients = [pair for pair in pairs if pair[0] is not None]
                self.train_op = optimizer.apply_gradients(pairs)
            self.sess = sess or new_session(graph)
            fresh = [v for v in tf.global_variables() if sess is None or v not in known]
            self.sess.run(tf.variables_initializer(fresh))

    def set_l2_norm_gradient_clipping(self, clip_norm: float) -> None:
        """Clip all gradients together, whatever the optimizer."""
        super().set_l2_norm_gradient_clipping(clip_norm)
        self._clips_separately = False

    def save_tf_checkpoint(self, path: Path) -> None:
        checkpoints.save_tf_checkpoint(self.sess, path)

    def load_tf_checkpoint(self, path: Path) -> None:
        checkpoints.load_tf_checkpoint(self.sess, path)

    save, load = save_tf_checkpoint, load_tf_checkpoint

    def get_model(self) -> tf.Session:
        return self.sess

    @property
    def _all_metrics(self) -> dict[str, tf.Tensor]:
        """The user's metrics, and then the loss unless one of them has its name."""
        has_loss = self.loss is None or "loss" in self.metrics
        return self.metrics if has_loss else {**self.metrics, "loss": self.loss}

    @property
    def _takes_labels(self) -> bool:
        return self.labels is not None

    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> BaseOptimizer:
        if self.loss is None or self.optimizer is None:
            raise ValueError("fit needs an estimator that was made with loss= and optimizer=")
        inputs = self._placeholders.nested_as(distributed(dataset).schema)
        options |= {"sess": self.sess, "dataset": dataset, "inputs": inputs}
        options |= {"updates": self.updates, "tensor_with_value": feed_dict}
        options["metrics"] = self._all_metrics if validates else None
        if self.train_op is None:
            return TFOptimizer(self.loss, self.optimizer, **options)
        norm, bounds = options.pop("clip_norm"), options.pop("clip_value")
        if norm is not None and self._clips_separately:
            return TFOptimizer.from_train_op(self._clipping_op(norm, bounds), self.loss, **options)
        made = TFOptimizer.from_train_op(self.train_op, self.loss, **options)
        run_of(made).clipping = Clipping(bounds, norm)
        return made

    def _clipping_op(self, norm: float, bounds: tuple[float, float] | None) -> tf.Operation:
        """Build a train op that clips each gradient separately and shares ``train_op``'s state."""
        clipped = []
        with self.sess.graph.as_default():
            for gradient, variable in self._gradients:
                if isinstance(gradient, tf.IndexedSlices):  # repeated rows must be added up first
                    rows = variable.shape.as_list()[0]
                    gradient = tf.unsorted_segment_sum(gradient.values, gradient.indices, rows)
                gradient = tf.clip_by_norm(gradient, norm)
                if bounds is not None:
                    gradient = tf.clip_by_value(gradient, *bounds)
                clipped.append((gradient, variable))
            return self.optimizer.apply_gradients(clipped)

    def _predictor(self) -> TFPredictor:
        if self.outputs is None:
            raise ValueError("predict needs an estimator that was made with outputs=")
        return TFPredictor(self.sess, self.outputs, self.inputs)

    def _evaluate(self, dataset: TFDataset) -> dict[str, float]:
        if not (metrics := self._all_metrics):
            raise ValueError("evaluate needs an estimator that was made with loss= or metrics=")
        inputs = self._placeholders.nested_as(distributed(dataset).schema)
        predictor = TFPredictor(self.sess, list(metrics.values()), inputs)
        return predictor.evaluate(dataset, metrics=metrics)


class KerasEstimator(Estimator):
    def __init__(self, model: Any, metrics: Any, optimizer: Any, model_dir: Path | None) -> None:
        super().__init__(model_dir)
        self.model, self.metrics, self.optimizer = model, metrics, optimizer

    def save_keras_model(self, path: Path, overwrite: bool = True) -> None:
        keras_files.save(self.model.save, path, overwrite)

    save = save_keras_model

    def load(self, path: Path) -> None:
        self.model, self._last_run = keras_files.load_model(path), None

    def save_keras_weights(self, filepath: Path, *arguments: Any, **options: Any) -> None:
        keras_files.save(self.model.save_weights, filepath, *arguments, **options)

    def load_keras_weights(self, filepath: Path, by_name: bool = False) -> None:
        keras_files.load_weights(self.model, filepath, by_name=by_name)

    def get_model(self) -> Any:
        return self.model

    @property
    def _takes_labels(self) -> bool:
        return bool(getattr(self.model, "loss", None))

    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> BaseOptimizer:
        if feed_dict:
            raise ValueError("feed_dict is for an estimator from a graph")
        metrics = self.metrics if validates else None
        return TFOptimizer.from_keras(
            self.model, dataset, metrics=metrics, optimizer=self.optimizer, **options
        )

    def _predictor(self) -> TFPredictor:
        return TFPredictor.from_keras(self.model)

    def _evaluate(self, dataset: TFDataset) -> dict[str, float]:
        return Results(self._predictor().evaluate(dataset, self.metrics), {})
