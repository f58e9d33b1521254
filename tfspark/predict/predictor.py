"""``TFPredictor``, which scores and evaluates a model on records in Spark."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.data.binding import ModelInputs
from tfspark.data.schema import Schema, Split
from tfspark.dataset import TFDataset, distributed
from tfspark.errors import filter_traceback
from tfspark.frontends.base import Frontend
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.frontends.tensors import TensorFrontend
from tfspark.log import warn
from tfspark.predict import evaluation
from tfspark.predict.arrays import transformed_arrays
from tfspark.predict.columns import Columns, bind_columns, named_columns, string_types
from tfspark.spark.core import RDD
from tfspark.spark.scoring.records import DEFAULT_ROWS, Records
from tfspark.spark.sources.dataframe import require_frame

_KERAS_ROWS = 32  # in a batch of ``model.evaluate``


class TFPredictor:
    """Runs a trained model on records in Spark. For a Keras model, use ``from_keras``.

    Args:
        sess: The session that holds the weights.
        outputs: A tensor, or nested lists and dicts of tensors, each with one row for each record.
            As in TFPark, a list of one tensor means that tensor.
        inputs: The placeholders to feed, if they are not a dataset's ``tensors``.
        dataset: The records to score by default. If None, the dataset under ``outputs``.
        feed_dict: Values for other placeholders. Those in a ``TFOptimizer``'s
            ``tensor_with_value`` already have their validation values.

    Example:
        >>> import tensorflow.compat.v1 as tf
        >>> from tfspark import TFPredictor, init_nncontext
        >>> records = init_nncontext().parallelize([1.0, 2.0], 1)
        >>> with tf.Graph().as_default(), tf.Session() as sess:
        ...     x = tf.placeholder(tf.float32, [None])
        ...     doubled = TFPredictor(sess, 2 * x, inputs=x).predict(records)
        >>> [float(value) for value in doubled.collect()]
        [2.0, 4.0]
    """

    @filter_traceback
    def __init__(
        self,
        sess: tf.Session,
        outputs: Any,
        inputs: Any = None,
        dataset: TFDataset | None = None,
        *,
        feed_dict: Mapping[tf.Tensor, Any] | None = None,
    ) -> None:
        frontend = TensorFrontend(sess, outputs, inputs, feed_dict)
        self._start(frontend, dataset, frontend.dataset)

    def _start(
        self, frontend: Frontend, dataset: TFDataset | None, built_on: TFDataset | None = None
    ) -> Self:
        if not isinstance(dataset, TFDataset | None):
            raise TypeError(
                f"dataset must be a TFDataset, not a {type(dataset).__name__}; pass other records "
                "to predict()"
            )
        self._frontend, self._was_given_dataset = frontend, dataset is not None
        self.dataset = built_on if dataset is None else dataset
        return self

    @classmethod
    def from_outputs(
        cls, sess: tf.Session, outputs: Any, *, feed_dict: Mapping[tf.Tensor, Any] | None = None
    ) -> TFPredictor:
        """Make a predictor for outputs that are built on a dataset's ``tensors``.

        Args:
            sess, outputs, feed_dict: As in ``TFPredictor``.

        Returns:
            A predictor that scores that dataset by default.
        """
        return cls(sess, outputs, feed_dict=feed_dict)

    @classmethod
    def from_keras(
        cls, keras_model: Any, dataset: TFDataset | None = None, *, sample_weight: str | None = None
    ) -> TFPredictor:
        """Make a predictor for a Keras 3 or tf-keras model.

        Args:
            keras_model: The model. ``evaluate`` needs it compiled.
            dataset: The records to score by default.
            sample_weight: The name of the input that holds each record's weight in ``evaluate``.

        Returns:
            A predictor that reads the model's weights anew on each call.
        """
        return cls.__new__(cls)._start(KerasFrontend(keras_model, sample_weight), dataset)

    @filter_traceback
    def predict(
        self,
        data: Any = None,
        feature_cols: Columns | None = None,
        *,
        batch_per_thread: int | None = None,
        output_col: str = "prediction",
    ) -> RDD | DataFrame:
        """Predict for each record, with the weights as they are now. Labels are not needed.

        Each record gets the prediction that it gets alone, whatever its neighbours are.

        Args:
            data: A ``TFDataset``, an RDD, a DataFrame or arrays; by default ``dataset``. All
                but a ``TFDataset`` are read as ``dataset`` is, through its ``val_transform``
                and its maps.
            feature_cols: The DataFrame's columns, as a list or as a dict by input. Columns bind
                to the inputs of their names or, if no name agrees, by position.
            batch_per_thread: The number of records in one run of the model. By default it is
                chosen from the bytes that a record needs in the model.
            output_col: The name of the column that is added to a DataFrame.

        Returns:
            For records from a DataFrame, that DataFrame with ``output_col``. Otherwise an RDD of
            predictions in the records' order. Both are lazy.
        """
        records = self._records(data, feature_cols, None, batch_per_thread)
        model = self._frontend.prediction(records.schema)
        return records.predictions(records.batch_predictor(model), output_col)

    @filter_traceback
    def evaluate(
        self,
        data: Any = None,
        val_method: Any = None,
        *,
        labels: Any = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        feature_cols: Columns | None = None,
        labels_cols: Columns | None = None,
        batch_per_thread: int | None = None,
    ) -> dict[str, float]:
        """Compute metrics over all records.

        Args:
            data: Records with labels, in any form that ``predict`` takes.
            val_method: One or more validation methods, such as ``Top1Accuracy()``.
            labels: The tensors that ``val_method`` compares the outputs with. By default they are
                the records' inputs that the outputs do not depend on.
            metrics: Scalar tensors by name, such as the loss, each averaged over the records.
            feature_cols, labels_cols: The DataFrame's columns, as in ``predict``.
            batch_per_thread: The number of records in one run of the model.

        Returns:
            Each metric's value by name. A Keras model adds its loss and its compiled metrics.
        """
        self._check_split(data)
        records = self._records(data, feature_cols, labels_cols or [], batch_per_thread)
        model = self._frontend.evaluation(records.schema, val_method, labels, metrics)
        own_rows = _KERAS_ROWS if isinstance(self._frontend, KerasFrontend) else None
        return evaluation.evaluate(model, records, own_rows)

    def _records(
        self, data: Any, features: Columns | None, labels: Columns | None, rows: int | None
    ) -> Records:
        """``labels`` is None when none are needed."""
        if data is None and self.dataset is None:
            raise ValueError("there is no dataset to score; pass one, or an RDD or a DataFrame")
        data = self.dataset if data is None else data
        is_frame = hasattr(type(data), "sparkSession")
        if (features or labels) and not is_frame:
            raise ValueError("feature_cols and labels_cols go with a DataFrame")
        if is_frame:
            require_frame("data", data, may_stream=labels is None)
            records = self._frame_records(data, features, labels)
        elif isinstance(data, TFDataset):
            records = _records_of(data, keeps_frame=labels is None)
        elif not isinstance(data, RDD):
            records = self._array_records(data)
        elif (known := self._known(None, labels)) is not None:
            records = known.with_data(data, {})
        else:
            records = _records_of(TFDataset.from_rdd(data, batch_per_thread=DEFAULT_ROWS))
        if rows is not None:
            return records.with_rows("batch_per_thread", rows)
        source = data if isinstance(data, TFDataset) else self.dataset
        if source is None:
            return replace(records, rows=None, is_limited=False)
        own = _records_of(source)
        return replace(records, rows=own.rows, is_limited=own.is_limited)

    def _array_records(self, arrays: Any) -> Records:
        if self.dataset is not None and _records_of(self.dataset).for_others().is_processed:
            return transformed_arrays(arrays, distributed(self.dataset))
        return _records_of(TFDataset.from_ndarrays(arrays, batch_per_thread=DEFAULT_ROWS))

    def _frame_records(
        self, frame: DataFrame, features: Columns | None, labels: Columns | None
    ) -> Records:
        if (known := self._known(features, labels)) is not None:
            schema = known.frame_schema
            if known.transform is not None:
                model = ModelInputs.of(schema)
            elif known.maps is None:
                model = self._frontend.model_inputs(schema)
            else:
                model = ModelInputs(
                    known.needed(self._frontend.model_inputs(known.schema).features)
                )
            return known.with_data(frame, bind_columns(schema, model, features, labels))
        if not features:
            raise ValueError("name the DataFrame's columns for the model in feature_cols")
        # A stream cannot be read now, so only its schema says what the columns hold.
        seen = frame.sparkSession.createDataFrame([], frame.schema) if frame.isStreaming else frame
        made = TFDataset.from_dataframe(
            seen,
            features,
            labels,
            batch_per_thread=DEFAULT_ROWS,
            types=string_types(frame, features),
        )
        return _records_of(made).with_data(frame, {})

    def _known(self, features: Columns | None, labels: Columns | None) -> Records | None:
        """The records' format, if the dataset or the model gives it without a scan of the data."""
        if self.dataset is not None:
            return _records_of(self.dataset).for_others()
        schema: Schema | None = None if labels is not None else self._frontend.input_schema()
        if schema is None or len(named_columns(features)) not in (0, len(schema.specs)):
            return None
        return Records(schema, schema)

    def _check_split(self, data: Any) -> None:
        dataset = self.dataset if data is None else data
        if not isinstance(dataset, TFDataset):
            return
        if Split.VALIDATION in distributed(dataset).splits:
            remedy = "a dataset of only those"
            if dataset is self.dataset or not _records_of(dataset).for_others().is_processed:
                remedy = "dataset.val_rdd or dataset.rdd, or the DataFrame that they came from"
            raise ValueError(
                "the dataset has both training and validation records; to say which are to be "
                f"evaluated, pass {remedy}"
            )
        if data is None and not self._was_given_dataset and dataset.batch_size > 0:
            warn(
                "evaluate() scores the training records that the outputs are built on; pass the "
                "records to evaluate on"
            )


def _records_of(dataset: TFDataset, keeps_frame: bool = True) -> Records:
    """Doubles stay doubles, and the model narrows them if it takes less."""
    return Records.from_dataset(distributed(dataset).with_doubles(), keeps_frame)


def predictor_rows(predictor: TFPredictor, data: Any, batch_per_thread: int | None) -> list[Any]:
    """Each record's prediction, collected on the driver."""
    records = predictor._records(data, None, None, batch_per_thread)
    return records.collect(records.batch_predictor(predictor._frontend.prediction(records.schema)))


def stacked(*rows: np.ndarray) -> np.ndarray:
    """One output of all records as one array, which is of objects if their shapes differ."""
    if len({np.shape(row) for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))
