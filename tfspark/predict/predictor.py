"""``TFPredictor``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf
from pyspark import RDD
from pyspark.sql import DataFrame

from tfspark.arguments import whole
from tfspark.data.dataset import TFDataset
from tfspark.data.spec import Layout
from tfspark.errors import without_our_frames
from tfspark.predict import evaluation
from tfspark.predict.preparing import scorer_of
from tfspark.predict.records import DEFAULT_ROWS, Records
from tfspark.predict.subjects import GraphSubject, KerasSubject, Subject

Columns = str | Sequence[str]


class TFPredictor:
    """Runs a model on records in Spark, in ordinary tasks.

    Args:
        sess: The session with the weights.
        outputs: A tensor, or nested lists and dicts of them, each with a row for each record.
            As in TFPark, a list of one is that tensor alone.
        inputs: The placeholders to feed, if they are not a dataset's ``tensors``.
        dataset: The records to score by default; otherwise those that the outputs are built on.
        feed_dict: Values for other placeholders. Those in a ``TFOptimizer``'s
            ``tensor_with_value`` have their validation values already.
    """

    @without_our_frames
    def __init__(
        self,
        sess: tf.Session,
        outputs: Any,
        inputs: Any = None,
        dataset: TFDataset | None = None,
        *,
        feed_dict: Mapping[tf.Tensor, Any] | None = None,
    ) -> None:
        subject = GraphSubject(sess, outputs, inputs, feed_dict)
        self._subject: Subject = subject
        self.dataset = subject.dataset if dataset is None else _require_dataset(dataset)

    @classmethod
    def from_outputs(
        cls, sess: tf.Session, outputs: Any, *, feed_dict: Mapping[tf.Tensor, Any] | None = None
    ) -> TFPredictor:
        return cls(sess, outputs, feed_dict=feed_dict)

    @classmethod
    def from_keras(
        cls, keras_model: Any, dataset: TFDataset | None = None, *, sample_weight: str | None = None
    ) -> TFPredictor:
        """``sample_weight`` names the input that holds each record's weight in ``evaluate``."""
        made = cls.__new__(cls)
        made._subject = KerasSubject(keras_model, sample_weight)
        made.dataset = None if dataset is None else _require_dataset(dataset)
        return made

    @without_our_frames
    def predict(
        self,
        data: Any = None,
        feature_cols: Columns | None = None,
        *,
        batch_per_thread: int | None = None,
        output_col: str = "prediction",
    ) -> RDD | DataFrame:
        """One prediction for each record, in order, by the weights as they are now.

        It is lazy. Records from a DataFrame give that DataFrame with a further column, and any
        others an RDD. They need not have labels.

        Args:
            data: A ``TFDataset``, an RDD, a DataFrame or arrays; by default ``dataset``. An RDD
                or a DataFrame is read as ``dataset`` is, through its ``val_transform``.
            feature_cols: The DataFrame's columns, if they are not named as the inputs are.
            batch_per_thread: The rows in one run of the model.
        """
        records = self._records(data, feature_cols, None, batch_per_thread)
        bound, outputs = self._subject.predicting(records.layout)
        return records.predictions(scorer_of(bound, outputs, records), output_col)

    @without_our_frames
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
        """Each metric over all records, by name. A Keras model adds its loss and compiled metrics.

        Args:
            val_method: One or more of ``Top1Accuracy()`` and the like.
            labels: The tensors that they compare the outputs with; by default, those of the
                records' inputs that the outputs do not depend on.
            metrics: Scalar tensors by name, such as the loss, each averaged over the records.
        """
        records = self._records(data, feature_cols, labels_cols or [], batch_per_thread)
        bound, checks = self._subject.judging(records.layout, labels, val_method, metrics)
        return evaluation.evaluate(bound, checks, records)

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
        if not (is_frame or isinstance(data, RDD)):
            if not isinstance(data, TFDataset):
                data = TFDataset.from_ndarrays(data, batch_per_thread=DEFAULT_ROWS)
            records = Records.of(data)
        elif (known := self._known(features, labels)) is not None:
            records = known.like_these(data, _listed(features) + _listed(labels))
        elif is_frame:
            if not features:
                raise ValueError("name the DataFrame's columns for the model in feature_cols")
            made = TFDataset.from_dataframe(data, features, labels, batch_per_thread=DEFAULT_ROWS)
            records = Records.of(made)
        else:
            records = Records.of(TFDataset.from_rdd(data, batch_per_thread=DEFAULT_ROWS))
        if rows is not None:
            records = replace(records, rows=whole("batch_per_thread", rows, least=1))
        return records

    def _known(self, features: Columns | None, labels: Columns | None) -> Records | None:
        """How to read records without looking at them first, if that is known."""
        if self.dataset is not None:
            return Records.of(self.dataset)
        layout: Layout | None = None if labels is not None else self._subject.layout()
        if layout is None or len(_listed(features)) not in (0, len(layout.specs)):
            return None
        return Records(layout, layout)


def _listed(columns: Columns | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _require_dataset(dataset: Any) -> TFDataset:
    if not isinstance(dataset, TFDataset):
        raise TypeError(
            f"dataset must be a TFDataset, not a {type(dataset).__name__}; pass other records "
            "to predict()"
        )
    return dataset
