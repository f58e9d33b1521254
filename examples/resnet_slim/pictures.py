"""Labelled pictures as RDDs: a folder of class folders, or crops of two photographs."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from pyspark import RDD, SparkContext

HELD_OUT = 5  # one picture in so many


class Pictures(NamedTuple):
    classes: list[str]
    training: RDD  # of (uint8 pixels [size, size, 3], class number)
    held_out: RDD


def crops(sc: SparkContext, size: int, count: int) -> Pictures:
    """Which of scikit-learn's two photographs is a crop from?"""
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images()
    random = np.random.default_rng(0)
    records = []
    for number in range(count):
        label = number % 2
        top, left = (random.integers(side - 128) for side in photographs.images[label].shape[:2])
        crop = Image.fromarray(photographs.images[label][top : top + 128, left : left + 128])
        records.append((np.asarray(crop.resize((size, size))), label))
    classes = [Path(name).stem for name in photographs.filenames]
    partitions = 1 + count * size * size * 3 // 900_000
    return Pictures(classes, *(sc.parallelize(part, partitions) for part in _split(records)))


def from_folder(sc: SparkContext, folder: Path, size: int) -> Pictures:
    """The executors read the files, so on a cluster the folder must be one that they share."""
    suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    files = {
        each.name: sorted(
            path.resolve()
            for path in each.rglob("*")
            if path.suffix.lower() in suffixes and not _is_hidden(path.relative_to(folder))
        )
        for each in sorted(folder.glob("*/"))
    }
    classes = [name for name, paths in files.items() if paths]
    listed = [(path, label) for label, name in enumerate(classes) for path in files[name]]
    if len(classes) < 2:
        raise ValueError(f"{folder} needs a folder of pictures for each of two or more classes")

    def read(entry: tuple[Path, int]) -> tuple[np.ndarray, int]:
        path, label = entry
        try:
            with Image.open(path) as picture:
                upright = ImageOps.exif_transpose(picture).convert("RGB")
        except OSError as error:
            raise ValueError(f"cannot read {path} ({error}); replace or remove it") from None
        return np.asarray(ImageOps.fit(upright, (size, size))), label

    return Pictures(classes, *(sc.parallelize(part).map(read) for part in _split(listed)))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _split(items: list) -> tuple[list, list]:
    return [item for number, item in enumerate(items) if number % HELD_OUT], items[::HELD_OUT]
