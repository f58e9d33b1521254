"""The histograms of the weights, for TensorBoard."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tfspark.distributed.communicator import Communicator
from tfspark.worker.replica import Replica

_BINS = 30


def weight_histograms(
    replica: Replica, weights: Sequence[str], communicator: Communicator
) -> dict[str, np.ndarray]:
    """On worker 0, the arrays of ``Histograms``. All workers must call this."""
    whole = {} if communicator.rank else replica.read(weights)
    found = {name: _histogram([value].copy, Communicator()) for name, value in whole.items()}
    found |= {name: _histogram(own, communicator) for name, own in replica.tables.trained().items()}
    return {name: each for name, each in found.items() if each is not None}


def _histogram(
    parts: Callable[[], Iterable[np.ndarray]], communicator: Communicator
) -> np.ndarray | None:
    """Over all workers' parts of a weight. None if it is empty, or not finite."""
    own = np.array([(each.min(), each.max()) for each in parts() if each.size], np.float64)
    ends = communicator.all_gather(own.reshape(-1, 2))
    if not ends.size or not np.isfinite(ends).all():
        return None
    span, sums = (ends.min(), ends.max()), np.zeros(3 + _BINS)
    for part in parts():
        flat = part.astype(np.float64).reshape(-1)
        sums += np.r_[flat.size, flat.sum(), flat @ flat, np.histogram(flat, _BINS, span)[0]]
    communicator.all_reduce(sums)
    return np.concatenate([span, sums[:3], np.histogram_bin_edges([], _BINS, span)[1:], sums[3:]])
