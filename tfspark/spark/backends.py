"""Finds the back end that some records belong to, or that new ones should go to."""

from functools import cache
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.utils import is_remote

from tfspark.spark import context
from tfspark.spark.backend import Backend, Cache
from tfspark.spark.classic import ClassicBackend
from tfspark.spark.connect.backend import ConnectBackend
from tfspark.spark.connect.partitions import FramePartitions
from tfspark.spark.core import RDD, SparkContext


def of(owner: Any) -> Backend:
    """``owner`` is a SparkContext, a session, a DataFrame, a ``Cache`` or some ``Partitions``."""
    if isinstance(owner, Cache):
        owner = owner.owner
    elif isinstance(owner, FramePartitions):
        owner = owner.session
    elif isinstance(owner, DataFrame):
        owner = owner.sparkSession
    elif isinstance(owner, RDD):
        owner = owner.context
    if isinstance(owner, SparkSession):  # a Connect session is of another class
        owner = owner.sparkContext
    return _backend(owner)


@cache
def _backend(owner: Any) -> Backend:
    return ClassicBackend(owner) if isinstance(owner, SparkContext) else ConnectBackend(owner)


def session() -> SparkSession:
    """The active session of either kind. It is started if there is none."""
    if not is_remote():
        context.init_nncontext()
    return SparkSession.active() if is_remote() else SparkSession.builder.getOrCreate()


def current() -> Backend:
    """The back end of ``session()``."""
    if not is_remote():
        started = context.init_nncontext()
        if isinstance(started, SparkContext):
            return of(started)
    return of(SparkSession.active())


def running() -> Backend | None:
    """Like ``current``, but it starts nothing."""
    owner = SparkSession.getActiveSession() if is_remote() else context.live_context()
    return None if owner is None else of(owner)
