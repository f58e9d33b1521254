"""What ``optimize()`` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfspark.training_progress import EPOCH_KEYS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PHASES = ("input", "compute", "all_reduce", "update", "waiting")
_PANELS_ACROSS = 3


class Timing(dict[str, float]):
    """Worker 0's seconds by phase. ``workers`` has such a dict for each worker."""

    def __init__(self, seconds: Any = ()) -> None:
        super().__init__(seconds or dict.fromkeys(PHASES, 0.0))
        self.workers: list[dict[str, float]] = []


@dataclass
class History:
    """The losses, metrics and timings of one ``optimize()``.

    Args:
        epochs: A dict for each epoch that the call trained in, with ``epoch`` (from 1, over all
            calls), ``loss`` (the mean over its batches, weighted by records), ``records``,
            ``seconds`` (spent in training steps) and each metric's latest value in that epoch.
        timing: Worker 0's seconds in ``input``, ``compute``, ``all_reduce``, ``update`` and
            ``waiting`` for slower workers. ``timing.workers`` lists the same for every worker.

    Example:
        >>> from tfspark import History
        >>> history = History([{"epoch": 1, "loss": 0.9}, {"epoch": 2, "loss": 0.4}])
        >>> history.to_pandas()["loss"].to_dict()
        {1: 0.9, 2: 0.4}
    """

    epochs: list[dict[str, Any]] = field(default_factory=list)
    timing: Timing = field(default_factory=Timing)

    def __post_init__(self) -> None:
        if not isinstance(self.timing, Timing):  # as from a saved Spark ML stage
            self.timing = Timing(self.timing)

    @property
    def history(self) -> dict[str, list[Any]]:
        """As in Keras, a list with a value for each epoch, for the loss and for each metric."""
        lists: dict[str, list[Any]] = {}
        for epoch in self.epochs:
            for name in filter(lambda name: name == "loss" or name not in EPOCH_KEYS, epoch):
                lists.setdefault(name, []).append(epoch[name])
        return lists

    def to_pandas(self) -> pd.DataFrame:
        """Convert ``epochs`` to a table.

        Returns:
            A pandas DataFrame, indexed by epoch.
        """
        import pandas as pd

        names = dict.fromkeys([*EPOCH_KEYS, *(name for epoch in self.epochs for name in epoch)])
        if self.epochs and not any("loss" in epoch for epoch in self.epochs):
            del names["loss"]
        return pd.DataFrame(self.epochs, columns=list(names)).set_index("epoch")

    def plot(self, *names: str) -> Figure:
        """Plot metrics by epoch, with training and validation values in one panel.

        Args:
            *names: The columns of ``to_pandas()`` to plot; by default the loss and every metric.

        Returns:
            A matplotlib figure.
        """
        try:
            from matplotlib import pyplot, ticker
        except ImportError:
            raise ImportError("History.plot needs matplotlib; `pip install matplotlib`") from None

        table = self.to_pandas()
        if table.empty:
            raise ValueError("there is nothing to plot, because no epoch was trained")
        if unknown := [name for name in names if name not in table]:
            raise ValueError(f"the history has no {unknown[0]!r}; it has {list(table)}")
        panels: dict[str, list[str]] = {}
        for name in dict.fromkeys(names) or table.drop(columns=["records", "seconds"]):
            panels.setdefault(name.removeprefix("val_").replace("Loss", "loss"), []).append(name)
        across = min(len(panels), _PANELS_ACROSS)
        down = -(-len(panels) // across)
        figure = pyplot.figure(figsize=(4.2 * across, 3 * down), layout="constrained")
        marker = "." if len(table) <= 50 else None
        for place, (title, columns) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, place, title=title, xlabel="epoch")
            for name in columns:
                label = "Loss (validation)" if name == "Loss" else name
                axes.plot(table[name].dropna(), marker=marker, label=label)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            if len(columns) > 1:
                axes.legend()
        if "inline" in pyplot.get_backend():
            pyplot.close(figure)  # or a notebook shows it twice: as a figure, and as the result
        return figure

    def _repr_html_(self) -> str:
        return self.to_pandas().to_html(max_rows=20, float_format="{:.4g}".format, na_rep="")
