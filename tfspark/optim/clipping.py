"""Gradient clipping, applied to the gradient of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from tfspark.arguments import check_float


@dataclass(frozen=True)
class Clipping:
    """Clips each element to ``bounds``, and then all gradients together to the L2 ``norm``."""

    bounds: tuple[float, float] | None = None
    norm: float | None = None

    @classmethod
    def of(cls, clip_value: float | Sequence[float] | None, clip_norm: float | None) -> Clipping:
        clipping = cls() if clip_value is None else cls().by_value(clip_value)
        return clipping if clip_norm is None else clipping.by_norm(clip_norm)

    def by_value(self, clip_value: float | Sequence[float]) -> Clipping:
        """A number ``c`` means ``(-c, c)``."""
        if isinstance(clip_value, Real):
            limit = check_float("clip_value", clip_value, above=0)
            return replace(self, bounds=(-limit, limit))
        if not isinstance(clip_value, Sequence) or len(clip_value) != 2:
            raise ValueError(f"clip_value must be a number or (min, max), not {clip_value!r}")
        low = check_float("the lower clipping bound", clip_value[0])
        return replace(self, bounds=(low, check_float("the upper bound", clip_value[1], above=low)))

    def by_norm(self, clip_norm: float) -> Clipping:
        return replace(self, norm=check_float("clip_norm", clip_norm, above=0))

    def scaled(self, factor: float) -> Clipping:
        """The same clipping, for gradients that are so many times too large."""
        bounds = self.bounds and (self.bounds[0] * factor, self.bounds[1] * factor)
        return Clipping(bounds, self.norm and self.norm * factor)

    @property
    def keeps_zeros(self) -> bool:
        return self.bounds is None or self.bounds[0] <= 0 <= self.bounds[1]

    def apply(
        self,
        gradients: Sequence[np.ndarray],
        parts: Sequence[np.ndarray] = (),
        all_reduce: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        """Clip in place. ``parts`` belong to gradients whose other parts other workers hold."""
        if self.bounds is not None:
            for gradient in (*gradients, *parts):
                np.clip(gradient, *self.bounds, out=gradient)
        if self.norm is not None:
            squares = np.array([_squares(parts)])
            if parts and all_reduce is not None:
                all_reduce(squares)
            norm = math.sqrt(_squares(gradients) + squares[0])
            if norm > self.norm:
                for gradient in (*gradients, *parts):
                    gradient *= self.norm / norm


def _squares(gradients: Sequence[np.ndarray]) -> float:
    """Summed in double precision: the gradients most in need of clipping overflow float32."""
    flat = (gradient.reshape(-1) for gradient in gradients)
    return float(sum(np.einsum("i,i", part, part, dtype=np.float64) for part in flat))
