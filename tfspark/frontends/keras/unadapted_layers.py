"""Warns of preprocessing layers that were never adapted."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfspark.frontends.captures import plain
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.log import warn


def warn_if_unadapted(adapter: KerasAdapter) -> None:
    for layer in adapter.layers():
        if hasattr(layer, "adapt") and (missing := _missing_state(adapter, layer)):
            warn(
                f"the layer {layer.name!r} was never adapted, so it has no {missing}; call "
                f"dataset.adapt(layer, input), or give it its {missing}"
            )


def _missing_state(adapter: KerasAdapter, layer: Any) -> str | None:
    """Name what ``adapt`` has not set. Keras 3 has no flag, and tf-keras's ignores loading."""
    if hasattr(layer, "adapt_mean"):
        statistics = map(plain, (layer.adapt_mean, layer.adapt_variance))
        mean, variance = adapter.evaluate(list(statistics))
        return None if np.any(mean != 0) or np.any(variance != 1) else "mean and variance"
    if getattr(layer, "num_bins", None) and hasattr(layer, "bin_boundaries"):
        boundaries = layer.bin_boundaries
        return "bin boundaries" if boundaries is None or not len(boundaries) else None
    return None
