"""``KerasModel``, which offers Keras's ``fit``, ``evaluate`` and ``predict`` on Spark."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.arguments import check_int
from tfspark.dataset import TFDataset
from tfspark.errors import filter_traceback
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.predict.columns import Columns
from tfspark.predict.predictor import TFPredictor, predictor_rows, stacked
from tfspark.spark.core import RDD
from tfspark.train import keras_files
from tfspark.train.config import Methods
from tfspark.train.keras_inputs import Fit, array_records, is_pipeline, scored_pipeline
from tfspark.train.optimizer import TFOptimizer, run_of
from tfspark.train.pandas_inputs import for_keras
from tfspark.train.run import TrainingRun
from tfspark.triggers import AfterEpochs

_DELEGATED = {
    "get_weights",
    "set_weights",
    "metrics_names",
    "train_on_batch",
    "test_on_batch",
    "predict_on_batch",
}


class KerasModel:
    """Keras's ``fit``, ``evaluate`` and ``predict`` for a compiled model, on Spark.

    Records that Spark holds are always handled there. Arrays, a ``tf.data`` dataset and a
    ``PyDataset`` go to Keras on the driver, unless ``distributed``. The columns of a pandas
    DataFrame bind to several inputs or outputs by name. ``get_weights``, ``train_on_batch`` and the
    like are those of ``model``.

    Args:
        model: A compiled Keras 3 or tf-keras model. It is trained in place.
        model_dir: A folder or URL for checkpoints.
        optimizer: An optim method to use in place of the model's own optimizer.

    Example:
        >>> import keras, numpy as np
        >>> from tfspark import KerasModel, init_nncontext
        >>> sc = init_nncontext()
        >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = np.linspace(-1, 1, 8, dtype="float32")[:, None]
        >>> history = KerasModel(model).fit(x, 2 * x, 4, epochs=2, distributed=True, verbose=0)
        >>> history.epochs[1]["loss"] < history.epochs[0]["loss"]
        True
    """

    def __init__(
        self,
        model: Any,
        model_dir: str | os.PathLike[str] | None = None,
        optimizer: Methods | None = None,
    ) -> None:
        adapter_for(model)
        self.model, self.model_dir, self.optimizer = model, model_dir, optimizer
        self._last_run: TrainingRun | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _DELEGATED:
            raise AttributeError(f"KerasModel has no {name!r}; the Keras model is its .model")
        return getattr(self.model, name)

    @filter_traceback
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        validation_data: Any = None,
        distributed: bool = False,
        **options: Any,
    ) -> Any:
        """Train for more epochs.

        Args:
            x: Arrays, a pandas or a Spark DataFrame, a ``tf.data`` dataset, a ``PyDataset``, or a
                ``TFDataset``, which holds its own labels, batch size and validation records.
            y: The labels of arrays.
            batch_size: The records in one step, over all workers.
            epochs: How many epochs to add.
            validation_data: ``(x, y)``, ``(x, y, sample_weight)``, a ``tf.data`` dataset or a
                ``PyDataset``. With a Spark DataFrame, it is another.
            distributed: Whether records on the driver are trained on Spark. With a ``model_dir``
                or an ``optimizer`` they always are.
            **options: Locally, arguments of ``model.fit``. On Spark, those of
                ``TFOptimizer.from_keras``, and Keras's ``callbacks``, ``verbose``,
                ``initial_epoch``, ``steps_per_epoch`` and four ``validation_*`` arguments. All but
                a ``TFDataset`` also take ``sample_weight``, ``shuffle``, ``seed``, ``pad_values``
                and ``max_bad_records``. A Spark DataFrame needs ``feature_cols`` and
                ``labels_cols``, and takes ``shapes`` and ``types``. ``warm_start`` and
                ``allow_unmatched`` are the arguments of ``TFOptimizer.warm_start``, and make
                arrays train on Spark.

        Returns:
            tfspark's ``History``, or Keras's after a local fit.
        """
        if isinstance(x, RDD):
            raise TypeError("x must be arrays or a TFDataset; see TFDataset.from_rdd")
        _check_columns(x, options.get("feature_cols"), options.get("labels_cols"))
        source, allowed = options.pop("warm_start", None), options.pop("allow_unmatched", False)
        if source is None and self._fits_locally(x, distributed):
            if isinstance(validation_data, list | tuple) and len(validation_data) > 1:
                val_x, val_y, *rest = validation_data
                validation_data = (*for_keras(self.model, val_x, val_y), *rest)
            local = {"batch_size": batch_size, "epochs": epochs, "validation_data": validation_data}
            return self.model.fit(*for_keras(self.model, x, y), **local, **options)
        callbacks = options.pop("callbacks", None) or ()
        if "verbose" in options:
            options["progress"] = bool(options.pop("verbose"))
        done = check_int("initial_epoch", options.pop("initial_epoch", 0))
        epochs = max(0, check_int("epochs", epochs) - done)
        last = self._last_run if source is None else None
        counted = 0 if last is None else last.trainer.state.position.epochs
        validates = AfterEpochs(options.pop("validation_freq", 1), done - counted)
        fit = Fit(self.model, batch_size, range(counted, counted + epochs), options)
        dataset = fit.dataset(x, y, validation_data)
        optimizer = TFOptimizer.from_keras(self.model, dataset, **self._completed(options))
        if source is not None:
            optimizer.warm_start(source, allow_unmatched=allowed)
            run_of(optimizer).retrace_if_changed()
        self._last_run = run = run_of(optimizer)
        return run.fit(epochs, last, validates, callbacks, first_epoch=done)

    @filter_traceback
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_per_thread: int | None = None,
        distributed: bool = False,
        *,
        sample_weight: Any = None,
        feature_cols: Columns | None = None,
        labels_cols: Columns | None = None,
    ) -> dict[str, float]:
        """Compute the loss and the compiled metrics.

        Args:
            x: What ``fit`` takes, or an RDD.
            y: The labels of arrays.
            batch_per_thread: The records in one run of the model.
            distributed: Whether arrays are evaluated on Spark.
            sample_weight: An array if ``x`` has arrays, and otherwise the name of an input.
            feature_cols, labels_cols: The columns to read from a Spark DataFrame.

        Returns:
            A dict of the values by name.
        """
        _check_columns(x, feature_cols, labels_cols)
        if distributed and is_pipeline(x):
            x = scored_pipeline(x)
        if not isinstance(x, TFDataset | RDD | DataFrame):
            if not distributed:
                return self._evaluate_locally(x, y, batch_per_thread, sample_weight)
            x, sample_weight = array_records(self.model, x, y, sample_weight), None
        elif y is not None or not isinstance(sample_weight, str | None):
            raise ValueError(
                "records in Spark hold their own labels and weights; leave out y, and give "
                "sample_weight the name of an input"
            )
        predictor = TFPredictor.from_keras(self.model, sample_weight=sample_weight)
        return predictor.evaluate(
            x, feature_cols=feature_cols, labels_cols=labels_cols, batch_per_thread=batch_per_thread
        )

    @filter_traceback
    def predict(
        self,
        x: Any,
        batch_per_thread: int | None = None,
        distributed: bool = False,
        *,
        feature_cols: Columns | None = None,
    ) -> Any:
        """Run the model on each record.

        Args:
            x: What ``fit`` takes, or an RDD.
            batch_per_thread: The records in one run of the model.
            distributed: Whether arrays are scored on Spark.
            feature_cols: The columns to read from a Spark DataFrame.

        Returns:
            Arrays for arrays or pandas, and otherwise what ``TFPredictor.predict`` returns.
        """
        _check_columns(x, feature_cols)
        predictor = TFPredictor.from_keras(self.model)
        if isinstance(x, TFDataset | RDD | DataFrame):
            return predictor.predict(x, feature_cols, batch_per_thread=batch_per_thread)
        if not distributed:
            x, _ = for_keras(self.model, x, None)
            return self.model.predict(x, batch_size=batch_per_thread, verbose=0)
        x = scored_pipeline(x) if is_pipeline(x) else array_records(self.model, x)
        rows = predictor_rows(predictor, x, batch_per_thread)
        return tf.nest.map_structure(stacked, *rows) if rows else np.empty(0)

    def save_model(self, path: str | os.PathLike[str], overwrite: bool = True) -> None:
        """Save the model with Keras's ``model.save``.

        Args:
            path: The file, such as ``model.keras``, or its URL.
            overwrite: Whether to replace an existing file. If not, Keras asks about a local file,
                and a URL is refused.
        """
        keras_files.save(self.model.save, path, overwrite)

    @classmethod
    def load_model(cls, path: str | os.PathLike[str], **options: Any) -> KerasModel:
        """Load a model with ``tf.keras.models.load_model``.

        Args:
            path: What ``save_model`` wrote.
            **options: Arguments of that function, such as ``custom_objects``.

        Returns:
            A ``KerasModel`` around the loaded model.
        """
        return cls(keras_files.load_model(path, **options))

    def save_weights(self, filepath: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Save the weights with Keras's ``model.save_weights``.

        Args:
            filepath: The file, such as ``model.weights.h5``, or its URL.
            *args, **options: Arguments of that method, such as ``overwrite``.
        """
        keras_files.save(self.model.save_weights, filepath, *args, **options)

    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        """Load the weights with Keras's ``model.load_weights``.

        Args:
            filepath: What ``save_weights`` wrote.
            *args, **options: Arguments of that method, such as ``skip_mismatch``.

        Returns:
            What that method returns.
        """
        return keras_files.load_weights(self.model, filepath, *args, **options)

    def _completed(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"model_dir": self.model_dir, "optimizer": self.optimizer, **options}

    def _fits_locally(self, x: Any, distributed: bool) -> bool:
        """Keras's own ``fit`` can neither write checkpoints nor run an optim method."""
        needs_spark = self.model_dir is not None or self.optimizer is not None
        return not (distributed or needs_spark or isinstance(x, TFDataset | DataFrame))

    def _evaluate_locally(self, x: Any, y: Any, rows: int | None, weights: Any) -> dict[str, float]:
        options = {"batch_size": rows, "sample_weight": weights, "verbose": 0}
        x, y = for_keras(self.model, x, y)
        if tf.executing_eagerly():
            return self.model.evaluate(x, y, return_dict=True, **options)
        values = tf.nest.flatten(self.model.evaluate(x, y, **options))
        return dict(zip(self.model.metrics_names, map(float, values), strict=True))


def _check_columns(x: Any, *names: Columns | None) -> None:
    if not hasattr(type(x), "sparkSession") and any(each is not None for each in names):
        raise ValueError(
            "feature_cols and labels_cols go with a Spark DataFrame; select those of a pandas "
            "DataFrame, as in df[columns]"
        )
