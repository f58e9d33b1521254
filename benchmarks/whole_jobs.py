"""Times whole jobs, from Parquet files to scores, for tfspark and for its alternatives in turn.

A job is a file in whole/. To run one at one size:

    python benchmarks/whole_jobs.py clicks --records 2048000 --only TFOptimizer PyTorch
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np
import processes
import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path(__file__).resolve().parent / "whole"
JOBS = ["clicks", "string_clicks", "sequences", "pictures"]
FILES = 16
Figures = dict[str, float]
Results = dict[str, list[Figures]]  # by contender, for each round
COLUMNS = {
    "seconds": "Seconds",
    "ratio": "Times the first row's",
    "training": "Training, s",
    "steps": "Of that, steps",
    "scoring": "Scoring, s",
    "processor": "Processor, s",
    "memory": "Peak GB",
    "driver": "Driver's GB",
    "disk": "Disk, GB",
    "loss": "Loss",
}


def write_table(job: ModuleType, records: int, folder: str) -> None:
    for part in range(FILES):
        count = len(range(part, records, FILES))
        columns = job.columns(np.random.default_rng(part), count)
        pq.write_table(pa.table(columns), f"{folder}/part-{part:02}.parquet")


def measure(python: str, job: str, contender: str, table: str) -> Figures:
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    command = [python, str(FOLDER / "contenders.py"), job, contender, table]
    lines, samples = processes.run(command, {"PYTHONPATH": path, "TF_CPP_MIN_LOG_LEVEL": "3"})
    figures = json.loads([line for line in lines if line.startswith('{"start"')][-1])
    start, end = figures.pop("start"), figures.pop("end")
    times, spent, memory, driver, disk = np.array(samples).T
    before, after = np.interp([start, end], times, spent)
    peaks = {"memory": memory.max() / 1e9, "driver": driver.max() / 1e9, "disk": disk.max() / 1e9}
    return {"seconds": end - start, "processor": after - before, **peaks, **figures}


def cell(values: list[float]) -> str:
    if not values:
        return ""
    spread = f" ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else ""
    return f"{statistics.median(values):.3g}{spread}"


def jobs_table(title: str, results: Results) -> str:
    lines = [f"| {title} | {' | '.join(COLUMNS.values())} |", "|---" * (len(COLUMNS) + 1) + "|"]
    for name, rounds in results.items():
        for own, first in zip(rounds, next(iter(results.values())), strict=True):
            own["ratio"] = own["seconds"] / first["seconds"]
        cells = (cell([each[column] for each in rounds if column in each]) for column in COLUMNS)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def parts_table(title: str, results: Results) -> str:
    lines = [f"| {title} | tfspark, s | Beside | Its time, s | Ratio |", "|---" * 5 + "|"]
    for name, rounds in results.items():
        ours, theirs = ([each[key] for each in rounds] for key in ("ours", "theirs"))
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        beside = rounds[0]["beside"]
        lines.append(f"| {name} | {cell(ours)} | {beside} | {cell(theirs)} | {cell(ratios)} |")
    return "\n".join(lines)


def run_job(name: str, job: ModuleType, records: int, args: argparse.Namespace) -> None:
    chosen = [each for each in (*job.CONTENDERS, *job.PARTS) if each in (args.only or [each])]
    results: Results = {each: [] for each in chosen}
    with tempfile.TemporaryDirectory() as table:
        if chosen:
            write_table(job, records, table)
        for _ in range(args.rounds):
            for each in chosen:
                python = args.torch if each == "PyTorch" else sys.executable
                results[each].append(measure(python, name, each, table))
    (args.out / f"{name}-{records}.json").write_text(json.dumps(results, indent=1))
    for make, names in ((jobs_table, job.CONTENDERS), (parts_table, job.PARTS)):
        if own := {each: results[each] for each in chosen if each in names}:
            print("", make(f"`{name}`, {records:,} records", own), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--size", choices=["small", "large"], help="by default both")
    parser.add_argument("--records", type=int, help="in place of the job's own sizes")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="contenders or parts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--torch", default=sys.executable, metavar="PYTHON", help="one with PyTorch and PySpark"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="raw figures")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no job {unknown.pop()!r}; choose from {', '.join(JOBS)}")
    sys.path.insert(0, str(FOLDER))
    jobs = {name: importlib.import_module(name) for name in args.jobs}
    known = [each for job in jobs.values() for each in (*job.CONTENDERS, *job.PARTS)]
    if unknown := set(args.only or ()) - set(known):
        parser.error(
            f"no contender {unknown.pop()!r}; choose from {', '.join(dict.fromkeys(known))}"
        )
    finds_torch = [args.torch, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))"]
    if "PyTorch" in (args.only or known) and subprocess.run(finds_torch).returncode:
        parser.error(f"{args.torch} has no PyTorch; install it there, or give --torch or --only")
    processes.require_isolation()
    args.out.mkdir(parents=True, exist_ok=True)
    for name, job in jobs.items():
        sizes = {"small": job.RECORDS, "large": 10 * job.RECORDS}
        chosen = [args.records or sizes[args.size]] if args.records or args.size else sizes.values()
        for records in chosen:
            run_job(name, job, records, args)


if __name__ == "__main__":
    main()
