"""Orca's ``Estimator`` for TensorFlow 1."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.compat.paths import ADVICE
from tfspark.compat.tfpark import Summaries
from tfspark.data.dataset import TFDataset
from tfspark.optim.clipping import Clipping
from tfspark.optim.triggers import Trigger
from tfspark.optim.zoo_optimizer import ZooOptimizer
from tfspark.predict.predictor import TFPredictor
from tfspark.program import describe
from tfspark.program.home import new_session
from tfspark.train.history import History
from tfspark.train.optimizer import TFOptimizer

Path = str | os.PathLike[str]


class Estimator(Summaries, ABC):
    """``data`` is a DataFrame, a ``tf.data.Dataset``, a ``TFDataset`` or a dict of arrays."""

    def __init__(self, model_dir: Path | None) -> None:
        self.model_dir = model_dir
        self._clipping = Clipping()
        self._last: TFOptimizer | None = None
        self._checkpoint: tuple[Path, int | None] | None = None

    @staticmethod
    def from_graph(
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
    ) -> GraphEstimator:
        made = GraphEstimator(inputs, outputs, labels, loss, optimizer, sess, model_dir)
        made.metrics, made.updates = dict(metrics or {}), updates
        if clip_value is not None:
            made._clipping = made._clipping.by_value(clip_value)
        if clip_norm is not None:
            made.set_l2_norm_gradient_clipping(clip_norm)
        return made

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
        return Estimator.from_keras(tf.keras.models.load_model(os.fspath(path)))

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        validation_data: Any = None,
        session_config: tf.ConfigProto | None = None,
        checkpoint_trigger: Trigger | None = None,
        auto_shard_files: bool = False,
        feed_dict: Mapping[tf.Tensor, tuple[Any, Any]] | None = None,
    ) -> Estimator:
        """Train for ``epochs`` more epochs. Afterwards ``history`` is their ``History``."""
        dataset = self._dataset(data, validation_data, feature_cols, label_cols, batch_size)
        options = {"session_config": session_config, "model_dir": self.model_dir}
        options |= {"clip_norm": self._clipping.norm, "clip_value": self._clipping.bounds}
        optimizer = self._optimizer(dataset, validation_data is not None, feed_dict, options)
        self._watch(optimizer)
        last, self._last = self._last, optimizer
        if self._checkpoint is not None:
            optimizer.load_checkpoint(*self._checkpoint)
            self._checkpoint, last = None, None
        self.history: History = optimizer._fit(epochs, checkpoint_trigger, after=last)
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
            data, feature_cols = self._dataset(data, None, None, None, batch_size), None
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
        self._last = None

    def _require_loaded(self) -> None:
        if self._checkpoint is not None:
            raise ValueError("load_orca_checkpoint takes effect in fit(); call fit(data, epochs=0)")

    def _dataset(self, data: Any, held: Any, features: Any, labels: Any, rows: int) -> TFDataset:
        if isinstance(data, TFDataset):
            if held is not None:
                raise ValueError("a TFDataset has its own validation records")
            return data
        if isinstance(data, DataFrame):
            if not features:
                raise ValueError("a DataFrame needs feature_cols")
            declared = self._declared([*features, *(labels or ())])
            return TFDataset.from_dataframe(
                data, features, labels, rows, validation_df=held, **declared
            )
        if isinstance(data, tf.data.Dataset | tf.compat.v2.data.Dataset):
            return TFDataset.from_tf_data_dataset(data, rows, validation_dataset=held)
        if isinstance(data, Mapping) and "x" in data:
            own, other = (
                each and tuple(each[k] for k in "xy" if k in each) for each in (data, held)
            )
            return TFDataset.from_ndarrays(own, rows, val_tensors=other)
        raise TypeError(f"data cannot be a {type(data).__name__}; {ADVICE['XShards']}")

    def _declared(self, columns: Sequence[str]) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> TFOptimizer: ...

    @abstractmethod
    def _predictor(self) -> TFPredictor: ...

    @abstractmethod
    def _evaluate(self, dataset: TFDataset) -> dict[str, float]: ...


class GraphEstimator(Estimator):
    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        labels: Any,
        loss: tf.Tensor | None,
        optimizer: Any,
        sess: tf.Session | None,
        model_dir: Path | None,
    ) -> None:
        super().__init__(model_dir)
        self.inputs, self.outputs, self.labels, self.loss = inputs, outputs, labels, loss
        self.optimizer, self.train_op = optimizer, None
        self.metrics: dict[str, tf.Tensor] = {}
        self.updates: Sequence[Any] | None = None
        graph = describe.listed(inputs)[0].graph
        with graph.as_default():
            known = set(tf.global_variables())
            if isinstance(optimizer, tf.train.Optimizer):
                is_wrapped = isinstance(optimizer, ZooOptimizer)
                self.train_op = (optimizer if is_wrapped else ZooOptimizer(optimizer)).minimize(
                    loss
                )
            self.sess = sess or new_session(graph)
            fresh = [v for v in tf.global_variables() if sess is None or v not in known]
            self.sess.run(tf.variables_initializer(fresh))

    def save_tf_checkpoint(self, path: Path) -> None:
        with self.sess.graph.as_default():
            tf.train.Saver().save(self.sess, os.fspath(path))

    def load_tf_checkpoint(self, path: Path) -> None:
        with self.sess.graph.as_default():
            tf.train.Saver().restore(self.sess, os.fspath(path))

    save, load = save_tf_checkpoint, load_tf_checkpoint

    def get_model(self) -> tf.Session:
        return self.sess

    @property
    def _fed(self) -> Any:
        return self.inputs if self.labels is None else (self.inputs, self.labels)

    def _declared(self, columns: Sequence[str]) -> dict[str, Any]:
        pairs = list(zip(columns, describe.listed(self._fed), strict=False))
        return {
            "shapes": {name: tensor.shape[1:] for name, tensor in pairs if tensor.shape.rank},
            "types": {name: tensor.dtype for name, tensor in pairs},
        }

    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> TFOptimizer:
        if self.loss is None or self.optimizer is None:
            raise ValueError("fit needs an estimator that was made with loss= and optimizer=")
        options |= {"sess": self.sess, "dataset": dataset, "inputs": self._fed}
        options |= {"updates": self.updates, "tensor_with_value": feed_dict}
        options["metrics"] = {**self.metrics, "loss": self.loss} if validates else None
        if self.train_op is None:
            return TFOptimizer(self.loss, self.optimizer, **options)
        norm, bounds = options.pop("clip_norm"), options.pop("clip_value")
        made = TFOptimizer.from_train_op(self.train_op, self.loss, **options)
        made._clipping = Clipping(bounds, norm)
        return made

    def _predictor(self) -> TFPredictor:
        return TFPredictor(self.sess, self.outputs, self.inputs)

    def _evaluate(self, dataset: TFDataset) -> dict[str, float]:
        metrics = self.metrics if self.loss is None else {**self.metrics, "loss": self.loss}
        predictor = TFPredictor(self.sess, list(metrics.values()), self._fed)
        return predictor.evaluate(dataset, metrics=metrics)


class KerasEstimator(Estimator):
    def __init__(self, model: Any, metrics: Any, optimizer: Any, model_dir: Path | None) -> None:
        super().__init__(model_dir)
        self.model, self.metrics, self.optimizer = model, metrics, optimizer

    def save_keras_model(self, path: Path, overwrite: bool = True) -> None:
        self.model.save(os.fspath(path), overwrite=overwrite)

    save = save_keras_model

    def load(self, path: Path) -> None:
        self.model, self._last = tf.keras.models.load_model(os.fspath(path)), None

    def save_keras_weights(self, filepath: Path, **options: Any) -> None:
        self.model.save_weights(os.fspath(filepath), **options)

    def load_keras_weights(self, filepath: Path, by_name: bool = False) -> None:
        self.model.load_weights(os.fspath(filepath), by_name=by_name)

    def get_model(self) -> Any:
        return self.model

    def _optimizer(
        self, dataset: TFDataset, validates: bool, feed_dict: Any, options: dict[str, Any]
    ) -> TFOptimizer:
        if feed_dict:
            raise ValueError("feed_dict is for an estimator from a graph")
        metrics = self.metrics if validates else None
        return TFOptimizer.from_keras(
            self.model, dataset, metrics=metrics, optimizer=self.optimizer, **options
        )

    def _predictor(self) -> TFPredictor:
        return TFPredictor.from_keras(self.model)

    def _evaluate(self, dataset: TFDataset) -> dict[str, float]:
        return self._predictor().evaluate(dataset, self.metrics)
