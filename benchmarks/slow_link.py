"""Times a step on two hosts, with and without overlapping, on a fast link and on a slow one.

On the slow link it also times what authentication and encryption cost.

The hosts are network namespaces, so this needs root. For each model, ``tc tbf`` slows the link
until the gradients need as long on the wire as the rest of the step takes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE / "jobs"), str(HERE.parent)]

import workload  # noqa: E402

from tests.spark import two_hosts  # noqa: E402

LENETS = "lenet", "keras_lenet", "contrastive_lenet"
STEPS = {"large_mlp": 12, **dict.fromkeys(LENETS, 6), "gan": 4, "resnet50": 2}  # in an epoch
TRIAL = 12  # the steps in which a launch finds out whether overlapping pays
Figures = dict[str, float]


def limit(hosts: list[str], bits_per_second: float | None) -> None:
    """Set the rate of the link in each direction."""
    shape = (
        f"tbf rate {bits_per_second:.0f} burst 256kb latency 50ms" if bits_per_second else "pfifo"
    )
    for host in hosts:
        command = f"tc -n {host} qdisc replace dev link0 root {shape}"
        subprocess.run(command.split(), check=True, timeout=30)


def exchange_times(hosts: list[str], weights: int) -> Figures:
    """Milliseconds for a bare all-reduce that is ``open``, ``authenticated`` or ``encrypted``.

    tfspark has no exchange without authentication, so MPI's own TCP transport stands for that.
    """
    command = [str(Path(sys.executable).with_name("mpiexec"))]
    for host, address in zip(hosts, two_hosts.ADDRESSES.values(), strict=True):
        job = [sys.executable, str(HERE / "jobs" / "exchange.py"), address, str(weights)]
        command += ["-n", "1", "ip", "netns", "exec", host, *job, ":"]
    over_tcp = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "link0"}
    over_tcp |= {f"UCX_TCP_{direction}_SEG_SIZE": "256k" for direction in ("TX", "RX")}
    output = subprocess.check_output(command[:-1], env={**os.environ, **over_tcp}, timeout=600)
    return json.loads(output.splitlines()[-1])


def make_optimizer(model: str) -> tuple[Any, int]:
    """Returns a ``TFOptimizer`` and the number of its weights."""
    import gan
    import graphs
    import losses
    import peer
    import tensorflow as tf

    from tfspark import Adam, TFDataset, TFOptimizer

    name = "lenet" if model in LENETS else model
    batch, random = 128 if name == "gan" else workload.BATCH[name], np.random.default_rng(0)
    shape = (64, 64, 3) if name == "resnet50" else (28, 28, 1)
    images = random.random((STEPS[model] * batch, *shape), np.float32)
    dataset = TFDataset.from_ndarrays(
        (images, random.integers(0, 10, len(images), np.int32)), batch
    )
    options = {"num_workers": workload.WORKERS, "progress": False}
    if name == "resnet50":  # whose batch norm would wait for each bucket on the wire
        options["sync_batch_norm"] = False
    if name == "gan":
        network = gan.GAN()
        return TFOptimizer.from_keras(network, dataset, **options), network.count_params()
    if model == "keras_lenet":
        network = peer.keras_model(name)
        network.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return TFOptimizer.from_keras(network, dataset, **options), network.count_params()
    with tf.Graph().as_default():
        images, labels = dataset.tensors
        make_loss = losses.contrastive if model == "contrastive_lenet" else graphs.loss
        loss = make_loss(graphs.logits(name, images), labels)
        weights = sum(each.shape.num_elements() for each in tf.compat.v1.trainable_variables())
        return TFOptimizer(loss, Adam(), **options), weights


def drive(args: argparse.Namespace) -> None:
    """Runs on the first host."""
    from tfspark import MaxEpoch, init_nncontext

    context = init_nncontext(two_hosts.CONF)
    results: dict[str, list[Figures]] = {}
    print(
        "| Model | Link, Mb/s | Compute, ms | Exchange, ms | Overlapped step, ms | Over their sum "
        "| The same on the fast link | Authentication | Encryption |"
    )
    print("|---" * 9 + "|")
    for model in args.models:
        optimizer, weights = make_optimizer(model)
        epochs = 0

        def step(
            overlaps: bool, encrypts: bool = False, optimizer: Any = optimizer, model: str = model
        ) -> tuple[float, float]:
            """Milliseconds for a step, and the share of that which is not the exchange."""
            nonlocal epochs
            epochs += 3 + (-(-TRIAL // STEPS[model]) if overlaps else 1)
            context._conf.set("spark.tfspark.overlap", str(overlaps))
            # Spark has started, so only tfspark reads this.
            context._conf.set("spark.network.crypto.enabled", str(encrypts))
            history = optimizer.optimize(MaxEpoch(epochs))
            seconds = statistics.median(each["seconds"] for each in history.epochs[-3:])
            exchange = history.timing["all_reduce"] / sum(history.timing.values())
            return 1000 * seconds / STEPS[model], 1 - exchange

        for _ in range(args.rounds):
            limit(args.hosts, None)
            (fast, share), (fast_overlapped, _) = step(False), step(True)
            compute = fast * share
            rate = 32 * weights / (compute / 1000)
            limit(args.hosts, rate)
            (slow, _), (slow_overlapped, _) = step(False), step(True)
            encrypted, _ = step(True, encrypts=True)
            bare = exchange_times(args.hosts, weights)
            results.setdefault(model, []).append(
                {
                    "weights": weights,
                    "megabits": rate / 1e6,
                    "compute_ms": compute,
                    "fast_ms": fast,
                    "fast_overlapped_ms": fast_overlapped,
                    "slow_ms": slow,
                    "slow_overlapped_ms": slow_overlapped,
                    "slow_encrypted_ms": encrypted,
                    **{f"{name}_exchange_ms": value for name, value in bare.items()},
                }
            )
        print(row(model, results[model]), flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "slow_link.json").write_text(json.dumps(results, indent=1))


def row(model: str, rounds: list[Figures]) -> str:
    each = {name: np.array([own[name] for own in rounds]) for name in rounds[0]}
    exchange = each["slow_ms"] - each["compute_ms"]
    figures = each["megabits"], each["compute_ms"], exchange, each["slow_overlapped_ms"]
    ratios = [each[f"{link}_overlapped_ms"] / each[f"{link}_ms"] for link in ("slow", "fast")]
    step, added = figures[-1], each["authenticated_exchange_ms"] - each["open_exchange_ms"]
    ratios += [step / (step - added), each["slow_encrypted_ms"] / step]
    cells = [f"{np.median(own):.0f}" for own in figures]
    cells += [f"{np.median(own):.2f} ({min(own):.2f}-{max(own):.2f})" for own in ratios]
    return f"| {model} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STEPS), help=", ".join(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--hosts", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.models) - set(STEPS):
        parser.error(f"no model {unknown.pop()!r}; choose from {', '.join(STEPS)}")
    if args.hosts:
        return drive(args)
    if not two_hosts.is_possible():
        sys.exit(f"this benchmark {two_hosts.NEEDS}")
    first, environment = two_hosts.FIRST, {**os.environ, "PYSPARK_PYTHON": sys.executable}
    with tempfile.TemporaryDirectory() as folder, two_hosts.cluster(Path(folder), environment):
        command = [sys.executable, *sys.argv, "--hosts", first, two_hosts.SECOND]
        environment["SPARK_LOCAL_IP"] = two_hosts.ADDRESSES[first]
        subprocess.run(["ip", "netns", "exec", first, *command], env=environment, check=True)


if __name__ == "__main__":
    main()
