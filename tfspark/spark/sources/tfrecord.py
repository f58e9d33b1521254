"""Lists TFRecord files on the driver, for the executors to read, one file to a task.

A task's Python has no way to Spark's file systems, and Spark's own readers would hold a whole file
in the heap. So tasks use fsspec, and the driver reads the files that only Spark can reach.
"""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from tfspark.data.blocks import PICKLED, to_blocks
from tfspark.errors import DataError
from tfspark.log import warn
from tfspark.spark import backends
from tfspark.spark.cached_split import Source
from tfspark.spark.core import SparkContext
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.hadoop import HadoopFileSystem
from tfspark.spark.serialization import to_pickled_blocks
from tfspark.spark.sources.base import by_split, make_dataset, path_list
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.listing import hidden_part, is_bookkeeping, refuse_empty, refuse_hidden
from tfspark.spark.sources.parallelize import parallelize_blocks
from tfspark.spark.sources.rdd import ONE_STRING
from tfspark.spark.sources.tfrecord_format import files_to_blocks
from tfspark.storage import Location, locate

_KIND = "set of TFRecord files"


def read_tfrecords(
    context: Any, paths: Any, validation_paths: Any, config: DatasetConfig
) -> DistributedDataset:
    config.refuse_needless_declaration("without one, each record is one string")
    if is_remote():
        backend = backends.current()
    elif isinstance(context, SparkContext | SparkSession):
        backend = backends.of(context)
    else:
        raise TypeError("from_tfrecord_file takes the SparkContext first, and then the path")
    read = partial(files_to_blocks, to_pickled_blocks if config.transforms else to_blocks)

    def source(split: str, given: Any) -> Source:
        files = _files(given)
        if any(isinstance(file.fs, HadoopFileSystem) for file in files):
            warn(
                f"only Spark finds the {split} TFRecord files, so the driver reads them all; for "
                "the executors to read them, give fsspec this file system's package and credentials"
            )
            stored = PICKLED if config.transforms else ONE_STRING
            return parallelize_blocks(_KIND, split, read(stored, files))
        each = backend.range(len(files)).mapPartitions(lambda numbers: [files[n] for n in numbers])
        return Source(_KIND, backend, lambda _: each, read)

    sources = {name: source(name, own) for name, own in by_split(paths, validation_paths).items()}
    return make_dataset(ONE_STRING, sources, config)


@dataclass(frozen=True)
class _Listing:
    files: list[Location] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)


def _files(given: Any) -> list[Location]:
    """Lists the files. Commas split a string into paths, if each of those has files."""
    paths = path_list(given)
    readings = [paths]
    if isinstance(given, str) and "," in given:
        readings.insert(0, [part for part in given.split(",") if part.strip()] or paths)
    missing = []
    for reading in readings:
        listings = [_list(path.strip()) for path in reading]
        missing += [path for path, each in zip(reading, listings, strict=True) if not each.files]
        if all(listing.files for listing in listings):
            break
    else:
        remedy = ", and pass a list if one has a comma in it" if len(readings) > 1 else ""
        raise DataError(
            f"there are no TFRecord files at {missing[0].strip()}; check the path{remedy}"
        )
    files = [file for listing in listings for file in listing.files]
    refuse_empty([name for listing in listings for name in listing.empty])
    refuse_hidden({name for each in listings for name in each.hidden} - {f.path for f in files})
    return files


def _list(url: str) -> _Listing:
    """Lists with fsspec, or else with Spark's file systems if those know the scheme."""
    url = re.sub(r"^s3n://", "s3a://", url)
    with contextlib.suppress(Exception):  # each file system has errors of its own
        if (listing := _listing(locate(url, is_for_tasks=True))).files:
            return listing
    try:
        return _listing(locate(url))
    except (ValueError, OSError) as error:
        raise DataError(f"the TFRecord files cannot be listed: {error}") from None


def _listing(root: Location) -> _Listing:
    """Lists a file, a folder or a pattern, sorted. As in Hadoop, a leading _ or . hides a file."""
    listing, system, path = _Listing(), root.fs, root.path

    def visit(entries: Iterable[dict[str, Any]], given: str) -> Iterator[dict[str, Any]]:
        for entry in entries:
            if (hidden := hidden_part(entry["name"], given)) is None:
                yield from expand(entry)
            elif not is_bookkeeping(hidden):
                listing.hidden.extend(each["name"] for each in expand(entry))

    def expand(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
        # fsspec's own walk skips a folder that it may not read, and does not follow links.
        name = entry["name"].rstrip("/")
        if entry["type"] == "file" or not system.isdir(entry["name"]):
            yield entry
        else:
            inside = system.ls(entry["name"], detail=True)
            yield from visit((each for each in inside if each["name"].rstrip("/") != name), name)

    root.forget_listings()
    if system.exists(path):
        found = expand(system.info(path))
    else:
        matches = system.glob(path, detail=True) if glob.has_magic(path) else {}
        found = visit(matches.values(), path)
    # ** matches a folder and also its files, which must not be read twice.
    for name, size in sorted({entry["name"]: entry["size"] for entry in found}.items()):
        listing.files.append(Location(name, system, name))
        if size == 0:
            listing.empty.append(name)
    return listing
