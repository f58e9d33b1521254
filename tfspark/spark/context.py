"""``init_nncontext``."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.errors import ClusterError
from tfspark.spark.jobs import use_own_python

NO_CONNECT = (
    "Spark Connect has neither RDDs nor barrier stages, which tfspark needs; use a classic session "
    "(spark.master in place of spark.remote or SPARK_REMOTE), or spark-submit"
)
_JAVA_HELP = (
    "Spark needs Java 17 or newer: install it (on Debian or Ubuntu, "
    "`sudo apt-get install default-jre-headless`) or point JAVA_HOME at it"
)


def init_nncontext(
    conf: SparkConf | Mapping[str, str] | str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> SparkContext:
    """The live SparkContext, or else a new one.

    A new one has the master and settings of ``spark-submit``, or else runs locally on all cores.

    Args:
        conf: A SparkConf, a dict of settings, or the application's name. It and
            ``spark_log_level`` apply only to a new context.
        spark_log_level: The least level of Spark's own messages to show.
        redirect_spark_log: Accepted for TFPark's sake. Spark always logs to standard error.
    """
    live = live_context()
    if live is not None:
        return live
    if isinstance(conf, str):
        settings = {"spark.app.name": conf}
    else:
        settings = dict(conf.getAll() if isinstance(conf, SparkConf) else conf or {})
    if "spark.remote" in settings or is_remote() or os.environ.get("SPARK_REMOTE"):
        raise ClusterError(NO_CONNECT)
    if not any(map(os.environ.get, ("PYSPARK_GATEWAY_PORT", "JAVA_HOME"))) and not shutil.which(
        "java"
    ):
        raise ClusterError(f"there is no java on PATH. {_JAVA_HELP}")
    # Spark's own bar for the one long stage would overwrite ours.
    settings.setdefault("spark.ui.showConsoleProgress", "false")
    try:
        context = SparkSession.builder.config(map=dict(settings)).getOrCreate().sparkContext
    except PySparkRuntimeError as error:
        if "JAVA_GATEWAY_EXITED" not in str(error):
            raise
        raise ClusterError(f"Spark's JVM did not start; see above for why. {_JAVA_HELP}") from None
    context.setLogLevel(spark_log_level)
    use_own_python(context)
    return context


def live_context() -> SparkContext | None:
    """Private: PySpark has no public way to ask for the context without starting one."""
    return SparkContext._active_spark_context
