"""Reads a path or a URL, and finds its file system."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tfspark.storage.error_text import reason, shown
from tfspark.storage.location import Location

PathLike: TypeAlias = str | os.PathLike[str]

_STORES = "s3[an]?|gc?s|hdfs|webhdfs|viewfs|dbfs|abfss?|wasbs?|az|oss|https?|file"
# Any scheme before one slash. A store's scheme also with other slips, or after ``abspath``.
_MISTYPED = re.compile(
    rf"\s*(?P<any>[a-z][a-z0-9+.-]*):/"
    rf"|\s*(?P<slip>{_STORES})(?::(?!:)|;?//)"
    rf"|.*/(?P<inner>{_STORES}):/",
    re.IGNORECASE,
)
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//(?=[/.~])|(?=/(?!/)))")
_THROUGH_SPARK = "; or first start a classic Spark session that has this file system's jars"


def check_writable(path: PathLike) -> str:
    """Fail now, and not after training, if a file or a folder cannot be written at ``path``.

    It makes the folder above ``path``, and leaves nothing else behind.

    Args:
        path: A local path or a URL.

    Returns:
        The URL, or else the absolute local path.

    Example:
        >>> from tfspark import check_writable
        >>> check_writable("memory://models/digits")
        'memory://models/digits'
    """
    location = locate(path)
    (location if location.is_folder() else location.parent).probe()
    return location.path if location.is_local else location.url


def locate(given: PathLike, is_for_tasks: bool = False) -> Location:
    """Find a path's file system. What looks like a URL is never taken for a local path.

    A classic Spark opens every scheme that it knows, unless the location ``is_for_tasks``, whose
    Python has no way to a JVM. fsspec opens the rest.
    """
    url = re.sub(r"^dbfs:/(?!/)", "dbfs:///", os.fspath(given))  # which never has a host
    if is_file := _FILE_URL.match(url):
        return _local(url, url[is_file.end() :])
    if url.startswith("file:"):
        raise ValueError(f"{url!r} has no absolute path; write file:///PATH, or a plain path")
    if "://" in url:
        return _remote(url, is_for_tasks)
    if slip := _MISTYPED.match(url):
        scheme, rest = slip[slip.lastindex or 0].lower(), url[slip.end() :].lstrip("/\\")
        raise ValueError(
            f"{url!r} is not a URL; write {scheme}://{rest} if that starts with a bucket or a "
            f"host, and else {scheme}:///{rest}. Pass a URL as a string, since a Path drops slashes"
        )
    return _local(url, url)


def locate_prefix(given: PathLike) -> Location:
    """To TensorFlow, ``model/`` is the prefix of ``model/.index``, so the last slash is kept."""
    return locate(given) / "" if os.fspath(given).endswith("/") else locate(given)


def _local(url: str, path: str) -> Location:
    # Not ``url_to_fs``, which would cut the path at "::".
    return Location(str(Path(os.path.expanduser(path)).absolute()), LocalFileSystem(), url)


def _remote(url: str, is_for_tasks: bool) -> Location:
    from tfspark.spark import hadoop

    try:
        found = None if is_for_tasks else hadoop.open_url(url)
    except Exception as error:
        raise ValueError(
            f"Spark cannot open {shown(url)!r} ({reason(error)}); check the URL, and Spark's "
            "settings for this file system"
        ) from None
    fs, path = found or _open_with_fsspec(url, "" if is_for_tasks else _THROUGH_SPARK)
    return Location(path.rstrip("/"), fs, url)


def _open_with_fsspec(url: str, other_remedy: str) -> tuple[Any, str]:
    schemes = re.findall(r"(?:^|::)([^:]*)(?=://)", url)
    known = {*fsspec.available_protocols(), *fsspec.registry}
    if unknown := [scheme for scheme in schemes if scheme not in known]:
        package = "adlfs" if unknown[0] == "abfss" else "the fsspec package that provides it"
        raise ValueError(
            f"cannot open {shown(url)!r}: the scheme {unknown[0]!r} is unknown; correct it, or "
            f"install {package}{other_remedy}"
        )
    try:
        return fsspec.core.url_to_fs(url)
    except ImportError as error:  # fsspec's text names the package
        raise ValueError(f"cannot open {shown(url)!r}: {error}{other_remedy}") from None
    except Exception as error:
        raise ValueError(
            f"cannot open {shown(url)!r} ({reason(error)}); give fsspec this file system's "
            f"settings and libraries, or mount it and pass a local path{other_remedy}"
        ) from None
