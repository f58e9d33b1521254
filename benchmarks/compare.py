"""Runs tfspark, the floor and the peers in turn, several times, and prints medians and ranges."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

import processes

from tfspark.spark.executor_env import ALLOCATOR

JOBS = Path(__file__).resolve().parent / "jobs"
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
)
LOCK_STEP = {"LOCK_STEP": "1"}
TUNED = {"TUNED": "1", "HOROVOD_CYCLE_TIME": "0.03"}  # the best of 1, 0.3, 0.1, 0.03 and 0 ms
SUITES = {  # records and epochs
    "mlp": (59_904, 8),
    "large_mlp": (15_360, 4),
    "lenet": (3_072, 3),
    "resnet50": (128, 4),
    "recommender": (59_904, 6),
    "embedding": (59_904, 3),
    "connect": (59_904, 16),
}
COLUMNS = ["step_ms", "outside_s", "later_outside_s", "peak_gb", "accuracy"]
Results = dict[str, list[dict[str, float]]]


@dataclass(frozen=True)
class Contender:
    name: str
    job: str
    model: str
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)


def contenders(suite: str, horovod: Path | None) -> list[Contender]:
    """The first is the one that the others' ratios refer to."""
    if suite == "embedding":
        return [
            Contender(f"tfspark, {rows} rows", "with_tfspark", f"table{rows}")
            for rows in ("10k", "1m")
        ]
    if suite == "connect":
        return [
            Contender(kind, "with_tfspark_session", "mlp", environment={"SESSION": kind})
            for kind in ("classic", "connect", "relayed")
        ]
    one_dnn = {**ONE_THREAD, "TF_ENABLE_ONEDNN_OPTS": "1"}
    floors = [
        Contender("lock-step floor", "floor", suite, environment=one_dnn | ALLOCATOR | LOCK_STEP),
        Contender("floor", "floor", suite, environment=one_dnn | ALLOCATOR),
    ]
    found = [] if suite == "recommender" else [*floors, Contender("tfspark", "with_tfspark", suite)]
    if suite in ("mlp", "lenet", "recommender"):
        found.append(Contender("tfspark, Keras", "with_tfspark_keras", suite))
        if suite != "recommender":
            name = "spark-tensorflow-distributor"
            found.append(Contender(name, "with_distributor", suite, environment=one_dnn))
        if horovod is not None:
            python = str(horovod.absolute() / "bin" / "python")
            found.append(Contender("Horovod", "with_horovod", suite, python, ONE_THREAD))
            found.append(
                Contender("Horovod, tuned", "with_horovod", suite, python, one_dnn | TUNED)
            )
    return found


def measure(contender: Contender, options: list[str]) -> dict[str, float]:
    path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
    command = [
        contender.python,
        str(JOBS / f"{contender.job}.py"),
        "--model",
        contender.model,
        *options,
    ]
    lines, samples = processes.run(command, {**contender.environment, "PYTHONPATH": path})
    result = [line for line in lines if line.startswith('{"step_ms"')][-1]
    return {**json.loads(result), "peak_gb": max(each.memory for each in samples) / 1e9}


def table(results: Results) -> str:
    def cell(values: list[float]) -> str:
        return (
            f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"
            if values
            else ""
        )

    base = next(iter(results.values()))
    lines = [f"| | step ratio | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 2) + "|"]
    for name, rounds in results.items():
        ratios = [
            own["step_ms"] / first["step_ms"] for own, first in zip(rounds, base, strict=True)
        ]
        cells = [cell([each[column] for each in rounds if column in each]) for column in COLUMNS]
        lines.append(f"| {name} | {cell(ratios)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--horovod", type=Path, metavar="ENV", help="an environment with Horovod")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="such as floor with_tfspark")
    parser.add_argument("--data", metavar="DIR", help="Fashion-MNIST (default: Debian's package)")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for the raw figures"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    processes.require_isolation()
    args.out.mkdir(parents=True, exist_ok=True)
    for suite in args.suites:
        records, epochs = SUITES[suite]
        options = [
            f"--records={records}",
            f"--epochs={epochs}",
            *([f"--data={args.data}"] if args.data else []),
        ]
        chosen = [
            each
            for each in contenders(suite, args.horovod)
            if each.job in (args.only or [each.job])
        ]
        results: Results = {each.name: [] for each in chosen}
        for _ in range(args.rounds):
            for each in chosen:
                results[each.name].append(measure(each, options))
        (args.out / f"{suite}.json").write_text(json.dumps(results, indent=1))
        print(f"\n{suite}: {records:,} records, {epochs} epochs\n\n{table(results)}", flush=True)


if __name__ == "__main__":
    main()
