"""Charts the figures of ``compare.py``, and projects those of ``slow_link.py`` to many hosts.

The projection is a model, not a measurement. Each of p hosts runs one worker with the rows that it
had in the benchmark, and a step is the measured compute plus the exchange, less what overlaps.

- Between two hosts, the exchange takes as long as on the slow link, scaled by the bandwidth, but
  no less than on the fast link, where it is all copying and adding.
- With p hosts, that time grows with the bytes on a host's link, which ``link_traffic.py`` has
  counted for up to eight hosts: a part that follows ``2 (p - 1) / p``, and a part for each peer.
- A step has four rounds of latency, each with one message to every other host.
- Overlapping hides the same share of the time on the wire as it did on the slow link, but no more
  milliseconds.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

CHARTED = {"mlp": "MLP", "recommender": "Recommender", "lenet": "LeNet"}
PROJECTED = {"large_mlp": "MLP, 3.7 M weights", "lenet": "LeNet", "resnet50": "ResNet-50"}
HOSTS = (8, 32, 256)
LATENCY_MS = 0.05
MESSAGE_MS = 0.01  # to send one and to receive one
ROUNDS = 4  # a meeting and a transfer, for the gradients and for the weights
GIGABITS = (1, 10, 100)


def growth(counts: list[dict[str, Any]], weight_bytes: float, hosts: int) -> float:
    """The bytes on a host's link in a step, over those with two hosts."""
    even = (each for each in counts if each["hosts"] == each["workers"])
    tiny, *large = sorted(even, key=lambda each: (each["weight_bytes"], each["hosts"]))
    per_peer = tiny["busiest"] / (tiny["hosts"] - 1)

    def per_weight_byte(count: dict[str, Any]) -> float:
        return (count["busiest"] - per_peer * (count["hosts"] - 1)) / count["weight_bytes"]

    two, most = large[0], large[-1]
    many = per_weight_byte(most) * (1 - 1 / hosts) / (1 - 1 / most["hosts"])
    total = many * weight_bytes + per_peer * (hosts - 1)
    return total / (per_weight_byte(two) * weight_bytes + per_peer)


def efficiency(
    link: dict[str, float], counts: list[dict[str, Any]], hosts: int, gigabits: int
) -> float:
    """The share of a perfect speed-up, from one round of ``slow_link.py``."""
    compute, volume = link["compute_ms"], growth(counts, 4 * link["weights"], hosts)
    copying, slow = link["fast_ms"] - compute, link["slow_ms"] - compute
    exchange = volume * max(copying, slow * link["megabits"] / (1000 * gigabits))
    saved = max(link["slow_ms"] - link["slow_overlapped_ms"], 0)
    hidden = saved * min((exchange - volume * copying) / max(slow - copying, 1e-9), 1)
    rounds = ROUNDS * (LATENCY_MS + (hosts - 1) * MESSAGE_MS)
    return compute / (compute + exchange - hidden + rounds)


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
        panel.set_title(f"{CHARTED[model]}: milliseconds a step", loc="left", fontsize=10)
        panel.set_xticks([])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"))
    folder = parser.parse_args().results
    paths = {model: folder / f"{model}.json" for model in CHARTED}
    results = {
        model: json.loads(path.read_text()) for model, path in paths.items() if path.exists()
    }
    if results:
        chart(results, folder / "steps.png")
    measured = [folder / f"{name}.json" for name in ("slow_link", "link_traffic")]
    if not all(path.exists() for path in measured):
        parser.error(f"{folder} lacks results; run slow_link.py and link_traffic.py first")
    links, counts = (json.loads(path.read_text()) for path in measured)
    print(f"| | Network | {' | '.join(f'{hosts} hosts' for hosts in HOSTS)} |")
    print("|---" * (len(HOSTS) + 2) + "|")
    for model, gigabits in itertools.product(filter(links.get, PROJECTED), GIGABITS):
        shares = (
            statistics.median(efficiency(each, counts, hosts, gigabits) for each in links[model])
            for hosts in HOSTS
        )
        print(
            f"| {PROJECTED[model]} | {gigabits} Gb/s | {' | '.join(f'{s:.0%}' for s in shares)} |"
        )


if __name__ == "__main__":
    main()
