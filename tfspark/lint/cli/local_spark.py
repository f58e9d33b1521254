"""Keeps the Spark that a checked script starts on this machine, whatever master it names."""

import os
import re
import shlex
import sys
from typing import Any

from wrapt import register_post_import_hook

from tfspark.lint.patching import wrap

_LOCAL = re.compile(r"local(\[[^\]]*\])?")
_CONNECT = ("spark.remote", "spark.api.mode")
# These settings name the cluster's machines, services or hardware.
_FOR_A_CLUSTER = re.compile(
    r"spark\.(master|remote|api\.mode|submit\.deployMode|task\.cpus|driver\.(host|port|bindAddress)"
    r"|(task|executor|driver)\.resource\.|eventLog\.|dynamicAllocation\.|yarn\.|kubernetes\.)"
)
# These outrank spark-defaults.conf.
_OPTIONS = "--master local[*] --deploy-mode client --conf spark.eventLog.enabled=false "
_OPTIONS += "--conf spark.ui.enabled=false "


def enforce() -> None:
    for name in ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED", "SPARK_API_MODE"):
        os.environ.pop(name, None)
    register_post_import_hook(_redirect, "pyspark")


def _redirect(pyspark: Any) -> None:
    wrap(pyspark.SparkConf, "set", _set)
    wrap(pyspark.SparkContext, "__init__", _start)
    wrap(pyspark.sql.SparkSession.Builder, "config", _config)


def _set(original: Any, conf: Any, key: str, value: Any) -> Any:
    is_kept = not _FOR_A_CLUSTER.match(key) or (key == "spark.master" and _LOCAL.fullmatch(value))
    return original(conf, key, value) if is_kept else conf


def _start(original: Any, /, *args: Any, **kwargs: Any) -> None:
    given = submit_arguments(os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell"))
    os.environ.update(PYSPARK_SUBMIT_ARGS=_OPTIONS + given, PYSPARK_PYTHON=sys.executable)
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    original(*args, **kwargs)


def _config(original: Any, builder: Any, key: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """Drops Spark Connect's settings in the builder, since Connect makes no SparkConf."""
    if kwargs.get("map"):
        kwargs["map"] = {k: v for k, v in kwargs["map"].items() if k not in _CONNECT}
    return builder if key in _CONNECT else original(builder, key, *args, **kwargs)


def submit_arguments(given: str) -> str:
    """Returns ``PYSPARK_SUBMIT_ARGS`` without the options that name a cluster."""
    options = rf"--(master|deploy-mode|remote)[= ]|--conf[= ]'?{_FOR_A_CLUSTER.pattern}"
    return re.sub(rf"({options})\S* ", "", shlex.join(shlex.split(given)))
