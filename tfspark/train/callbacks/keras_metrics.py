"""Gives the driver's Keras metrics the state that validation leaves in ``model.fit``."""

from tfspark.distributed.messages import MetricSums
from tfspark.frontends.keras.additive_metrics import assign_sums
from tfspark.frontends.keras.converter import KerasConverter
from tfspark.train.callbacks.callback_list import Callback


class KerasMetrics(Callback):
    """It must come before ``KerasCallbacks``, whose hooks may call ``get_metrics_result``."""

    def __init__(self, converter: KerasConverter) -> None:
        self._converter = converter
        self._latest: MetricSums | None = None

    def on_metric_sums(self, sums: MetricSums) -> None:
        self._latest = sums

    def on_pause(self, is_before_validation: bool) -> None:
        self._assign()

    def on_train_end(self) -> None:
        self._assign()

    def _assign(self) -> None:
        adapter, latest, self._latest = self._converter.adapter, self._latest, None
        if latest is not None and latest.sums is not None and adapter.is_eager:
            assign_sums(self._converter.metric_variables, latest.sums)
