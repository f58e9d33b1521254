"""The validation method for a figure that a ``test_step`` computes from one batch."""

from collections.abc import Sequence

import numpy as np

from tfspark.metrics.methods import OutputMethod


class LastBatch(OutputMethod):
    """Keeps the last batch's value, as Keras does. Each row of the outputs holds that value."""

    def update_state(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.array([[outputs[-1], 1]], np.float64)

    def merge(self, states: Sequence[np.ndarray]) -> np.ndarray:
        return self._stack(states)[-1:]
