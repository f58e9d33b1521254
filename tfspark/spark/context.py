"""Starts or finds the SparkContext."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn, cast

import pyspark
from pyspark import SparkConf
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.data.watchdog import SPARK_CRASH_LOG
from tfspark.errors import ClusterError
from tfspark.log import warn
from tfspark.spark import disks
from tfspark.spark.classic import use_own_python
from tfspark.spark.core import SparkContext

_JAVA_HELP = (
    "Every supported Spark runs on Java 17: install it (on Debian or Ubuntu, "
    "`sudo apt-get install openjdk-17-jre-headless`) or point JAVA_HOME at it"
)
# By Spark version; 4.2 and later run on Java 25. scripts/ensure-java has the same table.
_NEWEST_JAVA = {"3.5": 17, "4.0": 21, "4.1": 21}
_LOCAL_IP = "SPARK_LOCAL_IP"
_ADDRESS_CHOICES = {_LOCAL_IP, "spark.driver.bindAddress", "spark.driver.host"}


class _NoContext:
    """What ``init_nncontext`` returns under Spark Connect. Any use of it names the remedy."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ClusterError(
            "Spark Connect has no SparkContext and no RDDs; get the session from "
            "SparkSession.builder.getOrCreate(), put the records in a DataFrame with "
            "spark.createDataFrame or spark.read, and use TFDataset.from_dataframe"
        )


def init_nncontext(
    conf: SparkConf | Mapping[str, str] | str | None = None,
    spark_log_level: str = "WARN",
    redirect_spark_log: bool = True,
) -> SparkContext:
    """Return the running SparkContext, or start one.

    A new context takes its master and settings from ``spark-submit``. Without ``spark-submit``,
    it runs locally on all cores, and listens on loopback only. If ``spark.remote`` or
    ``SPARK_REMOTE`` names a Spark Connect server, this starts a session there instead.

    Args:
        conf: A SparkConf, a dict of settings, or the application's name. It applies only to a new
            context. If one is already running, the settings that it lacks are named in a warning.
        spark_log_level: The lowest level of Spark's own messages to show, for a new context.
        redirect_spark_log: Ignored; it is accepted for compatibility with TFPark. Spark always
            logs to standard error.

    Returns:
        The SparkContext. ``SparkSession.builder.getOrCreate()`` gives its session. Spark Connect
        has no SparkContext, so there the result is a placeholder that refuses every call.

    Raises:
        ClusterError: If Java is missing or does not start.

    Example:
        >>> from tfspark import init_nncontext
        >>> sc = init_nncontext("my application")
        >>> sc.parallelize([1, 2, 3]).sum()
        6
        >>> init_nncontext() is sc
        True
    """
    if isinstance(conf, str):
        settings = {"spark.app.name": conf}
    else:
        settings = dict(conf.getAll() if isinstance(conf, SparkConf) else conf or {})
    live = None if is_remote() else live_context()
    if live is not None:
        _warn_of_unapplied(settings, live)
        return live
    names_server = "spark.remote" in settings or os.environ.get("SPARK_REMOTE")
    if not (names_server or hasattr(pyspark, "SparkContext") or SparkSession.getActiveSession()):
        raise ClusterError(
            "pyspark-client cannot start Spark; name a Spark Connect server in SPARK_REMOTE, or "
            "install pyspark in its place"
        )
    if names_server or is_remote():
        if settings or not is_remote() or SparkSession.getActiveSession() is None:
            SparkSession.builder.config(map=dict(settings)).getOrCreate()
        return cast(SparkContext, _NoContext())
    has_java = os.environ.get("JAVA_HOME") or shutil.which("java")
    if not has_java and not os.environ.get("PYSPARK_GATEWAY_PORT"):  # spark-submit has a JVM
        raise ClusterError(f"there is no java on PATH. {_JAVA_HELP}")
    # Spark's progress bar for the training stage would overwrite tfspark's.
    settings.setdefault("spark.ui.showConsoleProgress", "false")
    settings.setdefault(SPARK_CRASH_LOG, "true")  # so that a transform's crash names its record
    if folders := os.environ.get("SPARK_LOCAL_DIRS", settings.get("spark.local.dir")):
        disks.require_writable(folders)
    started = time.time() - 1  # a file's times lag behind the clock
    try:
        with _on_loopback_if_local(settings):
            session = SparkSession.builder.config(map=dict(settings)).getOrCreate()
    except PySparkRuntimeError as error:
        if "JAVA_GATEWAY_EXITED" not in str(error):
            raise
        raise ClusterError(f"Spark's JVM did not start; see above for why. {_JAVA_HELP}") from None
    if is_remote():  # by spark.api.mode
        return cast(SparkContext, _NoContext())
    context = session.sparkContext
    context.setLogLevel(spark_log_level)
    use_own_python(context)
    if str(context.master).startswith("local"):
        folders = folders or context.getConf().get("spark.local.dir")
        disks.make_private(folders or _java_property(context, "java.io.tmpdir"), started)
    java = _java_property(context, "java.specification.version").removeprefix("1.")
    _check_java(context.version, int(java))
    return context


@contextlib.contextmanager
def _on_loopback_if_local(settings: Mapping[str, str]) -> Iterator[None]:
    """Keep a Spark for one machine off the network, unless the user has chosen an address.

    Its UI takes the address only from the environment in which the JVM starts.
    """
    chosen = {*settings, *os.environ} & _ADDRESS_CHOICES
    is_local = not chosen and _master(settings).startswith("local")
    if is_local:
        os.environ[_LOCAL_IP] = "127.0.0.1"
    try:
        yield
    finally:
        if is_local:
            del os.environ[_LOCAL_IP]


def _master(settings: Mapping[str, str]) -> str:
    """The master that Spark will start with, or '' if its command line or its defaults name one."""
    if "spark.master" in settings:
        return settings["spark.master"]
    home = os.environ.get("SPARK_HOME") or os.path.dirname(pyspark.__file__)
    defaults = Path(os.environ.get("SPARK_CONF_DIR") or Path(home, "conf"), "spark-defaults.conf")
    is_in_defaults = defaults.is_file() and re.search(
        rb"(?m)^\s*spark\.master\b", defaults.read_bytes()
    )
    is_in_command = re.search("master|--properties-file", os.environ.get("PYSPARK_SUBMIT_ARGS", ""))
    return "" if is_in_defaults or is_in_command else os.environ.get("MASTER", "local")


def _warn_of_unapplied(settings: Mapping[str, str], live: SparkContext) -> None:
    """The warning leaves the values out, since some are secrets."""
    current = dict(live.getConf().getAll())
    unapplied = [
        key
        for key, value in settings.items()
        if key != "spark.app.name" and str(value).lower() != current.get(key, "").lower()
    ]
    if unapplied:
        warn(
            f"a SparkContext is already running, so {', '.join(unapplied)} cannot be set; stop it "
            "first, or give the settings where it is started"
        )


def _java_property(context: SparkContext, name: str) -> str:
    """PySpark has only a private handle on the driver's JVM."""
    return context._jvm.System.getProperty(name)  # type: ignore[union-attr]


def _check_java(spark: str, java: int) -> None:
    newest = _NEWEST_JAVA.get(".".join(spark.split(".")[:2]), java)
    if java > newest:
        warn(
            f"Spark {spark} does not support Java {java}, and reading a DataFrame may fail; "
            f"point JAVA_HOME at Java {newest}"
        )


def live_context() -> SparkContext | None:
    """The running context, if any. PySpark has no public call that does not start one."""
    return SparkContext._active_spark_context
