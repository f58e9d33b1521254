"""The one way to a path that a user gives: a local path, or a URL of Spark or of fsspec."""

from tfspark.storage.location import Location, sync
from tfspark.storage.uploads import DRAFT
from tfspark.storage.urls import PathLike, check_writable, locate, locate_prefix

__all__ = ["DRAFT", "Location", "PathLike", "check_writable", "locate", "locate_prefix", "sync"]
