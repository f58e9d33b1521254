"""``KerasModel``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from pyspark import RDD
from pyspark.sql import DataFrame

from tfspark.arguments import whole
from tfspark.data.dataset import TFDataset
from tfspark.errors import without_our_frames
from tfspark.optim.triggers import EveryEpoch
from tfspark.predict.predictor import Columns, TFPredictor
from tfspark.program.keras.flavours import flavour_of
from tfspark.train.optimizer import Methods, TFOptimizer

_DELEGATED = frozenset(
    [
        "get_weights",
        "set_weights",
        "save_weights",
        "load_weights",
        "metrics_names",
        "train_on_batch",
        "test_on_batch",
        "predict_on_batch",
    ]
)


class KerasModel:
    """``fit``, ``evaluate`` and ``predict`` for a compiled Keras model, on Spark.

    Records that Spark holds are always handled there. Arrays go to Keras on the driver, unless
    ``distributed``. ``get_weights``, ``save_weights`` and the like are those of ``model``.

    Args:
        model_dir: A folder or fsspec URL for checkpoints.
        optimizer: An optim method to use in place of the model's own optimizer.
    """

    def __init__(
        self,
        model: Any,
        model_dir: str | os.PathLike[str] | None = None,
        optimizer: Methods | None = None,
    ) -> None:
        flavour_of(model)
        self.model, self.model_dir, self.optimizer = model, model_dir, optimizer
        self._last: TFOptimizer | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _DELEGATED:
            raise AttributeError(f"KerasModel has no {name!r}; the Keras model is its .model")
        return getattr(self.model, name)

    @without_our_frames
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
        """Train for ``epochs`` more epochs. It returns tfspark's ``History``, or locally Keras's.

        On Spark, ``options`` are those of ``TFOptimizer.from_keras``; for arrays also Keras's
        ``sample_weight`` and ``shuffle``, and ``seed``. Locally they go to ``model.fit``.
        """
        if isinstance(x, RDD | DataFrame):
            raise TypeError("x must be arrays or a TFDataset; see TFDataset.from_dataframe")
        if not isinstance(x, TFDataset) and not distributed:
            local = {"batch_size": batch_size, "epochs": epochs, "validation_data": validation_data}
            return self.model.fit(x, y, **local, **options)
        if options.pop("callbacks", None):
            raise ValueError(
                "Keras's callbacks cannot run on the workers; use TFOptimizer.from_keras with "
                "triggers, such as EarlyStopping, and summaries"
            )
        if "verbose" in options:
            options["progress"] = bool(options.pop("verbose"))
        if "validation_split" in options:
            options["val_split"] = options.pop("validation_split")
        if not isinstance(x, TFDataset):
            x = _dataset(x, y, batch_size, validation_data, options)
        elif not (y is None and validation_data is None and batch_size in (None, x.batch_size)):
            raise ValueError("a TFDataset has its own labels, batch size and validation records")
        options = {"model_dir": self.model_dir, "optimizer": self.optimizer, **options}
        optimizer = TFOptimizer.from_keras(self.model, x, **options)
        self._last, last = optimizer, self._last
        return optimizer._fit(whole("epochs", epochs), EveryEpoch(), after=last)

    @without_our_frames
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
        """The loss and each compiled metric, by name.

        ``sample_weight`` is an array beside arrays, and otherwise the name of an input.
        """
        if not isinstance(x, TFDataset | RDD | DataFrame):
            if not distributed:
                return self._evaluate_locally(x, y, batch_per_thread, sample_weight)
            x, sample_weight = _records(x, y, sample_weight), None
        predictor = TFPredictor.from_keras(self.model, sample_weight=sample_weight)
        return predictor.evaluate(
            x, feature_cols=feature_cols, labels_cols=labels_cols, batch_per_thread=batch_per_thread
        )

    @without_our_frames
    def predict(
        self,
        x: Any,
        batch_per_thread: int | None = None,
        distributed: bool = False,
        *,
        feature_cols: Columns | None = None,
    ) -> Any:
        """Arrays for arrays; otherwise as ``TFPredictor.predict``."""
        predictor = TFPredictor.from_keras(self.model)
        if isinstance(x, TFDataset | RDD | DataFrame):
            return predictor.predict(x, feature_cols, batch_per_thread=batch_per_thread)
        if not distributed:
            return self.model.predict(x, batch_size=batch_per_thread, verbose=0)
        rows = predictor.predict((x,), batch_per_thread=batch_per_thread).collect()
        return tf.nest.map_structure(lambda *each: np.stack(each), *rows) if rows else np.empty(0)

    def save_model(self, path: str | os.PathLike[str], overwrite: bool = True) -> None:
        self.model.save(os.fspath(path), overwrite=overwrite)

    @classmethod
    def load_model(cls, path: str | os.PathLike[str], **options: Any) -> KerasModel:
        """By the Keras that ``tf.keras`` is, to whose ``load_model`` the ``options`` go."""
        import tensorflow

        return cls(tensorflow.keras.models.load_model(os.fspath(path), **options))

    def _evaluate_locally(self, x: Any, y: Any, rows: int | None, weights: Any) -> dict[str, float]:
        options = {"batch_size": rows, "sample_weight": weights, "verbose": 0}
        if tf.executing_eagerly():
            return self.model.evaluate(x, y, return_dict=True, **options)
        values = tf.nest.flatten(self.model.evaluate(x, y, **options))
        return dict(zip(self.model.metrics_names, map(float, values), strict=True))


def _records(x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
    if isinstance(x, Mapping | list | tuple) or hasattr(x, "__array__"):
        return tuple(part for part in (x, y, weights) if part is not None)
    raise TypeError(f"x must be arrays or a TFDataset, not a {type(x).__name__}")


def _dataset(
    x: Any, y: Any, batch_size: int | None, validation: Any, options: dict[str, Any]
) -> TFDataset:
    """It takes its own arguments out of ``options``."""
    records = _records(x, y, options.pop("sample_weight", None))
    if validation is not None:
        validation = tuple(validation)
        if len(validation) + 1 == len(records):  # unweighted, beside weighted training records
            rows = len(tf.nest.flatten(validation)[0])

            def ones(weights: np.ndarray) -> np.ndarray:
                return np.ones((rows, *weights.shape[1:]), weights.dtype)

            validation = (*validation, tf.nest.map_structure(ones, records[-1]))
    return TFDataset.from_ndarrays(
        records,
        batch_size or -1,
        val_tensors=validation,
        shuffle=options.pop("shuffle", True),
        seed=options.pop("seed", None),
    )
