"""Counts the bytes on each link while 2, 4 and 8 hosts train, the driver's link included.

A figure is for one direction. The hosts are network namespaces, so this needs root.
The counts do not depend on the machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.spark import two_hosts
from tests.spark.hosts import Switch

CORES = [2, 2, 1, 1, 1, 1, 1, 1]
# Weights and workers. Spark gives each host one worker before it gives any a second. The last
# model is so small that its bytes are those of the messages themselves.
RUNS = [(1_000_000, 10), (1_000_000, 8), (1_000_000, 4), (1_000_000, 2), (4, 8)]


def drive(switch: Switch, out: Path) -> None:
    """Runs on the driver's host."""
    from tests.harness import classification, dataset_of
    from tests.spark import traffic
    from tests.spark.faults import eventually
    from tfspark import init_nncontext

    context = init_nncontext({**switch.conf, "spark.tfspark.slotTimeout": "600s"})
    eventually(lambda: context.defaultParallelism == sum(CORES), 600)
    dataset = dataset_of(context, classification(traffic.STEPS * traffic.BATCH)[:1], traffic.BATCH)
    traffic.count(switch, dataset, 4, sum(CORES))  # in which every executor fetches tfspark
    results = []
    print(
        "| Weights, bytes | Hosts | Workers | Busiest link in a step | Out of the driver "
        "in a step | Out of the driver in the launch |"
    )
    print("|---" * 6 + "|")
    for weights, workers in RUNS:
        counts, _ = traffic.count(switch, dataset, weights, workers)
        hosts, busiest = min(workers, len(CORES)), traffic.busiest(counts)
        results.append({**counts, "hosts": hosts, "busiest": busiest})
        cells = 4 * weights, hosts, workers, busiest, counts["step"][0][0], counts["launch"][0][0]
        print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / "link_traffic.json").write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--switch", help=argparse.SUPPRESS)
    args = parser.parse_args()
    switch = Switch(CORES, args.switch)
    if args.switch:
        return drive(switch, args.out)
    if not two_hosts.is_possible():
        sys.exit(f"this benchmark {two_hosts.NEEDS}")
    environment = {**os.environ, "PYSPARK_PYTHON": sys.executable, "PYTHONPATH": sys.path[0]}
    with tempfile.TemporaryDirectory() as folder, switch.cluster(Path(folder), environment):
        command = [sys.executable, *sys.argv, "--switch", switch.name]
        environment["SPARK_LOCAL_IP"] = switch.addresses[0]
        on_first = ["ip", "netns", "exec", switch.hosts[0]]
        subprocess.run([*on_first, *command], env=environment, check=True)


if __name__ == "__main__":
    main()
