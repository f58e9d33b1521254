"""Makes arrays with the shapes, types and classes of those that ``keras.datasets`` downloads."""

from typing import Any

import numpy as np

# The training rows, the test rows, the shape of a record and the classes.
_DATASETS: dict[str, tuple[int, int, tuple[int, ...], int]] = {
    "mnist": (60000, 10000, (28, 28), 10),
    "fashion_mnist": (60000, 10000, (28, 28), 10),
    "cifar10": (50000, 10000, (32, 32, 3), 10),
    "cifar100": (50000, 10000, (32, 32, 3), 100),
    "imdb": (25000, 25000, (), 2),
    "reuters": (8982, 2246, (), 46),
    "boston_housing": (404, 102, (13,), 0),
    "california_housing": (16512, 4128, (8,), 0),
}


def load_data(name: str, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Returns what a dataset's ``load_data`` does, or raises KeyError."""
    *counts, record, classes = _DATASETS[name]
    classes = 20 if arguments.get("label_mode") == "coarse" else classes
    rng = np.random.default_rng(0)

    def part(rows: int) -> tuple[Any, Any]:
        if not classes:
            return rng.random((rows, *record)), rng.random(rows)
        ids = np.arange(rows) % classes
        if record:
            images = rng.integers(256, size=(rows, *record), dtype="uint8")
            return images, (ids[:, None] if "cifar" in name else ids).astype("uint8")
        words = rng.integers(1, arguments.get("num_words") or 30000, 300).tolist()
        texts = (words[: 10 + row % 290][: arguments.get("maxlen")] for row in range(rows))
        return np.fromiter(texts, object), ids

    return tuple(map(part, counts))
