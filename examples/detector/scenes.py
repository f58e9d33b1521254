"""Pictures with none to three of scikit-learn's handwritten digits, in three sizes."""

from __future__ import annotations

import numpy as np

SIDE = 64
SIZES = (8, 16, 32)
Scene = tuple[np.ndarray, np.ndarray]  # uint8 [64, 64, 1], and rows of class, x, y, width, height


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return (digits.images * 15).astype(np.uint8), digits.target


def scene(images: np.ndarray, labels: np.ndarray, number: int) -> Scene:
    """Boxes are by their centres, in pixels. Each digit lies in a quarter of its own."""
    random = np.random.default_rng(number)
    picture, boxes = np.zeros((SIDE, SIDE, 1), np.uint8), []
    for quarter in random.permutation(4)[: random.integers(4)]:
        digit, size = random.integers(len(labels)), random.choice(SIZES)
        top, left = np.array(divmod(quarter, 2)) * SIDE // 2 + random.integers(33 - size, size=2)
        enlarged = images[digit].repeat(size // 8, axis=0).repeat(size // 8, axis=1)
        picture[top : top + size, left : left + size, 0] = enlarged
        boxes.append([labels[digit], left + size / 2, top + size / 2, size, size])
    return picture, np.array(boxes, np.float32).reshape(-1, 5)


def overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, for boxes that are x, y, width, height."""
    low = np.maximum(box[:2] - box[2:] / 2, others[:, :2] - others[:, 2:] / 2)
    high = np.minimum(box[:2] + box[2:] / 2, others[:, :2] + others[:, 2:] / 2)
    shared = np.clip(high - low, 0, None).prod(axis=1)
    return shared / (box[2:].prod() + others[:, 2:].prod(axis=1) - shared)
