"""Keeps the Spark that a checked script starts on this machine, whatever master it names."""

from __future__ import annotations

import functools
import inspect
import os
import re
import shlex
import sys
from typing import Any

from wrapt import register_post_import_hook

_LOCAL = re.compile(r"local(\[[^\]]*\])?")
# These settings name the cluster's machines, services or hardware.
_FOR_A_CLUSTER = re.compile(
    r"spark\.(master$|remote$|api\.mode|submit\.deployMode|task\.cpus|driver\.(host|port|bindAddress)"
    r"|(task|executor|driver)\.resource\.|eventLog\.|dynamicAllocation\.|yarn\.|kubernetes\.)"
)
_SUBMIT_OPTIONS = ("--master", "--deploy-mode", "--remote")
_CONNECT = ("spark.remote", "spark.api.mode")


def enforce() -> None:
    for name in ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED", "SPARK_API_MODE"):
        os.environ.pop(name, None)
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    register_post_import_hook(_redirect_context, "pyspark")
    register_post_import_hook(_redirect_builder, "pyspark.sql.session")


def _redirect_context(pyspark: Any) -> None:
    original = pyspark.SparkContext.__init__

    @functools.wraps(original)
    def start_locally(context: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(context, *args, **kwargs)
        given = call.arguments.get("conf")
        settings = dict(given.getAll()) if given is not None else {}
        named = call.arguments.get("master") or settings.get("spark.master", "")
        master = named if _LOCAL.fullmatch(named) else "local[*]"
        kept = {key: value for key, value in settings.items() if not _FOR_A_CLUSTER.match(key)}
        kept |= {"spark.master": master, "spark.ui.enabled": "false"}
        kept["spark.eventLog.enabled"] = "false"  # spark-defaults.conf may name the cluster's log
        call.arguments.update(master=master, conf=pyspark.SparkConf().setAll(list(kept.items())))
        os.environ["PYSPARK_SUBMIT_ARGS"] = submit_arguments(
            os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell"), master
        )
        os.environ["PYSPARK_PYTHON"] = sys.executable
        original(*call.args, **call.kwargs)

    pyspark.SparkContext.__init__ = start_locally


def _redirect_builder(session: Any) -> None:
    """Drops Spark Connect's settings in the builder, since Connect makes no SparkContext."""
    builder = session.SparkSession.Builder
    original = builder.config

    @functools.wraps(original)
    def config(self: Any, key: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("map"):
            kwargs["map"] = {k: v for k, v in kwargs["map"].items() if k not in _CONNECT}
        return self if key in _CONNECT else original(self, key, *args, **kwargs)

    builder.config = config


def submit_arguments(given: str, master: str) -> str:
    """Returns ``PYSPARK_SUBMIT_ARGS`` for a local run; --master outranks spark-defaults.conf."""
    kept: list[str] = []
    words = iter(shlex.split(given))
    for word in words:
        option, equals, value = word.partition("=")
        if option not in (*_SUBMIT_OPTIONS, "--conf"):
            kept.append(word)
            continue
        value = value if equals else next(words, "")
        if option == "--conf" and not _FOR_A_CLUSTER.match(value.partition("=")[0]):
            kept += [option, value]
    return shlex.join(["--master", master, "--deploy-mode", "client", *kept])
