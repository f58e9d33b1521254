"""Draws a ``History``."""

from __future__ import annotations

import pandas as pd

try:
    from matplotlib import pyplot
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    raise ImportError("History.plot needs matplotlib; `pip install matplotlib`") from None

_PANELS_ACROSS = 3


def plot(table: pd.DataFrame) -> Figure:
    panels: dict[str, list[str]] = {}
    for name in table:
        panels.setdefault(name.removeprefix("val_").replace("Loss", "loss"), []).append(name)
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    figure = pyplot.figure(figsize=(4.2 * across, 3 * down), layout="constrained")
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place, title=title, xlabel="epoch")
        for name in names:
            label = "Loss (validation)" if name == "Loss" else name
            axes.plot(table[name].dropna(), marker="." if len(table) <= 50 else None, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend()
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # or a notebook would show it twice: as a figure, and as the result
    return figure
