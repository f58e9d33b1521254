"""Train TensorFlow models on Apache Spark.

The names in ``__all__`` are the public interface; the submodules are private. Each name is
imported on first use, so ``import tfspark`` loads neither TensorFlow nor Spark.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from tfspark import slim_support

_MODULES = {
    "errors": "ClusterError DataError ShapeError TFSparkError TFSparkWarning TrainingError",
    "storage": "check_writable",
    "lint": "Finding check_shapes",
    "dataset": "TFDataset",
    "optim.methods": "Adadelta Adagrad Adam Adamax AdamW Ftrl RMSprop SGD",
    "optim.schedules": "Default Exponential MultiStep Plateau Poly SequentialSchedule Step Warmup",
    "triggers": "EarlyStopping EveryEpoch MaxEpoch MaxIteration MaxScore MinLoss "
    "SeveralIteration TriggerAnd TriggerOr",
    "metrics.methods": "Accuracy AUC Loss MAE MSE Top1Accuracy Top5Accuracy",
    "frontends.train_op": "ZooOptimizer",
    "predict.predictor": "TFPredictor",
    "predict.tfnet": "TFNet",
    "train.keras_model": "KerasModel",
    "ml.stages": "KerasEstimator KerasTransformer",
    "spark.context": "init_nncontext",
    "train.history": "History",
    "train.optimizer": "TFOptimizer",
    "train.callbacks.tensorboard": "TrainSummary ValidationSummary",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}

slim_support.install()

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from tfspark.dataset import TFDataset as TFDataset
    from tfspark.errors import ClusterError as ClusterError
    from tfspark.errors import DataError as DataError
    from tfspark.errors import ShapeError as ShapeError
    from tfspark.errors import TFSparkError as TFSparkError
    from tfspark.errors import TFSparkWarning as TFSparkWarning
    from tfspark.errors import TrainingError as TrainingError
    from tfspark.frontends.train_op import ZooOptimizer as ZooOptimizer
    from tfspark.lint import Finding as Finding
    from tfspark.lint import check_shapes as check_shapes
    from tfspark.metrics.methods import AUC as AUC
    from tfspark.metrics.methods import MAE as MAE
    from tfspark.metrics.methods import MSE as MSE
    from tfspark.metrics.methods import Accuracy as Accuracy
    from tfspark.metrics.methods import Loss as Loss
    from tfspark.metrics.methods import Top1Accuracy as Top1Accuracy
    from tfspark.metrics.methods import Top5Accuracy as Top5Accuracy
    from tfspark.ml.stages import KerasEstimator as KerasEstimator
    from tfspark.ml.stages import KerasTransformer as KerasTransformer
    from tfspark.optim.methods import SGD as SGD
    from tfspark.optim.methods import Adadelta as Adadelta
    from tfspark.optim.methods import Adagrad as Adagrad
    from tfspark.optim.methods import Adam as Adam
    from tfspark.optim.methods import Adamax as Adamax
    from tfspark.optim.methods import AdamW as AdamW
    from tfspark.optim.methods import Ftrl as Ftrl
    from tfspark.optim.methods import RMSprop as RMSprop
    from tfspark.optim.schedules import Default as Default
    from tfspark.optim.schedules import Exponential as Exponential
    from tfspark.optim.schedules import MultiStep as MultiStep
    from tfspark.optim.schedules import Plateau as Plateau
    from tfspark.optim.schedules import Poly as Poly
    from tfspark.optim.schedules import SequentialSchedule as SequentialSchedule
    from tfspark.optim.schedules import Step as Step
    from tfspark.optim.schedules import Warmup as Warmup
    from tfspark.predict.predictor import TFPredictor as TFPredictor
    from tfspark.predict.tfnet import TFNet as TFNet
    from tfspark.spark.context import init_nncontext as init_nncontext
    from tfspark.storage import check_writable as check_writable
    from tfspark.train.callbacks.tensorboard import TrainSummary as TrainSummary
    from tfspark.train.callbacks.tensorboard import ValidationSummary as ValidationSummary
    from tfspark.train.history import History as History
    from tfspark.train.keras_model import KerasModel as KerasModel
    from tfspark.train.optimizer import TFOptimizer as TFOptimizer
    from tfspark.triggers import EarlyStopping as EarlyStopping
    from tfspark.triggers import EveryEpoch as EveryEpoch
    from tfspark.triggers import MaxEpoch as MaxEpoch
    from tfspark.triggers import MaxIteration as MaxIteration
    from tfspark.triggers import MaxScore as MaxScore
    from tfspark.triggers import MinLoss as MinLoss
    from tfspark.triggers import SeveralIteration as SeveralIteration
    from tfspark.triggers import TriggerAnd as TriggerAnd
    from tfspark.triggers import TriggerOr as TriggerOr
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tfspark' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tfspark.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
