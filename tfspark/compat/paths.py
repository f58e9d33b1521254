"""Which names each old module has, and what to use for those that are not offered."""

Names = dict[str, str]  # a name -> where it is, as ``pkgutil.resolve_name`` takes it


def _in(module: str, names: str, **renamed: str) -> Names:
    pairs = {name: name for name in names.split()} | renamed
    package = f"tfspark.{module}".rstrip(".")
    return {name: f"{package}:{attribute}" for name, attribute in pairs.items()}


def _out_of_scope(names: str) -> Names:
    """Scripts import these beside what they need, so only using one is an error."""
    return dict.fromkeys(names.split(), OUT_OF_SCOPE)


OUT_OF_SCOPE = "out of scope"
# Scripts got Python's and Spark's names, too, by star imports of the modules that have these.
_COMMON = {
    **{name: name for name in ("os", "sys", "tempfile", "threading", "warnings")},
    **{name: f"pyspark:{name}" for name in ("RDD", "SparkConf", "SparkContext")},
    **{name: f"pyspark.sql:{name}" for name in ("DataFrame", "SQLContext")},
    "np": "numpy",
    **_in("compat.optim", "DOUBLEMAX"),
    **_in(
        "compat.contexts",
        "get_spark_sql_context init_engine",
        create_spark_conf="init_spark_conf",
        get_spark_context="init_nncontext",
        redire_spark_logs="configure_logs",
        show_bigdl_info_logs="configure_logs",
    ),
}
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
    **_COMMON,
}
_CONTEXT = _COMMON | _in(
    "compat.contexts",
    "init_nncontext init_spark_conf init_spark_on_local",
    getOrCreateSparkContext="init_nncontext",
)
_TFPARK = {
    **_in("compat.tfpark", "TFDataset TFNet TFOptimizer"),
    **_in("compat.keras_model", "KerasModel"),
    **_in("", "TFPredictor ZooOptimizer"),
}
_TFPARK_MODULES = ("tf_dataset", "tf_optimizer", "tf_predictor", "tfnet", "model", "zoo_optimizer")
_ZOO_METHODS = _in("compat.zoo_methods", "AdamWeightDecay PolyEpochDecay", Adam="ZooAdam")
_UTIL_COMMON = _COMMON | _out_of_scope("JTensor Sample to_sample_rdd")
_UTIL_TF = {
    **_in("compat.frozen", "export_tf"),
    **_in("compat.checkpoints", "get_checkpoint_state load_tf_checkpoint save_tf_checkpoint"),
}
_FEATURES = _out_of_scope("ChainedPreprocessing FeatureSet Preprocessing")
_IMAGES = _COMMON | _out_of_scope(
    "ImageBytesToMat ImageCenterCrop ImageChannelNormalize ImageFeatureToSample ImageHFlip "
    "ImageMatToTensor ImageRandomCrop ImageRandomPreprocessing ImageResize ImageSet "
    "ImageSetToSample"
)
_ORCA = {
    "": _in("compat.contexts", "OrcaContext init_orca_context stop_orca_context"),
    ".common": _in("compat.contexts", "OrcaContext init_orca_context stop_orca_context"),
    ".learn.tf": _in("compat.orca", "Estimator"),
    ".learn.tf.estimator": _in("compat.orca", "Estimator"),
    ".learn.optimizers": _METHODS,
    ".learn.optimizers.schedule": _SCHEDULES,
    ".learn.trigger": _TRIGGERS,
    ".learn.metrics": _METRICS,
    ".learn.utils": {
        **_in("compat.frames", "convert_predict_rdd_to_dataframe"),
        **_in("compat.checkpoints", "find_latest_checkpoint"),
        **_out_of_scope("convert_predict_rdd_to_xshard dataframe_to_xshards"),
    },
    ".data": _out_of_scope("SparkXShards XShards"),
    ".data.shard": _out_of_scope("SparkXShards XShards"),
    ".data.pandas": _out_of_scope("read_csv read_json read_parquet"),
    ".data.tf.data": _out_of_scope("Dataset"),
}
_MNIST = _in("compat.datasets", "read_data_sets TRAIN_MEAN TRAIN_STD TEST_MEAN TEST_STD")
_TRANSFORMER = _in("compat.datasets", "normalizer np")

# BigDL 2 gathered these under ``bigdl.dllib``. Each row has the earlier path, and the path there.
_MOVED = [
    ("zoo.common.nncontext", "nncontext", _CONTEXT),
    ("zoo.pipeline.api.keras.metrics", "keras.metrics", _METRICS),
    ("zoo.pipeline.api.keras.optimizers", "keras.optimizers", _ZOO_METHODS),
    ("zoo.util.triggers", "utils.triggers", _TRIGGERS),
    ("zoo.util.tf", "utils.tf", _UTIL_TF),
    ("zoo.feature.common", "feature.common", _FEATURES),
    ("zoo.feature.image", "feature.image", _IMAGES),
    ("bigdl.util.common", "utils.common", _UTIL_COMMON),
    ("bigdl.optim.optimizer", "optim.optimizer", _OPTIMIZER),
    ("bigdl.dataset.mnist", "feature.dataset.mnist", _MNIST),
    ("bigdl.dataset.transformer", "feature.dataset.transformer", _TRANSFORMER),
]
MODULES: dict[str, Names] = {
    "zoo": _CONTEXT,
    "zoo.common": _CONTEXT,
    "zoo.pipeline.api.net": _TFPARK,
    **{path: names for old, new, names in _MOVED for path in (old, f"bigdl.dllib.{new}")},
    **{
        f"{package}{module}": _TFPARK
        for package in ("zoo.tfpark", "bigdl.orca.tfpark")
        for module in ("", *(f".{name}" for name in _TFPARK_MODULES))
    },
    **{root + path: names for root in ("zoo.orca", "bigdl.orca") for path, names in _ORCA.items()},
}

_JVM_DATA = "put the records in an RDD or a DataFrame, and decode them in TFDataset's transform="
_XSHARDS = (
    "Orca's XShards are out of scope, so read the records into a Spark DataFrame, as with "
    "spark.read.csv, and pass that with feature_cols= and label_cols="
)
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
    **dict.fromkeys(["ImageSet", "TextSet", "FeatureSet", "feature"], _JVM_DATA),
    **dict.fromkeys(["JTensor", "Sample", "to_sample_rdd"], "use NumPy arrays in a TFDataset"),
    **dict.fromkeys(
        ["XShards", "data", "convert_predict_rdd_to_xshard", "dataframe_to_xshards"], _XSHARDS
    ),
    **dict.fromkeys(["nn", "layers", "models", "Net", "autograd"], _BIGDL_MODELS),
}
USUAL_ADVICE = "docs/migrating.md lists what is, and what to use instead"
