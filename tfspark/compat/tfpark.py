"""TFPark's classes, with the arguments that its various releases gave them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfspark.compat.frozen import open_frozen
from tfspark.compat.paths import ADVICE
from tfspark.data import dataset
from tfspark.optim.methods import OptimMethod
from tfspark.predict import tfnet
from tfspark.train import optimizer
from tfspark.train.summary import TrainSummary, ValidationSummary

# What came after the first three arguments in releases 0.4 to 0.6.
_CONSTRUCTOR = (
    "dataset inputs grads variables graph val_outputs val_labels val_method val_split "
    "tensors_with_value session_config clip_norm clip_value metrics updates freeze"
)
_FROM_LOSS = (
    "val_outputs val_labels val_method val_split clip_norm clip_value metrics tensor_with_value"
)


def _by_name(names: str, arguments: Sequence[Any]) -> dict[str, Any]:
    if len(arguments) > len(names.split()):
        raise TypeError("too many arguments; pass the later ones by name")
    return dict(zip(names.split(), arguments, strict=False))


class TFDataset(dataset.TFDataset):
    @classmethod
    def from_rdd(cls, *arguments: Any, **keywords: Any) -> dataset.TFDataset:
        if "batch_pre_thread" in keywords:
            keywords["batch_per_thread"] = keywords.pop("batch_pre_thread")
        return super().from_rdd(*arguments, **keywords)

    @classmethod
    def from_image_set(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"BigDL's JVM data types are not offered; {ADVICE['ImageSet']}")

    from_text_set = from_feature_set = from_image_set


class Summaries:
    """``set_tensorboard`` and its readers, as on ``optimizer.estimator`` and Orca's estimators."""

    _summaries: tuple[TrainSummary, ValidationSummary] | None = None

    def set_tensorboard(self, log_dir: str | os.PathLike[str], app_name: str) -> None:
        self._summaries = TrainSummary(log_dir, app_name), ValidationSummary(log_dir, app_name)

    def get_train_summary(self, tag: str = "Loss") -> list[list[float]] | None:
        return self._summaries and self._summaries[0].read_scalar(tag)

    def get_validation_summary(self, tag: str) -> list[list[float]] | None:
        """TFPark's tags had a prefix, as in ``bigdl_metric_0 Top1Accuracy``; either will do."""
        if self._summaries is None:
            return None
        read = self._summaries[1].read_scalar
        return read(tag) or read(tag.rpartition(" ")[2])

    def _watch(self, training: optimizer.TFOptimizer) -> None:
        if self._summaries is not None:
            training.set_train_summary(self._summaries[0])
            training.set_val_summary(self._summaries[1])


class TFOptimizer(optimizer.TFOptimizer, Summaries):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > 6 or any(isinstance(a, dataset.TFDataset) for a in arguments[3:4]):
            arguments, keywords = arguments[:3], _by_name(_CONSTRUCTOR, arguments[3:]) | keywords
        super().__init__(*arguments, **keywords)

    @classmethod
    def from_loss(cls, *arguments: Any, **keywords: Any) -> optimizer.TFOptimizer:
        """Later the fourth argument was ``inputs``, which goes with a dataset."""
        later = (*arguments[4:5], keywords.get("dataset"))
        has_dataset = any(isinstance(each, dataset.TFDataset) for each in later)
        if any(each is not None for each in arguments[3:4]) and not has_dataset:
            arguments, keywords = arguments[:3], _by_name(_FROM_LOSS, arguments[3:]) | keywords
        return super().from_loss(*arguments, **keywords)

    @classmethod
    def from_keras(cls, *arguments: Any, **keywords: Any) -> optimizer.TFOptimizer:
        if any(isinstance(each, OptimMethod | Mapping | float) for each in arguments[2:4]):
            arguments, keywords = (
                arguments[:2],
                _by_name("optimizer val_split", arguments[2:]) | keywords,
            )
        renamed = {"optim_method": "optimizer", "val_spilt": "val_split"}
        return super().from_keras(*arguments, **{renamed.get(k, k): v for k, v in keywords.items()})

    @property
    def estimator(self) -> TFOptimizer:
        return self

    def set_tensorboard(self, log_dir: str | os.PathLike[str], app_name: str) -> None:
        super().set_tensorboard(log_dir, app_name)
        self._watch(self)


class TFNet(tfnet.TFNet):
    def __init__(
        self,
        path: str | os.PathLike[str],
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        tf_session_config: tf.ConfigProto | None = None,
    ) -> None:
        super().__init__(*open_frozen(path, input_names, output_names, tf_session_config))

    @classmethod
    def from_export_folder(
        cls, folder: str | os.PathLike[str], tf_session_config: tf.ConfigProto | None = None
    ) -> TFNet:
        return cls(folder, tf_session_config=tf_session_config)
