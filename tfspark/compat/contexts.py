"""Analytics Zoo's and Orca's ways to start Spark."""

from collections.abc import Mapping
from typing import Any

from pyspark import SparkConf
from pyspark.sql import SparkSession, SQLContext

from tfspark.log import warn
from tfspark.spark.context import init_nncontext, live_context
from tfspark.spark.core import SparkContext

_SETTINGS = {
    "driver_cores": "spark.driver.cores",
    "driver_memory": "spark.driver.memory",
    "extra_python_lib": "spark.submit.pyFiles",
    "jars": "spark.jars",
    "master": "spark.master",
    "penv_archive": "spark.archives",
    "container_image": "spark.kubernetes.container.image",
}


def init_spark_conf(conf: Mapping[str, str] | None = None) -> SparkConf:
    return SparkConf().setAll(list((conf or {}).items()))


def get_spark_sql_context(sc: SparkContext) -> SQLContext:
    return SQLContext(sc, SparkSession(sc))


def init_engine(bigdl_type: str = "float") -> None:
    """BigDL's engine had to be started, but tfspark needs only a SparkContext."""
    init_nncontext()


def configure_logs(bigdl_type: str = "float", log_path: str | None = None) -> None:
    """BigDL's JVM logs do not exist here, so there are none to show or to redirect."""


def init_spark_on_local(
    cores: int | str = 2,
    conf: Mapping[str, str] | None = None,
    python_location: str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> SparkContext:
    return init_nncontext({"spark.master": f"local[{cores}]", **(conf or {})}, spark_log_level)


def init_orca_context(
    cluster_mode: str | None = "local",
    cores: int | str | None = 2,
    memory: str = "2g",
    num_nodes: int = 1,
    init_ray_on_spark: bool = False,
    *,
    runtime: str = "spark",
    conf: Mapping[str, str] | None = None,
    spark_log_level: str = "WARN",
    **others: Any,
) -> SparkContext:
    """The live SparkContext, or else a new one. Under ``spark-submit``, its settings hold."""
    if init_ray_on_spark or runtime != "spark":
        raise ValueError("tfspark runs on Spark alone; leave out init_ray_on_spark and runtime")
    mode = (cluster_mode or "local").lower()
    sizes = {"spark.executor.cores": cores, "spark.executor.memory": memory}
    if mode == "local":
        settings = {"spark.master": f"local[{cores or '*'}]", "spark.driver.memory": memory}
    elif mode == "spark-submit":
        settings = {}
    elif mode in ("yarn", "yarn-client"):
        settings = {"spark.master": "yarn", "spark.executor.instances": str(num_nodes)}
    elif mode in ("standalone", "k8s", "k8s-client") and "master" in others:
        settings = {"spark.executor.instances": str(num_nodes)}
        settings |= {"spark.cores.max": str(num_nodes * cores)} if isinstance(cores, int) else {}
    else:
        raise ValueError(
            f"cluster_mode={cluster_mode!r} is not offered, or needs master=; start the script "
            "with spark-submit, and pass cluster_mode='spark-submit'"
        )
    if mode not in ("local", "spark-submit"):
        settings |= {key: str(value) for key, value in sizes.items() if value is not None}
    settings |= {_SETTINGS[key]: str(value) for key, value in others.items() if key in _SETTINGS}
    if unused := sorted(others.keys() - _SETTINGS.keys() - {"init_executor_gateway"}):
        warn(f"init_orca_context has no use for {', '.join(unused)}")
    return init_nncontext({**settings, **(conf or {})}, spark_log_level)


def stop_orca_context() -> None:
    if live_context() is not None:
        SparkSession.builder.getOrCreate().stop()


class OrcaContext:
    """Its settings, such as ``log_output``, may be assigned, and have no effect."""

    log_output = False
    train_data_store = "DRAM"

    @staticmethod
    def get_spark_context() -> SparkContext:
        return init_nncontext()

    @staticmethod
    def get_sql_context() -> SQLContext:
        return get_spark_sql_context(init_nncontext())

    @staticmethod
    def get_spark_session() -> SparkSession:
        init_nncontext()
        return SparkSession.builder.getOrCreate()
