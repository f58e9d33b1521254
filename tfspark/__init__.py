"""Train TensorFlow models on Apache Spark.

The names in ``__all__`` are the public interface; the submodules are private. Each name is
imported on first use, so ``import tfspark`` loads neither TensorFlow nor Spark.
"""

from __future__ import annotations

import importlib
from typing import Any

from tfspark import slim_support

_MODULES = {
    "errors": "ClusterError DataError ShapeError TFSparkError TFSparkWarning TrainingError",
    "lint": "Finding check_shapes",
    "data.dataset": "TFDataset",
    "optim.methods": "Adadelta Adagrad Adam Adamax AdamW Ftrl RMSprop SGD",
    "optim.schedules": "Default Exponential MultiStep Plateau Poly SequentialSchedule Step Warmup",
    "optim.triggers": "EarlyStopping EveryEpoch MaxEpoch MaxIteration MaxScore MinLoss "
    "SeveralIteration TriggerAnd TriggerOr",
    "optim.validation": "Accuracy AUC Loss MAE MSE Top1Accuracy Top5Accuracy",
    "spark.context": "init_nncontext",
    "train.history": "History",
    "train.optimizer": "TFOptimizer",
    "train.summary": "TrainSummary ValidationSummary",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)

slim_support.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfspark' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfspark.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
