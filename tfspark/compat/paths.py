"""Which names each old module has, and what to use for those that are not offered."""

from __future__ import annotations

Names = dict[str, str]  # a name -> "module:attribute", the module under ``tfspark``


def _in(module: str, names: str, **renamed: str) -> Names:
    pairs = {name: name for name in names.split()} | renamed
    return {name: f"{module}:{attribute}" for name, attribute in pairs.items()}


_SCHEDULES = _in(
    "compat.optim", "Default Exponential MultiStep Plateau Poly SequentialSchedule Step Warmup"
)
_METHODS = _in("compat.optim", "Adadelta Adagrad Adam Adamax Ftrl ParallelAdam RMSprop SGD")
_TRIGGERS = _in(
    "compat.optim",
    "EveryEpoch MaxEpoch MaxIteration MaxScore MinLoss SeveralIteration TriggerAnd TriggerOr",
)
_METRICS = _in(
    "compat.optim",
    "AUC Accuracy BinaryAccuracy CategoricalAccuracy MAE MSE SparseCategoricalAccuracy "
    "Top5Accuracy",
)
_OPTIMIZER = {
    **_SCHEDULES,
    **_METHODS,
    **_TRIGGERS,
    **_in("compat.optim", "Loss MAE Top1Accuracy Top5Accuracy TrainSummary ValidationSummary"),
    **_in("compat.datasets", "np"),  # scripts got NumPy from this module's star import
}
_CONTEXT = _in("compat.contexts", "init_nncontext init_spark_conf init_spark_on_local")
_TFPARK = {
    **_in("compat.tfpark", "TFDataset TFNet TFOptimizer"),
    **_in("", "KerasModel TFPredictor ZooOptimizer"),
}
_ORCA = {
    "": _in("compat.contexts", "OrcaContext init_orca_context stop_orca_context"),
    ".common": _in("compat.contexts", "OrcaContext init_orca_context stop_orca_context"),
    ".learn.tf": _in("compat.orca", "Estimator"),
    ".learn.tf.estimator": _in("compat.orca", "Estimator"),
    ".learn.optimizers": _METHODS,
    ".learn.optimizers.schedule": _SCHEDULES,
    ".learn.trigger": _TRIGGERS,
    ".learn.metrics": _METRICS,
}
_MNIST = _in("compat.datasets", "read_data_sets TRAIN_MEAN TRAIN_STD TEST_MEAN TEST_STD")
_TRANSFORMER = _in("compat.datasets", "normalizer np")

MODULES: dict[str, Names] = {
    "zoo": _CONTEXT,
    "zoo.common": _CONTEXT,
    "zoo.common.nncontext": _CONTEXT,
    "zoo.pipeline.api.net": _TFPARK,
    "zoo.pipeline.api.keras.metrics": _METRICS,
    "zoo.pipeline.api.keras.optimizers": _in(
        "compat.zoo_methods", "AdamWeightDecay PolyEpochDecay", Adam="ZooAdam"
    ),
    "zoo.util.triggers": _TRIGGERS,
    "zoo.util.tf": _in("compat.frozen", "export_tf"),
    "bigdl.optim.optimizer": _OPTIMIZER,
    "bigdl.dllib.optim.optimizer": _OPTIMIZER,
    "bigdl.dllib.nncontext": _CONTEXT,
    "bigdl.dataset.mnist": _MNIST,
    "bigdl.dataset.transformer": _TRANSFORMER,
    "bigdl.dllib.feature.dataset.mnist": _MNIST,
    "bigdl.dllib.feature.dataset.transformer": _TRANSFORMER,
    **{
        f"{package}{module}": _TFPARK
        for package in ("zoo.tfpark", "bigdl.orca.tfpark")
        for module in ("", ".tf_dataset", ".tf_optimizer", ".tf_predictor", ".tfnet", ".model")
    },
    **{root + path: names for root in ("zoo.orca", "bigdl.orca") for path, names in _ORCA.items()},
}

_JVM_DATA = "put the records in an RDD or a DataFrame, and decode them in TFDataset's transform="
_BIGDL_MODELS = "build the model in TensorFlow or Keras, and train it with TFOptimizer"
_RANKING = "compute it in the graph, and pass that tensor under metrics="
#: By the name that was asked for, or else by any part of the module's path.
ADVICE = {
    "TFEstimator": "TensorFlow has dropped tf.estimator; build the loss, and use TFOptimizer",
    "estimator": "TensorFlow has dropped tf.estimator; build the loss, and use TFOptimizer",
    "gan": "train the generator and the discriminator in turn, each by a TFOptimizer(variables=)",
    "tf2": "use tfspark.KerasModel or TFOptimizer.from_keras, without tfspark.compat",
    "LBFGS": "use Adam or SGD",
    "Optimizer": "use TFOptimizer",
    "init_spark_on_yarn": "start the script with spark-submit --master yarn, and init_nncontext()",
    "init_spark_on_k8s": "start the script with spark-submit, and use init_nncontext()",
    "nnframes": "use tfspark.KerasEstimator in a Spark ML Pipeline",
    **dict.fromkeys(["HitRatio", "NDCG", "MeanAveragePrecision", "TreeNNAccuracy"], _RANKING),
    **dict.fromkeys(["ImageSet", "TextSet", "FeatureSet", "XShards", "feature", "data"], _JVM_DATA),
    **dict.fromkeys(["nn", "layers", "models", "Net", "autograd"], _BIGDL_MODELS),
}
USUAL_ADVICE = "docs/migrating.md lists what is, and what to use instead"
