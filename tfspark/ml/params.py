"""The params of the Spark ML stages.

``_set``, ``_setDefault`` and ``_copyValues`` are the methods that PySpark offers to subclasses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasValidationIndicatorCol,
    HasWeightCol,
)


def _param(name: str, doc: str, convert: Callable[[Any], Any]) -> Param:
    """Declare a class's param. PySpark's only way is the private ``_dummy`` as its parent."""
    return Param(Params._dummy(), name, doc, convert)


def reset_uid(stage: Params, uid: str) -> None:
    """Set the uid of a stage and of its params, which only the private ``_resetUid`` does."""
    stage._resetUid(uid)


class _Accessors(Params):
    """``getName()`` and ``setName(value)`` for each param, as Spark's own stages have."""

    def setParams(self, **params: Any) -> Self:
        """Set several params at once.

        Args:
            **params: Values by name. None leaves a param as it is.

        Returns:
            This stage.
        """
        for name in params:
            if not self.hasParam(name):
                known = ", ".join(param.name for param in self.params)
                raise TypeError(f"{type(self).__name__} has no param {name!r}; it has {known}")
        return self._set(**{name: value for name, value in params.items() if value is not None})

    def __getattr__(self, accessor: str) -> Callable[..., Any]:
        verb, name = accessor[:3], accessor[3:4].lower() + accessor[4:]
        if verb not in ("get", "set") or not isinstance(getattr(type(self), name, None), Param):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {accessor!r}")
        if verb == "get":
            return lambda: self.getOrDefault(name)
        return lambda value: self._set(**{name: value})

    def _optional(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None


class ScoringParams(
    _Accessors, HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol
):
    featuresCols = _param(
        "featuresCols",
        "several feature columns, in place of featuresCol",
        TypeConverters.toListString,
    )
    predictionBatchSize = _param(
        "predictionBatchSize",
        "rows in one run of the model when scoring; by default chosen from a row's bytes",
        TypeConverters.toInt,
    )

    def _feature_columns(self) -> list[str]:
        return self._optional("featuresCols") or [self.getFeaturesCol()]


class TrainingParams(ScoringParams, HasLabelCol, HasWeightCol, HasValidationIndicatorCol):
    labelsCols = _param(
        "labelsCols", "several label columns, in place of labelCol", TypeConverters.toListString
    )
    epochs = _param("epochs", "passes over the rows", TypeConverters.toInt)
    batchSize = _param("batchSize", "rows in one step, over all workers", TypeConverters.toInt)
    learningRate = _param(
        "learningRate", "in place of that of the model's optimizer", TypeConverters.toFloat
    )
    numWorkers = _param("numWorkers", "by default one for each task slot", TypeConverters.toInt)
    shuffle = _param("shuffle", "whether to shuffle the rows", TypeConverters.toBoolean)
    seed = _param("seed", "fixes the order of the rows", TypeConverters.toInt)
    padValues = _param("padValues", "by column, what pads its shorter arrays, in place of 0", dict)
    syncBatchNorm = _param(
        "syncBatchNorm",
        "whether batch norm uses the whole batch's statistics, not each worker's",
        TypeConverters.toBoolean,
    )
    modelParams = _param("modelParams", "the arguments of a function that builds the model", dict)
    modelDir = _param("modelDir", "a folder or URL for checkpoints", TypeConverters.toString)
    warmStartFrom = _param(
        "warmStartFrom",
        "an earlier modelDir or a .keras file to start from",
        TypeConverters.toString,
    )
    allowUnmatched = _param(
        "allowUnmatched",
        "beginnings of the names of variables that a warm start need not match",
        TypeConverters.toListString,
    )
    progress = _param("progress", "whether to show progress", TypeConverters.toBoolean)
    task = _param(
        "task", "classification, regression, or auto to go by the loss", TypeConverters.toString
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(epochs=1, batchSize=32, shuffle=True, seed=0, progress=True, task="auto")
        self._setDefault(syncBatchNorm=True)
