"""Charts the figures that ``compare.py`` saved, and projects them to many hosts.

The projection is a model, not a measurement. Each host runs one worker with the rows that it had in
the benchmark. A step is the measured time outside the all-reduce, plus a reduce-scatter and an
all-gather: ``2 log2(p) latency + (p - 1) / p * (2 bytes / bandwidth + 2 measured all-reduce)``.
The last term is the adding, from the measured case of p = 2 on one host.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

WEIGHTS = {"mlp": 101_770, "lenet": 3_274_634, "resnet50": 23_528_522}
TITLES = {"mlp": "MLP", "lenet": "LeNet", "resnet50": "ResNet-50"}
HOSTS = (8, 32, 256)
LATENCY_MS = 0.05
GIGABITS = (10, 100)


def efficiency(model: str, rounds: list[dict[str, float]], hosts: int, gigabits: int) -> float:
    """The share of a perfect speed-up."""
    reduce = statistics.median(each["step_ms"] * each["all_reduce_share"] for each in rounds)
    alone = statistics.median(each["step_ms"] for each in rounds) - reduce
    wire = 4 * WEIGHTS[model] * 8 / (gigabits * 1e6)
    exchange = 2 * math.log2(hosts) * LATENCY_MS + (hosts - 1) / hosts * 2 * (wire + reduce)
    return alone / (alone + exchange)


def chart(results: dict[str, dict[str, list[dict[str, float]]]], path: Path) -> None:
    heights = [len(contenders) + 0.5 for contenders in results.values()]
    figure, panels = plt.subplots(
        len(results), figsize=(8, 6), height_ratios=heights, layout="constrained", squeeze=False
    )
    for (panel,), (model, contenders) in zip(panels, results.items(), strict=True):
        steps = [
            statistics.median(each["step_ms"] for each in rounds) for rounds in contenders.values()
        ]
        colours = ["#d9662b" if name.startswith("tfspark") else "#9aa5b1" for name in contenders]
        panel.bar_label(panel.barh(list(contenders), steps, color=colours), fmt="%.3g", padding=3)
        panel.set_title(f"{TITLES[model]}: milliseconds a step", loc="left", fontsize=10)
        panel.set_xticks([])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"))
    folder = parser.parse_args().results
    paths = {model: folder / f"{model}.json" for model in WEIGHTS}
    results = {
        model: json.loads(path.read_text()) for model, path in paths.items() if path.exists()
    }
    if not results:
        parser.error(f"{folder} has no results; run benchmarks/compare.py first")
    chart(results, folder / "steps.png")
    print(f"| | Network | {' | '.join(f'{hosts} hosts' for hosts in HOSTS)} |")
    print("|---" * (len(HOSTS) + 2) + "|")
    for model, contenders in results.items():
        for gigabits in GIGABITS:
            shares = (efficiency(model, contenders["tfspark"], hosts, gigabits) for hosts in HOSTS)
            print(
                f"| {TITLES[model]} | {gigabits} Gb/s | {' | '.join(f'{s:.0%}' for s in shares)} |"
            )


if __name__ == "__main__":
    main()
