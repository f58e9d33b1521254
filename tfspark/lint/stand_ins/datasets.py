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
    rng, parts = np.random.default_rng(0), []
    for rows in counts:
        if not classes:
            x, y = rng.random((rows, *record)), rng.random(rows)
        elif record:
            x = rng.integers(256, size=(rows, *record), dtype="uint8")
            y = (np.arange(rows, dtype="uint8") % classes).reshape((rows, 1)[: len(record) - 1])
        else:
            words = rng.integers(1, arguments.get("num_words") or 30000, 300).tolist()
            texts = (words[: 10 + row % 290][: arguments.get("maxlen")] for row in range(rows))
            x, y = np.fromiter(texts, object), np.arange(rows) % classes
        parts.append((x, y))
    return tuple(parts)
