"""Aligned arrays, which TensorFlow uses in place when they are fed. It copies any others."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64


def aligned_zeros(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return _aligned(np.empty, shape, dtype)


def _aligned(
    allocate: Callable[..., np.ndarray], shape: int | Sequence[int], dtype: DTypeLike
) -> np.ndarray:
    size = (
        int(math.prod(shape) if isinstance(shape, Sequence) else shape) * np.dtype(dtype).itemsize
    )
    spare = allocate(size + ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % ALIGNMENT
    return spare[start : start + size].view(dtype).reshape(shape)
