"""TFRecord files: listed on the driver, and read by the executors, one file to a task."""

from __future__ import annotations

import glob
import os
import re
from functools import partial
from typing import Any

from fsspec.core import OpenFile, url_to_fs
from pyspark import SparkContext

from tfspark.data.blocks import to_blocks
from tfspark.data.options import Options
from tfspark.data.sources.rdd import ONE_STRING
from tfspark.data.sources.shared import Prepared, by_split, path_list, prepared, splits_of
from tfspark.data.sources.tfrecord_format import files_to_blocks
from tfspark.data.split import Source
from tfspark.data.storage import PICKLED, to_pickled_blocks
from tfspark.errors import DataError


def of_tfrecords(context: Any, paths: Any, validation_paths: Any, options: Options) -> Prepared:
    options.refuse_needless_declaration("without one, each record is one string")
    context = getattr(context, "sparkContext", context)
    if not isinstance(context, SparkContext):
        raise TypeError("from_tfrecord_file takes the SparkContext first, and then the path")
    stored, read = (PICKLED, to_pickled_blocks) if options.transforms else (ONE_STRING, to_blocks)

    def source(_: str, given: Any) -> Source:
        listed = given.split(",") if isinstance(given, str) else given
        files = [file for path in path_list(listed) for file in _files(path.strip())]
        rdd = context.parallelize(files, len(files))
        return Source(
            "set of TFRecord files", context, lambda _: rdd, partial(files_to_blocks, read)
        )

    splits = splits_of(by_split(paths, validation_paths), source, stored, options)
    return prepared(ONE_STRING, splits, options)


def _files(url: str) -> list[OpenFile]:
    """Those of a file, a folder or a pattern, by name. As in Hadoop, _ and . hide a file."""
    try:
        system, path = url_to_fs(re.sub(r"^s3[an]://", "s3://", url))
    except (ImportError, ValueError) as error:
        raise DataError(f"{url} cannot be opened: {error}") from None
    if system.isfile(path):
        return [OpenFile(system, path)]
    matches = system.glob(path) if glob.has_magic(path) and not system.isdir(path) else [path]
    found = sorted(
        file
        for match in matches
        for file in system.find(match)
        if not re.search(r"/[._]", file.removeprefix(match) or f"/{os.path.basename(file)}")
    )
    if not found:
        raise DataError(f"there are no TFRecord files at {url}; check the path")
    return [OpenFile(system, file) for file in found]
